"""What every container is reduced to: columns that can be read, and gaps that can be written."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from gpuimpute.backend.types import NUMPY, ArrayModule
from gpuimpute.errors import InputError

# A column by label or position, several of them, or a mask over all columns.
Columns = Hashable | Iterable[Hashable]
# Any supported container. They share no base class, and most are optional.
TableLike = Any

NUMBERS = ("float", "integer")
TIMES = ("datetime", "duration", "time")
LABELS = ("text", "boolean", "category", "object")

MATRIX_ROWS = 256  # with fewer, columns are quicker to take one by one than as `Floats`

NANOSECONDS = {
    "D": 86_400 * 10**9,
    "h": 3_600 * 10**9,
    "m": 60 * 10**9,
    "s": 10**9,
    "ms": 10**6,
    "us": 10**3,
    "ns": 1,
}


@dataclass
class Cells:
    """One column as plain arrays, on the device that holds the table. Never written to.

    Attributes
    ----------
    kind : str
        One of NUMBERS, TIMES or LABELS, or "unsupported".
    values : array of shape (n,)
        Numbers, ticks, or indices into ``labels``. Arbitrary where ``missing``.
    missing : bool array of shape (n,)
    labels : sequence
        The distinct values. Left in the container's form, since an identifier has millions.
    tick : int
        Nanoseconds in one tick.
    zone : str or None
        The time zone of ticks that count from the epoch in UTC.
    """

    kind: str
    values: Any
    missing: Any
    labels: Any = ()
    tick: int = 1
    zone: str | None = None

    def label_list(self) -> list[Any]:
        return self.labels.tolist() if hasattr(self.labels, "tolist") else list(self.labels)


@dataclass
class Change:
    """New values for the gaps of one column.

    Attributes
    ----------
    where : bool array of shape (n,)
    values : array of shape (where.sum(),)
        In the dtype of the column's ``Cells.values``, or indices into ``labels``.
    labels : list or None
    retype : bool
        The column is wholly empty and its dtype cannot hold ``labels``: it is built anew.
    """

    where: Any
    values: Any
    labels: list[Any] | None = None
    retype: bool = False

    def objects(self) -> np.ndarray:
        """The labels to write, as an object array of shape (where.sum(),)."""
        assert self.labels is not None
        return np.fromiter(self.labels, dtype=object, count=len(self.labels))[self.values]


@dataclass
class Floats:
    """The float64 columns of a host table as one matrix, so that one pass serves them all."""

    positions: list[int]
    matrix: np.ndarray  # (n, k), in either order; NaN is a gap

    @cached_property
    def places(self) -> dict[int, int]:
        return {position: place for place, position in enumerate(self.positions)}

    @cached_property
    def gap_counts(self) -> np.ndarray:
        # Bytes add up many at a time, and a block this short cannot overflow them.
        counts = np.zeros(len(self.positions), np.int64)
        step = 255 if self.matrix.flags.c_contiguous else 2**14
        for first in range(0, len(self.matrix), step):
            gaps = np.isnan(self.matrix[first : first + step]).view(np.uint8)
            counts += gaps.sum(axis=0, dtype=np.min_scalar_type(step))
        return counts

    @cached_property
    def ranges(self) -> list[list[float]]:
        """Each column's least and greatest value, or NaN."""
        return np.transpose([end.reduce(self.matrix) for end in (np.fmin, np.fmax)]).tolist()  # type: ignore[no-any-return]


def portable(value: Any) -> Any:
    """The form in which a level or column label is matched and stored: JSON's scalars."""
    if isinstance(value, np.bool_ | np.integer | np.floating | np.str_):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or type(value) in (str, bool, int):
        return value
    return str(value)


class Table(ABC):
    """A caller's container, addressed by position. The container is never modified."""

    xp: ArrayModule = NUMPY

    def __init__(self, frame: Any, shape: tuple[int, int], names: list[Any] | None) -> None:
        self._frame = frame
        self.n_rows, self.n_columns = shape
        self.names = names
        self._unwrap: Callable[[Any], Any] | None = None

    @abstractmethod
    def read(self, position: int) -> Cells:
        """One column."""

    @abstractmethod
    def _write(self, changes: dict[int, Change]) -> Any: ...

    @abstractmethod
    def _take(self, rows: np.ndarray) -> Any: ...

    @abstractmethod
    def _select(self, positions: list[int]) -> Any: ...

    @abstractmethod
    def _append(self, names: list[Any], flags: list[Any]) -> Any: ...

    @cached_property
    def floats(self) -> Floats | None:
        found = self._floats() if self.n_rows >= MATRIX_ROWS else None
        return found if found and found.positions else None

    def _floats(self) -> Floats | None:
        return None

    def _write_floats(
        self, matrix: np.ndarray, written: list[int], changes: dict[int, Change]
    ) -> Any:
        """`_write`, with the columns at `written` taken from a filled copy of `floats.matrix`."""
        raise NotImplementedError

    def missing(self, position: int) -> Any:
        """The gaps of one column, as a bool array of shape (n,) on the table's device."""
        return self.read(position).missing

    def to_host(self, array: Any) -> np.ndarray:
        return array if self.xp is np else self.xp.asnumpy(array)

    @property
    def native(self) -> Any:
        """The container itself."""
        return self._frame if self._unwrap is None else self._unwrap(self._frame)

    def as_vector(self, unwrap: Callable[[Any], Any]) -> Self:
        """This one-column table, handing back ``unwrap(frame)`` in place of a frame."""
        vector = copy.copy(self)
        vector._unwrap = unwrap
        return vector

    def write(
        self, changes: dict[int, Change], floats: tuple[np.ndarray, list[int]] | None = None
    ) -> Any:
        """A copy of the container with ``changes``, which are keyed by position."""
        frame = self._write(changes) if floats is None else self._write_floats(*floats, changes)
        return frame if self._unwrap is None else self._unwrap(frame)

    def take(self, rows: Any) -> Self:
        """The rows at these host indices (which may repeat), or under this mask."""
        rows = np.asarray(rows)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64, copy=False)
        taken = self._like(self._take(rows))
        taken._unwrap = self._unwrap
        return taken

    def select(self, positions: Iterable[int]) -> Self:
        """The columns at these positions."""
        return self._like(self._select([int(position) for position in positions]))

    def _like(self, frame: Any) -> Self:
        return type(self)(frame)  # type: ignore[call-arg]

    def name_of(self, position: int) -> Any:
        return position if self.names is None else self.names[position]

    def locate(self, wanted: Any, parameter: str) -> list[int]:
        """Positions for a name, a position, a list of them, or a mask over the columns.

        A label wins over a position, and a repeated label stands for all of its columns.
        """
        by_name: dict[Any, list[int]] = {}
        for position, name in enumerate(self.names or ()):
            by_name.setdefault(name, []).append(position)
        is_label = isinstance(wanted, tuple) and wanted in by_name
        if is_label or isinstance(wanted, str) or not isinstance(wanted, Iterable):
            wanted = [wanted]
        wanted = list(wanted)
        if len(wanted) == self.n_columns and all(isinstance(w, bool | np.bool_) for w in wanted):
            return [position for position, chosen in enumerate(wanted) if chosen]
        positions: list[int] = []
        for item in wanted:
            whole = isinstance(item, int | np.integer) and not isinstance(item, bool)
            if item.__hash__ is not None and item in by_name:
                positions += by_name[item]
            elif whole and -self.n_columns <= item < self.n_columns:
                positions.append(int(item) % self.n_columns)
            else:
                raise InputError(f"{parameter}: there is no column {item!r}; {self._choices()}")
        return list(dict.fromkeys(positions))

    def _choices(self) -> str:
        if self.names is None:
            return f"give a position from 0 to {self.n_columns - 1}"
        more = ", ..." if self.n_columns > 20 else ""
        return f"the columns are {', '.join(map(repr, self.names[:20]))}{more}"

    def gaps(self) -> np.ndarray:
        """A host bool array of shape (n_rows, n_columns), true where a cell is missing."""
        gaps = np.empty((self.n_rows, self.n_columns), dtype=bool)
        for position in range(self.n_columns):
            gaps[:, position] = self.to_host(self.missing(position))
        return gaps

    def gap_counts(self) -> np.ndarray:
        """The number of gaps in each column, as int64 of shape (n_columns,)."""
        floats = self.floats
        counts = [
            floats.gap_counts[floats.places[j]]
            if floats and j in floats.places
            else int(self.xp.count_nonzero(self.missing(j)))
            for j in range(self.n_columns)
        ]
        return np.array(counts, dtype=np.int64)

    def with_indicators(
        self, positions: Sequence[int], names: Sequence[Any], filled: Any = None
    ) -> Any:
        """Append columns that are true where this table has a gap at ``positions``.

        They are appended to ``filled``, a container that ``write`` returned, or by default
        to this table's own.
        """
        onto = self if filled is None else self._like(filled)
        taken = set(onto.names or ())
        for name in names:
            if name in taken:
                raise InputError(f"the indicator column {name!r} exists already; rename it")
        return onto._append(list(names), [self.missing(position) for position in positions])
