"""Each method gives the same table on both devices, and keeps its data on the GPU."""

from copy import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from gpuimpute.backend.cpu.launcher import Threads
from gpuimpute.imputation.effort import EFFORTS
from gpuimpute.imputation.stages import blend_weights, boosting

FEW = {"n_estimators": 4, "max_iter": 2, "random_state": 3}
IMPUTERS = {
    "rough": lambda **options: gi.RoughImputer(random_state=3, **options),
    "proximity": lambda **options: gi.ProximityImputer(**FEW | options),
    "box": lambda **options: gi.ProximityImputer(synthetic="hypercube", **FEW | options),
    "all donors": lambda **options: gi.ProximityImputer(n_neighbors=None, **FEW | options),
    "class label": lambda **options: gi.ProximityImputer(target="species", **FEW | options),
    "numeric label": lambda **options: gi.ProximityImputer(target="body_mass_g", **FEW | options),
    "columnwise": lambda **options: gi.ColumnwiseImputer(**FEW | options),
    "auto": lambda **options: gi.AutoImputer(**FEW | options),
}


@pytest.fixture(scope="module")
def penguins(request):
    whole = pd.read_csv(request.config.rootpath / "examples" / "penguins.csv")
    return whole.mask(np.random.default_rng(0).random(whole.shape) < 0.15)


def assert_equal(found, expected):
    pd.testing.assert_frame_equal(pd.DataFrame(found), pd.DataFrame(expected), check_exact=True)


@pytest.mark.parametrize("method", IMPUTERS)
def test_fit_and_transform_equal_the_cpu(cuda, penguins, method):
    fitted, new = penguins.iloc[::3], penguins.iloc[1::9]
    on_cpu, on_gpu = IMPUTERS[method](device="cpu"), IMPUTERS[method](device="cuda")
    assert_equal(on_gpu.fit_transform(fitted), on_cpu.fit_transform(fitted))
    assert_equal(on_gpu.errors_, on_cpu.errors_)
    assert_equal(on_gpu.transform(new), on_cpu.transform(new))
    assert on_gpu.device_ != on_cpu.device_


@pytest.mark.parametrize(
    "preset", ["rf_impute", "rf_impute_semisupervised", "rf_impute_unsupervised"]
)
def test_published_procedures_equal_the_cpu(cuda, penguins, preset):
    table = penguins.iloc[::4]
    table = table.dropna(subset="species") if preset == "rf_impute" else table
    data = (
        (table,)
        if preset == "rf_impute_unsupervised"
        else (table.drop(columns="species"), table.species)
    )
    found, expected = (
        getattr(gi, preset)(*data, n_estimators=6, forest="native", random_state=0, device=device)
        for device in ("cuda", "cpu")
    )
    for pair in (
        zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]
    ):
        assert_equal(*pair)


@pytest.mark.parametrize(
    ("kind", "target"),
    [(gi.ProximityImputer, target) for target in (None, "species", "body_mass_g")]
    + [(gi.AutoImputer, None)],
)
def test_model_from_cuml_forests_applies_on_the_cpu(cuml, penguins, kind, target, tmp_path):
    imputer = kind(forest="cuml", target=target, **FEW).fit(penguins.iloc[::3])
    assert (imputer.forest_, bool(cuml)) == ("cuml", True)
    imputer.save(tmp_path / "model")
    stored, new = gi.load(tmp_path / "model").set_params(device="cpu"), penguins.iloc[1::9]
    assert_equal(stored.transform(new), imputer.transform(new))


def test_auto_takes_cuml_only_for_settings_that_it_has(cuml, penguins):
    table = penguins.iloc[::4].dropna(subset="species")
    for kind in (gi.ProximityImputer, gi.AutoImputer):
        assert kind(**FEW).fit(table).forest_ == "native"
    gi.rf_impute(table.drop(columns="species"), table.species, n_estimators=3)
    gi.rf_impute_unsupervised(table, n_estimators=3)
    assert not cuml
    gi.rf_impute_unsupervised(table, n_estimators=3, forest="cuml")
    assert len(cuml) == 5


def costs(cuda, counters, n_rows, n_columns, **options):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(n_rows, 1)) + rng.normal(size=(n_rows, n_columns))
    values = cuda.asarray(np.where(rng.random(values.shape) < 0.2, np.nan, values))
    counters.reset()
    assert isinstance(gi.impute(values, random_state=0, **options), cuda.ndarray)
    return copy(counters)


@pytest.mark.parametrize("method", ["proximity", "auto"])
def test_launches_do_not_grow_with_trees_or_columns(cuda, counters, method, monkeypatch):
    # Boosting stops when it no longer gains, which depends on the values. Hold it to two rounds.
    monkeypatch.setattr(
        boosting, "_LONGEST", 2 * boosting.TREES_A_ROUND * EFFORTS["balanced"].learning_rate
    )
    monkeypatch.setattr(boosting, "_LEAST_GAIN", -np.inf)
    # Likewise, no source is dropped.
    monkeypatch.setattr(blend_weights, "_LEAST_WEIGHT", -np.inf)
    monkeypatch.setitem(EFFORTS, "balanced", replace(EFFORTS["balanced"], least_gain=0))
    few, many = (
        costs(cuda, counters, 60, n_columns, method=method, n_estimators=n_trees, max_iter=1)
        for n_trees, n_columns in ((2, 3), (12, 9))
    )
    assert few.launches == many.launches


def test_a_first_run_does_not_come_to_wait_for_more_of_cupys_kernels(cuda, counters, request):
    penguins = pd.read_csv(request.config.rootpath / "examples" / "penguins.csv")
    gi.impute(penguins[::2], **FEW)
    assert len(counters.cupy_kernels) <= 120


def test_a_further_pass_copies_no_table(cuda, counters):
    options = {"method": "proximity", "early_stopping": False, "n_estimators": 2}
    one, two = (costs(cuda, counters, 400, 6, max_iter=n_passes, **options) for n_passes in (1, 2))
    # A pass runs twice: for real, and as a trial that reads back a tenth of the cells, twice.
    hidden_bytes = 8 * 400 * 6 // 10
    assert two.launches - one.launches == 2 * 13
    assert two.syncs - one.syncs <= 2 * 6 + 2
    assert two.bytes_to_host - one.bytes_to_host <= 2 * hidden_bytes
    assert two.bytes_to_device - one.bytes_to_device <= 4 * hidden_bytes


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_work_on_the_host_keeps_to_n_jobs(cuda, penguins, monkeypatch, n_jobs):
    counts, start = set(), Threads.__init__

    def counting(self, *args):
        start(self, *args)
        counts.add(self.count)

    monkeypatch.setattr(Threads, "__init__", counting)
    gi.AutoImputer(device="cuda", n_jobs=n_jobs, **FEW).fit(penguins.iloc[::4])
    assert counts == {n_jobs}


@pytest.mark.parametrize("container", [np.asarray, np.asfortranarray, pd.DataFrame])
def test_a_host_table_goes_up_once_and_only_its_fills_come_back(cuda, counters, container):
    def traffic(n_rows):
        rng = np.random.default_rng(0)
        values = rng.normal(size=(n_rows, 1)) + rng.normal(size=(n_rows, 4))
        values[rng.random(values.shape) < 0.02] = np.nan
        counters.reset()
        gi.impute(container(values), max_fit_rows=60, **FEW)
        return copy(counters), values.nbytes, 8 * np.isnan(values).sum()

    found, table_bytes, fill_bytes = traffic(60_000)
    assert table_bytes <= found.bytes_to_device <= 1.2 * table_bytes
    # Beside the fills, what comes back is bounded by the sample.
    assert found.bytes_to_host <= fill_bytes + 2 * traffic(300)[0].bytes_to_host
