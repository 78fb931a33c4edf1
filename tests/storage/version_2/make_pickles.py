"""How `objects.pkl.xz` and `censored.gpi` were made, by the second release. They stay as they are.

Each object is pickled on its own, so that one which fails to open does not hide the others.
That release could not pickle an explanation.
"""

import lzma
import pickle
import warnings
from pathlib import Path

import gpuimpute as gi
from tests.storage.version_2.make import RULES, table
from tests.table.tables import cells

SMALL = {"n_estimators": 2, "max_iter": 1, "random_state": 0}
KEYS = {"group": "shop", "time": "day"}
CENSORED = RULES | {"x": {"above": 3.5}, "twin": {"below": "x + 1", "predictors": ["x", "y"]}}


def imputers():
    return {
        "rough": gi.RoughImputer(add_indicator=True, random_state=0),
        "rough series": gi.RoughImputer(random_state=0, **KEYS),
        "columnwise with rules": gi.ColumnwiseImputer(rules=RULES, **SMALL),
        "proximity with groups": gi.ProximityImputer(group="shop", target="kind", **SMALL),
        "auto series with rules": gi.AutoImputer(rules=RULES, **KEYS, **SMALL),
        "auto censored": gi.AutoImputer(rules=CENSORED, look_ahead=False, time="day", **SMALL),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", gi.GpuImputeWarning)
    folder, X, new = Path(__file__).parent, table(140, 0), table(40, 1)
    fitted = {name: imputer.fit(X) for name, imputer in imputers().items()}
    fitted["auto censored"].save(folder / "censored.gpi")
    draws = gi.multiple_impute(X[:60], 2, rules=RULES, group="shop", **SMALL)
    stored = {
        "rows": dict(zip(new, cells(new), strict=True)),
        "imputers": {
            name: (pickle.dumps(imputer), cells(imputer.transform(new)))
            for name, imputer in fitted.items()
        },
        "unfitted": pickle.dumps(gi.AutoImputer(rules=RULES, **SMALL)),
        "draws": (pickle.dumps(draws), cells(draws.to_long())),
        "inspection": (pickle.dumps(gi.inspect(X)), gi.inspect(X).to_toml()),
    }
    (folder / "objects.pkl.xz").write_bytes(lzma.compress(pickle.dumps(stored)))
