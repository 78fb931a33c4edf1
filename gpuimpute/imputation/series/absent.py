"""Add the rows that a regular series lacks, as rows of gaps. `pauses.py` finds them."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from gpuimpute.errors import InputError
from gpuimpute.imputation.series.pauses import Pauses, find_pauses, local_times
from gpuimpute.parameters import checking_options
from gpuimpute.progress import warn_caller
from gpuimpute.rules.binding import Binding
from gpuimpute.rules.written import RulesLike
from gpuimpute.settings import mention
from gpuimpute.table import Columns, Table, TableLike, as_table
from gpuimpute.table.base import NUMBERS, TIMES, Cells, Change
from gpuimpute.table.keys import KeyColumns, index_levels, locate_keys
from gpuimpute.table.parsing import format_like, parse_times
from gpuimpute.table.times import MICROSECOND, in_microseconds, split_time

# More rows than both of these are refused. One mistyped year could ask for billions.
_MOST_ADDED, _MOST_FOR_EACH_ROW = 1_000_000, 20
_EXAMPLES = 100  # cells of a column of text, which show how it spells its times
_ISO_PATTERNS = ["%Y-%m", "%Y-%m-%d"] + [
    f"%Y-%m-%d{separator}%H:%M{seconds}{zone}"
    for separator in " T"
    for seconds in ("", ":%S", ":%S.%f")
    for zone in ("", "%z")
]


def warn_of_absent_rows(groups: np.ndarray, times: Cells) -> None:
    """Warn if a regular series lacks rows, given the rows' group hashes and their times."""
    pauses = find_pauses(groups, times)
    if pauses is not None and pauses.n_absent:
        # The command line has a flag for adding rows. Python has a function, and no parameter.
        flag = mention("add_rows")
        remedy = flag if flag.startswith("--") else "gpuimpute.add_absent_rows"
        absent = "1 is absent" if pauses.n_absent == 1 else f"{pauses.n_absent:,} are absent"
        longest = int(pauses.counts.max())
        run = f", and up to {longest:,} in a row" if longest > 1 else ""
        warn_caller(
            f"The rows come at a regular step, but {absent}{run}. Only the gaps in existing rows "
            f"are filled. To add the others, use {remedy}."
        )


@checking_options
def add_absent_rows(
    X: TableLike, *, time: Columns, group: Columns = None, step: Any = None, rules: RulesLike = None
) -> TableLike:
    """Return a copy of `X` with a row of gaps for each moment that its series lack.

    Each group is completed from its own first time to its own last. An added row follows the row
    before it in time, unless `X` is sorted by time alone, which it then stays.

    Parameters
    ----------
    X : pandas, Polars or Arrow table, or a NumPy array of floats
        pandas integers and booleans become nullable. An index without a name is reset.
    time, group : columns
        As for `impute`.
    step : str or number, optional
        A pandas frequency such as "1h", "B" or "MS", or a number if the times are numbers.
        By default it is the usual step between the rows.
    rules : dict or path, optional
        Needed only if a rule's `format` says how the time is spelled.

    Examples
    --------
    >>> import gpuimpute as gi, pandas as pd
    >>> table = pd.DataFrame({"year": [2020, 2021, 2022, 2024], "sales": [5.0, 6.0, 7.0, 9.0]})
    >>> gi.add_absent_rows(table, time="year").sales.tolist()
    [5.0, 6.0, 7.0, nan, 9.0]
    """
    table = as_table(X)
    if time is None:
        raise InputError(f"adding rows needs {mention('time')}, to say which are absent")
    levels = [name for name in index_levels(table) if name not in (table.names or ())]
    if levels and isinstance(X, pd.DataFrame):
        # The index may hold the time or the group, so its levels become columns meanwhile.
        flat = X.reset_index(levels)
        completed = add_absent_rows(flat, time=time, group=group, step=step, rules=rules)
        return completed.set_index(levels)

    binding = Binding(rules, table)
    group_columns = locate_keys(table, group, "group")
    time_columns = locate_keys(table, time, "time")
    keys = KeyColumns.of(binding.view, group_columns, time_columns, look_ahead=True)
    cells = keys.time_cells(binding.view)
    group_hashes = keys.group_hashes(binding.view)
    pauses = _require_usable(find_pauses(group_hashes, cells, step), table.n_rows)
    previous_rows, new_times = pauses.absent_moments()

    # An added row starts as a copy of the row before it, and keeps that row's group.
    old_times = in_microseconds(cells) if cells.kind in TIMES else cells.values
    all_times = np.concatenate([old_times, new_times])
    source_rows = np.concatenate([np.arange(table.n_rows), previous_rows])
    is_by_time = not cells.missing.any() and (old_times[1:] >= old_times[:-1]).all()
    order = np.argsort(all_times if is_by_time else source_rows, kind="stable")
    is_new = order >= table.n_rows
    other_columns = sorted(set(range(table.n_columns)) - set(keys.positions))
    longer = as_table(_with_gaps(table.take(source_rows[order]).native, is_new, other_columns))

    # The added rows then get their own times, which may be split over several columns.
    changes, time_positions = {}, keys.positions[len(group_columns) :]
    parts = _time_parts(all_times[order], keys.units, cells)
    for position, (unit, values) in zip(time_positions, parts.items(), strict=True):
        pattern = getattr(binding.rules.get(position), "format", None)
        column = longer.select([position])
        changes[position] = _change_of_times(column, values, is_new, unit, pattern)
    return longer.write(changes if is_new.any() else {})


def _require_usable(pauses: Pauses | None, n_rows: int) -> Pauses:
    """Return the pauses, unless the times have no usual step or too many rows would be added."""
    if pauses is None:
        raise InputError(
            f"the times have no usual step, so no row counts as absent; give {mention('step')}, "
            f"and {mention('group')} if there are several series"
        )
    if pauses.n_absent > max(_MOST_ADDED, _MOST_FOR_EACH_ROW * n_rows):
        raise InputError(
            f"{pauses.n_absent:,} rows would be added to {n_rows:,}. The longest pause follows row "
            f"{pauses.rows[pauses.counts.argmax()]} (counting from 0); check the times there, or "
            f"give a longer {mention('step')}"
        )
    return pauses


def _with_gaps(frame: Any, is_new: np.ndarray, positions: list[int]) -> Any:
    """Empty the new rows of a fresh copy, in the columns at `positions`."""
    if isinstance(frame, pd.DataFrame):
        frame = frame.reset_index(drop=True)
        for position in positions if is_new.any() else ():
            column = frame.iloc[:, position]
            if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iub":
                column = column.convert_dtypes()  # As floats, long integers would lose digits.
            frame.isetitem(position, column.mask(is_new))
        return frame
    if isinstance(frame, pa.Table):
        kept = pa.array(np.arange(len(is_new)), mask=is_new)
        for position in positions:
            frame = frame.set_column(position, frame.field(position), frame[position].take(kept))
        return frame
    if type(frame).__module__.startswith("polars"):
        import polars as pl

        names, is_old = [frame.columns[at] for at in positions], pl.Series(~is_new)
        return frame.with_columns(pl.when(is_old).then(frame[name]).alias(name) for name in names)
    if isinstance(frame, np.ndarray) and frame.dtype.kind == "f":
        frame[np.ix_(is_new, np.array(positions, int))] = np.nan
        return frame
    raise InputError(
        f"rows cannot be added to a {type(frame).__name__}; pass a pandas, Polars or Arrow table"
    )


def _time_parts(times: np.ndarray, units: tuple[str, ...], cells: Cells) -> dict[str, np.ndarray]:
    """What each column of the time is to hold, by its unit."""
    if not units:
        return {"date" if cells.kind in TIMES else "number": times}
    parts = split_time(local_times(times, cells.zone), units)
    if cells.zone is not None:
        parts["date"] = times - (local_times(times, cells.zone) - parts["date"])
    return parts


def _change_of_times(
    column: Table, values: np.ndarray, is_new: np.ndarray, unit: str, pattern: str | None
) -> Change:
    """Spell the new rows' `values` as the column does. Dates and clock times are microseconds."""
    cells, new = column.read(0), values[is_new]
    if cells.kind in TIMES:
        coarser, finer = max(cells.tick // MICROSECOND, 1), max(MICROSECOND // cells.tick, 1)
        return Change(is_new, (new // coarser * finer).astype(cells.values.dtype))
    if cells.kind in NUMBERS:
        if pattern is not None:
            new = np.array(format_like(new.astype("M8[us]").tolist(), pattern, ()), float)
        if cells.kind == "integer" and (new != np.rint(new)).any():
            raise InputError(
                f"{column.name_of(0)!r} holds whole numbers, so the step must be whole"
            )
        return Change(is_new, new.astype(cells.values.dtype))

    # A value that the column already has, such as a month's name, keeps its spelling.
    is_old, labels = ~is_new & ~cells.missing, cells.label_list()
    codes = dict(zip(values[is_old].tolist(), cells.values[is_old].tolist(), strict=True))
    distinct, indices = np.unique(new, return_inverse=True)
    examples = [labels[code] for code in list(codes.values())[:_EXAMPLES]]
    unknown = [value for value in distinct.tolist() if value not in codes]
    spelled = dict(zip(unknown, _spell(column, unknown, examples, unit, pattern), strict=True))
    chosen = [labels[codes[v]] if v in codes else spelled[v] for v in distinct.tolist()]
    return Change(is_new, indices, chosen)


def _spell(
    column: Table, values: list[Any], examples: list[Any], unit: str, pattern: str | None
) -> list[Any]:
    """Return labels for `values`, of the kind that the `examples` are."""
    if not values:
        return []
    if unit not in ("date", "clock"):
        numbers = [int(value) if value == int(value) else value for value in values]
        return list(map(str, numbers)) if isinstance(examples[0], str) else numbers
    times = np.array(values).astype("M8[us]").tolist()
    if isinstance(examples[0], pd.Period):
        return [pd.Period(time, examples[0].freq) for time in times]
    texts = list(map(str, examples))
    pattern = pattern or ("%H:%M:%S" if unit == "clock" else _pattern_of(texts))
    if pattern is None:
        raise InputError(
            f"times cannot be added to {column.name_of(0)!r} in the form {texts[0]!r}; convert the "
            "column to dates, or give its format in the rules"
        )
    return format_like(times, pattern, texts)


def _pattern_of(texts: list[str]) -> str | None:
    """The first ISO format that reads all the `texts`, if there is one."""
    return next((one for one in _ISO_PATTERNS if parse_times(texts, one).notna().all()), None)
