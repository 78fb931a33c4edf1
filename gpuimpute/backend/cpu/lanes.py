"""A vector of 16 numbers for Numba kernels, with NumPy's operators.

Numba's own vectoriser gives up on loops as short as one row of a table. These vectors are LLVM's,
so they become AVX-512, AVX2 or NEON as the CPU allows, with the same results. An operation keeps
its element type, wrapping on overflow, and a scalar operand is converted to that type.

An array of shape (n, 16) is n vectors to `get` and `put`. One of shape (n,) is n vectors of a
single lane, so the same kernel compiles to scalar code where there is work for only one.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing.context import Context
from numba.core.typing.templates import AbstractTemplate, Signature, infer_global
from numba.extending import lower_builtin, models, register_model

LANES = 16
LINE = 64  # bytes in a cache line
Vector = Any  # a value of a `Lanes` type, which exists only in compiled code

_Builder: TypeAlias = ir.IRBuilder
_Value: TypeAlias = ir.Value
_Values = Sequence[_Value]
_Emit = Callable[..., _Value]
_Typed = tuple[Signature, _Emit]
_INDEX = ir.IntType(32)
intrinsic: Any = extending.intrinsic  # its stubs do not know that callers omit the first argument


class Lanes(types.Type):
    def __init__(self, dtype: Any, count: int = LANES) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(name=f"Lanes({dtype}, {count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


def _shuffle(builder: _Builder, vector: _Value, order: list[int]) -> _Value:
    mask = ir.Constant(ir.VectorType(_INDEX, len(order)), order)
    return builder.shuffle_vector(vector, vector, mask)


def _operands(
    context: BaseContext, builder: _Builder, kinds: Sequence[types.Type], values: _Values
) -> tuple[Any, list[_Value]]:
    """Return the element type, and the values with scalars spread over the lanes."""
    lanes = next(kind for kind in kinds if isinstance(kind, Lanes))
    vectors = []
    for kind, value in zip(kinds, values, strict=True):
        if not isinstance(kind, Lanes):
            blank = ir.Constant(context.get_value_type(lanes), None)
            scalar = context.cast(builder, value, kind, lanes.dtype)
            value = builder.insert_element(blank, scalar, _INDEX(0))
            value = _shuffle(builder, value, [0] * lanes.count)
        vectors.append(value)
    return lanes.dtype, vectors


def _compare(builder: _Builder, dtype: Any, symbol: str, left: _Value, right: _Value) -> _Value:
    if isinstance(dtype, types.Float):
        return builder.fcmp_ordered(symbol, left, right)
    return (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(symbol, left, right)


def _define(function: Any, emit: _Emit, element: Any = None) -> None:
    @infer_global(function)
    class ResultType(AbstractTemplate):
        # Numba then asks this before its own templates, which are slow to turn a vector down.
        metadata = {"target": "cpu"}  # noqa: RUF012

        def generic(self, operands: Sequence[Any], keywords: Any) -> Signature | None:
            left, right = operands
            if isinstance(left, Lanes) and (right == left or isinstance(right, types.Number)):
                return Lanes(element or left.dtype, left.count)(left, right)
            return None

    @lower_builtin(function, Lanes, types.Any)
    def lower(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        dtype, vectors = _operands(context, builder, call.args, values)
        return emit(builder, dtype, *vectors)


def _arithmetic(for_integers: str, for_floats: str = "") -> _Emit:
    def emit(builder: _Builder, dtype: Any, left: _Value, right: _Value) -> _Value:
        name = for_floats if isinstance(dtype, types.Float) else for_integers
        return getattr(builder, name)(left, right)

    return emit


def _shift_right(builder: _Builder, dtype: Any, left: _Value, right: _Value) -> _Value:
    return (builder.ashr if dtype.signed else builder.lshr)(left, right)


def _comparison(symbol: str) -> _Emit:
    return lambda builder, dtype, left, right: _compare(builder, dtype, symbol, left, right)


_define(operator.add, _arithmetic("add", "fadd"))
_define(operator.sub, _arithmetic("sub", "fsub"))
_define(operator.mul, _arithmetic("mul", "fmul"))
_define(operator.truediv, _arithmetic("", "fdiv"))
_define(operator.and_, _arithmetic("and_"))
_define(operator.or_, _arithmetic("or_"))
_define(operator.xor, _arithmetic("xor"))
_define(operator.lshift, _arithmetic("shl"))
_define(operator.rshift, _shift_right)
_define(operator.eq, _comparison("=="), types.boolean)
_define(operator.lt, _comparison("<"), types.boolean)
_define(operator.le, _comparison("<="), types.boolean)
_define(operator.gt, _comparison(">"), types.boolean)
_define(operator.ge, _comparison(">="), types.boolean)


def _address(
    context: BaseContext,
    builder: _Builder,
    kind: types.Array,
    values: _Values,
    vector: ir.VectorType,
) -> _Value:
    array, start = values[:2]
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [start]), vector.as_pointer())


@intrinsic
def load(typing: Context, array: types.Array, start: types.Integer) -> _Typed:
    """Read 16 elements from flat position `start`. The caller pads the array."""
    lanes = Lanes(array.dtype)

    def emit(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        address = _address(context, builder, array, values, context.get_value_type(lanes))
        return builder.load(address, align=1)

    return lanes(array, types.intp), emit


@intrinsic
def load_line(typing: Context, array: types.Array, start: types.Integer) -> _Typed:
    """Read LINE elements as one long vector."""
    lanes = Lanes(array.dtype, LINE)

    def emit(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        address = _address(context, builder, array, values, context.get_value_type(lanes))
        return builder.load(address, align=1)

    return lanes(array, types.intp), emit


@intrinsic
def store(typing: Context, array: types.Array, start: types.Integer, lanes: Lanes) -> _Typed:
    def emit(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        address = _address(context, builder, array, values, values[2].type)
        builder.store(values[2], address, align=1)
        return context.get_dummy_value()

    return types.void(array, types.intp, Lanes(array.dtype, lanes.count)), emit


def empty_vectors(count: int, like: np.ndarray) -> np.ndarray:
    """Return `count` float64 vectors as wide as those of `like`, none across two cache lines."""
    shape = (count, *like.shape[1:])
    size = math.prod(shape)
    memory = np.empty(size + 7)
    return memory[-memory.ctypes.data % 64 // 8 :][:size].reshape(shape)


def _lanes_of(vectors: types.Array) -> Lanes:
    return Lanes(vectors.dtype, LANES if vectors.ndim > 1 else 1)


def _vector_address(
    context: BaseContext, builder: _Builder, kind: types.Array, values: _Values
) -> _Value:
    lanes, (vectors, place) = _lanes_of(kind), values[:2]
    start = builder.mul(place, place.type(lanes.count))
    return _address(context, builder, kind, (vectors, start), context.get_value_type(lanes))


@intrinsic
def get(typing: Context, vectors: types.Array, place: types.Integer) -> _Typed:
    def emit(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        return builder.load(_vector_address(context, builder, vectors, values), align=1)

    return _lanes_of(vectors)(vectors, types.intp), emit


@intrinsic
def put(typing: Context, vectors: types.Array, place: types.Integer, lanes: Lanes) -> _Typed:
    def emit(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        builder.store(values[2], _vector_address(context, builder, vectors, values), align=1)
        return context.get_dummy_value()

    return types.void(vectors, types.intp, _lanes_of(vectors)), emit


@intrinsic
def lane_of(typing: Context, vectors: types.Array, place: Any, number: Any) -> _Typed:
    """Read one lane of one vector."""

    def emit(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        vector = _vector_address(context, builder, vectors, values)
        first = builder.bitcast(vector, context.get_value_type(vectors.dtype).as_pointer())
        return builder.load(builder.gep(first, [values[2]]))

    return vectors.dtype(vectors, types.intp, types.intp), emit


@intrinsic
def zeros_of(typing: Context, vectors: types.Array) -> _Typed:
    lanes = _lanes_of(vectors)
    return lanes(vectors), lambda context, *_: ir.Constant(context.get_value_type(lanes), None)


@intrinsic
def reverse(typing: Context, lanes: Lanes) -> _Typed:
    order = list(range(lanes.count))[::-1]
    return lanes(lanes), lambda context, builder, call, values: _shuffle(builder, values[0], order)


@intrinsic
def transpose(
    typing: Context, tile: types.Array, out: types.Array, start: Any, step: Any
) -> _Typed:
    """Write the columns of a (16, 16) `tile` at flat positions `start`, `start + step` and on."""

    def emit(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        (source, target, first, stride), half = values, LANES // 2
        places = [first.type(place) for place in range(LANES)]
        addresses = (_vector_address(context, builder, tile, (source, at)) for at in places)
        vectors = [builder.load(address, align=1) for address in addresses]
        zips = [
            ir.Constant(
                ir.VectorType(_INDEX, LANES), [k + i // 2 + i % 2 * LANES for i in range(LANES)]
            )
            for k in (0, half)
        ]
        for _ in range(4):  # each moves one bit of a number's row into its column
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [builder.shuffle_vector(*pair, mask) for pair in pairs for mask in zips]
        for place, vector in zip(places, vectors, strict=True):
            at = builder.add(first, builder.mul(stride, place))
            builder.store(
                vector, _address(context, builder, out, (target, at), vector.type), align=1
            )
        return context.get_dummy_value()

    return types.void(tile, out, types.intp, types.intp), emit


@intrinsic
def zeros(typing: Context, dtype: types.NumberClass) -> _Typed:
    lanes = Lanes(dtype.instance_type)
    return lanes(dtype), lambda context, *_: ir.Constant(context.get_value_type(lanes), None)


@intrinsic
def lane_numbers(typing: Context) -> _Typed:
    numbers = ir.Constant(ir.VectorType(_INDEX, LANES), list(range(LANES)))
    return Lanes(types.uint32)(), lambda *_: numbers


@intrinsic
def convert(typing: Context, lanes: Lanes, dtype: types.NumberClass) -> _Typed:
    """Convert integers to another width, or to floats."""
    source, result = lanes.dtype, Lanes(dtype.instance_type, lanes.count)

    def emit(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        if isinstance(result.dtype, types.Float):
            cast = builder.sitofp if source.signed else builder.uitofp
        elif result.dtype.bitwidth < source.bitwidth:
            cast = builder.trunc
        else:
            cast = builder.sext if source.signed else builder.zext
        return cast(values[0], context.get_value_type(result))

    return result(lanes, dtype), emit


@intrinsic
def reinterpret(typing: Context, lanes: Lanes, dtype: types.NumberClass) -> _Typed:
    """See the same bits as another type of the same width."""
    result = Lanes(dtype.instance_type, lanes.count)

    def emit(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(lanes, dtype), emit


@intrinsic
def where(typing: Context, mask: Lanes, chosen: Any, other: Any) -> _Typed:
    def emit(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        _, vectors = _operands(context, builder, call.args[1:], values[1:])
        return builder.select(values[0], *vectors)

    return (chosen if isinstance(chosen, Lanes) else other)(mask, chosen, other), emit


@intrinsic
def lane(typing: Context, lanes: Lanes, number: types.Integer) -> _Typed:
    def emit(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        return builder.extract_element(*values)

    return lanes.dtype(lanes, types.intp), emit


def _reduction(combine: _Emit) -> Any:
    """Combine lanes that are 8, 4, 2 and 1 apart, as a GPU's shuffles do."""

    @intrinsic
    def reduce(typing: Context, lanes: Lanes) -> _Typed:
        def emit(
            context: BaseContext, builder: _Builder, call: Signature, values: _Values
        ) -> _Value:
            vector = values[0]
            for step in (8, 4, 2, 1) if lanes.count > 1 else ():
                other = _shuffle(builder, vector, [number ^ step for number in range(LANES)])
                vector = combine(builder, lanes.dtype, vector, other)
            return builder.extract_element(vector, _INDEX(0))

        return lanes.dtype(lanes), emit

    return reduce


def _keep(symbol: str) -> _Emit:
    def emit(builder: _Builder, dtype: Any, left: _Value, right: _Value) -> _Value:
        return builder.select(_compare(builder, dtype, symbol, left, right), left, right)

    return emit


least, greatest = _reduction(_keep("<")), _reduction(_keep(">"))
total = _reduction(_arithmetic("add", "fadd"))


@intrinsic
def nonzero_bits(typing: Context, flags: types.Array, start: types.Integer) -> _Typed:
    """Return one bit for each of 64 bytes, set where the byte is not 0."""

    def emit(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        vector = ir.VectorType(ir.IntType(8), 64)
        loaded = builder.load(_address(context, builder, flags, values, vector), align=1)
        nonzero = builder.icmp_unsigned("!=", loaded, ir.Constant(vector, None))
        return builder.bitcast(nonzero, ir.IntType(64))

    return types.int64(flags, types.intp), emit


@intrinsic
def mask_bits(typing: Context, mask: Lanes) -> _Typed:
    """Return one bit for each of the LINE lanes of a comparison."""

    def emit(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        return builder.bitcast(values[0], ir.IntType(LINE))

    return types.int64(mask), emit


@intrinsic
def lowest_bit(typing: Context, bits: types.Integer) -> _Typed:
    """Return the position of the lowest set bit of an integer that is not 0."""

    def emit(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        return builder.cttz(values[0], cgutils.true_bit)

    return types.int64(types.int64), emit
