"""The `.cu` files of this folder, and the signatures of the kernels in them."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent

# A fused multiply-add rounds once where the CPU rounds twice.
COMPILE_OPTIONS = ("--std=c++17", "--fmad=false")

# The only types that may cross from Python to a kernel; lanes.cuh defines the names.
DTYPES = {
    "bool": np.dtype(np.bool_),
    "float": np.dtype(np.float32),
    "double": np.dtype(np.float64),
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}

_INCLUDE = re.compile(r'#include "(.+)"')
_COMMENT = re.compile(r"//.*")
_KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\([^)]*\)\s*)?(\w+)\s*\(([^)]*)\)")
_STRUCT = re.compile(r"struct (\w+) \{([^{}]*)\};")
_DECLARATION = re.compile(r"(?:const\s+)?(\w+)\s*(\*?)\s*(?:__restrict__\s+)?\b(\w+)")
_CONSTANT = re.compile(r"constexpr \w+ (\w+) = (\d+);")


@dataclass(frozen=True)
class Parameter:
    """A kernel's parameter, or a field of a struct that is passed to one by value."""

    name: str
    dtype: np.dtype
    """Of a scalar, of an array's items, or of a whole struct."""
    is_array: bool = False
    fields: tuple["Parameter", ...] = ()


@dataclass(frozen=True, eq=False)
class CudaSource:
    """One `.cu` file, with its headers pasted in so that CuPy's cache sees them change."""

    name: str
    text: str
    kernels: dict[str, tuple[Parameter, ...]]
    constants: dict[str, int]


@cache
def all_sources() -> tuple[CudaSource, ...]:
    """Every `.cu` file of the package."""
    return tuple(read_source(path) for path in sorted(FOLDER.glob("*.cu")))


@cache
def constant(name: str) -> int:
    """The value of a `constexpr` integer that kernels and their launchers must agree on."""
    (value,) = {source.constants[name] for source in all_sources() if name in source.constants}
    return value


def read_source(path: Path) -> CudaSource:
    """Read a `.cu` file and parse its kernels' signatures."""
    text = _paste_headers(path, set())
    code = _COMMENT.sub("", text)
    structs = dict(_STRUCT.findall(code))
    kernels = {name: _parse(text, ",", structs) for name, text in _KERNEL.findall(code)}
    constants = {name: int(value) for name, value in _CONSTANT.findall(code)}
    return CudaSource(path.name, text, kernels, constants)


def _paste_headers(path: Path, seen: set[str]) -> str:
    lines = [f'#line 1 "{path.name}"']
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        include = _INCLUDE.match(line)
        if include and include[1] not in seen:
            seen.add(include[1])
            lines += [
                _paste_headers(FOLDER / include[1], seen),
                f'#line {number + 1} "{path.name}"',
            ]
        else:
            lines.append("" if include else line)
    return "\n".join(lines) + "\n"


def _parse(declarations: str, separator: str, structs: dict[str, str]) -> tuple[Parameter, ...]:
    parameters = []
    for declaration in filter(None, map(str.strip, declarations.split(separator))):
        match = _DECLARATION.fullmatch(declaration)
        if match and match[1] in DTYPES:
            parameters.append(Parameter(match[3], DTYPES[match[1]], is_array=bool(match[2])))
        elif match and match[1] in structs and not match[2]:
            fields = _parse(structs[match[1]], ";", structs)
            layout = [
                (field.name, np.uint64 if field.is_array else field.dtype) for field in fields
            ]
            parameters.append(Parameter(match[3], np.dtype(layout, align=True), fields=fields))
        else:
            raise TypeError(
                f"a kernel cannot take `{declaration}`: use one of {', '.join(DTYPES)}, "
                "a pointer to one, or a plain struct of those"
            )
    return tuple(parameters)
