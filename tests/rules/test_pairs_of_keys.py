"""Two keys in one column's rule are either refused together, or both hold in fills and draws."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi

pytestmark = pytest.mark.filterwarnings("ignore::gpuimpute.GpuImputeWarning")
N = 240
T = np.arange(N)
IS_GAP = (T % 10 > 7) | (T // 20 == 5)
# Each key, with a value that the observed cells obey, and what must be true of the fills `v`.
KEYS = {
    "min": (1, lambda v, t: v >= 1),
    "max": ("cap", lambda v, t: v <= t.cap),
    "equals": ("a + b", lambda v, t: abs(v - t.a - t.b) <= 0.5),
    "decimals": (0, lambda v, t: v % 1 == 0),
    "only_if": ("asked", lambda v, t: t.asked),
    "keep": ([-7], lambda v, t: v != -7),
    "missing": ([-9], lambda v, t: v != -9),
    "period": (1000, lambda v, t: (v >= 0) & (v < 1000)),
    "monotone": ("increasing", lambda v, t: (v >= v.cummax()) & (v <= t.next_reading)),
    "max_gap": (5, lambda v, t: t.t // 20 != 5),
    "estimate": ("median", lambda v, t: v.notna()),
    "shift": (0.25, lambda v, t: v.notna()),
    "predictors": (["a"], lambda v, t: v.notna()),
}
REFUSED = [{"period", other} for other in ("min", "max", "equals", "monotone", "estimate")]
REFUSED.append({"estimate", "equals"})


@pytest.mark.parametrize("keys", list(combinations(KEYS, 2)), ids="-".join)
def test_two_keys_hold_together(keys):
    rng = np.random.default_rng(0)
    a, b = 1 + rng.exponential(size=(2, N)).cumsum(axis=1)
    truth, asked = pd.Series(a + b), ~IS_GAP | (T % 3 > 0)
    table = pd.DataFrame({"t": T, "a": a, "b": b, "cap": truth + 1.5, "asked": asked})
    table["v"] = truth.mask(IS_GAP, -9 if "missing" in keys else np.nan)
    if "keep" in keys:
        table.loc[3, "v"] = -7
    options = {"time": "t", "rules": {"v": {key: KEYS[key][0] for key in keys}}, "random_state": 0}
    if set(keys) in REFUSED:
        with pytest.raises(gi.InputError, match="cannot be combined"):
            gi.impute(table, **options)
        return

    must_stay = ("only_if" in keys) & ~asked | ("max_gap" in keys) & (T >= 98) & (T < 120)
    drawn = gi.multiple_impute(table, 2, n_estimators=2, max_iter=1, **options)[0]
    for filled in (gi.impute(table, method="rough", **options), drawn):
        assert filled.v[~IS_GAP].equals(table.v[~IS_GAP])
        assert filled.v[must_stay].equals(table.v[must_stay])  # NaN, or the code that meant a gap
        filled["next_reading"] = truth.mask(IS_GAP).bfill().fillna(np.inf)
        fills = filled[IS_GAP & ~must_stay]
        assert fills.v.notna().all()
        assert all(KEYS[key][1](fills.v, fills).all() for key in keys)
        assert (fills.v / truth - 1).abs().median() < 0.05
