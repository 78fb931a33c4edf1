"""How the files beside this one were made: `python -m tests.storage.version_1.make`.

They are the record of format version 1. A new version gets a new folder; these stay as they are.
"""

import json
from pathlib import Path

import pandas as pd

from gpuimpute.imputation.imputers import make_imputer
from tests.table.tables import PORTABLE, cells, make_frame

KINDS = {name: PORTABLE[name] for name in ("float64", "text", "offset", "zero or one")}
OPTIONS = {
    "rough": {},
    "proximity": {"n_estimators": 4, "max_iter": 2, "splitter": "best", "early_stopping": False},
    "columnwise": {"n_estimators": 3, "max_iter": 2, "target": "text"},
    "auto": {"n_estimators": 3, "max_iter": 1},
}

if __name__ == "__main__":
    folder = Path(__file__).parent
    rows = dict(zip(KINDS, cells(make_frame(KINDS, 20, 0.35, seed=1)), strict=True))
    fills = {}
    for method, options in OPTIONS.items():
        imputer = make_imputer(method, random_state=0, device="cpu", n_jobs=1, **options)
        imputer.fit(make_frame(KINDS, 60)).save(folder / f"{method}.gpi")
        fills[method] = cells(imputer.transform(pd.DataFrame(rows)))
    (folder / "fills.json").write_text(json.dumps({"rows": rows, "fills": fills}) + "\n")
