"""Rewrite cupy_api.txt from the installed CuPy. Run this module with `python -m`."""

import inspect
import re
from pathlib import Path

import numpy as np

PATH = Path(__file__).with_name("cupy_api.txt")


def describe(cupy):
    """A line for each name that CuPy shares with NumPy, with its parameters where known."""
    lines = []
    for prefix, ours, theirs in (
        ("", cupy, np),
        ("linalg.", cupy.linalg, np.linalg),
        ("ndarray.", cupy.ndarray, np.ndarray),
    ):
        for name in sorted(set(dir(ours)) & set(dir(theirs))):
            if not name.startswith("_"):
                lines.append(" ".join([prefix + name, *parameters(getattr(ours, name))]))
    return lines


def parameters(function):
    if type(function).__name__ == "ufunc":
        return ["out", "dtype", "casting"]
    if inspect.isfunction(function):
        found = inspect.signature(function).parameters.values()
        return [parameter.name for parameter in found if parameter.kind != parameter.VAR_KEYWORD]
    # Cython writes a method's signature on the first line of its docstring.
    signature = re.match(r"[\w.]+\((.*)\)", getattr(function, "__doc__", None) or "")
    return re.findall(r"(\w+)(?:=[^,]*)?(?:,|$)", signature[1]) if signature else []


if __name__ == "__main__":
    import cupy

    PATH.write_text("\n".join(describe(cupy)) + "\n")
