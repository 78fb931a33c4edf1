"""How `estimators.pkl.gz` was made, by release 0.1.0 with pandas 2. It is never made again."""

import gzip
import pickle
from pathlib import Path

from sklearn.pipeline import make_pipeline

import gpuimpute as gi
from tests.table.tables import PORTABLE, cells, make_frame

KINDS = {name: PORTABLE[name] for name in ("float64", "text", "offset", "zero or one")}


def answers(estimator, rows):
    if hasattr(estimator, "predict"):
        return estimator.predict(rows).tolist()
    return cells(estimator.transform(rows))


if __name__ == "__main__":
    X, rows = make_frame(KINDS, 200), make_frame(KINDS, 20, 0.35, seed=1)
    y = (X["float64"].fillna(0) > X["float64"].median()).astype(int)
    small = {"n_estimators": 3, "random_state": 0}
    estimators = [
        gi.RoughImputer(add_indicator=True),
        gi.ColumnwiseImputer(**small),
        gi.ProximityImputer(supervised=True, **small),
        make_pipeline(gi.AutoImputer(**small), gi.RandomForestClassifier(**small)),
        gi.RandomForestRegressor(**small),
        gi.DecisionTreeClassifier(prune=True, random_state=0),
        gi.NaiveBayes(),
    ]
    stored = {
        "fitted": [(one.fit(X, y), answers(one, rows)) for one in estimators],
        "unfitted": gi.AutoImputer(**small),
        "results": [
            gi.pool([1.0, 2.0, 3.0], [1.0, 1.0, 1.0]),
            gi.RoughImputer().fit_fill(rows),
            gi.compare_imputers({"rough": gi.RoughImputer()}, X, n_repeats=2, random_state=0),
            gi.estimate_accuracy(gi.NaiveBayes(), X, y, n_splits=2, random_state=0),
            gi.select_model({"bayes": gi.NaiveBayes()}, X, y, n_splits=2, random_state=0),
        ],
    }
    path = Path(__file__).with_name("estimators.pkl.gz")
    path.write_bytes(gzip.compress(pickle.dumps(stored), mtime=0))
