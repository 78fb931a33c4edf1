import numpy as np

import gpuimpute as gi
from gpuimpute.imputation.stages import features


def test_fills_do_not_depend_on_how_many_rows_are_binned_at_once(monkeypatch):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(400, 1)) + rng.normal(size=(400, 4))
    table[:80, :2] = np.nan
    whole = gi.impute(table, random_state=0, device="cpu")
    monkeypatch.setattr(features, "_BINNED_CELLS", 500)
    np.testing.assert_array_equal(gi.impute(table, random_state=0, device="cpu"), whole)
