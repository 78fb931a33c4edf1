"""Compress an array without loss. Trees shrink far more once like bytes lie together."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

_MOST_FIELDS = 4  # an array with longer rows is one run of values


def _fold(values: np.ndarray) -> np.ndarray:
    """0, -1, 1, -2, ... become 0, 1, 2, 3, ..., so that small numbers have high bytes of zero."""
    return (values << 1) ^ (values >> (8 * values.itemsize - 1))


def _unfold(values: np.ndarray) -> np.ndarray:
    return ((values >> 1) & np.iinfo(values.dtype).max) ^ -(values & 1)


def _n_fields(shape: tuple[int, ...]) -> int:
    return shape[-1] if len(shape) == 2 and 0 < shape[-1] <= _MOST_FIELDS else 1


def squeeze(array: np.ndarray) -> tuple[bytes, list[bool]]:
    """Return the bytes, and for each field of integers whether its differences were stored."""
    fields = np.array(array.reshape(-1, _n_fields(array.shape)).T, order="C")
    differenced = []
    for field in fields if array.dtype.kind == "i" else ():
        field[:] = _fold(field)
        steps = _fold(np.diff(field, prepend=field.dtype.type(0)))
        sizes = (np.log2(np.abs(each[::7].astype(np.float64)) + 1).sum() for each in (steps, field))
        differenced.append(bool(next(sizes) < 0.7 * next(sizes)))
        field[:] = steps if differenced[-1] else field
    planes = fields.view(np.uint8).reshape(len(fields), -1, array.itemsize).transpose(0, 2, 1)
    return pa.Codec("zstd", 3).compress(planes.ravel(), asbytes=True), differenced


def expand(
    data: np.ndarray, dtype: np.dtype, shape: tuple[int, ...], differenced: list[bool]
) -> np.ndarray:
    """Undo `squeeze`. Raises ValueError for bytes that it could not have written."""
    try:
        planes = pa.Codec("zstd").decompress(data, int(np.prod(shape)) * dtype.itemsize)
    except OSError as error:
        raise ValueError(str(error)) from error
    planes = np.frombuffer(planes, np.uint8).reshape(_n_fields(shape), dtype.itemsize, -1)
    fields = np.array(planes.transpose(0, 2, 1), order="C").view(dtype)[:, :, 0]
    for field, flag in zip(fields if dtype.kind == "i" else (), differenced, strict=True):
        field[:] = _unfold(np.cumsum(_unfold(field), dtype=dtype) if flag else field)
    return np.ascontiguousarray(fields.T).reshape(shape)
