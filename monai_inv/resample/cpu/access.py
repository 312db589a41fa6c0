"""How kernels read and write contiguous arrays: one element, lanes, or blocks.

Indices count through all of an array's rows. Numba has no 16-bit floats, so such an array has one field, whose name
says how to read the bits; kernels see its values as float32. What is written is converted to the array's type.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from monai_inv.resample.cpu.lanes import WIDTH, Lanes, as_type, recast, shuffle, typed_like

CHUNK_BYTES = 32
_SHORT, _WORD = ir.IntType(16), ir.IntType(32)


def _value_type(array: Any) -> Any:
    return types.float32 if isinstance(array.dtype, types.Record) else array.dtype


def _words(like: Any, number: int) -> Any:
    kind = typed_like(like, _WORD)
    return ir.Constant(kind, [number] * kind.count if isinstance(kind, ir.VectorType) else number)


def _decoded(builder: Any, array: Any, bits: Any) -> Any:
    if not isinstance(array.dtype, types.Record):
        return bits
    single = typed_like(bits, ir.FloatType())
    if "float16" in array.dtype.fields:
        return builder.fpext(builder.bitcast(bits, typed_like(bits, ir.HalfType())), single)
    return builder.bitcast(builder.shl(builder.zext(bits, typed_like(bits, _WORD)), _words(bits, 16)), single)


def _encoded(context: Any, builder: Any, array: Any, value: Any, kind: Any) -> Any:
    value = recast(context, builder, value, kind, _value_type(array))
    if not isinstance(array.dtype, types.Record):
        return value
    if "float16" in array.dtype.fields:
        return builder.bitcast(builder.fptrunc(value, typed_like(value, ir.HalfType())), typed_like(value, _SHORT))
    bits = builder.bitcast(value, typed_like(value, _WORD))
    is_odd = builder.and_(builder.lshr(bits, _words(bits, 16)), _words(bits, 1))
    to_even = builder.lshr(builder.add(builder.add(bits, _words(bits, 0x7FFF)), is_odd), _words(bits, 16))
    rounded = builder.select(builder.fcmp_ordered("==", value, value), to_even, _words(bits, 0x7FC0))
    return builder.trunc(rounded, typed_like(value, _SHORT))


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any, count: int) -> tuple[Any, Any]:
    """A pointer to `count` elements from `index`, and their LLVM type."""
    array = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        for end in (index, builder.add(index, index.type(count - 1))):
            cgutils.do_boundscheck(context, builder, end, array.nitems)
    element = _SHORT if isinstance(kind.dtype, types.Record) else context.get_value_type(kind.dtype)
    elements = ir.VectorType(element, count) if count > 1 else element
    first = builder.gep(builder.bitcast(array.data, element.as_pointer()), [index])
    return builder.bitcast(first, elements.as_pointer()), elements


def _load(context: Any, builder: Any, kind: Any, array: Any, index: Any, count: int = WIDTH) -> Any:
    pointer, elements = _address(context, builder, kind, array, index, count)
    return builder.load(pointer, align=1, typ=elements)


def _store(context: Any, builder: Any, kind: Any, array: Any, index: Any, bits: Any) -> Any:
    builder.store(bits, _address(context, builder, kind, array, index, getattr(bits.type, "count", 1))[0], align=1)
    return context.get_dummy_value()


@intrinsic
def read(context: Any, array: Any, index: Any) -> Any:
    return _value_type(array)(array, types.intp), lambda context, builder, _, values: _decoded(
        builder, array, _load(context, builder, array, values[0], values[1], 1)
    )


@intrinsic
def write(context: Any, array: Any, index: Any, value: Any) -> Any:
    return types.none(array, types.intp, value), lambda context, builder, _, values: _store(
        context, builder, array, values[0], values[1], _encoded(context, builder, array, values[2], value)
    )


@intrinsic
def load(context: Any, array: Any, index: Any) -> Any:
    """The lanes from `index` on."""
    return Lanes(_value_type(array))(array, types.intp), lambda context, builder, _, values: _decoded(
        builder, array, _load(context, builder, array, *values)
    )


@intrinsic
def save(context: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Write lanes, or one number eight times."""
    kind = lanes if isinstance(lanes, Lanes) else Lanes(_value_type(array))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = as_type(context, builder, values[2], lanes, kind)
        return _store(
            context, builder, array, values[0], values[1], _encoded(context, builder, array, value, kind.dtype)
        )

    return types.none(array, types.intp, lanes), generate


@intrinsic
def eight(context: Any, array: Any, index: Any) -> Any:
    """The eight elements from `index` on as a tuple, which is how `gather` takes offsets."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        places = [builder.add(values[1], values[1].type(k)) for k in range(WIDTH)]
        found = [_load(context, builder, array, values[0], place, 1) for place in places]
        return context.make_tuple(builder, signature.return_type, found)

    return types.UniTuple(array.dtype, WIDTH)(array, types.intp), generate


@intrinsic
def gather(context: Any, array: Any, start: Any, offsets: Any) -> Any:
    """The lanes at `start` plus each of eight `offsets`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        places = [builder.add(values[1], offset) for offset in cgutils.unpack_tuple(builder, values[2])]
        found = [_load(context, builder, array, values[0], place, 1) for place in places]
        lanes = ir.Constant(ir.VectorType(found[0].type, WIDTH), ir.Undefined)
        for index, bits in enumerate(found):
            lanes = builder.insert_element(lanes, bits, _WORD(index))
        return _decoded(builder, array, lanes)

    return Lanes(_value_type(array))(array, types.intp, offsets), generate


@intrinsic
def gather_pairs(context: Any, array: Any, start: Any, offsets: Any) -> Any:
    """As `gather` at `start` and at `start + 1`, in half the loads."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        places = [builder.add(values[1], offset) for offset in cgutils.unpack_tuple(builder, values[2])]
        # In this order, sorting the pairs apart moves nothing between the halves of a register.
        pieces = [_load(context, builder, array, values[0], places[k], 2) for k in (0, 1, 4, 5, 2, 3, 6, 7)]
        for size in (4, 8):
            pieces = [shuffle(builder, a, b, list(range(size))) for a, b in zip(pieces[::2], pieces[1::2])]
        firsts = [0, 2, 8, 10, 4, 6, 12, 14]
        both = [shuffle(builder, pieces[0], pieces[1], [index + odd for index in firsts]) for odd in (0, 1)]
        return context.make_tuple(builder, signature.return_type, [_decoded(builder, array, each) for each in both])

    return types.UniTuple(Lanes(_value_type(array)), 2)(array, types.intp, offsets), generate


@intrinsic
def copy_run(context: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """Take `count` elements from `start` of `source` to `to` of `target`, which is of the same type."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = []
        for kind, array, index in ((target, *values[:2]), (source, *values[2:4])):
            last = builder.add(index, builder.sub(values[4], index.type(1)))
            _address(context, builder, kind, array, last, 1)  # only for its bounds check
            pointers.append(_address(context, builder, kind, array, index, 1)[0])
        cgutils.raw_memcpy(builder, *pointers, values[4], source.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.none(target, types.intp, source, types.intp, types.intp), generate


@intrinsic
def reverse_chunk(context: Any, target: Any, to: Any, source: Any, start: Any) -> Any:
    """As `copy_run` for `CHUNK_BYTES`, with the last element first."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count = CHUNK_BYTES * 8 // source.dtype.bitwidth
        bits = _load(context, builder, source, values[2], values[3], count)
        backward = shuffle(builder, bits, bits, list(range(count))[::-1])
        return _store(context, builder, target, values[0], values[1], backward)

    return types.none(target, types.intp, source, types.intp), generate


@intrinsic
def transpose_block(
    context: Any, target: Any, to: Any, target_stride: Any, source: Any, start: Any, stride: Any
) -> Any:
    """Write the 8 x 8 block at `start` of `source` to `to` of `target`, transposed."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def row(first: Any, step: Any, index: int) -> Any:
            return builder.add(first, builder.mul(step, step.type(index)))

        rows = [_load(context, builder, source, values[3], row(values[4], values[5], k)) for k in range(WIDTH)]
        for size in (1, 2, 4):  # swap the off-diagonal blocks of each size
            for upper in (index for index in range(WIDTH) if not index & size):
                pair = rows[upper], rows[upper + size]
                rows[upper] = shuffle(builder, *pair, [k - size + WIDTH if k & size else k for k in range(WIDTH)])
                rows[upper + size] = shuffle(
                    builder, *pair, [k + WIDTH if k & size else k + size for k in range(WIDTH)]
                )
        for index, bits in enumerate(rows):
            bits = _encoded(context, builder, target, _decoded(builder, source, bits), _value_type(source))
            _store(context, builder, target, values[0], row(values[1], values[2], index), bits)
        return context.get_dummy_value()

    return types.none(target, types.intp, types.intp, source, types.intp, types.intp), generate


@intrinsic
def prefetch(context: Any, array: Any, index: Any) -> Any:
    """Start fetching `array[index]` into the second-level cache. Any index is safe."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _WORD, _WORD, _WORD])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), _WORD(0), _WORD(2), _WORD(1)])
        return context.get_dummy_value()

    return types.none(array, types.intp), generate


def _bit_cast(source: Any, target: Any) -> Any:
    def typer(context: Any, value: Any) -> Any:
        return target(source), lambda context, builder, _, args: builder.bitcast(
            args[0], context.get_value_type(target)
        )

    return intrinsic(typer)


float_from_bits = _bit_cast(types.uint32, types.float32)
bits_of_float = _bit_cast(types.float32, types.uint32)
