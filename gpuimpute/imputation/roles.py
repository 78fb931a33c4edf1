"""From the columns that a caller names to a description of the encoded matrix.

`ColumnRoles` holds the parameters that name columns, and `describe` checks them against a table.
The resulting `Description` is stored with a model. Fills, draws and explanations all encode a table
through it. The matrix has the table's modelled columns, then those that the rules derive from them,
and last a label that is given outside the table.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.errors import InputError
from gpuimpute.imputation.layout import Layout
from gpuimpute.imputation.series.history import History
from gpuimpute.inspection.checks import unanswered_findings, warning_of
from gpuimpute.models.order import Order
from gpuimpute.progress import warn_caller
from gpuimpute.rules.binding import Binding
from gpuimpute.rules.rows import EncodedRows
from gpuimpute.rules.ruleset import Rules
from gpuimpute.rules.written import RulesLike, naming
from gpuimpute.settings import mention
from gpuimpute.storage import checks
from gpuimpute.table import Column, Columns, Schema, Table, align, encode, infer_schema
from gpuimpute.table.base import LABELS, TIMES
from gpuimpute.table.keys import KeyColumns, index_levels, locate_keys
from gpuimpute.table.times import are_parts_of_a_time
from gpuimpute.tags import Fields, stored

# A column may have only one of these roles, except that the target may be among those to fill.
_EXCLUSIVE = ("group", "time", "ignore", "target", "columns")
_MOST_GROUPS = 255  # A tree tells no more levels apart, so more groups are of no use to it.
NO_RULES = Rules()
_LEFT_BECAUSE = {
    "empty": "Left empty, as they have no value to learn from: {}",
    "identifier": "Left unfilled: {}, taken for an identifier or free text because nearly every "
    "value differs; name it in columns or categorical to have it filled",
    "unsupported": "Left unfilled, as their type is not supported: {}",
}


@stored("description", version=2)
@dataclass(frozen=True)
class Description:
    """What each column is, and which are filled and which inform."""

    schema: Schema
    label_schema: Schema | None  # of a label outside the table: the matrix's last column
    layout: Layout
    filled_columns: tuple[int, ...]  # of the matrix
    keys: KeyColumns | None = None
    rules: Rules = NO_RULES
    history: History | None = None  # each group's last rows, if the model keeps them

    @staticmethod
    def upgrade(version: int, fields: Fields) -> Fields:
        """Version 1 kept no rows, which the default says."""
        return fields

    @property
    def filled_names(self) -> pd.Index:
        names = [self.schema.modelled[j].name for j in self.filled_columns]
        return pd.Index(names, tupleize_cols=False, name="column")

    @property
    def wanted(self) -> np.ndarray:
        """(p,) bool: the columns whose fills are to come from the method."""
        wanted = self.layout.is_label.copy()
        wanted[list(self.filled_columns)] = True
        wanted[self.rules.censored] = False
        for k, derived in self.rules.derived(self.schema).items():
            wanted[k] = derived.replaces_sources and wanted[derived.sources].any()
        wanted[list(self.rules.modelled_as(self.schema))] = False
        return wanted

    def modelled_as(self, columns: Sequence[int]) -> list[int]:
        """For each of the table's `columns`, the first column that models fill for it."""
        replaced = self.rules.modelled_as(self.schema)
        return [replaced.get(j, j) for j in columns]

    @property
    def key_columns(self) -> tuple[int, ...]:
        """The columns of the matrix that hold the group or the time."""
        positions = [] if self.keys is None else self.keys.positions
        return tuple(j for j, c in enumerate(self.schema.modelled) if c.position in positions)

    def rows(self, table: Table, backend: Backend) -> EncodedRows:
        """Return `table` under the rules, ready to be encoded and to have its fills written."""
        return EncodedRows(
            self.rules,
            self.schema,
            table,
            backend,
            self.filled_columns,
            self.layout.predictors_of,
            self.order,
            None if self.history is None else self.history.last_readings,
        )

    def findings(self, table: Table) -> list[str]:
        """What would spoil the fills of a table with the fitted columns, in their order."""
        view = self.rules.view(table, self.schema)
        return unanswered_findings(
            view, self.schema, self.rules, set(self.filled_columns), self.keys
        )

    def warn_of_findings(self, table: Table, backend: Backend) -> None:
        with backend.stage("inspect"):
            if lines := self.findings(table):
                warn_caller(warning_of(lines))

    def order(self, rows: EncodedRows) -> Order | None:
        """The order of the rows by group and time, or None if they have neither."""
        if self.keys is None or not rows.view.n_rows:
            return None
        with rows.backend.stage("neighbours"):
            return Order(rows.backend, self.keys.read(rows.view, align(rows.view, self.schema)))

    def encode(self, rows: EncodedRows, labels: Table | None) -> Array:
        """The (n, p) matrix. A label outside the table is left empty if it is unknown."""
        values, backend = rows.values(), rows.backend
        if self.label_schema is None:
            return values
        if labels is None:
            last = backend.xp.full((len(values), 1), np.nan)
        else:
            last = encode(labels, self.label_schema, backend)
        return backend.xp.ascontiguousarray(backend.xp.concatenate([values, last], axis=1))

    def check(self) -> None:
        """Raise ValueError unless the parts of a loaded description agree."""
        checks.check_type(self.rules, Rules)
        self.rules.check(self.schema)
        if (keys := self.keys) is not None:
            checks.check_type(keys, KeyColumns)
            checks.check_positions(keys.positions, len(self.schema.columns), "group and time")
            checks.require(type(keys.origin) is int and type(keys.look_ahead) is bool, "time")
            n_units = len(keys.times) if keys.more_times else 0
            checks.require(len(keys.units) == n_units and are_parts_of_a_time(keys.units), "time")
        _require_time(self.rules, keys)
        if (labels := self.label_schema) is not None:
            checks.require(len(labels.columns) == len(labels.modelled) == 1, "label")
        checks.check_type(self.layout, Layout)
        expected = _make_layout(self.schema, self.rules, labels, informing=set(), target=None)
        for name in ("n_levels", "lows", "highs", "periods", "leaders"):
            found, wanted = getattr(self.layout, name), getattr(expected, name)
            if wanted is not None:
                checks.check_array(found, wanted.dtype, wanted.shape, name)
            checks.require(np.array_equal(found, wanted), name)
        width, label = expected.n_columns, self.layout.label
        checks.check_array(self.layout.predictors, bool, (width,), "predictors")
        if self.layout.allowed is not None:
            checks.check_array(self.layout.allowed, bool, (width, width), "predictors")
        checks.check_positions([] if label is None else [label], width, "label")
        checks.check_positions(self.filled_columns, len(self.schema.modelled), "filled columns")
        if self.history is not None:
            checks.check_type(self.history, History)
            checks.require(keys and keys.times and not self.rules.censored, "kept rows")
            self.history.check(self.layout.n_levels)


@dataclass(frozen=True)
class ColumnRoles:
    """The parameters that name columns. Every function that fills a table takes them all."""

    categorical: Columns = None
    columns: Columns = None
    predictors: Columns = None
    target: Columns = None
    group: Columns = None
    time: Columns = None
    look_ahead: bool = True
    ignore: Columns = None
    rules: RulesLike = None

    def __post_init__(self) -> None:
        if not self.look_ahead and self.time is None:
            raise InputError(
                f"{mention('look_ahead', False)} needs {mention('time')}, to order the rows"
            )
        if (size := np.size(self.target) if hasattr(self.target, "ndim") else 1) > 1:  # type: ignore[arg-type]
            raise InputError(
                f"target holds {size:,} values, but must name one column of X; for "
                "labels outside X, use an imputer with supervised=True and pass them as y"
            )

    def locate(self, table: Table, parameter: str) -> list[int] | None:
        """The positions of the columns that a parameter names, or None if it was not given."""
        wanted = getattr(self, parameter)
        return None if wanted is None else table.locate(wanted, parameter)

    def unused(self, table: Table) -> set[int]:
        """The columns that are neither filled nor inform a fill."""
        unused = set(self.locate(table, "ignore") or ())
        if self.columns is None or self.predictors is None:
            return unused
        named = (self.locate(table, name) or () for name in ("columns", "predictors", "target"))
        return unused | set(range(table.n_columns)).difference(*named)

    def bind(self, table: Table) -> tuple[Binding, KeyColumns | None]:
        """Check all that is named against `table`, before any work."""
        binding, keys = self._bind(table)
        if keys is not None and keys.time is not None:
            keys = keys.starting_at(keys.time_cells(binding.view))
        return binding, keys

    def key_columns(self, piece: Table) -> KeyColumns | None:
        """Where a table holds its keys, judged by a piece of it that may have no time."""
        return self._bind(piece)[1]

    def _bind(self, table: Table) -> tuple[Binding, KeyColumns | None]:
        groups, times = (locate_keys(table, getattr(self, name), name) for name in _EXCLUSIVE[:2])
        if self.time is not None and not times:
            raise InputError(f"time={self.time!r} must name a column")
        if levels := set(index_levels(table)).intersection(groups, times):
            raise InputError(f"{min(levels)!r} is in both {mention('group')} and {mention('time')}")
        found = {name: self.locate(table, name) for name in _EXCLUSIVE[2:]}
        found["group"], found["time"] = (
            [k for k in keys if isinstance(k, int)] for keys in (groups, times)
        )
        if (targets := found["target"]) is not None and len(targets) != 1:
            raise InputError(f"target={self.target!r} must name one column, not {len(targets)}")
        for one, other in combinations(_EXCLUSIVE, 2):
            both = set(found[one] or ()) & set(found[other] or ())
            if both and (one, other) != ("target", "columns"):
                raise InputError(
                    f"column {table.name_of(min(both))!r} is in both {mention(one)} and "
                    f"{mention(other)}; leave it out of one"
                )
        binding = Binding(self.rules, table, found["ignore"] or ())
        if not (groups or times):
            return binding, None
        return binding, KeyColumns.of(binding.view, groups, times, bool(self.look_ahead))

    def describe(
        self, table: Table, labels: Table | None = None, has_all_groups: bool = True
    ) -> Description:
        """Decide what each column of `table` is. `labels` is a label outside the table.

        If `table` is a sample that lacks some groups, no model may lean on knowing the group.
        """
        binding, keys = self.bind(table)
        categorical, to_fill, predictors = (
            self.locate(table, name) for name in ("categorical", "columns", "predictors")
        )
        targets = self.locate(table, "target") or []
        target = targets[0] if targets else None
        unused, key_positions = self.unused(table), [] if keys is None else keys.positions
        key_types = {} if keys is None else _key_types(binding.view, keys, has_all_groups)
        rules, schema = binding.finish(
            ignore=unused | set(key_positions).difference(key_types),
            keep={*(to_fill or ()), *(predictors or ()), *(categorical or ()), *targets},
            types=key_types,
            categorical=categorical,
            label=target,
        )
        _require_time(rules, keys)
        if keys is not None and rules.having("max_gap"):
            _check_units_of_gaps(rules, keys.counts_seconds(binding.view))

        positions = [column.position for column in schema.modelled]
        informing = set(positions if predictors is None else predictors + targets) - unused
        label_schema = None if labels is None else infer_schema(labels, keep=[0], label=0)
        layout = _make_layout(schema, rules, label_schema, informing, target)
        if layout.label is None and (targets or labels is not None):
            raise InputError("the target has no value to learn from: it needs classes or numbers")
        if layout.label in rules.modelled_as(schema):
            raise InputError(f"the column in {mention('target')} cannot have period or one_of")

        unfilled = {*unused, *key_positions, *(r.position for r in rules.columns if not r.fill)}
        wanted = set(positions if to_fill is None else to_fill + targets) - unfilled
        filled = tuple(j for j, position in enumerate(positions) if position in wanted)
        return Description(schema, label_schema, layout, filled, keys, rules)

    def warn_of_skipped(self, schema: Schema, gap_counts: np.ndarray) -> None:
        """Name the columns whose gaps remain. Those outside `columns` were not asked for."""
        asked = schema.skipped
        if self.columns is not None:
            asked = [column for column in asked if column.reason != "identifier"]
        for reason, why in _LEFT_BECAUSE.items():
            names = [repr(c.name) for c in asked if c.reason == reason and gap_counts[c.position]]
            if names:
                warn_caller(why.format(", ".join(names)))


def _key_types(table: Table, keys: KeyColumns, with_groups: bool) -> dict[int, bool]:
    """The key columns that trees can split on too, and whether each is a category."""
    types = {}
    for position in keys.positions:
        cells, is_group = table.read(position), position in keys.groups
        if not is_group and cells.kind not in LABELS:
            types[position] = False
        elif is_group and with_groups and cells.kind not in TIMES:
            observed = cells.values[~cells.missing]
            if len(table.xp.unique(observed)) <= min(_MOST_GROUPS, len(observed) / 2):
                types[position] = True
    return types


def _require_time(rules: Rules, keys: KeyColumns | None) -> None:
    for rule in rules.by_column.values():
        for key, value in rule.given(("monotone", "max_gap")):
            with naming(rule.name, key, value):
                if keys is None or keys.time is None:
                    raise InputError(f"it needs {mention('time')}, to order the rows")


def _check_units_of_gaps(rules: Rules, has_dates: bool) -> None:
    """A bare number beside dates could mean rows, seconds or days, so it is not guessed at."""
    for rule in (rules.by_column[j] for j in rules.having("max_gap")):
        with naming(rule.name, "max_gap", rule.max_gap):
            if has_dates and not isinstance(rule.max_gap, str):
                raise InputError("the rows are ordered by dates; write a duration, such as '6h'")
            if not has_dates and isinstance(rule.max_gap, str):
                raise InputError("the rows are ordered by numbers; write a number in their units")


def _make_layout(
    schema: Schema, rules: Rules, labels: Schema | None, informing: set[int], target: int | None
) -> Layout:
    """`informing` and `target` are positions in the table. `labels` is a label outside it."""
    derived, replaced = rules.derived(schema), rules.modelled_as(schema)
    columns: list[Column] = [*schema.modelled, *(one.column for one in derived.values())]
    informs = [column.position in informing for column in schema.modelled]
    informs += [any(informs[j] for j in one.sources) for one in derived.values()]
    label = next((j for j, c in enumerate(schema.modelled) if c.position == target), None)
    if labels is not None and labels.modelled:
        label = len(columns)
        columns.append(labels.modelled[0])
        informs.append(True)

    predictors, leaders = np.array(informs, bool), np.arange(len(columns))
    predictors[list(replaced)] = False
    leaders[list(replaced)] = list(replaced.values())
    periods = np.zeros(len(columns))
    for circle in rules.circles(schema):
        periods[circle.j] = circle.period * circle.column.factor
        leaders[circle.cosine + 1] = circle.cosine
    return Layout(
        n_levels=np.array([len(column.levels) for column in columns], np.int32),
        lows=np.array([column.low for column in columns], np.float64),
        highs=np.array([column.high for column in columns], np.float64),
        predictors=predictors,
        label=label,
        allowed=rules.allowed(schema, len(columns)),
        periods=periods if periods.any() else None,
        leaders=leaders if replaced else None,
    )
