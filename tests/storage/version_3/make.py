"""How the files beside this one are made: `python -m tests.storage.version_3.make`.

They are the record of format version 3. A new version gets a new folder, and these stay as they
are. Together the models hold every kind of stage, which `tests/backend/cuda/test_stages.py` checks.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import gpuimpute as gi
from tests.storage.version_2 import make as version_2
from tests.table.tables import cells

SMALL = {"n_estimators": 2, "max_iter": 1, "random_state": 0}
KEYS = {"group": "shop", "time": "day"}
CENSORED = version_2.RULES | {"twin": {"below": "x + 1", "predictors": ["x", "y"]}}
KINDS = {
    "bearing": {"period": 360},
    "is_a": {"one_of": "sort"},
    "is_other": {"one_of": "sort"},
    "meter": {"monotone": "increasing"},
    "dose": {"estimate": "median"},
    "x": {"max_gap": 3},
}
MODELS = {
    "rough": (gi.RoughImputer, {"random_state": 0}),
    "proximity": (gi.ProximityImputer, SMALL),
    "auto": (gi.AutoImputer, SMALL),
    "censored": (gi.ColumnwiseImputer, SMALL | {"rules": CENSORED}),
    "series": (gi.AutoImputer, SMALL | KEYS | {"rules": KINDS, "keep_last": 2}),
    "draws": (gi.MultipleImputer, SMALL | {"m": 2, "group": "shop", "rules": version_2.RULES}),
}


def table(n, seed):
    """The table of version 2, with an angle, a one-hot set and a running total."""
    frame, rng = version_2.table(n, seed), np.random.default_rng([seed, 3])
    is_a = rng.integers(2, size=n)
    more = {"bearing": (30 * frame.day + rng.integers(40, size=n)) % 360}
    more |= {"meter": 10 * frame.day + rng.integers(9, size=n), "is_a": is_a, "is_other": 1 - is_a}
    return frame.join(pd.DataFrame(more).mask(rng.random((n, len(more))) < 0.2))


def unfitted(name, device="cpu"):
    kind, options = MODELS[name]
    return kind(device=device, n_jobs=1, **options)


def as_frame(result):
    return result.to_long() if isinstance(result, gi.Draws) else result


if __name__ == "__main__":
    warnings.simplefilter("ignore", gi.GpuImputeWarning)
    folder, new, fills = Path(__file__).parent, table(60, 1), {}
    rows = dict(zip(new, cells(new), strict=True))
    for name in MODELS:
        model = unfitted(name).fit(table(400, 0))
        model.save(folder / f"{name}.gpi")
        fills[name] = cells(as_frame(model.transform(pd.DataFrame(rows))))
    (folder / "fills.json").write_text(json.dumps({"rows": rows, "fills": fills}) + "\n")
