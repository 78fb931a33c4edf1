"""Compare any imputers on one table, by hiding cells whose values are known."""

import logging
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.utils import get_tags

from gpuimpute.backend import get_backend
from gpuimpute.display import html_summary
from gpuimpute.errors import GpuImputeWarning, InputError
from gpuimpute.imputation.scoring.masks import MECHANISMS, draw_mask
from gpuimpute.parameters import checking_options
from gpuimpute.table import Column, Schema, as_table, encode, infer_schema
from gpuimpute.tags import stored

# An imputer that takes only numbers sees this many of a column's commonest levels.
MAX_ONE_HOT = 50


@stored("comparison")
@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare_imputers`.

    Attributes
    ----------
    summary : DataFrame
        A row an imputer, best first. ``relative_error`` is the mean over columns of its error
        over the rough fix's. ``behind_best`` is the difference from the first row, and
        ``stderr`` the paired standard error of that over the repeats. ``seconds`` is the median
        time of a repeat. ``n_unfilled`` hidden cells were left empty, and scored as the rough fix.
    by_column : DataFrame
        A row a column: its ``metric``, ``baseline_error`` and each imputer's mean error, in the
        column's own units. Times are in seconds.
    scores : DataFrame
        A row for each imputer, repeat and column.
    mechanism : str
    rate : float
    """

    summary: pd.DataFrame
    by_column: pd.DataFrame
    scores: pd.DataFrame
    mechanism: str
    rate: float

    @property
    def best(self) -> Any:
        """The name of the imputer with the least relative error."""
        return self.summary.index[0]

    def _title(self) -> str:
        how = f"hiding {100 * self.rate:g}% of the observed cells ({self.mechanism.upper()})"
        if self.mechanism == "patterns":
            how = f"giving {100 * self.rate:g}% of the rows one of the table's patterns"
        n_repeats = self.scores["repeat"].nunique()
        repeats = "One repeat," if n_repeats == 1 else f"{n_repeats} repeats, each"
        return f"{repeats} {how}. The rough fix has relative error 1."

    def __repr__(self) -> str:
        return f"{self._title()}\n{self.summary.to_string(float_format='{:.3f}'.format)}"

    def _repr_html_(self) -> str:
        return html_summary(self._title(), self.summary)


@checking_options
def compare_imputers(
    imputers: Mapping[Any, Any],
    X: Any,
    *,
    mechanism: str = "mcar",
    rate: float = 0.1,
    n_repeats: int = 5,
    columns: Any = None,
    categorical: Any = None,
    device: str | None = None,
    random_state: Any = None,
    n_jobs: int | None = None,
) -> Comparison:
    """Hide the same observed cells from each imputer, and score its fills of them.

    Parameters
    ----------
    imputers : dict of name to imputer
        Ours, and plain functions from a table to the filled table, get a pandas frame. Any other
        transformer gets numbers: times as counts, and categories one-hot.
    X : table of shape (n, p)
        In any supported container. It may have gaps of its own.
    mechanism : {"mcar", "mar", "mnar", "patterns"}
        Hide cells completely at random, depending on a visible value in another column, or
        depending on the value itself (large numbers go missing more often). "patterns" copies the
        gaps of the table's own incomplete rows, and scores the columns that have gaps.
    rate : float
        The share of each column's observed cells that a repeat hides; with "patterns", the share
        of the rows that take a pattern.
    n_repeats : int
    columns : names or positions, optional
        Where to hide cells. The default is everywhere.
    categorical : names or positions, optional
        As for the imputers. It decides how a column is scored.
    device, n_jobs : optional
        If given, set on every imputer that has the parameter.
    random_state : int or Generator, optional
        Seeds the masks, and each imputer whose own ``random_state`` is None.

    Examples
    --------
    >>> import gpuimpute as gi
    >>> X = [[x + 0.5, 2.0 * x] for x in range(100)]
    >>> gi.compare_imputers({"rough": gi.RoughImputer(), "auto": gi.AutoImputer()}, X).best
    'auto'
    """
    _check_settings(imputers, mechanism, rate, n_repeats)
    table = as_table(X)
    declared = None if categorical is None else table.locate(categorical, "categorical")
    chosen = None if columns is None else table.locate(columns, "columns")
    schema = infer_schema(table, categorical=declared, keep=chosen or ())
    truth = encode(table, schema, get_backend("cpu"))
    scored = _columns_to_score(truth, schema, chosen, mechanism)

    rng = np.random.default_rng(random_state)
    records = []
    for repeat in range(n_repeats):
        hidden = draw_mask(truth, schema.n_levels, scored, mechanism, rate, rng)
        visible = np.where(hidden, np.nan, truth)
        settings = {"device": device, "n_jobs": n_jobs}
        seed = int(rng.integers(2**31))
        for name, imputer in imputers.items():
            logging.getLogger("gpuimpute").info("Repeat %d of %d: %s", repeat + 1, n_repeats, name)
            filled, seconds = _run(name, _configure(imputer, seed, settings), visible, schema)
            for j in scored:
                column, rows = schema.modelled[j], hidden[:, j]
                score = _score(column, truth[rows, j], filled[rows, j], visible[:, j])
                records.append({"imputer": name, "repeat": repeat, **score, "seconds": seconds})
    return _summarise(pd.DataFrame(records), list(imputers), mechanism, rate)


def _check_settings(imputers: Any, mechanism: Any, rate: Any, n_repeats: Any) -> None:
    if not isinstance(imputers, Mapping) or not imputers:
        raise InputError('imputers must be a dict such as {"auto": AutoImputer()}')
    for name, imputer in imputers.items():
        if isinstance(imputer, type) or not (
            hasattr(imputer, "fit_transform") or callable(imputer)
        ):
            raise InputError(f"imputers[{name!r}] must be a transformer instance or a function")
    if mechanism not in MECHANISMS:
        raise InputError(f"mechanism={mechanism!r} is not one of {', '.join(MECHANISMS)}")
    if not isinstance(rate, Real) or not 0 < float(rate) < 1:
        raise InputError(f"rate={rate!r} must be a share between 0 and 1, such as 0.1")
    if not isinstance(n_repeats, Integral) or int(n_repeats) < 1:
        raise InputError(f"n_repeats={n_repeats!r} must be a whole number, at least 1")


def _columns_to_score(
    truth: np.ndarray, schema: Schema, chosen: list[int] | None, mechanism: str
) -> list[int]:
    varied = np.array([column.low < column.high for column in schema.modelled])
    wanted = schema.columns if chosen is None else [schema.columns[j] for j in chosen]
    positions = {column.position for column in wanted}
    scored = [j for j, c in enumerate(schema.modelled) if c.position in positions and varied[j]]
    if not scored:
        raise InputError("no column to score has two different values; choose other columns")
    if mechanism == "patterns" and not (
        scored := [j for j in scored if np.isnan(truth[:, j]).any()]
    ):
        raise InputError("mechanism='patterns' needs a table with gaps of its own; use 'mcar'")
    if mechanism == "mar" and truth.shape[1] < 2:
        raise InputError("mechanism='mar' needs a second column to depend on; use 'mcar'")
    if left := [f"{c.name!r} ({c.reason or 'constant'})" for c in wanted if c.low == c.high]:
        warnings.warn(f"Not scored: {', '.join(left)}", GpuImputeWarning, stacklevel=4)
    return scored


def _configure(imputer: Any, seed: int, settings: dict[str, Any]) -> Any:
    if not hasattr(imputer, "fit_transform"):
        return imputer
    imputer = clone(imputer, safe=False)
    if isinstance(imputer, BaseEstimator):
        for key, value in imputer.get_params().items():
            parameter = key.rsplit("__", 1)[-1]
            if parameter == "random_state" and value is None:
                imputer.set_params(**{key: seed})
            elif settings.get(parameter) is not None:
                imputer.set_params(**{key: settings[parameter]})
    return imputer


def _run(name: Any, imputer: Any, visible: np.ndarray, schema: Schema) -> tuple[np.ndarray, float]:
    """The encoded fills of one imputer, (n, p), and the seconds that it took."""
    takes_frames = not hasattr(imputer, "fit_transform") or (
        isinstance(imputer, BaseEstimator) and get_tags(imputer).input_tags.string
    )
    given = _to_frame(visible, schema) if takes_frames else _to_numbers(visible, schema)
    n_rows, width = given.shape
    start = time.perf_counter()
    with warnings.catch_warnings():
        # The columns that are not scored were named once already.
        warnings.filterwarnings(
            "ignore", "Left empty|These may spoil|Neighbouring rows", GpuImputeWarning
        )
        result = as_table(getattr(imputer, "fit_transform", imputer)(given))
    seconds = time.perf_counter() - start
    if result.n_rows != n_rows or result.n_columns < width:
        raise InputError(
            f"imputer {name!r} was given {n_rows} x {width} cells and returned {result.n_rows} x "
            f"{result.n_columns}; it must keep every row and column"
        )
    result = result.select(range(width))
    if takes_frames:
        filled = encode(result, schema, get_backend("cpu"))
    else:
        filled = _from_numbers(np.asarray(result.native, dtype=np.float64), schema)
    seen = ~np.isnan(visible) & (schema.n_levels <= MAX_ONE_HOT)
    # Loose enough for an imputer that computes in float32.
    if not np.allclose(filled[seen], visible[seen], rtol=0, atol=0.01):
        raise InputError(
            f"imputer {name!r} changed or reordered observed cells, as a scaler does; pass a "
            "function that returns the table in its own units and order"
        )
    return filled, seconds


def _to_frame(visible: np.ndarray, schema: Schema) -> pd.DataFrame:
    """Skipped columns stay, emptied, so that names and positions mean what they did."""
    columns: list[Any] = [np.full(len(visible), np.nan) for _ in schema.columns]
    for encoded, column in zip(visible.T, schema.modelled, strict=True):
        gaps = np.isnan(encoded)
        if column.levels:
            codes = np.where(gaps, -1, encoded).astype(np.int64)
            values = pd.Categorical.from_codes(codes, column.levels)
        elif column.kind == "integer" and max(-column.minimum, column.maximum) > 2**53:
            values = pd.arrays.IntegerArray(column.decode(np.nan_to_num(encoded)), gaps)
        elif column.kind == "time":
            values = (pd.Timestamp(0) + pd.TimedeltaIndex(column.decode(encoded))).time
        elif column.zone:
            values = pd.to_datetime(column.decode(encoded), utc=True).tz_convert(column.zone)
        else:
            values = column.decode(encoded)
        columns[column.position] = values
    frame = pd.DataFrame(dict(enumerate(columns)))
    return frame.set_axis([column.name for column in schema.columns], axis=1)


def _origin(column: Column) -> float:
    """Floats keep their own values. Times and huge integers count from the offset, to be exact."""
    return 0.0 if column.step or abs(column.offset) > 2**53 else float(column.offset)


def _to_numbers(visible: np.ndarray, schema: Schema) -> np.ndarray:
    blocks = []
    for encoded, column in zip(visible.T[:, :, None], schema.modelled, strict=True):
        if column.levels:
            one_hot = encoded == np.arange(min(len(column.levels), MAX_ONE_HOT))
            blocks.append(np.where(np.isnan(encoded), np.nan, one_hot))
        else:
            blocks.append(encoded / column.factor + _origin(column))
    return np.hstack(blocks)


def _from_numbers(numbers: np.ndarray, schema: Schema) -> np.ndarray:
    widths = np.clip(schema.n_levels, 1, MAX_ONE_HOT)
    blocks = np.split(numbers, np.cumsum(widths)[:-1], axis=1)
    columns = [
        np.where(np.isnan(block).any(axis=1), np.nan, block.argmax(axis=1))
        if column.levels
        else (block[:, 0] - _origin(column)) * column.factor
        for block, column in zip(blocks, schema.modelled, strict=True)
    ]
    return np.column_stack(columns)


def _score(
    column: Column, truth: np.ndarray, fills: np.ndarray, visible: np.ndarray
) -> dict[str, Any]:
    def error(guess: Any) -> float:
        if column.levels:
            return float(np.mean(guess != truth))
        return float(column.own_units(np.sqrt(np.mean((guess - truth) ** 2))))

    observed = visible[~np.isnan(visible)]
    rough = np.bincount(observed.astype(np.intp)).argmax() if column.levels else np.median(observed)
    unfilled = np.isnan(fills)
    return {
        "column": column.name,
        "position": column.position,
        "metric": "share wrong" if column.levels else "rmse",
        "error": error(np.where(unfilled, rough, fills)),
        "baseline_error": error(rough),
        "n_hidden": len(truth),
        "n_unfilled": int(unfilled.sum()),
    }


def _summarise(scores: pd.DataFrame, names: list[Any], mechanism: str, rate: float) -> Comparison:
    first = scores.drop_duplicates("position")

    def cube(field: str) -> np.ndarray:
        """(repeat, imputer, column), the order in which the records were made."""
        return scores[field].to_numpy().reshape(-1, len(names), len(first))

    errors, baseline = cube("error"), cube("baseline_error")[:, 0].mean(axis=0)
    # A column on which the rough fix was never wrong has no ratio.
    usable = baseline > 0
    if not usable.any():
        raise InputError("the rough fix got every hidden cell right; raise rate or n_repeats")
    relative = (errors[:, :, usable] / baseline[usable]).mean(axis=2)
    behind = pd.DataFrame(relative - relative[:, [relative.mean(axis=0).argmin()]])
    summary = pd.DataFrame(
        {
            "relative_error": relative.mean(axis=0),
            "behind_best": behind.mean().to_numpy(),
            "stderr": behind.sem().to_numpy(),
            "seconds": np.median(cube("seconds")[:, :, 0], axis=0),
            "n_unfilled": cube("n_unfilled").sum(axis=(0, 2)),
        },
        index=names,
    )
    by_column = pd.concat(
        [
            pd.DataFrame({"metric": first["metric"].to_numpy(), "baseline_error": baseline}),
            pd.DataFrame(errors.mean(axis=0).T, columns=names),
        ],
        axis=1,
    ).set_axis(first["column"].tolist())
    summary = summary.sort_values("relative_error", kind="stable")
    return Comparison(summary, by_column, scores, mechanism, rate)
