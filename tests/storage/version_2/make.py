"""How the files beside this one were made: `python -m tests.storage.version_2.make`.

They are the record of format version 2. A new version gets a new folder; these stay as they are.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from gpuimpute.imputation.imputers import make_imputer
from tests.table.tables import cells

RULES = {"dose": {"below": "observed"}, "twin": {"max": "x + 1"}, "y": {"only_if": "kind != 'c'"}}
OPTIONS = {
    "rough": {"method": "rough"},
    "proximity": {"method": "proximity", "n_estimators": 4, "max_iter": 2},
    "columnwise": {"method": "columnwise", "n_estimators": 3, "max_iter": 2, "rules": RULES},
    "auto": {"n_estimators": 3, "max_iter": 1},
    "series": {"n_estimators": 3, "max_iter": 1, "group": "shop", "time": "day"},
}


def table(n, seed):
    """It has work for every stage: a wild value, many levels, and columns missing together."""
    rng, shop, day = np.random.default_rng(seed), np.arange(n) % 20, np.arange(n) // 20
    x = np.sin(day / 2) + shop / 5 + rng.normal(0, 0.3, n)
    columns = {"x": x, "twin": x + rng.normal(0, 0.1, n), "y": np.abs(x - 2) + shop % 3}
    columns |= {"dose": np.exp(x + rng.normal(size=n)), "kind": rng.choice(list("abc"), n)}
    frame = pd.DataFrame(columns | {"town": [f"town {k // 2}" for k in shop]}).round(3)
    gaps = rng.random(frame.shape) < 0.2
    gaps[:, 1], gaps[:, 3] = gaps[:, 0], frame.dose < 1
    frame = frame.mask(gaps).assign(shop=[f"shop {k}" for k in shop], day=day)
    frame.loc[3, "y"] = 9999
    return frame


if __name__ == "__main__":
    folder, new, fills = Path(__file__).parent, table(60, 1), {}
    rows = dict(zip(new, cells(new), strict=True))
    for name, options in OPTIONS.items():
        imputer = make_imputer(random_state=0, device="cpu", n_jobs=1, **options)
        imputer.fit(table(400, 0)).save(folder / f"{name}.gpi")
        fills[name] = cells(imputer.transform(pd.DataFrame(rows)))
        print(name, [type(stage).__name__ for stage in imputer.stages_])
    (folder / "fills.json").write_text(json.dumps({"rows": rows, "fills": fills}) + "\n")
