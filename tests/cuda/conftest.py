import pytest

from gpuimpute.backend import get_backend


@pytest.fixture
def cpu():
    return get_backend("cpu", n_jobs=1)


@pytest.fixture
def gpu(cuda):
    return get_backend("cuda")
