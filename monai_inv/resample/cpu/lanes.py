"""Eight numbers as one value in a kernel, which LLVM maps onto whatever vector registers the processor has.

The compiler's own vectoriser leaves gathers scalar and turns selections into masked stores, which are several times
slower. Float arithmetic and comparisons work on lanes as on scalars, and so do `where`, `floor` and the like, so that
one function can serve both. A scalar among lanes takes their type.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from monai_inv.resample.cpu.jit import CPU_FEATURES

WIDTH = 8
_INDEX = ir.IntType(32)


class Lanes(types.Type):
    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), WIDTH))


def _common(context: Any, *kinds: Any) -> Any:
    lanes = [kind for kind in kinds if isinstance(kind, Lanes)]
    return lanes[0] if lanes else context.unify_types(*map(types.unliteral, kinds))


def shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INDEX, len(order)), order))


def as_type(context: Any, builder: Any, value: Any, kind: Any, target: Any) -> Any:
    if isinstance(kind, Lanes):
        return value
    if not isinstance(target, Lanes):
        return context.cast(builder, value, kind, target)
    empty = ir.Constant(context.get_value_type(target), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, kind, target.dtype), _INDEX(0))
    return shuffle(builder, first, empty, [0] * WIDTH)


def _generator(emit: Callable, target: Any) -> Callable:
    """Code that brings the arguments to the type `target`, and hands them to `emit(builder, *values)`."""
    return lambda context, builder, signature, values: emit(
        builder, *(as_type(context, builder, value, kind, target) for value, kind in zip(values, signature.args))
    )


def _llvm(name: str) -> Callable:
    def emit(builder: Any, *values: Any) -> Any:
        kind = values[0].type
        suffix = f"v{WIDTH}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name
        signature = ir.FunctionType(kind, [kind] * len(values))
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}"), values)

    return emit


def _define_operator(function: Callable, emit: Callable[[Any], Callable], compares: bool = False) -> None:
    """`emit(dtype)` gives the instruction for lanes of that dtype."""

    @type_callable(function)
    def _type(context: Any) -> Callable:
        def typer(a: Any, b: Any) -> Any:
            if isinstance(a, Lanes) or isinstance(b, Lanes):
                return Lanes(types.boolean) if compares else _common(context, a, b)
            return None

        return typer

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        target = _common(None, *signature.args)
        return _generator(emit(target.dtype), target)(context, builder, signature, values)

    for scalar in (types.Number, types.Boolean):
        lower_builtin(function, Lanes, scalar)(lower)
        lower_builtin(function, scalar, Lanes)(lower)
    lower_builtin(function, Lanes, Lanes)(lower)


def _instruction(name: str, dtype: Any) -> Callable:
    return getattr(ir.IRBuilder, name)


def _comparison(symbol: str, dtype: Any) -> Callable:
    if isinstance(dtype, types.Integer):
        name = "icmp_signed" if dtype.signed else "icmp_unsigned"
    else:
        name = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
    return lambda builder, a, b: getattr(builder, name)(symbol, a, b)


for _operator, _name in {"add": "fadd", "sub": "fsub", "mul": "fmul", "and_": "and_", "or_": "or_"}.items():
    _define_operator(getattr(operator, _operator), functools.partial(_instruction, _name))
for _operator, _name in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_operator(getattr(operator, _operator), functools.partial(_comparison, _name), compares=True)


def _unary(name: str) -> Any:
    return intrinsic(lambda context, value: (value(value), _generator(_llvm(name), value)))


floor, rint, magnitude = _unary("floor"), _unary("rint"), _unary("fabs")


@intrinsic
def multiply_add(context: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once where the processor can. Among scalars, in the type of `c`."""
    target = _common(context, a, b, c) if any(isinstance(kind, Lanes) for kind in (a, b, c)) else c
    return target(a, b, c), _generator(_llvm("fmuladd"), target)


@intrinsic
def where(context: Any, condition: Any, a: Any, b: Any) -> Any:
    target = _common(context, a, b)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        options = (
            as_type(context, builder, value, kind, target) for value, kind in zip(values[1:], signature.args[1:])
        )
        return builder.select(values[0], *options)

    return target(condition, a, b), generate


@intrinsic
def any_of(context: Any, condition: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.icmp_unsigned("!=", builder.bitcast(values[0], ir.IntType(WIDTH)), ir.IntType(WIDTH)(0))

    return types.boolean(condition), generate


@intrinsic
def spread(context: Any, value: Any) -> Any:
    """`value` in every lane."""
    return Lanes(value)(value), _generator(lambda builder, lanes: lanes, Lanes(value))


@intrinsic
def lanes_of(context: Any, numbers: Any) -> Any:
    """From a tuple of eight numbers of one type."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = ir.Constant(context.get_value_type(signature.return_type), ir.Undefined)
        for index, number in enumerate(cgutils.unpack_tuple(builder, values[0])):
            lanes = builder.insert_element(lanes, number, _INDEX(index))
        return lanes

    return Lanes(numbers.dtype)(numbers), generate


@intrinsic
def lane(context: Any, lanes: Any, index: Any) -> Any:
    return lanes.dtype(lanes, types.intp), lambda context, builder, _, values: builder.extract_element(*values)


def typed_like(value: Any, element: Any) -> Any:
    """The LLVM type `element`, as a vector if `value` is one."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def recast(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
    """Code that converts a number or lanes from one number type to another."""
    kind = typed_like(value, context.get_value_type(target))
    if kind == value.type:
        return value
    widens = source.bitwidth < target.bitwidth
    if isinstance(source, types.Float) and isinstance(target, types.Float):
        return (builder.fpext if widens else builder.fptrunc)(value, kind)
    if isinstance(source, types.Float):
        return (builder.fptosi if target.signed else builder.fptoui)(value, kind)
    if isinstance(target, types.Float):
        return (builder.sitofp if source.signed else builder.uitofp)(value, kind)
    return ((builder.sext if source.signed else builder.zext) if widens else builder.trunc)(value, kind)


@intrinsic
def converted(context: Any, lanes: Any, dtype: Any) -> Any:
    target = dtype.instance_type
    return Lanes(target)(lanes, dtype), lambda context, builder, _, values: recast(
        context, builder, values[0], lanes.dtype, target
    )


@intrinsic
def as_indices(context: Any, lanes: Any) -> Any:
    """Whole float64 from 0 to 2**52 as int64. Few processors convert these, but adding 2**52 leaves the right bits."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = context.get_value_type(signature.return_type)
        shifted = builder.fadd(values[0], ir.Constant(values[0].type, [2.0**52] * WIDTH))
        return builder.and_(builder.bitcast(shifted, kind), ir.Constant(kind, [2**52 - 1] * WIDTH))

    return Lanes(types.int64)(lanes), generate


@intrinsic
def permuted(context: Any, lanes: Any, order: Any) -> Any:
    """Lane `k` of the result is lane `order[k]` of `lanes`, which are floats. `order` is int32."""

    def one_by_one(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = values[0]
        for k in map(_INDEX, range(WIDTH)):
            chosen = builder.extract_element(values[0], builder.extract_element(values[1], k))
            result = builder.insert_element(result, chosen, k)
        return result

    def at_once(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        singles, parts = ir.VectorType(ir.FloatType(), WIDTH), lanes.dtype.bitwidth // 32
        kind = ir.FunctionType(singles, [singles, values[1].type])
        permute = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx2.permps")
        words = builder.bitcast(values[0], ir.VectorType(ir.FloatType(), WIDTH * parts))
        halves = [shuffle(builder, words, words, list(range(part, WIDTH * parts, parts))) for part in range(parts)]
        halves = [builder.call(permute, [half, values[1]]) for half in halves]
        joined = shuffle(builder, halves[0], halves[-1], [k + WIDTH * p for k in range(WIDTH) for p in range(parts)])
        return builder.bitcast(joined, values[0].type)

    return lanes(lanes, order), at_once if "+avx2" in CPU_FEATURES else one_by_one
