"""A Dask DataFrame in, and a lazy one out."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
from dask import delayed
from dask.dataframe.dispatch import concat
from dask.dataframe.utils import make_meta

from gpuimpute.errors import InputError
from gpuimpute.imputation.engines import make_engine
from gpuimpute.imputation.sampling import FitSample
from gpuimpute.imputation.series.shared import TimeTotals
from gpuimpute.jobs.cluster import refuse_other_releases, reissue, run_alone
from gpuimpute.jobs.series import group_hashes, piece_bounds, sample_scanned, scan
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
    refuse_other_releases()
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
    whole = starts[-1] <= max_rows
    pieces, sample = parts, None
    if not whole:
        if imputer.has_keys:
            sample = _choose_series(imputer, parts, starts)
        else:
            sample = FitSample(*_choose(parts, starts, max_rows, seed, categorical))
        rows = sample.rows
        pieces = [
            delayed(take_rows)(part, start, rows[slice(*np.searchsorted(rows, [start, stop]))])
            for part, start, stop in zip(parts, starts, starts[1:], strict=False)
        ]
    fitted = delayed(run_alone)(_fit, imputer, delayed(concat)(pieces), sample).persist()
    added = reissue(delayed(_without_model)(fitted).compute())
    if added.shape[1]:
        added.index = meta.index  # cuDF has no set_axis
        meta = concat([meta, added], axis=1)

    if whole:
        filled = [delayed(_slice)(fitted, starts[k], starts[k + 1]) for k in range(len(parts))]
    elif imputer.has_keys:
        filled = _fill_series(fitted, parts, starts)
    else:
        filled = [delayed(_fill)(fitted, part) for part in parts]
    with dask.config.set({"dataframe.convert-string": False}):
        divisions = X.divisions if X.known_divisions else None
        return dd.from_delayed(filled, meta=meta, divisions=divisions, verify_meta=False)


def _choose(
    parts: list[Any], starts: list[int], max_rows: int, seed: int, categorical: list[int]
) -> Sample:
    covers = [delayed(_cover)(p, s, seed, categorical) for p, s in zip(parts, starts, strict=False)]
    return choose_rows(_merged(merge_rare_rows, covers).compute(), starts[-1], max_rows, seed)


def _choose_series(imputer: Any, parts: list[Any], starts: list[int]) -> FitSample:
    first = parts[int(np.flatnonzero(np.diff(starts))[0])]
    columns = delayed(_key_columns)(imputer, first).compute()
    scans = (delayed(scan)(imputer, p, columns, s) for p, s in zip(parts, starts, strict=False))
    return sample_scanned(imputer, columns, dask.compute(*scans))


def _key_columns(imputer: Any, part: Any) -> Any:
    return imputer._roles.key_columns(as_table(part))


def _fill_series(fitted: Any, parts: list[Any], starts: list[int]) -> list[Any]:
    """Move each bound between partitions to where a group ends, fill, and move the bounds back."""
    model = fitted[0][0]
    is_apart, compares_groups = dask.compute(model.fills_groups_apart, model.compares_groups)
    bounds = [0, starts[-1]]
    if is_apart:
        bounds = piece_bounds(
            dask.compute(*(delayed(group_hashes)(model, p) for p in parts)), starts
        )
    pieces, totals = _divided_at(parts, starts, bounds), None
    if len(pieces) > 1 and compares_groups:
        own = [delayed(run_alone)(model.time_totals, piece)[0] for piece in pieces]
        totals = _merged(TimeTotals.merge, own)
    return _divided_at([delayed(_fill)(fitted, p, totals) for p in pieces], bounds, starts)


def _divided_at(parts: list[Any], bounds: list[int], new_bounds: list[int]) -> list[Any]:
    """The same rows, in parts that start and stop at `new_bounds`."""
    divided = []
    for start, stop in pairwise(new_bounds):
        first = min(bisect_right(bounds, start), len(parts)) - 1
        last = max(bisect_left(bounds, stop), first + 1)
        slices = [
            delayed(_rows)(parts[k], max(start - bounds[k], 0), stop - bounds[k])
            for k in range(first, last)
        ]
        divided.append(delayed(concat)(slices))
    return divided


def _rows(part: Any, start: int, stop: int) -> Any:
    return part.iloc[start:stop]


def _merged(merge: Callable[[list[Any]], Any], items: list[Any]) -> Any:
    """Merge lazy items in a tree, so that no task holds many of them."""
    while len(items) > 1:
        groups = range(0, len(items), MERGE_WIDTH)
        items = [delayed(merge)(items[k : k + MERGE_WIDTH]) for k in groups]
    return items[0]


def _cover(part: Any, start: int, seed: int, categorical: list[int]) -> list[RareRows]:
    return find_rare_rows(as_table(part), start, seed, categorical)


def _fit(imputer: Any, table: Any, sample: FitSample | None) -> tuple[Any, Any]:
    """Return the filled table if it is the whole input, else the model; and any added columns."""
    if sample is None:
        kept = filled = imputer.fit_fill(table, keep_model=False).table
    else:
        kept = imputer.fit_sample(table, sample.extra, sample.has_all_groups)
        filled = imputer.fill(table.iloc[:1]).table
    return kept, filled.iloc[:0, table.shape[1] :]


def _without_model(fitted: Any) -> tuple[Any, list[Warning]]:
    (_, added), warned = fitted
    return added, warned


def _slice(fitted: Any, start: int, stop: int) -> Any:
    (filled, _), _ = fitted
    return filled.iloc[start:stop]


def _fill(fitted: Any, part: Any, totals: TimeTotals | None = None) -> Any:
    (imputer, _), _ = fitted
    filled = reissue(run_alone(imputer.fill, part, totals))
    filled.warn()
    return filled.table
