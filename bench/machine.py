"""The hardware and versions that a result is filed with. No paths and no host names."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

PACKAGES = re.compile(
    r"(gpuimpute|numpy|numba|pandas|pyarrow|scipy|scikit-learn|cupy|cuml|cudf)(-cu(da)?\d+x?)?"
)


def cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()


def hardware() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": _gpus(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def _gpus() -> list[str]:
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    return answer.stdout.splitlines() if answer.returncode == 0 else []


def versions() -> dict[str, str]:
    found = {d.name: d.version for d in metadata.distributions() if PACKAGES.fullmatch(d.name)}
    return {"python": platform.python_version(), **dict(sorted(found.items()))}
