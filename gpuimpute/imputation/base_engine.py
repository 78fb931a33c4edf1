"""What the engines of single fills and of draws share: parameters, new rows, and a model file."""

from __future__ import annotations

import inspect
import os
from dataclasses import fields
from functools import partial
from typing import Any, ClassVar, Self

import pandas as pd

from gpuimpute.backend import Backend, get_backend
from gpuimpute.errors import InputError
from gpuimpute.imputation.roles import ColumnRoles, Description
from gpuimpute.imputation.saving import save_imputer
from gpuimpute.parameters import check_options
from gpuimpute.rules.written import suggest
from gpuimpute.table import Columns, Schema, Table, TableLike, as_table
from gpuimpute.table.records import is_records, records_table, row_like
from gpuimpute.tags import Fields


class BaseEngine:
    """A subclass has a parameter for each field of `ColumnRoles`, and those that are named here."""

    group: Columns
    time: Columns
    memory: int | str | None
    device: str
    n_jobs: int | None

    method: ClassVar[str]  # its name in `gpuimpute.impute`, and in a model file
    description_: Description
    # How the fitted file spelled each column, so that new files are read and filled alike.
    csv_styles_: dict[str, Fields] | None = None
    # The fitted attributes that a model file holds.
    stored_attributes: ClassVar[tuple[str, ...]] = ("description_", "seed_", "n_iter_", "device_")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted imputer to a path or URL, atomically. `gpuimpute.load` reads it."""
        self._require_fitted()
        save_imputer(self, path)

    def after_loading(self) -> None:
        """Finish an engine that was read from a file. Raise ValueError unless it is safe to run."""
        raise NotImplementedError

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments, by name."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **parameters: Any) -> Self:
        """Change some of the constructor's arguments."""
        check_options(f"method={self.method!r}", parameters, self.get_params())
        vars(self).update(parameters)
        return self

    @property
    def public_name(self) -> str:
        """The class that users know this engine as, for messages and reports."""
        return type(self).__name__.replace("Engine", "Imputer")

    @property
    def schema_(self) -> Schema:
        return self.description_.schema

    @property
    def has_keys(self) -> bool:
        """Whether it has groups or times, so that a row's fill depends on other rows."""
        return self.group is not None or self.time is not None

    @property
    def _roles(self) -> ColumnRoles:
        return ColumnRoles(**{role.name: getattr(self, role.name) for role in fields(ColumnRoles)})

    def _require_fitted(self) -> None:
        raise NotImplementedError

    def _new_rows(self, X: TableLike) -> Table:
        """Return `X` as a table that can have the fitted columns."""
        if isinstance(X, pd.Series) and self._is_row(X):
            table = self._from_records(X.to_dict()).as_vector(partial(row_like, X))
        else:
            table = self._from_records(X) if is_records(X) else as_table(X)
        n_fitted = len(self.schema_.columns)
        if table.n_columns != n_fitted and not (table.names and self.schema_.named):
            raise InputError(
                f"X has {table.n_columns} features, but {self.public_name} is expecting "
                f"{n_fitted} features as input, which are matched by position"
            )
        return table

    def _is_row(self, series: pd.Series) -> bool:
        """Whether a Series is one row, as ``frame.iloc[0]`` is, and not one column."""
        names = [column.name for column in self.schema_.columns]
        return len(names) > 1 and series.index.is_unique and bool(series.index.isin(names).any())

    def _from_records(self, X: TableLike) -> Table:
        names = [column.name for column in self.schema_.columns]
        table = records_table(X, names)
        if table.n_columns > len(names):  # a misspelt key must not pass for a gap
            given = records_table(X).names or []
            absent = [name for name in names if name not in given]
            for key in (key for key in given if key not in names):
                if hint := suggest(str(key).lower(), absent) or suggest(key, absent):
                    raise InputError(f"the key {key!r} is not a fitted column{hint}")
        return table

    def _backend(self) -> Backend:
        return get_backend(self.device, self.n_jobs, self.memory)
