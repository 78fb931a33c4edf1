"""The cases of the GPU suite. Each runs in a process of its own, after a small warm-up."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import RepeatedStratifiedKFold

import gpuimpute as gi
from bench import synthetic
from bench.context import Skipped
from gpuimpute.backend import get_backend, record_stages
from gpuimpute.models.binning import fit_binning
from gpuimpute.models.cuml import cuml_available
from gpuimpute.models.forest import class_codes, make_batch

RATE = 0.2
WARM_UP_ROWS = 3_000


def measure(device: str, job: Callable[[], Any]) -> tuple[Any, dict[str, Any]]:
    """Return a job's result, and its time, time by stage and peak of GPU memory."""
    backend, done, used = get_backend(device), threading.Event(), [0]

    def look() -> None:
        if backend.name == "cuda":
            free, total = backend.xp.cuda.Device().mem_info
            used.append(total - free)

    def watch() -> None:
        while not done.wait(0.02):
            look()

    # Asking the driver counts every allocator: CuPy's pool, cuML's, and the context itself.
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    with record_stages() as stages:
        start = time.perf_counter()
        result = job()
        backend.synchronize()
        seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    look()
    return result, {"seconds": seconds, "stages": dict(stages), "device_bytes": max(used)}


def _error(filled: np.ndarray, gappy: np.ndarray, truth: np.ndarray) -> float:
    """Mean squared error in the gaps, in units of each column's variance."""
    head = slice(100_000)
    squares = np.square(filled[head] - truth[head]) / truth[head].var(axis=0)
    return float(squares[np.isnan(gappy[head])].mean())


def _need_cuml() -> Any:
    if not cuml_available():
        raise Skipped("cuML is not installed")
    return import_module("cuml.ensemble")


def _spam(path: str, step: int) -> tuple[np.ndarray, np.ndarray]:
    frame = pd.read_csv(Path(path)).iloc[::step]
    labels = pd.factorize(frame.iloc[:, -1])[0].astype(np.int32)
    return frame.iloc[:, :-1].to_numpy(np.float64), labels


def _impute(gappy: np.ndarray, truth: np.ndarray, device: str, **options: Any) -> dict[str, Any]:
    def job(rows: np.ndarray) -> np.ndarray:
        return gi.impute(rows, device=device, random_state=0, **options)

    job(gappy[:WARM_UP_ROWS])
    filled, measured = measure(device, lambda: job(gappy))
    return {**measured, "error": _error(filled, gappy, truth)}


def impute_synthetic(n_rows: int, n_columns: int, device: str, **options: Any) -> dict[str, Any]:
    if options.get("forest") == "cuml":
        _need_cuml()
    gappy = synthetic.with_gaps(n_rows, n_columns, RATE)
    truth = synthetic.complete(n_rows, n_columns)
    return _impute(gappy, truth, device, **options)


def impute_spam(path: str, step: int, n_columns: int, **options: Any) -> dict[str, Any]:
    truth = _spam(path, step)[0][:, -n_columns:]
    hidden = np.random.default_rng(0).random(truth.shape) < RATE
    return _impute(np.where(hidden, np.nan, truth), truth, "cuda", **options)


def cross_validate(
    path: str, step: int, n_trees: int, n_repeats: int, model: str
) -> dict[str, Any]:
    """Ten-fold cross-validation on spam: one batch of ours, or a loop of cuML fits."""
    X, y = _spam(path, step)

    def ours(repeats: int) -> float:
        forest = gi.RandomForestClassifier(n_trees)
        options = {"n_repeats": repeats, "device": "cuda", "random_state": 0}
        return gi.estimate_accuracy(forest, X, y, **options).score

    def loop(repeats: int) -> float:
        ensemble, xp = _need_cuml(), get_backend("cuda").xp
        features, labels, n_right = xp.asarray(X, np.float32), xp.asarray(y), 0
        folds = RepeatedStratifiedKFold(n_splits=10, n_repeats=repeats, random_state=0)
        for train, test in folds.split(X, y):
            forest = ensemble.RandomForestClassifier(n_estimators=n_trees, random_state=0)
            forest.fit(features[train], labels[train])
            n_right += int((forest.predict(features[test]) == labels[test]).sum())
        return n_right / (repeats * len(y))

    job = loop if model == "cuml" else ours
    job(1)
    accuracy, measured = measure("cuda", lambda: job(n_repeats))
    return {**measured, "accuracy": accuracy}


def dense_cuml(n_rows: int, n_columns: int, n_trees: int) -> dict[str, Any]:
    """The plain way to one unsupervised pass: a cuML forest and an n x n matrix in CuPy."""
    ensemble, xp = _need_cuml(), get_backend("cuda").xp
    gappy = synthetic.with_gaps(n_rows, n_columns, RATE)

    def job(host: np.ndarray) -> np.ndarray:
        values, n = xp.asarray(host, np.float32), len(host)
        observed = ~xp.isnan(values)
        rough = xp.where(observed, values, xp.nanmedian(values, axis=0))
        draws = xp.asarray(np.random.default_rng(0).integers(n, size=host.shape))
        both = xp.concatenate([rough, xp.take_along_axis(rough, draws, axis=0)])
        forest = ensemble.RandomForestClassifier(n_estimators=n_trees, random_state=0)
        forest.fit(both, (xp.arange(2 * n) >= n).astype(np.int32))
        proximity = xp.zeros((n, n), np.float32)
        for leaves in forest.as_nvforest().apply(rough).T:
            proximity += leaves[:, None] == leaves
        weights = proximity @ observed.astype(np.float32)
        means = proximity @ (rough * observed) / weights
        return xp.where(observed | (weights == 0), rough, means).get()

    job(gappy[:WARM_UP_ROWS])
    filled, measured = measure("cuda", lambda: job(gappy))
    return {**measured, "error": _error(filled, gappy, synthetic.complete(n_rows, n_columns))}


def bandwidth(n_rows: int, n_columns: int, n_trees: int) -> dict[str, Any]:
    """Time each primitive of a pass, with the fewest bytes that it can move."""
    backend, timings = get_backend("cuda"), {}

    def timed(name: str, n_bytes: Callable[[Any], float], job: Callable[[], Any]) -> Any:
        job()
        result, measured = measure("cuda", job)
        timings[name] = {"seconds": measured["seconds"], "bytes": n_bytes(result)}
        return result

    values = backend.to_device(synthetic.with_gaps(n_rows, n_columns, RATE))
    gaps, n_levels = backend.xp.isnan(values), np.zeros(n_columns, np.int32)
    binning, n_copies = fit_binning(backend, values, n_levels), 100
    copy = backend.xp.empty_like(values)
    copy_all = lambda: [backend.xp.copyto(copy, values) for _ in range(n_copies)]  # noqa: E731
    timed("copy", lambda _: 2 * n_copies * values.nbytes, copy_all)
    bins = timed(
        "bin_values", lambda out: values.nbytes + out.nbytes, lambda: binning(backend, values)
    )

    labels = class_codes(backend, (backend.xp.nansum(values[:, :4], axis=1) > 1).astype(np.float64))
    settings = {"n_levels": n_levels, "targets": labels, "n_classes": 2, "seeds": [0], "bag": 1.0}
    settings |= {"n_trees": n_trees, "max_features": math.isqrt(n_columns), "min_leaf": 3}

    def moved_in_growing(forest: Any) -> float:
        # Each level reads and writes a 16-byte sample; a balanced tree has the fewest levels.
        return 32 * n_trees * n_rows * math.log2(len(forest.nodes) / n_trees)

    for splitter in ("best", "random"):
        batch = make_batch(backend, splitter=splitter, content="nothing", **settings)
        forest = timed(f"grow, {splitter}", moved_in_growing, lambda b=batch: backend.grow(bins, b))
    leaves = timed(
        "apply",
        lambda out: n_trees * bins.nbytes + forest.nodes.nbytes + out.nbytes,
        lambda: backend.apply(forest, bins),
    )
    index = timed(
        "index_leaves",
        lambda out: leaves.nbytes + out.starts.nbytes + out.members.nbytes,
        lambda: backend.index_leaves(leaves, forest.offsets, 64),
    )
    n_mates, k = int(((index.starts[1:] - index.starts[:-1]) ** 2).sum()), 20
    cells = values, backend.to_device(n_levels), gaps
    timed(
        "fill_nearest",
        lambda out: 5 * leaves.nbytes + 4 * n_mates + 8 * k * int(gaps.sum()) + out.nbytes,
        lambda: backend.fill_nearest(leaves, index, k, True, *cells),
    )
    return {"primitives": timings}
