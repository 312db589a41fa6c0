"""Tensors of any dtype and strides as flat arrays for kernels, and new tensors for them to write."""

import ctypes
import math
import platform
import threading
from typing import Any

import numpy as np
import torch

from monai_inv.errors import GeometryError
from monai_inv.resample.cpu.jit import CPU_FEATURES

_NUMPY_DTYPES: dict[torch.dtype, np.dtype] = {
    torch.float16: np.dtype([("float16", np.uint16)], align=True),
    torch.bfloat16: np.dtype([("bfloat16", np.uint16)], align=True),
    torch.bool: np.dtype(np.uint8),
}
BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_kept = threading.local()

_CONVERTS_FLOAT16 = platform.machine().lower() in ("arm64", "aarch64") or {"+avx2", "+f16c"} <= CPU_FEATURES


def runs_numba(tensor: torch.Tensor) -> bool:
    """Whether the kernels can read it. For float16 they need an instruction that old processors lack."""
    return tensor.is_cpu and (_CONVERTS_FLOAT16 or tensor.dtype != torch.float16)


def flat(tensor: torch.Tensor, as_bits: bool = False) -> np.ndarray:
    """All the memory that a CPU tensor spans, from its first element. `as_bits` types it by size alone."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if not tensor.is_contiguous():
        span = 1 + sum([(length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride())])
        tensor = tensor.as_strided((span,), (1,))
    dtype = tensor.dtype
    array = (tensor.view(torch.int16) if dtype == torch.bfloat16 else tensor).numpy().ravel()
    wanted = BITS[array.itemsize] if as_bits else _NUMPY_DTYPES.get(dtype)
    return array if wanted is None else array.view(wanted)


def allocate(shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool = False) -> torch.Tensor:
    """Through NumPy, which asks for huge pages: they make the first write several times faster."""
    try:
        array = (np.zeros if zeroed else np.empty)((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)
    except MemoryError as error:
        raise GeometryError(
            f"an output of shape {shape} needs {math.prod(shape) * dtype.itemsize / 2**30:.0f} GiB, which is too large "
            "for this machine. Check the sizes and spacings; for class scores, pass argmax=True."
        ) from error
    return torch.from_numpy(array).view(dtype)


def with_room(count: int) -> int:
    """A scratch row's length for `count` elements and whole lanes past them, such that the next row is aligned too."""
    return (count + 23) // 16 * 16


def new_scratch(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Uninitialised, and starting on a cache line: lanes that straddle two take twice as long."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % 64)


def reused_scratch(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """As `new_scratch`, but valid only until this thread's next call. New pages can cost more than a small job."""
    size = math.prod(shape) * dtype.itemsize
    if len(getattr(_kept, "memory", ())) < size:
        _kept.memory = new_scratch((size,), np.uint8)
    return np.ndarray(shape, dtype, _kept.memory)
