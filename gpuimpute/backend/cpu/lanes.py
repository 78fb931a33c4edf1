"""A vector of 16 numbers for Numba kernels, with NumPy's operators.

Numba's own vectoriser gives up on loops as short as one row of a table. These vectors are LLVM's,
so they become AVX-512, AVX2 or NEON as the CPU allows, with the same results. An operation keeps
its element type, wrapping on overflow, and a scalar operand is converted to that type.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing.context import Context
from numba.core.typing.templates import Signature
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16
Vector = Any  # a value of a `Lanes` type, which exists only in compiled code

_Builder: TypeAlias = ir.IRBuilder
_Value: TypeAlias = ir.Value
_Values = Sequence[_Value]
_Emit = Callable[..., _Value]
_Typed = tuple[Signature, _Emit]
_INDEX = ir.IntType(32)
intrinsic: Any = extending.intrinsic  # its stubs do not know that callers omit the first argument


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, LANES))


def _shuffle(builder: _Builder, vector: _Value, order: list[int]) -> _Value:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INDEX, LANES), order))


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
            value = _shuffle(builder, builder.insert_element(blank, scalar, _INDEX(0)), [0] * LANES)
        vectors.append(value)
    return lanes.dtype, vectors


def _compare(builder: _Builder, dtype: Any, symbol: str, left: _Value, right: _Value) -> _Value:
    if isinstance(dtype, types.Float):
        return builder.fcmp_ordered(symbol, left, right)
    return (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(symbol, left, right)


def _define(function: Any, emit: _Emit, element: Any = None) -> None:
    @type_callable(function)
    def result_type(context: Any) -> Any:
        def typer(left: Any, right: Any) -> Any:
            if isinstance(left, Lanes) and (right == left or isinstance(right, types.Number)):
                return Lanes(element or left.dtype)
            return None

        return typer

    @lower_builtin(function, Lanes, types.Any)
    def lower(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        dtype, vectors = _operands(context, builder, call.args, values)
        return emit(builder, dtype, *vectors)


def _arithmetic(for_integers: str, for_floats: str = "") -> _Emit:
    def emit(builder: _Builder, dtype: Any, left: _Value, right: _Value) -> _Value:
        name = for_floats if isinstance(dtype, types.Float) else for_integers
        return getattr(builder, name)(left, right)

    return emit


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
_define(operator.rshift, _arithmetic("lshr"))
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
def store(typing: Context, array: types.Array, start: types.Integer, lanes: Lanes) -> _Typed:
    def emit(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        address = _address(context, builder, array, values, values[2].type)
        builder.store(values[2], address, align=1)
        return context.get_dummy_value()

    return types.void(array, types.intp, Lanes(array.dtype)), emit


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
    source, result = lanes.dtype, Lanes(dtype.instance_type)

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
    result = Lanes(dtype.instance_type)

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
            for step in (8, 4, 2, 1):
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
def lowest_bit(typing: Context, bits: types.Integer) -> _Typed:
    """Return the position of the lowest set bit of an integer that is not 0."""

    def emit(context: BaseContext, builder: _Builder, call: Signature, values: _Values) -> _Value:
        return builder.cttz(values[0], cgutils.true_bit)

    return types.int64(types.int64), emit
