"""Make a scikit-learn transformer of an engine, through scikit-learn's public API.

This adds `transform`, `fit_transform`, feature names, tags and `set_output`, and nothing else.
"""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from gpuimpute.errors import InputError
from gpuimpute.imputation.base import Engine
from gpuimpute.imputation.filling import INDICATOR
from gpuimpute.imputation.unfamiliar import warn_of_unfamiliar_rows
from gpuimpute.table import Table, TableLike, align, as_table
from gpuimpute.table.containers import as_frame
from gpuimpute.tags import Fields

_OUTPUTS = ("default", "pandas", "polars")


class Imputer(TransformerMixin, BaseEstimator, Engine, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A transformer that returns its input's columns, and perhaps flags for their gaps.

    scikit-learn's own `set_output` labels columns by position and knows only arrays and its
    target container. That would mislabel reordered columns and lose dtypes, so it is replaced.
    """

    _output: str | None = None

    def fit_transform(
        self, X: TableLike, y: TableLike = None, row_ids: ArrayLike | None = None
    ) -> TableLike:
        """Learn from `X` as `fit` does, and return a filled copy of it."""
        table = as_table(X)
        return self._as_output(table, self.fit_fill(table, y, row_ids).table)

    def transform(self, X: TableLike) -> TableLike:
        """Return a copy of `X` that is filled from the fitted state alone.

        A dict, or a list of dicts, comes back as the same. A key that is left out is a gap.
        """
        self._require_fitted()
        table = self._new_rows(X)
        output = self._transform_held_out(table)
        warn_of_unfamiliar_rows(self.description_, table, "imputer.check(X)")
        return output

    def _transform_held_out(self, X: TableLike) -> TableLike:
        """`transform` within a validation, whose score already shows what unfamiliar rows cost."""
        table = self._new_rows(X)
        filled = self.fill(table)
        if filled.n_left:
            gap_counts = table.gap_counts()[align(table, self.schema_)]
            self._roles.warn_of_skipped(self.schema_, gap_counts)
        filled.warn()
        return self._as_output(table, filled.table)

    def __setstate__(self, state: Fields) -> None:  # from the first release, or of a subclass
        self.__dict__.update(self.upgrade(1, state))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.target_tags.required = bool(self.supervised) and self.target is None
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "stages_")

    def __sklearn_clone__(self) -> Self:
        return super().__sklearn_clone__().set_output(transform=self._output)

    @property
    def n_features_in_(self) -> int:
        return len(self.schema_.columns)

    @property
    def feature_names_in_(self) -> np.ndarray:
        names = [column.name for column in self.schema_.columns]
        if not all(isinstance(name, str) for name in names):
            raise AttributeError("feature_names_in_ needs a fitted table whose labels are text")
        return np.array(names, dtype=object)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The fitted columns' names, or x0, x1, ..., and then those of any indicators."""
        check_is_fitted(self)
        fitted = getattr(self, "feature_names_in_", None)
        if input_features is None:
            names = (
                [f"x{j}" for j in range(self.n_features_in_)] if fitted is None else list(fitted)
            )
        else:
            names = list(input_features)
            if fitted is not None and names != list(fitted):
                raise InputError("input_features is not equal to feature_names_in_")
            if len(names) != self.n_features_in_:
                raise InputError(
                    "input_features should have length equal to number of features "
                    f"({self.n_features_in_}), got {len(names)}"
                )
        flags = [f"{INDICATOR}{names[at]}" for at in self.indicated_ if self.add_indicator]
        return np.array(names + flags, dtype=object)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Have `transform` return "pandas" or "polars"; "default" is the input's container."""
        if transform not in (None, *_OUTPUTS):
            raise InputError(f"transform={transform!r} is not one of {', '.join(_OUTPUTS)}")
        if transform is not None:
            self._output = transform
        return self

    def _require_fitted(self) -> None:
        check_is_fitted(self)

    def _as_output(self, given: Table, filled: Any) -> Any:
        """Apply `set_output`, after which the columns are those of `get_feature_names_out`."""
        output = self._output or get_config()["transform_output"]
        if output == "default":
            return filled
        table, names = as_table(filled), self.get_feature_names_out().tolist()
        order = [*align(given, self.schema_), *range(given.n_columns, table.n_columns)]
        return as_frame(table.select(order), output, names)
