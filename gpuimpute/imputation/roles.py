"""From the columns that a caller names to a description of the encoded matrix."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pandas as pd

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.errors import InputError
from gpuimpute.imputation.series.order import Order
from gpuimpute.imputation.state import Layout
from gpuimpute.inspection.checks import unanswered_findings, warning_of
from gpuimpute.progress import warn_caller
from gpuimpute.rules.binding import Binding
from gpuimpute.rules.rows import EncodedRows
from gpuimpute.rules.ruleset import Rules
from gpuimpute.rules.written import RulesLike
from gpuimpute.settings import mention
from gpuimpute.storage import checks
from gpuimpute.table import Column, Columns, Schema, Table, align, encode, infer_schema
from gpuimpute.table.base import LABELS, TIMES
from gpuimpute.table.keys import KeyColumns
from gpuimpute.tags import stored

_EXCLUSIVE = ("group", "time", "ignore", "target", "columns")
_MOST_GROUPS = 255  # levels that a tree tells apart
_FLAG = Column(None, -1, "categorical", (False, True))
NO_RULES = Rules()
_LEFT_BECAUSE = {
    "empty": "Left empty, as they have no value to learn from: {}",
    "identifier": "Left unfilled: {}, taken for an identifier or free text because nearly every "
    "value differs; name it in columns or categorical to have it filled",
    "unsupported": "Left unfilled, as their type is not supported: {}",
}


@stored("description")
@dataclass(frozen=True)
class Description:
    """What each column is, and which are filled and which inform."""

    schema: Schema
    label_schema: Schema | None  # of a label outside the table: the matrix's last column
    layout: Layout
    filled_columns: tuple[int, ...]  # of the matrix
    keys: KeyColumns | None = None
    rules: Rules = NO_RULES  # they may add columns of flags to the matrix, after the table's own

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
        return wanted

    def rows(self, table: Table, backend: Backend) -> EncodedRows:
        layout = self.layout
        return EncodedRows(
            self.rules, self.schema, table, backend, self.filled_columns, layout.predictors_of
        )

    def findings(self, table: Table) -> list[str]:
        """What would spoil the fills of a table with the fitted columns, in their order."""
        view = self.rules.view(table, self.schema)
        return unanswered_findings(view, self.schema, self.rules, set(self.filled_columns))

    def warn_of_findings(self, table: Table, backend: Backend) -> None:
        with backend.stage("inspect"):
            if lines := self.findings(table):
                warn_caller(warning_of(lines))

    def order(self, rows: EncodedRows) -> Order | None:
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
        columns = [*self.schema.modelled, *[_FLAG] * len(self.rules.condition_groups)]
        labels = self.label_schema
        if labels is not None:
            checks.require(len(labels.columns) == len(labels.modelled) == 1, "label")
            columns += labels.modelled
        checks.check_type(self.layout, Layout)
        for name in ("n_levels", "lows", "highs"):
            found, derived = getattr(self.layout, name), getattr(_layout(columns, [], None), name)
            checks.check_array(found, derived.dtype, derived.shape, name)
            checks.require((found == derived).all(), name)
        checks.check_array(self.layout.predictors, bool, (len(columns),), "predictors")
        if self.layout.allowed is not None:
            checks.check_array(self.layout.allowed, bool, (len(columns),) * 2, "predictors")
        label = self.layout.label
        checks.check_positions([] if label is None else [label], len(columns), "label")
        checks.check_positions(self.filled_columns, len(self.schema.modelled), "filled columns")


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
        found = {name: self.locate(table, name) for name in _EXCLUSIVE}
        for name in ("target", "time"):
            if (named := found[name]) is not None and len(named) != 1:
                raise InputError(
                    f"{name}={getattr(self, name)!r} must name one column, not {len(named)}"
                )
        for one, other in combinations(_EXCLUSIVE, 2):
            both = set(found[one] or ()) & set(found[other] or ())
            if both and (one, other) != ("target", "columns"):
                raise InputError(
                    f"column {table.name_of(min(both))!r} is in both {mention(one)} and "
                    f"{mention(other)}; leave it out of one"
                )
        groups, times = found["group"] or [], found["time"] or []
        binding = Binding(self.rules, table, found["ignore"] or ())
        if not (groups or times):
            return binding, None
        time = times[0] if times else None
        return binding, KeyColumns.of(binding.view, groups, time, bool(self.look_ahead))

    def describe(self, table: Table, labels: Table | None = None) -> Description:
        binding, keys = self.bind(table)
        categorical, to_fill, predictors, target = (
            self.locate(table, name) for name in ("categorical", "columns", "predictors", "target")
        )
        named = {*(to_fill or ()), *(predictors or ()), *(target or ()), *(categorical or ())}
        unused, key_positions = self.unused(table), [] if keys is None else keys.positions
        types = {} if keys is None else _key_types(binding.view, keys)
        rules, schema = binding.finish(
            ignore=unused | set(key_positions).difference(types),
            keep=named,
            types=types,
            categorical=categorical,
            label=target[0] if target else None,
        )
        columns = list(schema.modelled)
        positions = [column.position for column in columns]
        unfilled = {*unused, *key_positions, *(r.position for r in rules.columns if not r.fill)}
        wanted = set(positions if to_fill is None else to_fill + (target or [])) - unfilled
        informing = set(positions if predictors is None else predictors + (target or [])) - unused
        informs = [at in informing for at in positions]
        informs += [any(informs[j] for j in group) for group in rules.condition_groups]
        columns += [_FLAG] * len(rules.condition_groups)
        label = positions.index(target[0]) if target and target[0] in positions else None
        label_schema = None if labels is None else infer_schema(labels, keep=[0], label=0)
        if label_schema is not None and label_schema.modelled:
            label = len(columns)
            columns.append(label_schema.modelled[0])
            informs.append(True)
        if label is None and (target or labels is not None):
            raise InputError("the target has no value to learn from: it needs classes or numbers")
        layout = replace(_layout(columns, informs, label), allowed=rules.allowed(len(columns)))
        filled = tuple(j for j, at in enumerate(positions) if at in wanted)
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


def _key_types(table: Table, keys: KeyColumns) -> dict[int, bool]:
    """The key columns that trees can split on too, and whether each is a category."""
    types = {}
    for position in keys.positions:
        cells, is_group = table.read(position), position != keys.time
        if not is_group and cells.kind not in LABELS:
            types[position] = False
        elif is_group and cells.kind not in TIMES:
            observed = cells.values[~cells.missing]
            if len(table.xp.unique(observed)) <= min(_MOST_GROUPS, len(observed) / 2):
                types[position] = True
    return types


def _layout(columns: list[Column], informs: list[bool], label: int | None) -> Layout:
    return Layout(
        n_levels=np.array([len(column.levels) for column in columns], np.int32),
        lows=np.array([column.low for column in columns], np.float64),
        highs=np.array([column.high for column in columns], np.float64),
        predictors=np.array(informs, bool),
        label=label,
    )
