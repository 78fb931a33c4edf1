"""The built-in booster beside LightGBM, with the same rows, trees, leaves and learning rate."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import cases, draw
from bench.context import Context, need
from bench.host import fastest

TABLES = ("concrete", "vehicle", "credit", "spam", "satellite", "diamonds", "letter")
N_LEAVES, LEAF_ROWS, PENALTY = 24, 8, 30.0
# The number of trees and the learning rate: LightGBM's defaults, and what our default often grows.
SCHEDULES = ((100, 0.1), (40, 0.22))
N_TARGETS = 6  # of a table's numeric columns, evenly spaced


def ours(
    train: np.ndarray, test: np.ndarray, targets: np.ndarray, n_trees: int, rate: float
) -> np.ndarray:
    """Predict each target column of `test` from the others. Values are in [0, 1]."""
    from gpuimpute.backend import get_backend
    from gpuimpute.imputation.stages.boosting import TREES_A_ROUND
    from gpuimpute.models.binning import EVEN_BINS, fit_binning
    from gpuimpute.models.boosting import (
        BOOST_EDGES,
        BinnedTable,
        Booster,
        BoostingSettings,
        Examples,
    )

    backend, (n_rows, p), outputs = get_backend("cpu", n_jobs=1), train.shape, np.arange(N_TARGETS)
    binning = fit_binning(backend, train, np.zeros(p, int), EVEN_BINS, most_edges=BOOST_EDGES)
    last_bins, no_column = np.isfinite(binning.edges).sum(axis=1), np.zeros(p, bool)
    table = BinnedTable(binning(backend, train), last_bins, no_column, no_column)
    means = train[:, targets].mean(axis=0)
    examples = Examples(
        np.tile(np.arange(n_rows, dtype=np.int32), N_TARGETS),
        targets=train[:, targets].T.ravel(),
        scores=means.repeat(n_rows),
        offsets=np.arange(N_TARGETS + 1) * n_rows,
        lows=np.zeros(N_TARGETS),
        highs=np.ones(N_TARGETS),
    )
    candidates = np.array([np.delete(np.arange(p), target) for target in targets])
    settings = BoostingSettings(TREES_A_ROUND, N_LEAVES, LEAF_ROWS, rate, PENALTY, n_rows)
    booster = Booster(backend, table, examples, candidates, outputs.astype(np.uint32), settings)

    bins, rows = binning(backend, test), np.tile(np.arange(len(test), dtype=np.int32), N_TARGETS)
    predictions, offsets = means.repeat(len(test)), np.arange(N_TARGETS + 1) * len(test)
    for number in range(n_trees // TREES_A_ROUND):
        forest = booster.grow(outputs, number)
        predictions += TREES_A_ROUND * backend.predict(forest, bins, rows, offsets, 1)[:, 0]
    return predictions.reshape(N_TARGETS, -1).T


def lightgbm(
    train: np.ndarray, test: np.ndarray, targets: np.ndarray, n_trees: int, rate: float
) -> np.ndarray:
    library, predictions = need("lightgbm"), []
    settings = {"num_leaves": N_LEAVES, "min_data_in_leaf": LEAF_ROWS, "learning_rate": rate}
    settings |= {"lambda_l2": PENALTY, "num_threads": 1, "verbose": -1, "force_row_wise": True}
    for target in targets:
        examples = library.Dataset(np.delete(train, target, axis=1), train[:, target])
        model = library.train(settings, examples, n_trees)
        predictions.append(model.predict(np.delete(test, target, axis=1), num_threads=1))
    return np.column_stack(predictions)


def measure(table: str, data: str, quick: bool) -> dict[str, Any]:
    frame, _ = cases.Case(table).load(Context(Path(data), quick))
    numbers = np.flatnonzero(frame.dtypes == "float64")
    targets = numbers[np.linspace(0, len(numbers) - 1, N_TARGETS).astype(int)]
    values = cases.to_codes(frame)
    values = np.ascontiguousarray((values - values.min(axis=0)) / np.ptp(values, axis=0))
    is_test = np.random.default_rng(0).random(len(values)) < 1 / 3
    train, test = values[~is_test], values[is_test]

    def score(booster: Callable[..., np.ndarray], n_trees: int, rate: float) -> dict[str, Any]:
        predict = partial(booster, train, test, targets, n_trees, rate)
        errors = ((predict() - test[:, targets]) ** 2).mean(axis=0)
        return {"seconds": fastest(predict, 3), "errors": errors}

    pairs = [[score(booster, *schedule) for booster in (ours, lightgbm)] for schedule in SCHEDULES]
    return {"shape": train.shape, "pairs": pairs}


def run(context: Context) -> dict[str, Any]:
    where = {"data": context.data, "quick": context.quick}
    return {
        table: context.call("bench.boosting:measure", threads=1, table=table, **where)
        for table in (TABLES[:2] if context.quick else TABLES)
    }


def render(result: dict[str, Any], folder: Path) -> str:
    rows, all_ratios = [], []
    for table, outcome in result.items():
        if outcome["status"] != "ok":
            rows.append([table, draw.why(outcome), *[""] * 2 * len(SCHEDULES)])
            continue
        ratios = []
        for own, theirs in outcome["pairs"]:
            ratios.append(own["seconds"] / theirs["seconds"])
            ratios.append(cases.geometric_mean(list(np.divide(own["errors"], theirs["errors"]))))
        all_ratios.append(ratios)
        rows.append([table, "{:,} x {}".format(*outcome["shape"]), *(f"{x:.2f}" for x in ratios)])
    if all_ratios:
        means = (cases.geometric_mean(list(column)) for column in zip(*all_ratios, strict=True))
        rows.append(["Geometric mean", "", *(f"**{mean:.3f}**" for mean in means)])
    header = ["Table", "Fitted on"]
    for n_trees, rate in SCHEDULES:
        header += [f"{n_trees} trees at {rate}: time", "Error"]
    return draw.table(header, rows)
