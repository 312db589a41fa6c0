"""Whether the Triton kernels can run on a device."""

import functools
import importlib
import os
import warnings
from typing import Any

import torch

OLDEST_TRITON = (3, 6)
OLDEST_CAPABILITY = (8, 0)


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get("MONAI_INV_TRITON") != "0" and _is_ready(device)


@functools.cache
def import_gpu_module(name: str) -> Any:
    """A module of this package. They import Triton, which the CPU has no use for."""
    return importlib.import_module(f"{__package__}.{name}")


@functools.cache
def _is_ready(device: torch.device) -> bool:
    if torch.version.hip or torch.cuda.get_device_capability(device) < OLDEST_CAPABILITY:
        return False
    try:
        triton = importlib.import_module("triton")
    except ImportError:
        return False
    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
        return False
    try:
        with torch.cuda.device(device):
            triton.runtime.driver.active.get_current_target()  # builds Triton's launcher, with a C compiler
    except Exception as error:
        warnings.warn(
            f"Triton cannot start on {device} ({error}), so the slower torch executor is used. Triton needs a C "
            "compiler and Python's headers. Install them, or set MONAI_INV_TRITON=0 to silence this.",
            stacklevel=1,
        )
        return False
    return True
