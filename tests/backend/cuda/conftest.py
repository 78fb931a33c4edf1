import sys
from importlib.util import find_spec

import pytest

from gpuimpute.backend import get_backend
from tests.backend.cuda import pretend_cuml
from tests.conftest import require


@pytest.fixture
def cpu():
    return get_backend("cpu", n_jobs=1)


@pytest.fixture
def gpu(cuda):
    return get_backend("cuda")


@pytest.fixture
def cuml(cuda, monkeypatch):
    """Makes cuML look installed. Returns the list of its fits."""
    require(find_spec("treelite"), "Treelite is not installed")
    monkeypatch.setitem(sys.modules, "cuml", pretend_cuml)
    monkeypatch.setitem(sys.modules, "cuml.ensemble", pretend_cuml)
    pretend_cuml.fits.clear()
    return pretend_cuml.fits
