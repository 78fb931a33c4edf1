"""Every method, under options drawn at random, fills alike by every route."""

import pickle

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from gpuimpute.imputation.imputers import METHODS, make_imputer

KEYS = [{}, {"group": "unit"}, {"time": "day"}, {"group": "unit", "time": "day"}]
RULES = [{"below": "observed"}, {"equals": "2 * z"}, {"max": "z"}, {"only_if": "kind != 'x'"}, {}]
ROLES = [{}, {"columns": ["a"]}, {"predictors": ["z"]}, {"target": "kind"}, {"max_fit_rows": 40}]


@pytest.mark.filterwarnings("ignore::gpuimpute.GpuImputeWarning")
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("method", METHODS)
def test_fitting_storing_and_filling_again_agree(method, seed, tmp_path):
    rng, n = np.random.default_rng([seed, len(method)]), 90
    z = rng.normal(size=n)
    table = pd.DataFrame({"a": z + rng.normal(size=n), "z": z, "kind": rng.choice(list("xyw"), n)})
    table = table.mask(rng.random((n, 3)) < 0.2).assign(
        unit=np.arange(n) % 9, day=np.arange(n) // 9
    )
    rule = RULES[seed % len(RULES)]
    options = rng.choice(KEYS) | rng.choice(ROLES) | {"rules": {"a": rule} if rule else None}
    imputer = make_imputer(method, random_state=0, **options)
    filled = imputer.fit_transform(table)
    imputer.save(tmp_path / "model")
    for other in (gi.load(tmp_path / "model"), pickle.loads(pickle.dumps(imputer))):
        pd.testing.assert_frame_equal(other.transform(table), filled, check_exact=True)
        assert other.transform(table[:0]).shape == (0, 5)
    assert gi.impute(table, method=method, random_state=0, **options).equals(filled)
