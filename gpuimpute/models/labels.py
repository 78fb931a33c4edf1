"""Labels from any container, as class codes or numbers on the host."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import column_or_1d

from gpuimpute.errors import InputError
from gpuimpute.table.containers import as_host_column


@dataclass(frozen=True)
class Labels:
    """`values` (n,): int64 codes into the sorted `classes`, -1 for a gap; or float64 with NaN."""

    values: np.ndarray
    classes: np.ndarray | None

    @property
    def labelled(self) -> np.ndarray:
        return ~np.isnan(self.values) if self.classes is None else self.values >= 0

    @property
    def n_classes(self) -> int:
        """0 for a numeric target."""
        return 0 if self.classes is None else len(self.classes)

    def decode(self, rows: np.ndarray) -> np.ndarray:
        """The labels of `rows`, which must all have one, as the user wrote them."""
        return self.values[rows] if self.classes is None else self.classes[self.values[rows]]


def read_labels(y: Any, n_rows: int, *, as_classes: bool) -> Labels:
    """Check and encode `y`, which may have gaps."""
    values = read_column(y, n_rows, "y")
    known = values[~pd.isna(values)]
    if pd.api.types.infer_dtype(known) == "decimal":
        known = known.astype(np.float64)
    elif known.dtype == object:
        known = pd.Series(known).infer_objects().to_numpy()
    if known.dtype.kind == "f" and np.isinf(known).any():
        raise InputError("y contains infinity; replace it with a number, or with NaN for a gap")
    if known.dtype.kind == "c":
        raise InputError("Complex data not supported: y must hold real numbers or class labels")
    if not as_classes:
        if known.dtype.kind not in "biuf" and len(known):
            raise InputError(
                f"y holds {known[0]!r}, which is not a number; use a classifier for class labels"
            )
        numbers = np.full(n_rows, np.nan)
        numbers[~pd.isna(values)] = known
        return Labels(numbers, None)
    if known.dtype.kind == "f" and (known != np.round(known)).any():
        raise InputError(
            f"Unknown label type: continuous. y holds {known[known != np.round(known)][0]}, but a "
            "classifier needs classes; use a regressor, or turn the labels into text"
        )
    codes = np.full(n_rows, -1, dtype=np.int64)
    codes[~pd.isna(values)], classes = pd.factorize(known, sort=True)
    return Labels(codes, np.asarray(classes, dtype=known.dtype))


def read_column(data: Any, n_rows: int, name: str) -> np.ndarray:
    """One value a row, from any container, as a host array."""
    if data is None:
        raise InputError(f"This requires {name} to be passed, but the target {name} is None")
    values = as_host_column(data)
    if values.ndim == 2 and values.shape[1] == 1:
        values = column_or_1d(values, warn=True)
    if values.shape != (n_rows,):
        raise InputError(
            f"{name} has shape {values.shape}, but it needs one value for each of X's {n_rows} rows"
        )
    return values
