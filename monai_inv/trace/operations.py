"""What one transform did, and its canonical entry: a dictionary of str, int, float, bool and tuples of them."""

from typing import Any, NamedTuple

from monai_inv.errors import TraceError
from monai_inv.geometry import Grid, Step
from monai_inv.geometry.matrices import Shape, rows_of
from monai_inv.geometry.warps import Warp
from monai_inv.trace.fields import Fields

Entry = dict[str, Any]


class Spatial(NamedTuple):
    """Voxels of `dtype` on the `source` grid went through `steps`. Only the first step interpolates."""

    name: str
    origin: str
    source: Grid
    steps: tuple[Step, ...]
    dtype: str = ""

    def entry(self) -> Entry:
        mode = self.steps[0].mode
        return {
            "class": self.name,
            "origin": self.origin,
            "kind": "spatial",
            "orig_size": self.source.shape,
            # MONAI's tools know a spline by its order.
            "mode": int(mode[-1]) if mode.startswith("spline") else mode,
            "orig_affine": rows_of(self.source.affine),
            "dtype": self.dtype,
            "steps": tuple(map(_step_entry, self.steps)),
        }

    def output(self) -> Grid:
        grid = self.source
        for step in self.steps:
            grid = grid.after(step)
        return grid


class Intensity(NamedTuple):
    """The input was `output * scale + offset`, by channel or for all; if `only_nonzero`, except where the output is 0.

    `undoable` is False where that took other numbers for each voxel.
    """

    name: str
    origin: str
    shape: Shape
    scale: tuple[float, ...]
    offset: tuple[float, ...]
    only_nonzero: bool = False
    undoable: bool = True

    def entry(self) -> Entry:
        numbers = {"scale": self.scale, "offset": self.offset}
        return {**_head(self, "intensity"), **numbers, "only_nonzero": self.only_nonzero, "undoable": self.undoable}


class Layout(NamedTuple):
    """The channel axis moved or was dropped: output axis `i` is input axis `axes[i]`, counting the channel axis."""

    name: str
    origin: str
    shape: Shape
    axes: Shape

    def entry(self) -> Entry:
        return {**_head(self, "layout"), "axes": self.axes}


class Note(NamedTuple):
    """Nothing moved. A container's `choice` lists the transforms that it ran, as in "2,0"."""

    name: str
    origin: str
    shape: Shape
    choice: str = ""

    def entry(self) -> Entry:
        return {**_head(self, "note"), "choice": self.choice}


class Foreign(NamedTuple):
    """A step whose effect is not on record. `advice` is for the error that an inverse gives."""

    name: str
    origin: str
    shape: Shape
    advice: str = ""

    def entry(self) -> Entry:
        return {**_head(self, "foreign"), "advice": self.advice}

    def error(self) -> TraceError:
        advice = (
            self.advice or "Use Invertd or Compose.inverse with the pipeline that holds it, which call its inverse."
        )
        return TraceError(f"cannot undo {self.name}: the trace does not say what it did to the voxels. {advice}")


Operation = Spatial | Intensity | Layout | Note | Foreign


def is_ours(fields: Fields) -> bool:
    return "origin" in fields and "kind" in fields


def read_ours(fields: Fields) -> Operation:
    kind, head = fields.text("kind"), (fields.text("class"), fields.text("origin"))
    shape = fields.ints("orig_size")
    if kind == "spatial":
        label = fields.label("mode")
        mode = label if isinstance(label, str) else f"spline{label}"
        steps: list[Step] = []
        for child in fields.children("steps"):
            steps.append(_read_step(child, *((steps[-1].output_shape, "nearest") if steps else (shape, mode))))
        return Spatial(*head, Grid(shape, fields.rows("orig_affine")), tuple(steps), fields.text("dtype"))
    if kind == "intensity":
        flags = fields.flag("only_nonzero"), fields.flag("undoable")
        return Intensity(*head, shape, fields.floats("scale"), fields.floats("offset"), *flags)
    if kind == "layout":
        return Layout(*head, shape, fields.ints("axes"))
    if kind == "note":
        return Note(*head, shape, fields.text("choice"))
    if kind == "foreign":
        return Foreign(*head, shape, fields.text("advice"))
    raise TraceError(f"a trace entry's kind must be spatial, intensity, layout, note or foreign, got {kind!r:.60}.")


def _head(operation: Intensity | Layout | Note | Foreign, kind: str) -> Entry:
    # Nothing is interpolated, which for every purpose is the same as nearest.
    name, origin, shape = operation[:3]
    return {"class": name, "origin": origin, "kind": kind, "orig_size": shape, "mode": "nearest"}


def _step_entry(step: Step) -> Entry:
    entry: Entry = {
        "size": step.output_shape,
        "output_to_input": step.output_to_input,
        "padding": step.padding,
        "fill": float(step.fill),
        "keeps_view": step.keeps_view,
        "merges": step.merges,
        "options": step.options,
    }
    if step.blur:
        entry["blur"] = step.blur
    if step.warp:
        entry["warp"] = step.warp._asdict()
    return entry


def _read_step(fields: Fields, input_shape: Shape, mode: str) -> Step:
    warp = None
    if "warp" in fields:
        stored = fields.child("warp")
        warp = Warp(stored.text("kind"), stored.ints("counts"), stored.floats("spacing"), stored.text("values"))
    return Step(
        input_shape,
        fields.ints("size"),
        fields.rows("output_to_input"),
        mode,
        fields.text("padding"),
        fields.number("fill"),
        fields.flag("keeps_view"),
        fields.flag("merges"),
        fields.floats("blur") if "blur" in fields else None,
        warp,
        fields.text("options"),
    )
