"""A stand-in for `cupy.ndarray` that refuses what CuPy refuses, and counts what a GPU would do."""

import threading
import weakref
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from tests.backend.emulator.describe_cupy import PATH
from tests.backend.emulator.variants import kernel_of, kernel_of_assignment, kernel_of_indexing

POISON = 0xCD
API = {name: set(rest) for name, *rest in map(str.split, PATH.read_text().splitlines())}

# The size of these results depends on the data, so the host waits for the device.
SYNCHRONISING = {
    *("nonzero", "flatnonzero", "argwhere", "extract", "compress", "trim_zeros"),
    *("unique", "unique_counts", "unique_inverse", "unique_values", "unique_all"),
    *("bincount", "histogram", "setdiff1d", "intersect1d", "union1d"),
}
# A GPU sums in another order and has its own mathematical library. These are computed in extended
# precision here, so that code which needs NumPy's last bit fails as it would there.
ROUNDING_DIFFERS = {
    *("sum", "nansum", "mean", "nanmean", "var", "nanvar", "std", "nanstd", "cumsum", "prod"),
    *("dot", "matmul", "__matmul__", "einsum", "tensordot", "average"),
    *("log", "log1p", "log2", "exp", "expm1", "tanh", "arcsinh", "sinh"),
    *("power", "__pow__", "__rpow__", "sin", "cos", "arctan2"),
}
# CuPy divides floats with a remainder by floor(x / y), where NumPy starts from fmod. So it makes
# 2.0 // 0.2 ten, and NumPy nine.
FLOORED = {
    **dict.fromkeys(("floor_divide", "__floordiv__"), lambda x, y: np.floor(x / y)),
    **dict.fromkeys(("mod", "remainder", "__mod__"), lambda x, y: x - np.floor(x / y) * y),
    "__rfloordiv__": lambda y, x: np.floor(x / y),
    "__rmod__": lambda y, x: x - np.floor(x / y) * y,
}
# CuPy's other new arrays are C-ordered, where NumPy's follow the layout of the inputs.
KEEPS_ORDER = {
    *("astype", "copy", "asfortranarray", "empty", "zeros", "ones", "full"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
}
# These take a shape, a number or a sequence of arrays first, where the others need an array.
NO_ARRAY_FIRST = {
    *("empty", "zeros", "ones", "full", "arange", "linspace", "eye", "identity", "tri", "indices"),
    *("concatenate", "stack", "hstack", "vstack", "column_stack", "einsum", "ix_"),
    *("triu_indices", "tril_indices", "diag_indices", "ndim", "shape", "size", "isscalar"),
    *("result_type", "issubdtype", "can_cast", "promote_types", "broadcast_shapes"),
}


@dataclass
class Counters:
    """What has been asked of the device since `reset`."""

    launches: int = 0
    """Of our own kernels."""
    operations: int = 0
    """CuPy calls that would launch at least one of its kernels."""
    syncs: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    peak_bytes: int = 0
    cupy_kernels: set = field(default_factory=set)
    """The distinct kernels that CuPy would compile for those calls."""

    def count_operation(self, kernel):
        self.operations += 1
        if kernel is not None:
            self.cupy_kernels.add(kernel)

    def reset(self):
        self.__init__(peak_bytes=memory.used)


@dataclass
class Memory:
    capacity: int = 4 * 2**30
    used: int = 0


class OutOfMemoryError(MemoryError):
    pass


class Current(threading.local):
    """Each thread's current device."""

    id = 0


counters = Counters()
current = Current()
memory = Memory()
exposed: dict[int, int] = {}
"""Bytes at each address taken since the last launch. A kernel may touch only those it is given."""
_owners: set[int] = set()


def wrap(result):
    """Move a NumPy result to the pretend device. Scalars become 0-d arrays, as in CuPy."""
    if isinstance(result, tuple) and hasattr(result, "_fields"):
        return type(result)(*map(wrap, result))
    if isinstance(result, tuple | list):
        return type(result)(map(wrap, result))
    if not isinstance(result, np.ndarray | np.generic):
        return result
    values = np.asarray(result)
    if values.dtype.kind not in "biufc":
        raise ValueError(f"Unsupported dtype {values.dtype}")
    owner = values.base if isinstance(values.base, np.ndarray) else values
    if id(owner) not in _owners:
        if memory.used + owner.nbytes > memory.capacity:
            raise OutOfMemoryError(f"Out of memory allocating {owner.nbytes:,} bytes")
        memory.used += owner.nbytes
        counters.peak_bytes = max(counters.peak_bytes, memory.used)
        _owners.add(id(owner))
        weakref.finalize(owner, _forget, id(owner), owner.nbytes)
    return ndarray(values)


def _forget(owner, n_bytes):
    _owners.discard(owner)
    memory.used -= n_bytes


def unwrap(value):
    if isinstance(value, ndarray):
        return value._values
    if isinstance(value, tuple | list):
        return type(value)(map(unwrap, value))
    if hasattr(value, "__array__") and not isinstance(value, np.generic | type):
        raise TypeError(f"Unsupported type {type(value)}: copy host data to the device first")
    return value


def call(name, function, args, kwargs):
    """Run a NumPy function on device arrays, within what CuPy's namesake accepts."""
    short = name.rpartition(".")[2]
    if unknown := set(kwargs) - API[name]:
        raise TypeError(f"cupy.{name}() takes no argument {sorted(unknown)}")
    if kwargs.get("kind") not in (None, "stable"):
        raise ValueError("kind can only be None or 'stable'")
    if short == "unique" and kwargs.get("axis") is not None:
        raise NotImplementedError("cupy.unique(axis=) sorts in Python, unusably slowly")
    if isinstance(function, np.ufunc) or short in ("where", "searchsorted", "isin"):
        if any(isinstance(value, list | tuple) for value in args):
            raise TypeError(f"cupy.{name}() takes no lists")
    elif args and short not in NO_ARRAY_FIRST and not isinstance(args[0], ndarray):
        raise TypeError(f"cupy.{name}() needs a device array, not {type(args[0])}")
    if name == "ndarray.sort" and not args[0].flags.c_contiguous:
        raise NotImplementedError("Sorting non-contiguous array is not supported.")
    if short in ("sort", "argsort"):
        kwargs = {**kwargs, "kind": "stable"}
    counters.syncs += short in SYNCHRONISING or (short == "where" and len(args) == 1)
    result = _compute(short, function, unwrap(args), {k: unwrap(v) for k, v in kwargs.items()})
    if short in ("empty", "empty_like"):
        result.ravel("K").view(np.uint8).fill(POISON)
    elif short == "count_nonzero":
        result = np.asarray(result)
    is_view = args and isinstance(args[0], ndarray) and _is_view(result, args[0]._values)
    if short not in KEEPS_ORDER:
        result = _c_ordered(result, (*args, *kwargs.values()))
    if not (is_view or short.startswith("empty")):
        counters.count_operation(kernel_of(short, unwrap(args), result, kwargs.get("axis")))
    return wrap(result)


def _c_ordered(result, inputs):
    """Lay a new array out as CuPy would. A view of one of the inputs stays as it is."""
    sources = (value._values for value in inputs if isinstance(value, ndarray))
    if not isinstance(result, np.ndarray) or any(_is_view(result, source) for source in sources):
        return result
    return np.asarray(result, order="C")


def _compute(name, function, args, kwargs):
    with np.errstate(all="ignore"):
        result = function(*args, **kwargs)
        if name in FLOORED and not kwargs and np.result_type(result).kind == "f":
            return FLOORED[name](*args)
        if name in ("power", "__pow__") and np.ndim(args[1]) == 0 and args[1] == 2:
            return result  # Rounding a square twice would make it worse than either device's.
        if name not in ROUNDING_DIFFERS or "out" in kwargs or np.result_type(result) != np.float64:
            return result
        wide = (arg.astype(np.longdouble) if isinstance(arg, np.ndarray) else arg for arg in args)
        return function(*wide, **kwargs).astype(np.float64)


def _is_view(result, source):
    return isinstance(result, np.ndarray) and np.may_share_memory(result, source)


def _index(key):
    """CuPy copies host index arrays to the device, and waits for the count of a mask."""
    if isinstance(key, tuple):
        return tuple(map(_index, key))
    if isinstance(key, np.ndarray | list):
        counters.bytes_to_device += np.asarray(key).nbytes
        return np.asarray(key, dtype=None if len(key) else np.intp)
    return unwrap(key)


def _masks(key):
    parts = key if isinstance(key, tuple) else (key,)
    return [part for part in parts if isinstance(part, np.ndarray) and part.dtype == bool]


class ndarray:
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, values):
        self._values = values
        self.device = SimpleNamespace(id=current.id)

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags"):
            return getattr(self._values, name)
        if f"ndarray.{name}" not in API:
            raise AttributeError(f"'cupy.ndarray' object has no attribute {name!r}")
        method = getattr(np.ndarray, name)
        if not callable(method):
            return wrap(getattr(self._values, name))
        return lambda *args, **kwargs: call(f"ndarray.{name}", method, (self, *args), kwargs)

    @property
    def data(self):
        address = self._values.ctypes.data if self.size else 0
        exposed[address] = max(exposed.get(address, 0), self.nbytes)
        return SimpleNamespace(ptr=address)

    @property
    def __cuda_array_interface__(self):
        return {**self._values.__array_interface__, "version": 3}

    def get(self, stream=None, order="C"):
        counters.syncs += 1
        counters.bytes_to_host += self.nbytes
        return self._values.copy(order)

    def set(self, values):
        if values.dtype != self.dtype or values.shape != self.shape:
            raise TypeError("set() needs a host array of the same dtype and shape")
        counters.bytes_to_device += self.nbytes
        self._values[...] = values

    def __getitem__(self, key):
        key = _index(key)
        counters.syncs += len(_masks(key))
        result = self._values[key]
        if isinstance(result, np.ndarray) and not _is_view(result, self._values):
            counters.count_operation(kernel_of_indexing(self._values, key, result))
        return wrap(_c_ordered(result, [self]))

    def __setitem__(self, key, value):
        key = _index(key)
        if isinstance(value, list | tuple):
            raise TypeError("copy a list to the device before assigning it")
        if isinstance(value, ndarray) or isinstance(key, tuple):
            counters.syncs += len(_masks(key))
        self._values[key] = unwrap(value)
        counters.count_operation(kernel_of_assignment(self._values, key, unwrap(value)))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if method != "__call__" or ufunc.__name__ not in API:
            return NotImplemented
        return call(ufunc.__name__, ufunc, inputs, kwargs)

    def __array_function__(self, function, types, args, kwargs):
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        return call(name, function, args, kwargs) if name in API else NotImplemented

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[position] for position in range(len(self)))

    def __reduce__(self):
        return wrap, (self.get(),)

    def __repr__(self):
        return f"device {self._values!r}"

    def __format__(self, spec):
        return format(self.get(), spec)


def _operator(name):
    def method(self, *others):
        if any(isinstance(other, list | tuple) for other in others):
            raise TypeError(f"Unsupported type {type(others[0])}")
        operands = unwrap((self, *others))
        result = _c_ordered(_compute(name, getattr(np.ndarray, name), operands, {}), [self])
        counters.count_operation(kernel_of(name, operands, result))
        return wrap(result)

    return method


def _through_host(name):
    return lambda self: getattr(self.get(), name)()


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split():  # noqa: SIM905
    for _form in ("__{}__", "__r{}__", "__i{}__"):
        setattr(ndarray, _form.format(_name), _operator(_form.format(_name)))
for _name in ("lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "abs", "invert"):
    setattr(ndarray, f"__{_name}__", _operator(f"__{_name}__"))
for _name in ("__bool__", "__int__", "__float__", "item", "tolist", "tobytes"):
    setattr(ndarray, _name, _through_host(_name))
