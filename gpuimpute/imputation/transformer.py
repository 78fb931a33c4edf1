"""scikit-learn's conventions for feature names and output containers, by its public API."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from gpuimpute.errors import InputError
from gpuimpute.imputation.filling import INDICATOR
from gpuimpute.imputation.roles import Description
from gpuimpute.table import Schema, Table, align, as_table
from gpuimpute.table.containers import as_frame

_OUTPUTS = ("default", "pandas", "polars")


class Transformer(TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A transformer that returns its input's columns, and perhaps flags for their gaps.

    scikit-learn's own `set_output` labels columns by position and knows only arrays and its
    target container. That would mislabel reordered columns and lose dtypes, so it is replaced.
    """

    description_: Description
    indicated_: list[int]
    add_indicator: bool
    supervised: bool
    target: Any
    _output: str | None = None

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
    def schema_(self) -> Schema:
        return self.description_.schema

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

    def _as_output(self, given: Table, filled: Any) -> Any:
        """Apply `set_output`, after which the columns are those of `get_feature_names_out`."""
        output = self._output or get_config()["transform_output"]
        if output == "default":
            return filled
        table, names = as_table(filled), self.get_feature_names_out().tolist()
        order = [*align(given, self.schema_), *range(given.n_columns, table.n_columns)]
        return as_frame(table.select(order), output, names)
