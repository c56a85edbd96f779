import pytest

from gnusnode.inference.verifiers.checker_process import CheckerProcess


@pytest.fixture
async def checker():
    started = CheckerProcess()
    yield started
    await started.aclose()
