"""Every kind of stage is fitted and run on both devices, and gives the same table."""

from functools import cache

import pandas as pd
import pytest

import gpuimpute as gi
from gpuimpute.imputation.stages.base import Stage
from tests.storage.version_3.make import MODELS, as_frame, table, unfitted

pytestmark = pytest.mark.filterwarnings("ignore::gpuimpute.GpuImputeWarning")
N_ROWS = 240


@cache
def fitted_on_cpu(name):
    model = unfitted(name)
    return model, as_frame(model.fit_transform(table(N_ROWS, 0)))


def test_the_models_hold_every_kind_of_stage():
    kinds = {kind for kind in Stage.__subclasses__() if kind.__module__.startswith("gpuimpute.")}
    models = [fitted_on_cpu(name)[0] for name in MODELS if name != "draws"]
    assert {type(stage) for model in models for stage in model.stages_} == kinds


@pytest.mark.parametrize("name", ["censored", "series", "draws"])
def test_fitted_and_new_rows_equal_the_cpu(cuda, name):
    """These hold all the stages but the proximity fill, which `test_imputers.py` compares."""
    (on_cpu, expected), on_gpu = fitted_on_cpu(name), unfitted(name, "cuda")
    found = as_frame(on_gpu.fit_transform(table(N_ROWS, 0)))
    pd.testing.assert_frame_equal(found, expected, check_exact=True)
    found, expected = (as_frame(model.transform(table(40, 1))) for model in (on_gpu, on_cpu))
    pd.testing.assert_frame_equal(found, expected, check_exact=True)


def test_a_record_equals_the_cpu(cuda, tmp_path):
    on_cpu, record = fitted_on_cpu("auto")[0], {"x": 1.5, "town": "town 3", "y": 9999}
    on_cpu.save(tmp_path / "model")
    assert gi.load(tmp_path / "model", device="cuda").transform(record) == on_cpu.transform(record)


@pytest.mark.parametrize("job", ["rules", "draws"])
def test_a_cupy_array_equals_the_cpu(cuda, job):
    values = table(80, 0)[["x", "twin", "dose", "meter"]].to_numpy()
    options = {"n_estimators": 2, "max_iter": 1, "random_state": 0}
    options["rules"] = {2: {"below": 1.0}, 3: {"min": 0, "type": "integer"}}

    def fill(array, device):
        if job == "draws":
            return gi.multiple_impute(array, 2, device=device, **options)[1]
        return gi.impute(array, method="columnwise", device=device, **options)

    found = fill(cuda.asarray(values), "cuda")
    assert isinstance(found, cuda.ndarray) and (found.get() == fill(values, "cpu")).all()
