"""How kernels are compiled and cached.

Kernels allocate nothing, so they need no reference counting. They index flat arrays through `at`, which is unsigned
and so spares Numba's test for negative indices.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from monai_inv.resample.cpu.kernel_cache import KernelCache

OPTIONS = {"_nrt": False, "error_model": "numpy"}
_UNWRAPPED = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
at: Any = np.uint64
CPU_FEATURES = {
    *(get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES).split(",")
}


def kernel(function: Callable) -> Any:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk."""
    dispatcher = numba.njit(function, nogil=True, no_cfunc_wrapper=True, **OPTIONS)
    with contextlib.suppress(RuntimeError):  # no directory is writable, so each process compiles for itself
        dispatcher._cache = KernelCache(function)
    return dispatcher


def routine(function: Callable) -> Any:
    """Compile a function that only kernels call."""
    return numba.njit(function, forceinline=False, **_UNWRAPPED, **OPTIONS)  # or it inherits its caller's


def inlined(function: Callable) -> Any:
    """A routine for use inside hot loops."""
    return numba.njit(function, forceinline=True, **_UNWRAPPED, **OPTIONS)


@intrinsic
def keep_compact(context: Any) -> Any:
    """Call this in a function without hot loops. It is then neither unrolled nor inlined, and compiles much faster."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        for attribute in ("minsize", "noinline", "optsize"):
            builder.function.attributes.add(attribute)
        return context.get_dummy_value()

    return numba.types.none(), generate
