import platform

import pytest

from gnusnode.inference.model.kernels.library import NoKernels, load


@pytest.fixture(scope="session")
def kernels():
    """Skips on a CPU that has no kernels. A build that failed is a failure."""
    try:
        return load()
    except NoKernels as error:
        if "CPU" in str(error) or platform.machine() not in ("x86_64", "aarch64"):
            pytest.skip(str(error))
        raise
