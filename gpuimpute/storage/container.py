"""The bytes of a model file: a JSON header and plain arrays under one checksum.

docs/stored-models.md describes the layout.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import struct
from typing import Any

import numpy as np

from gpuimpute.errors import InputError
from gpuimpute.io.access import atomic_write, reason, resolve
from gpuimpute.settings import mention
from gpuimpute.storage.planes import expand, squeeze
from gpuimpute.storage.upgrades import upgrade_header

MAGIC = b"\x89gpuimpute\r\n"
# Version 3 has the frame of version 2. It holds classes and parameters that the release before it
# lacks, and the new number makes that release ask for an upgrade instead of reporting damage.
VERSION = 3
_START = struct.Struct("<12sIQQ")  # the magic, the version, bytes of header, bytes of file
# What using a header of the wrong form can raise.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
_ALIGNMENT = 64
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_LEAST_SQUEEZED, _MOST_RATIO = 2**10, 64
_DTYPES = ("|b1", "|u1", "<i4", "<u4", "<i8", "<f4", "<f8")


def _padding(size: int) -> int:
    return -size % _ALIGNMENT


def _room(n_bytes: int, n_stored: int) -> int:
    """An array's bytes in the file. They bound its size, so a small file cannot exhaust memory."""
    room = max(n_stored, n_bytes // _MOST_RATIO)
    return room + _padding(room)


def write_model(path: Any, model: dict[str, Any], arrays: list[np.ndarray]) -> None:
    """Write atomically. `model` is in JSON's types, and refers to `arrays` by number."""
    described, parts = [], list[Any]()
    for array in arrays:
        entry: dict[str, Any] = {"dtype": array.dtype.str, "shape": array.shape}
        data: Any = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if array.nbytes >= _LEAST_SQUEEZED:
            data, entry["differenced"] = squeeze(array)
            entry["squeezed"] = len(data)
        room = _room(array.nbytes, len(data))
        parts += [data, bytes(room - len(data))]
        described.append(entry)
    header = json.dumps({"model": model, "arrays": described}, allow_nan=False).encode()
    header += b" " * _padding(_START.size + len(header))
    parts.insert(0, header)
    size = _START.size + sum(map(len, parts)) + _CHECKSUM_BYTES
    checksum = hashlib.sha256()
    with atomic_write(path) as file:
        for part in (_START.pack(MAGIC, VERSION, len(header), size), *parts):
            checksum.update(part)
            file.write(memoryview(part))
        file.write(checksum.digest())


def read_model(path: Any) -> tuple[Any, list[np.ndarray]]:
    """Undo `write_model`. The arrays take at most 64 times the size of the file."""
    name = os.fspath(path)
    system, place = resolve(name)
    try:
        with system.open(place, "rb") as file:
            start = file.read(_START.size)
            version, n_header, size = _check_start(name, start, system.size(place))
            content = np.zeros(size, np.uint8)
            content[: _START.size] = np.frombuffer(start, np.uint8)
            file.readinto(content[_START.size :].data)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {reason(error)}.") from error
    body, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    if hashlib.sha256(body.data).digest() != checksum.tobytes():
        raise damaged(name, "its checksum does not match")
    try:
        first = _START.size + n_header
        header = json.loads(body[_START.size : first].tobytes())
        return upgrade_header(version, header["model"]), _split(body, first, header["arrays"])
    except MALFORMED as error:
        raise damaged(name, f"its header is malformed ({error})") from error


def damaged(name: str, cause: str) -> InputError:
    return InputError(f"{name} is damaged: {cause}. Copy it again, or fit and save a new model.")


def _check_start(name: str, start: bytes, actual_size: int) -> tuple[int, int, int]:
    if not start or not MAGIC.startswith(start[: len(MAGIC)]):
        raise InputError(
            f"{name} is not a gpuimpute model. Make one with imputer.save(), or with the "
            f"command's {mention('save_model')}."
        )
    if len(start) < _START.size:
        raise damaged(name, "it is truncated")
    _, version, n_header, size = _START.unpack(start)
    if version > VERSION:
        raise InputError(
            f"{name} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade gpuimpute."
        )
    if actual_size < size:
        raise damaged(name, f"it is truncated to {actual_size:,} of {size:,} bytes")
    if version < 1 or actual_size > size or size < _START.size + n_header + _CHECKSUM_BYTES:
        raise damaged(name, "its first bytes do not describe it")
    return version, n_header, size


def _split(body: np.ndarray, first: int, described: list[Any]) -> list[np.ndarray]:
    arrays = []
    for entry in described:
        dtype, shape = entry["dtype"], entry["shape"]
        if dtype not in _DTYPES or not all(type(side) is int and side >= 0 for side in shape):
            raise ValueError("an array has an unknown type or shape")
        size = math.prod(shape) * np.dtype(dtype).itemsize
        n_stored = entry.get("squeezed", size)
        data, room = body[first : first + n_stored], _room(size, n_stored)
        if first % _ALIGNMENT or len(data) != n_stored or first + room > len(body):
            raise ValueError("an array does not match its description")
        if "squeezed" in entry:
            arrays.append(expand(data, np.dtype(dtype), tuple(shape), entry["differenced"]))
        else:
            arrays.append(data.view(dtype).reshape(shape))
        if dtype == "|b1" and (arrays[-1].view(np.uint8) > 1).any():
            raise ValueError("an array does not match its description")
        first += room
    if first != len(body):
        raise ValueError("the arrays do not fill the file")
    return arrays
