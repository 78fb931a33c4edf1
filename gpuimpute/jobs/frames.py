"""A Dask DataFrame in, and a lazy one out."""

from __future__ import annotations

from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
from dask import delayed
from dask.dataframe.dispatch import concat
from dask.dataframe.utils import make_meta

from gpuimpute.errors import InputError
from gpuimpute.imputation.engines import make_engine
from gpuimpute.jobs.cluster import reissue, run_alone
from gpuimpute.jobs.streaming import take_rows
from gpuimpute.parameters import check_count
from gpuimpute.rules.written import read_rules
from gpuimpute.seeds import resolve_seed
from gpuimpute.table import as_table
from gpuimpute.table.sample import RareRows, Sample, choose_rows, find_rare_rows, merge_rare_rows

MERGE_WIDTH = 16


def impute_frame(X: Any, *, method: str = "auto", **options: Any) -> Any:
    """Fit now, on a worker, and return a frame whose partitions are filled when computed.

    The result equals that of `gpuimpute.impute` on the same rows in memory, however they are
    partitioned. The model is one key of the graph, so a worker fetches it once.
    """
    if not isinstance(X, dd.DataFrame):
        raise InputError(f"X is a Dask {type(X).__name__}; pass a Dask DataFrame")
    imputer = make_engine(method, **options)
    seed = resolve_seed(imputer.random_state)  # a task may run twice, and must agree with itself
    imputer.set_params(random_state=seed, rules=read_rules(imputer.rules) or None)
    meta = make_meta(X)
    declared = imputer.categorical
    categorical = [] if declared is None else as_table(meta).locate(declared, "categorical")

    # Optimising may merge partitions, so do it once, before their rows are numbered.
    X = X.optimize()
    parts = X.to_delayed(optimize_graph=False)
    starts = np.cumsum([0, *dask.compute(*map(delayed(len), parts))]).tolist()
    limit = imputer.max_fit_rows
    max_rows = starts[-1] if limit is None else check_count("max_fit_rows", limit)
    whole = starts[-1] <= max_rows or imputer.has_keys  # neighbours may be in any partition
    pieces, extra = parts, None
    if not whole:
        rows, extra = _choose(parts, starts, max_rows, seed, categorical)
        pieces = [
            delayed(take_rows)(part, start, rows[slice(*np.searchsorted(rows, [start, stop]))])
            for part, start, stop in zip(parts, starts, starts[1:], strict=False)
        ]
    fitted = delayed(run_alone)(_fit, imputer, delayed(concat)(pieces), extra).persist()
    added = reissue(delayed(_without_model)(fitted).compute())
    if added.shape[1]:
        added.index = meta.index  # cuDF has no set_axis
        meta = concat([meta, added], axis=1)

    if whole:
        filled = [delayed(_slice)(fitted, starts[k], starts[k + 1]) for k in range(len(parts))]
    else:
        filled = [delayed(_fill)(fitted, part) for part in parts]
    with dask.config.set({"dataframe.convert-string": False}):
        divisions = X.divisions if X.known_divisions else None
        return dd.from_delayed(filled, meta=meta, divisions=divisions, verify_meta=False)


def _choose(
    parts: list[Any], starts: list[int], max_rows: int, seed: int, categorical: list[int]
) -> Sample:
    covers = [delayed(_cover)(p, s, seed, categorical) for p, s in zip(parts, starts, strict=False)]
    while len(covers) > 1:
        groups = range(0, len(covers), MERGE_WIDTH)
        covers = [delayed(merge_rare_rows)(covers[k : k + MERGE_WIDTH]) for k in groups]
    return choose_rows(covers[0].compute(), starts[-1], max_rows, seed)


def _cover(part: Any, start: int, seed: int, categorical: list[int]) -> list[RareRows]:
    return find_rare_rows(as_table(part), start, seed, categorical)


def _fit(imputer: Any, table: Any, extra: np.ndarray | None) -> tuple[Any, Any]:
    """Return the filled table if it is the whole input, else the model; and any added columns."""
    if extra is None:
        kept = filled = imputer.fit_fill(table, keep_model=False).table
    else:
        kept = imputer.fit_sample(table, extra)
        filled = imputer.fill(table.iloc[:1]).table
    return kept, filled.iloc[:0, table.shape[1] :]


def _without_model(fitted: Any) -> tuple[Any, list[Warning]]:
    (_, added), warned = fitted
    return added, warned


def _slice(fitted: Any, start: int, stop: int) -> Any:
    (filled, _), _ = fitted
    return filled.iloc[start:stop]


def _fill(fitted: Any, part: Any) -> Any:
    (imputer, _), _ = fitted
    filled = reissue(run_alone(imputer.fill, part))
    filled.warn()
    return filled.table
