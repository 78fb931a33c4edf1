"""Opt-in checks against the real packages: `pytest --rapids`. They need RAPIDS, but no GPU."""

import sys

import numpy as np
import pytest

from gpuimpute.backend import get_backend
from gpuimpute.models.cuml import cuml_available
from tests.backend.cuda import pretend_cuml
from tests.backend.cuda.cases import noisy_target
from tests.backend.cuda.test_cuml import grow, same_partitions, table_with_a_rare_zero
from tests.backend.emulator.describe_cupy import PATH, describe


@pytest.fixture(autouse=True)
def opted_in(request):
    if not request.config.getoption("--rapids"):
        pytest.skip("needs --rapids")


def test_emulator_offers_only_what_cupy_has():
    import cupy

    assert set(PATH.read_text().splitlines()) <= set(describe(cupy))


@pytest.mark.cuda
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n_classes", [0, 3])
def test_adapter_calls_real_cuml(request, monkeypatch, n_classes):
    import cuml
    import treelite

    forest_class = (
        cuml.ensemble.RandomForestClassifier if n_classes else cuml.ensemble.RandomForestRegressor
    )
    real_fit, seen = forest_class.fit, []

    def fit(model, X, y):
        seen.extend([model, X.get()])
        if request.config.getoption("--gpu"):
            return real_fit(model, X, y)
        fitted = pretend_cuml.fit_treelite(model.get_params(), n_classes, X, y)
        model._treelite_model_bytes, model.n_features_in_ = fitted.serialize_bytes(), X.shape[1]
        return model

    monkeypatch.setattr(forest_class, "fit", fit)
    request.getfixturevalue("cuda")
    monkeypatch.setitem(sys.modules, "cuml", cuml)
    assert cuml_available()
    gpu, bins = get_backend("cuda"), table_with_a_rare_zero()
    forest = grow(gpu, bins, noisy_target(bins, n_classes), n_classes)
    leaves = gpu.apply(forest, gpu.to_device(bins)).get()
    model, features = seen
    assert same_partitions(leaves, treelite.gtil.predict_leaf(model.as_treelite(), features).T)
    assert np.min(leaves.max(axis=1)) > 10
