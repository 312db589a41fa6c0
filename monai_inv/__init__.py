"""Invertible medical-imaging transforms. Every name of `monai.transforms` is here: ours, or else MONAI's own."""

from types import ModuleType
from typing import Any

import monai.transforms

from monai_inv import registration as registration
from monai_inv.audit import *  # noqa: F403
from monai_inv.batching import *  # noqa: F403
from monai_inv.convert import convert_data_type as convert_data_type
from monai_inv.errors import *  # noqa: F403
from monai_inv.geometry import *  # noqa: F403
from monai_inv.inversion import *  # noqa: F403
from monai_inv.io import *  # noqa: F403
from monai_inv.trace import *  # noqa: F403
from monai_inv.transforms import *  # noqa: F403
from monai_inv.tta import *  # noqa: F403
from monai_inv.viz import *  # noqa: F403

__version__ = "0.4.0"
_STANDARD = ("__future__", "builtins", "typing")


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not hasattr(monai.transforms, name):
        raise AttributeError(f"module 'monai_inv' has no attribute {name!r}")
    theirs = getattr(monai.transforms, name)
    # An alias such as SpacingD or SpacingDict leads to our Spacingd.
    return globals().get(getattr(theirs, "__name__", name), theirs)


def __dir__() -> list[str]:
    return sorted({*globals(), *(name for name in dir(monai.transforms) if not name.startswith("_"))})


__all__ = [
    name
    for name, value in (vars(monai.transforms) | globals()).items()
    if not (name.startswith("_") or isinstance(value, ModuleType) or getattr(value, "__module__", "") in _STANDARD)
]
