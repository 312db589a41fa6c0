"""Reading and writing elements of any dtype, and arithmetic that every kernel shares.

bfloat16 is converted through its bits, so that the interpreter and the GPU do the same thing.
"""

import triton
import triton.language as tl


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    """16-bit floats become float32."""
    if value.dtype == tl.bfloat16:
        value = (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif value.dtype == tl.float16:
        value = value.to(tl.float32)
    return value


@triton.jit
def read(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """16-bit floats come as float32. Outside `mask` the result is arbitrary."""
    return widen(tl.load(pointer, mask=mask))


@triton.jit
def convert(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """16-bit floats are rounded to even."""
    if tl.bfloat16 == DTYPE:
        bits = value.to(tl.float32).to(tl.uint32, bitcast=True)
        rounded = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        converted = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        converted = value.to(DTYPE)
    return converted


@triton.jit
def decode_bits(word: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The value of `DTYPE` that the low bits of an int64 hold."""
    if DTYPE.primitive_bitwidth == 8:
        word = word.to(tl.int8)
    elif DTYPE.primitive_bitwidth == 16:
        word = word.to(tl.int16)
    elif DTYPE.primitive_bitwidth == 32:
        word = word.to(tl.int32)
    return word.to(DTYPE, bitcast=True)


@triton.jit
def load_int32(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.int32)


@triton.jit
def clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    value = tl.where(value > low, value, low)  # NaN becomes `low`, which is safe to index with
    return tl.where(value < high, value, high)


@triton.jit
def any_of(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32), axis=0) > 0


@triton.jit
def blend(lighter: tl.tensor, heavier: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """`weight`, at least 0.5, is that of `heavier`. In this order a constant and an infinity stay exactly that."""
    return tl.fma(weight, heavier, (1 - weight) * lighter)


@triton.jit
def corner_weight(corner: tl.tensor, weight0: tl.tensor, weight1: tl.tensor, weight2: tl.tensor) -> tl.tensor:
    """The linear weight of one of a cell's 8 corners, whose three bits say along which axes it is the far one."""
    return (
        tl.abs(1 - (corner >> 2) - weight0)
        * tl.abs(1 - ((corner >> 1) & 1) - weight1)
        * tl.abs(1 - (corner & 1) - weight2)
    )


@triton.jit
def update_argmax(value: tl.tensor, channel: tl.tensor, maximum: tl.tensor, label: tl.tensor) -> tuple:
    """The running maximum and its channel. The first NaN wins, as in torch."""
    is_larger = ~(value <= maximum) & (maximum == maximum)
    return tl.where(is_larger, value, maximum), tl.where(is_larger, channel, label)
