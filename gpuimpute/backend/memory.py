"""Sizes of memory: as users write them, and as the host has free."""

from __future__ import annotations

import re
from pathlib import Path

import psutil

from gpuimpute.errors import InputError

_CGROUP = Path("/sys/fs/cgroup")
_MEMORY = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_memory(memory: int | str) -> int:
    """Return the bytes in a number, or in a text such as "500MB" or "2GiB"."""
    match = _MEMORY.fullmatch(str(memory).strip())
    if match is not None:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if size := int(float(number) * (1024 if binary else 1000) ** power):
            return size
    raise InputError(f"memory={memory!r} is not a size; write it as 500MB, 2GB or in bytes")


def free_host_memory() -> int:
    """Return the bytes that this process can still take: in a container, within its limit."""
    free = int(psutil.virtual_memory().available)
    limit = _CGROUP / "memory.max"
    if limit.exists() and (most := limit.read_text().strip()).isdigit():
        free = min(free, max(int(most) - psutil.Process().memory_info().rss, 1))
    return free
