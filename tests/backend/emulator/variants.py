"""Tell apart the kernels that CuPy would compile for itself, which a first run has to wait for.

CuPy writes a kernel for each operation and each variant of its arguments. A variant is the type of
every argument, whether it is a scalar, its number of axes, and whether it is contiguous. Before an
element-wise operation, CuPy merges the axes that are adjacent in the memory of all the arguments.
An operation that CuPy builds from several kernels is counted once here.
"""

from itertools import pairwise

import numpy as np

# These clear memory or copy it, or call libraries that come compiled.
NO_KERNEL = {"zeros", "zeros_like", "sort", "argsort", "matmul", "dot"}
SYNONYMS = {
    **{"sub": "subtract", "mul": "multiply", "truediv": "divide", "true_divide": "divide"},
    **{"floordiv": "floor_divide", "mod": "remainder", "pow": "power", "neg": "negative"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "abs": "absolute"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"eq": "equal", "ne": "not_equal", "flatnonzero": "nonzero"},
    **dict.fromkeys(("astype", "ascontiguousarray", "reshape", "ravel", "flatten"), "copy"),
    **dict.fromkeys(("ones", "ones_like", "full", "full_like"), "fill"),
}
_REFLECTED = {"radd", "rsub", "rmul", "rtruediv", "rfloordiv", "rmod", "rpow", "rand", "ror"}
_IN_PLACE = {"iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "iand", "ior", "ixor"}


def kernel_of(name, arguments, result, axis=None):
    """Describe the kernel that gives `result` from host `arguments`, or return None for none."""
    name = name.strip("_")
    if name in _REFLECTED:
        name, arguments = name[1:], arguments[::-1]
    name = name[1:] if name in _IN_PLACE else name
    name = SYNONYMS.get(name, name)
    results = [np.asarray(part) for part in (result if isinstance(result, tuple) else [result])]
    if name in NO_KERNEL or not any(part.size for part in results):
        return None
    if name in ("fill", "arange"):
        return name, _elementwise([], results[0])
    if name == "copy":
        return _copy(arguments[0], results[0])
    if name in ("where", "clip") or isinstance(getattr(np, name, None), np.ufunc):
        return name, _elementwise(arguments, results[0])
    if name in ("concatenate", "stack"):
        return name, results[0].dtype.name, results[0].ndim
    arrays = [value for value in arguments if isinstance(value, np.ndarray)]
    if name == "nonzero":
        return name, arrays[0].dtype.name, arrays[0].ndim
    return name, *(_reduced(array, axis) for array in arrays)


def kernel_of_indexing(array, key, result):
    """Describe the kernel of ``array[key]``, where the key holds an array."""
    return ("take", array.dtype.name, array.ndim, *_indices(key)) if result.size else None


def kernel_of_assignment(array, key, value):
    """Describe the kernel of ``array[key] = value``."""
    if indices := _indices(key):
        is_scalar = not isinstance(value, np.ndarray)
        return "scatter", array.dtype.name, array.ndim, is_scalar, *indices
    target = np.asarray(array[key])
    if not target.size:
        return None
    if isinstance(value, np.ndarray):
        return _copy(value, target)
    is_cleared = value == 0 and target.flags.c_contiguous
    return None if is_cleared else ("fill", _elementwise([], target))


def _indices(key):
    parts = key if isinstance(key, tuple) else (key,)
    return [(part.dtype.name, part.ndim) for part in parts if isinstance(part, np.ndarray)]


def _copy(source, target):
    is_plain = source.flags.c_contiguous and target.flags.c_contiguous
    if is_plain and (source.dtype, source.size) == (target.dtype, target.size):
        return None
    source = source.reshape(target.shape) if source.size == target.size else source
    return "copy", _elementwise([source], target)


def _elementwise(inputs, result):
    arrays = [value for value in (*inputs, result) if isinstance(value, np.ndarray)]
    views = [np.broadcast_to(array, result.shape) for array in arrays]
    axes = [axis for axis, length in enumerate(result.shape) if length > 1]
    n_axes = 1 + sum(
        any(view.strides[outer] != view.strides[inner] * view.shape[inner] for view in views)
        for outer, inner in pairwise(axes)
    )
    layouts = iter(view.dtype.name + "*" * (not view.flags.c_contiguous) for view in views)
    kinds = (
        next(layouts) if isinstance(value, np.ndarray) else "scalar" for value in (*inputs, result)
    )
    return f"{n_axes}d", *kinds


def _reduced(array, axis):
    """A reduction moves its axis to the front, so only the first axis leaves it contiguous."""
    is_flat = array.flags.c_contiguous and (axis in (None, 0) or array.ndim == 1)
    return array.dtype.name, 1 if is_flat else array.ndim
