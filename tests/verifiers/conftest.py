import pytest

from gnusnode.verifiers.checker import Checker


@pytest.fixture
async def checker():
    started = Checker()
    yield started
    await started.aclose()
