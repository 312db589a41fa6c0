"""MONAI's names for interpolation and padding, in the terms of `Step`."""

import json
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from monai_inv.errors import MonaiInvError

MODE_NAMES: dict[str | int, str] = {
    **dict.fromkeys(("nearest", "nearest-exact", 0), "nearest"),
    **dict.fromkeys(("linear", "bilinear", "trilinear", 1), "linear"),
    **dict.fromkeys(("bicubic", 3), "bicubic"),
    **{name: name for name in ("cubic", "area", "label")},
}
_GRID_MODES: dict[str | int, str] = {
    **{name: mode for name, mode in MODE_NAMES.items() if isinstance(name, str) and mode != "area"},
    **{order: str(order) for order in range(6)},
}
PAD_MODES = {
    **dict.fromkeys(("constant", "empty"), "constant"),
    **dict.fromkeys(("edge", "replicate"), "border"),
    **dict.fromkeys(("wrap", "circular"), "wrap"),
    "reflect": "mirror",
    "symmetric": "reflection",
}
_PAD_RULES = {**PAD_MODES, **dict.fromkeys(("linear_ramp", "maximum", "mean", "median", "minimum"), "library")}

# For each `padding_mode`: what it means with a named mode (as in torch), and with a spline order (as in SciPy).
_PADDING_MODES = {
    "zeros": ("zeros", "constant"),
    "border": ("border", "nearest"),
    "reflection": ("reflection", "reflect"),
    "constant": ("zeros", "constant"),
    "grid-constant": ("zeros", "grid-constant"),
    "nearest": ("border", "nearest"),
    "reflect": ("reflection", "reflect"),
    "grid-mirror": ("reflection", "reflect"),
    "mirror": ("mirror", "mirror"),
    "wrap": ("reflection", "wrap"),
    "grid-wrap": ("reflection", "grid-wrap"),
}


def choose[Value](argument: str, value: Any, allowed: Mapping[Any, Value]) -> Value:
    try:
        return allowed[value]
    except (KeyError, TypeError):
        raise MonaiInvError(
            f"`{argument}` must be one of {', '.join(map(repr, allowed))}; got {value!r:.60}."
        ) from None


def interpolation(mode: Any, padding_mode: Any, align_corners: bool | None = False) -> dict[str, Any]:
    """The `Step` fields for the `mode` and `padding_mode` of a transform that can rotate."""
    padding, scipy_padding = choose("padding_mode", padding_mode, _PADDING_MODES)
    if isinstance(mode, Integral):
        order = int(choose("mode", mode, _GRID_MODES))
        if order > 1 or scipy_padding in ("constant", "wrap", "grid-wrap"):
            return {"mode": f"spline{order}", "padding": padding, "options": json.dumps({"mode": scipy_padding})}
        return {"mode": MODE_NAMES[order], "padding": padding}
    padding = "mirror" if align_corners and padding == "reflection" else padding
    return {"mode": choose("mode", mode, _GRID_MODES), "padding": padding}


def padding(mode: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The `Step` fields for the `mode` and the further keyword arguments of a padding transform."""
    rule = choose("mode", mode, _PAD_RULES)
    if not arguments and rule != "library":
        return {"padding": rule}
    arguments = {"constant_values" if name == "value" else name: value for name, value in arguments.items()}
    if "constant_values" in arguments and mode != "constant":
        raise MonaiInvError(f"a padding value needs mode='constant', got mode={str(mode)!r}.")
    if list(arguments) == ["constant_values"] and isinstance(arguments["constant_values"], Real):
        return {"padding": "constant", "fill": float(arguments["constant_values"])}
    name = {"replicate": "edge", "circular": "wrap"}.get(mode, str(mode))
    return {"padding": "library", "options": json.dumps({"mode": name, **arguments}, default=lambda v: v.tolist())}
