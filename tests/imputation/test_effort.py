"""More effort gives a lower error, and what is skipped to save time changes no fill."""

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from gpuimpute.imputation.effort import EFFORTS
from gpuimpute.imputation.stages.column_forests import ColumnForests
from gpuimpute.imputation.stages.proximity import ProximityFill

pytestmark = pytest.mark.filterwarnings("ignore::gpuimpute.GpuImputeWarning")


def curved_table(n_rows):
    """`y` has a noise of 0.1, and `town` follows from `a`. Three of the columns have no gaps."""
    rng = np.random.default_rng(0)
    a, b, c = rng.uniform(-2, 2, (3, n_rows))
    truth = pd.DataFrame({"a": a, "b": b, "c": c, "kind": np.where(c > 0, "up", "down")})
    truth["y"] = np.sin(2 * a) * b + (c > 0) + rng.normal(0, 0.1, n_rows)
    truth["town"] = [f"town {number}" for number in np.floor(5 * a).astype(int)]
    hidden = (rng.random(truth.shape) < 0.15) & truth.columns.isin(["c", "y", "town"])
    return truth, truth.mask(hidden)


def test_the_error_falls_with_effort_and_is_stated_truly():
    truth, table = curved_table(3000)
    errors = []
    for effort in EFFORTS:
        imputer = gi.AutoImputer(effort=effort, random_state=0)
        filled = imputer.fit_transform(table)
        errors.append(np.sqrt(((filled.y - truth.y)[table.y.isna()] ** 2).mean()))
        assert errors[-1] / 1.5 < imputer.errors_.error["y"] < errors[-1] * 1.5
        # A category of many levels cannot be boosted, so even the least effort grows its forest.
        assert (filled.town == truth.town)[table.town.isna()].mean() > 0.8
    # The two higher efforts both come close to the noise, which no model can predict.
    assert max(errors[1:]) < 0.125 < errors[0] < truth.y.std() / 4


@pytest.mark.parametrize("effort", EFFORTS)
@pytest.mark.parametrize(("n_rows", "max_fit_rows"), [(120, None), (900, 600)])
def test_modelling_the_complete_columns_changes_no_fill(effort, n_rows, max_fit_rows):
    _, table = curved_table(n_rows)
    options = {"effort": effort, "n_estimators": 4, "max_fit_rows": max_fit_rows, "random_state": 1}
    kept = gi.AutoImputer(**options).fit(table).transform(table)
    pd.testing.assert_frame_equal(gi.impute(table, **options), kept, check_exact=True)


def test_a_column_whose_only_gap_is_outside_the_sample_gets_a_model():
    _, table = curved_table(3000)
    table.loc[7, "kind"], table.loc[7, "c"] = None, 1.5
    table.loc[8, "kind"], table.loc[8, "c"] = None, -1.5
    filled = gi.impute(table, max_fit_rows=200, effort="fast", random_state=0)
    assert filled.kind[[7, 8]].tolist() == ["up", "down"]


def test_costly_sources_are_dropped_where_a_line_explains_all():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(4000, 1)) + rng.normal(size=(4000, 5))
    table[rng.random(table.shape) < 0.1] = np.nan
    stages = gi.AutoImputer(random_state=0).fit(table).stages_
    assert not any(isinstance(stage, ColumnForests | ProximityFill) for stage in stages)


@pytest.mark.parametrize("method", ["auto", "proximity", "rough"])
def test_an_unknown_effort_is_refused(method):
    with pytest.raises(gi.InputError, match=r"effort='quick'.*'fast'"):
        gi.impute([[1.0], [None]], method=method, effort="quick")
