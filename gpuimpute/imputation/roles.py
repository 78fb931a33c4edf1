"""From the columns that a caller names to a description of the encoded matrix."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.errors import InputError
from gpuimpute.imputation.state import Layout
from gpuimpute.progress import warn_caller
from gpuimpute.storage import checks
from gpuimpute.table import Column, Columns, Schema, Table, encode, infer_schema
from gpuimpute.tags import stored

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

    @property
    def filled_names(self) -> pd.Index:
        names = [self.schema.modelled[j].name for j in self.filled_columns]
        return pd.Index(names, tupleize_cols=False, name="column")

    def encode(self, table: Table, labels: Table | None, backend: Backend) -> Array:
        """The (n, p) matrix. A label outside the table is left empty if it is unknown."""
        values = encode(table, self.schema, backend)
        if self.label_schema is None:
            return values
        if labels is None:
            last = backend.xp.full((table.n_rows, 1), np.nan)
        else:
            last = encode(labels, self.label_schema, backend)
        return backend.xp.ascontiguousarray(backend.xp.concatenate([values, last], axis=1))

    def check(self) -> None:
        """Raise ValueError unless the parts of a loaded description agree."""
        columns, labels = list(self.schema.modelled), self.label_schema
        if labels is not None:
            checks.require(len(labels.columns) == len(labels.modelled) == 1, "label")
            columns += labels.modelled
        checks.check_type(self.layout, Layout)
        for name in ("n_levels", "lows", "highs"):
            found, derived = getattr(self.layout, name), getattr(_layout(columns, [], None), name)
            checks.check_array(found, derived.dtype, derived.shape, name)
            checks.require((found == derived).all(), name)
        checks.check_array(self.layout.predictors, bool, (len(columns),), "predictors")
        label = self.layout.label
        checks.check_positions([] if label is None else [label], len(columns), "label")
        checks.check_positions(self.filled_columns, len(self.schema.modelled), "filled columns")


@dataclass(frozen=True)
class Roles:
    """The parameters that name columns. Every function that fills a table takes them all."""

    categorical: Columns = None
    columns: Columns = None
    predictors: Columns = None
    target: Columns = None

    def __post_init__(self) -> None:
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
        if self.columns is None or self.predictors is None:
            return set()
        named = (self.locate(table, name) or () for name in ("columns", "predictors", "target"))
        return set(range(table.n_columns)).difference(*named)

    def describe(self, table: Table, labels: Table | None = None) -> Description:
        categorical, to_fill, predictors, target = (
            self.locate(table, name) for name in ("categorical", "columns", "predictors", "target")
        )
        if target is not None and len(target) != 1:
            raise InputError(f"target={self.target!r} must name one column, not {len(target)}")
        named = {*(to_fill or ()), *(predictors or ()), *(target or ())}
        schema = infer_schema(
            table,
            categorical=categorical,
            keep=named | {*(categorical or ())},
            label=target[0] if target else None,
            ignore=self.unused(table),
        )
        label_schema = None if labels is None else infer_schema(labels, keep=[0], label=0)
        columns = list(schema.modelled)
        positions = [column.position for column in columns]
        filled = [
            j for j, at in enumerate(positions) if to_fill is None or at in to_fill + (target or [])
        ]
        informs = [predictors is None or at in predictors + (target or []) for at in positions]
        label = positions.index(target[0]) if target and target[0] in positions else None
        if label_schema is not None and label_schema.modelled:
            label = len(columns)
            columns.append(label_schema.modelled[0])
            informs.append(True)
        if label is None and (target or labels is not None):
            raise InputError("the target has no value to learn from: it needs classes or numbers")
        return Description(schema, label_schema, _layout(columns, informs, label), tuple(filled))

    def warn_of_skipped(self, schema: Schema, gap_counts: np.ndarray) -> None:
        """Name the columns whose gaps remain. Those outside `columns` were not asked for."""
        asked = schema.skipped
        if self.columns is not None:
            asked = [column for column in asked if column.reason != "identifier"]
        for reason, why in _LEFT_BECAUSE.items():
            names = [repr(c.name) for c in asked if c.reason == reason and gap_counts[c.position]]
            if names:
                warn_caller(why.format(", ".join(names)))


def _layout(columns: list[Column], informs: list[bool], label: int | None) -> Layout:
    return Layout(
        n_levels=np.array([len(column.levels) for column in columns], np.int32),
        lows=np.array([column.low for column in columns], np.float64),
        highs=np.array([column.high for column in columns], np.float64),
        predictors=np.array(informs, bool),
        label=label,
    )
