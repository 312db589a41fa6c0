"""Which class a short `_target_` name in a MONAI bundle resolves to."""

import sys

from monai.bundle import ComponentLocator
from monai.utils import ensure_tuple

_PACKAGE = __name__.partition(".")[0]
_locate_in_monai = ComponentLocator.get_component_module_name
_use_ours = False


def use_in_bundles(enabled: bool = True) -> None:
    """Make short `_target_` names, such as `Spacingd`, resolve to this package wherever it has its own version.

    It holds for the whole process, and for components that are built after the call. Full names such as
    `monai.transforms.Spacingd` keep their meaning. `enabled=False` switches back.
    """
    global _use_ours
    _use_ours = enabled


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == _PACKAGE


def locate_component(locator: ComponentLocator, name: str) -> list[str] | str | None:
    """Replaces `ComponentLocator.get_component_module_name`."""
    found = _locate_in_monai(locator, name)
    if _use_ours:
        component = getattr(sys.modules[_PACKAGE], name, None)
        if callable(component) and _is_ours(getattr(component, "__module__", "")):
            return _PACKAGE
    others = [module for module in ensure_tuple(found or ()) if not _is_ours(module)]
    return others[0] if len(others) == 1 else others or None
