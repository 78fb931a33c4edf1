"""Batched resampling against scikit-learn's `cross_val_score`, on the same resamples."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import sklearn
from sklearn import ensemble, tree
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score

import gpuimpute as gi
from bench import draw
from bench.context import Context, attempt

CASES = {
    "forest": ("10 x 10-fold of a 100-tree forest on vehicle", 10),
    "weighted forest": ("The same with sample weights", 10),
    "tree": ("1,000 bootstrap resamples of a tree on 100 rows of vehicle", 20),
}


def race(path: str, case: str, n_jobs: int, quick: bool) -> dict[str, Any]:
    """Time both, after a first small call that compiles our loops and starts their workers."""
    X = Context(Path(path)).table("vehicle")
    y = X.pop("Class").to_numpy(str)
    X = X.to_numpy(float)
    weights = None
    if case == "weighted forest":
        weights = np.random.default_rng(0).lognormal(0, 0.7, len(y))
    if case != "tree":
        ours, theirs = gi.RandomForestClassifier(100), ensemble.RandomForestClassifier(100)
        folds = RepeatedStratifiedKFold(n_splits=10, n_repeats=10, random_state=0)
        splits = list(folds.split(X, y))
    else:
        ours = gi.DecisionTreeClassifier(criterion="entropy")
        theirs = tree.DecisionTreeClassifier(criterion="entropy")
        rng = np.random.default_rng(0)
        sample = rng.choice(len(y), 100, replace=False)
        X, y = X[sample], y[sample]
        draws = rng.integers(100, size=(1000, 100))
        splits = [(drawn, np.setdiff1d(np.arange(100), drawn)) for drawn in draws]
    theirs.set_params(random_state=0)
    params = {}
    if weights is not None:
        sklearn.set_config(enable_metadata_routing=True)  # so that its score is weighted too
        theirs.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        params = {"sample_weight": weights}
    runners = {
        "ours": lambda cv: (
            gi.estimate_accuracy(
                ours,
                X,
                y,
                cv=cv,
                sample_weight=weights,
                device="cpu",
                n_jobs=n_jobs,
                random_state=0,
            ).scores
        ),
        "scikit-learn": lambda cv: cross_val_score(
            theirs, X, y, cv=cv, n_jobs=n_jobs, params=params
        ),
    }
    # CPU time is the steadier, but it would miss scikit-learn's worker processes.
    found, clock = {}, time.process_time if n_jobs == 1 else time.perf_counter
    for name, runner in runners.items():
        runner(splits[: 2 * n_jobs])
        seconds = []
        # The best of three for each side, where that takes seconds and not minutes.
        for _ in range(3 if case == "tree" else 1):
            started = clock()
            scores = runner(splits[: len(splits) // 20] if quick else splits)
            seconds.append(clock() - started)
        found[name] = {"seconds": min(seconds), "accuracy": 100 * float(scores.mean())}
    return found


def _measure(context: Context, case: str, threads: int) -> dict[str, Any]:
    context.log(f"{case}, {threads} threads")
    folder = context.path("vehicle").parent
    return context.call(
        "bench.resampling:race", path=folder, case=case, n_jobs=threads, quick=context.quick
    )


def run(context: Context) -> dict[str, Any]:
    return {
        "cases": [
            {"case": case, "threads": threads, **attempt(_measure, context, case, threads)}
            for case in CASES
            for threads in sorted({1, os.cpu_count() or 1})
        ]
    }


def render(result: dict[str, Any], folder: Path) -> str:
    rows = []
    for outcome in result["cases"]:
        title, target = CASES[outcome["case"]]
        cells = [draw.why(outcome), "", "", ""] if outcome["status"] != "ok" else _cells(outcome)
        rows.append([title, outcome["threads"], *cells[:3], f"{target}x", cells[3]])
    header = [
        "Job",
        "Threads",
        "Ours",
        "scikit-learn",
        "Speed-up",
        "Aim",
        "Accuracy, ours / theirs",
    ]
    return (
        "`estimate_accuracy` on the CPU against `cross_val_score`, with the same resamples and the "
        "same `n_jobs`, in one process. Compiling and starting workers are not timed. One thread "
        "is timed in CPU seconds.\n\n" + draw.table(header, rows)
    )


def _cells(outcome: dict[str, Any]) -> list[str]:
    ours, theirs = outcome["ours"], outcome["scikit-learn"]
    return [
        draw.seconds(ours["seconds"]),
        draw.seconds(theirs["seconds"]),
        f"{theirs['seconds'] / ours['seconds']:.1f}x",
        f"{ours['accuracy']:.1f}% / {theirs['accuracy']:.1f}%",
    ]
