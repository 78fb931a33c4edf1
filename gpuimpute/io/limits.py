"""Limits on a line's length and on how far a compressed file expands.

Both lie far above what real tables need. They let a damaged or mistaken file be refused in seconds,
before it has filled the memory.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from gpuimpute.errors import InputError
from gpuimpute.io import access

MAX_LINE_BYTES = 32 * 2**20
# Tables compress 3 to 50 times, and one of mostly zeros up to a few hundred times.
MAX_EXPANSION = 500
ALWAYS_ALLOWED_BYTES = 64 * 2**20
_PIECE = 2**20
_BYTES_PROBED = 2**19


def most_unpacked(n_stored: int) -> int:
    """The most bytes that so many compressed ones may expand to."""
    return max(MAX_EXPANSION * n_stored, ALWAYS_ALLOWED_BYTES)


def check_expansion(url: str, label: str) -> None:
    """Refuse a compressed file whose start expands too far. The rest is watched as it is read.

    Unpacking is far quicker than parsing, so trying it first makes the refusal quick.
    """
    if not access.is_compressed(url):
        return
    system, path = access.resolve(url)
    try:
        with system.open(path, "rb") as stored, access.decompressed(stored, url) as file:
            n_unpacked = 0
            while (piece := file.read(_PIECE)) and stored.tell() < _BYTES_PROBED:
                n_unpacked += len(piece)
                if n_unpacked > most_unpacked(stored.tell()):
                    raise _expands_too_far(label)
    except access.READ_FAILURES as error:
        raise InputError(f"Cannot read {label}: {access.reason(error)}.") from error


def _most_bytes(url: str) -> float:
    """The most that a file may hold once it is unpacked."""
    system, path = access.resolve(url)
    size = system.size(path) if access.is_compressed(url) else None  # A web server may not tell.
    return most_unpacked(size) if size else float("inf")


def _expands_too_far(label: str) -> InputError:
    return InputError(
        f"{label} expands to over {MAX_EXPANSION} times its size, which is the limit. If it "
        "really is a table, unpack it first."
    )


class _WatchedStream(io.RawIOBase):
    """Passes on the bytes of a file, until they go past a limit."""

    def __init__(self, file: IO[bytes], label: str, most_bytes: float, has_lines: bool) -> None:
        self.file, self.label, self.most_bytes, self.has_lines = file, label, most_bytes, has_lines
        self.n_read = self.line_length = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self.file.read(len(buffer))
        self.n_read += len(piece)
        if self.n_read > self.most_bytes:
            raise _expands_too_far(self.label)
        line_end = max(piece.rfind(b"\n"), piece.rfind(b"\r"))
        self.line_length = len(piece) - line_end if line_end >= 0 else self.line_length + len(piece)
        if self.has_lines and self.line_length > MAX_LINE_BYTES:
            raise InputError(
                f"{self.label} has a line of over {MAX_LINE_BYTES >> 20} MB, which is the limit. "
                "If it really is a table, save it as Parquet."
            )
        buffer[: len(piece)] = piece
        return len(piece)


@contextmanager
def open_lines(url: str, label: str) -> Iterator[IO[bytes]]:
    """Open a text file for reading, within both limits."""
    with access.open_bytes(url) as file:
        yield io.BufferedReader(_WatchedStream(file, label, _most_bytes(url), has_lines=True))


def read_whole(url: str, label: str) -> bytes:
    """The content of a file that must be held in memory."""
    try:
        with access.open_bytes(url) as file:
            watched = _WatchedStream(file, label, _most_bytes(url), has_lines=False)
            return b"".join(iter(lambda: watched.read(_PIECE), b""))
    except access.READ_FAILURES as error:
        raise InputError(f"Cannot read {label}: {access.reason(error)}.") from error
