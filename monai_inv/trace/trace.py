"""`Trace`: all that an inverse needs to know about an image."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from monai.data import MetaTensor, decollate_batch

from monai_inv.convert import convert_data_type
from monai_inv.errors import MonaiInvError, TraceError
from monai_inv.geometry import Grid, Step, matrices
from monai_inv.tensors import affine_of, unwrap
from monai_inv.trace import storage
from monai_inv.trace.fields import Fields
from monai_inv.trace.monai_entries import read_monai, untraced_change
from monai_inv.trace.operations import Entry, Foreign, Layout, Operation, Spatial, is_ours, read_ours
from monai_inv.trace.table import trace_table


class Trace:
    """The `operations` that led from the `source` grid to `grid`, oldest first, and the image's `meta`data.

    Get one with `Trace.of`, `Trace.of_batch` or `Trace.from_json`. Two are equal if their JSON is.
    """

    __slots__ = ("grid", "meta", "operations", "source")

    def __init__(self, operations: Sequence[Operation], source: Grid, grid: Grid, meta: Mapping[str, Any]) -> None:
        self.operations, self.source, self.grid, self.meta = tuple(operations), source, grid, dict(meta)

    @classmethod
    def of(cls, image: Any) -> "Trace":
        """The trace of one channel-first MetaTensor. It may hold our entries, MONAI's, or both."""
        if isinstance(image, Trace):
            return image
        entries = entries_of(image)
        shape, affine = unwrap(image).shape[1:], affine_of(image.meta)
        if affine is None or (key := _create_cache_key(entries, shape, affine)) is None:
            return cls.read(entries, Grid(shape, affine), image.meta)
        cache = _get_cache_slot(key)
        if not cache:
            cache.append(cls.read(entries, Grid(shape, affine), {}))
            for operation in cache[0].operations:
                if isinstance(operation, Spatial):
                    operation.source.affine.flags.writeable = False  # shared through the cache
        return cls(cache[0].operations, cache[0].source.copy(), cache[0].grid.copy(), image.meta)

    @classmethod
    def of_batch(cls, batch: Any) -> list["Trace"]:
        """The trace of each item of a collated MetaTensor."""
        _require_meta_tensor(batch)
        size, _, *shape = unwrap(batch).shape
        entries = batch.applied_operations
        if entries and isinstance(entries[0], Mapping):  # collated entry by entry, or one item's alone
            per_item = [[Fields(entry, item, size) for entry in entries] for item in range(size)]
            if size > 1 and not any(map(_is_collated, entries)):
                raise _one_trace_error(size)
        elif len(entries) == size:
            per_item = [[] if isinstance(own, str) else list(map(Fields, own)) for own in entries]
        elif entries:
            raise TraceError(f"a batch of {size} items has {len(entries)} traces. Pass the batch as it was collated.")
        else:
            per_item = [[]] * size
        has_one_affine = getattr(batch.affine, "ndim", None) == 2  # affines of several sizes are collated as a list
        metas = [batch.meta] * size if has_one_affine else decollate_batch(batch.meta)
        return [cls.read(own, Grid(shape, affine_of(meta)), meta) for own, meta in zip(per_item, metas, strict=True)]

    @classmethod
    def read(cls, entries: Sequence[Fields], grid: Grid, meta: Mapping[str, Any]) -> "Trace":
        """From the entries that end on `grid`. They are read last to first, each checked against what follows it."""
        operations: list[Operation] = []
        source, checked = grid, True
        for fields in reversed(entries):
            try:
                operation = read_ours(fields) if is_ours(fields) else read_monai(fields, source)
            except MonaiInvError as error:
                if checked:
                    raise error.within(f"reading the entry of {fields.entry.get('class')}") from error.__cause__
                operation = Foreign(str(fields.entry.get("class")), "", source.shape)
            if isinstance(operation, Spatial):
                if operation.origin and checked:
                    output = _require_continuity(operation, source)
                    grid = output if source is grid else grid  # an affine that was lost is known again
                source, checked = operation.source, checked or bool(operation.origin)
            elif isinstance(operation, (Layout, Foreign)) and 1 <= len(operation.shape) <= 3:
                # What a foreign step did to the affine is unknown, so the entry before it has nothing to agree with.
                source, checked = Grid(operation.shape, source.affine), isinstance(operation, Layout)
            operations.append(operation)
        operations.reverse()
        first = next(
            (index for index, each in enumerate(operations) if isinstance(each, (Spatial, Layout, Foreign))), 0
        )
        if operations and isinstance(earliest := operations[first], Spatial) and not earliest.origin:
            source = _as_loaded(source, meta)
            operations[first] = earliest._replace(source=source)
        return cls(operations, source, grid, meta)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Trace":
        """Read what `to_json` wrote, in this or any earlier release. The text is only ever data."""
        return cls(*storage.load(text))

    def to_json(self) -> str:
        """The trace as text. One that is past the limits of `from_json` is an error."""
        return storage.require_readable(self._dump())

    def _dump(self) -> str:
        return storage.dump(self.operations, self.source, self.grid, self.meta)

    @property
    def entries(self) -> list[Entry]:
        """Each operation as a canonical entry."""
        return [operation.entry() for operation in self.operations]

    @property
    def steps(self) -> tuple[Step, ...]:
        """The geometry from `source` to `grid`. An error if some of it is not on record."""
        steps: list[Step] = []
        for operation in self.operations:
            if isinstance(operation, Spatial):
                steps += operation.steps
            elif isinstance(operation, Foreign):
                raise operation.error()
            elif isinstance(operation, Layout):
                raise TraceError(f"{operation.name} moved the channel axis, so coordinates have no meaning across it.")
        return tuple(steps)

    def __len__(self) -> int:
        return len(self.operations)

    def __iter__(self) -> Iterator[Operation]:
        return iter(self.operations)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and self._dump() == other._dump()

    def __hash__(self) -> int:
        return hash(self._dump())

    def __repr__(self) -> str:
        return trace_table(self.operations, self.source, self.meta).text()

    def _repr_html_(self) -> str:
        return trace_table(self.operations, self.source, self.meta).html()


def _create_cache_key(entries: Sequence[Fields], shape: Sequence[int], affine: np.ndarray) -> tuple | None:
    """All that reading canonical entries depends on. None for MONAI's entries, collated ones and deformations."""
    parts: list[Any] = [shape, affine.dtype, affine.shape, affine.tobytes()]
    for fields in entries:
        entry = fields.entry
        steps = entry.get("steps", ())
        if not is_ours(fields) or type(entry.get("mode")) is not str or type(steps) is not tuple:
            return None
        if any(type(step) is not dict or type(step.get("fill")) is not float for step in steps):
            return None
        parts += [tuple({**entry, "steps": len(steps)}.items()), *(tuple(step.items()) for step in steps)]
    try:
        hash(key := tuple(parts))
    except TypeError:
        return None
    return key


@functools.lru_cache(maxsize=64)
def _get_cache_slot(key: tuple) -> list[Trace]:
    """Views and predictions repeat a trace, and reading it takes longer than a GPU takes to invert it."""
    return []


def entries_of(image: Any) -> list[Fields]:
    """The entries of a MetaTensor that is one item."""
    _require_meta_tensor(image)
    if is_batch(image):
        size = len(unwrap(image))
        if size > 1 and not image.is_batch:
            Trace.of_batch(image)  # which says so if the items share one trace
        raise TraceError(
            f"expected one item, got a batch of shape {tuple(image.shape)}. Split it with decollate_batch, "
            "or use Trace.of_batch or invert, which take a batch."
        )
    if image.pending_operations:
        raise TraceError("the image has lazy operations pending. Apply them first, as MONAI's Compose does at its end.")
    return list(map(Fields, image.applied_operations))


def is_batch(data: Any) -> bool:
    """Whether a MetaTensor has a batch axis, be it marked as a batch or only one axis longer than its trace says."""
    if not isinstance(data, MetaTensor):
        return False
    if data.is_batch:
        return True
    for entry in reversed(data.applied_operations):
        if not isinstance(entry, Mapping):
            return True
        if is_spatial(entry):
            sizes = entry["steps"][-1]["size"] if "steps" in entry else entry.get("orig_size")
            return sizes is not None and unwrap(data).ndim == len(sizes) + 2
        if "axes" in entry or "advice" in entry:  # the number of axes may have changed
            break
    return False


def is_spatial(entry: Mapping) -> bool:
    """Whether an entry, ours or MONAI's, is of a step that moves voxels."""
    if "kind" in entry:
        return "steps" in entry
    return bool(entry.get("extra_info")) and not {"div", "index", "applied_order"} & set(entry["extra_info"])


def _require_meta_tensor(image: Any) -> None:
    if not isinstance(image, MetaTensor):
        raise TraceError(
            f"a {type(image).__name__} has no trace. Pass the MetaTensor that the transforms returned, "
            "as in invert(prediction, like=image)."
        )


def _is_collated(entry: Mapping) -> bool:
    return np.ndim(convert_data_type(entry.get("orig_size"), np.ndarray, wrap_sequence=True)[0]) == 2


def _one_trace_error(size: int) -> TraceError:
    return TraceError(
        f"a batch of {size} items has only one trace, so the other items' are lost. Collate with monai_inv.DataLoader "
        "or monai_inv.list_data_collate rather than torch.stack."
    )


def _as_loaded(source: Grid, meta: Mapping[str, Any]) -> Grid:
    """The file's own affine, if a grid worked out from MONAI's entries is that but for rounding or a dropped axis."""
    loaded = affine_of({"affine": meta.get("original_affine")})
    if loaded is None or loaded.ndim != 2 or len(loaded) < len(source.affine):
        return source
    same = np.allclose(matrices.resized(loaded, len(source.affine)), source.affine, rtol=1e-5, atol=1e-4)
    return Grid(source.shape, loaded) if same else source


def _require_continuity(operation: Spatial, following: Grid) -> Grid:
    output = operation.output()
    if output.shape != following.shape:
        raise untraced_change(operation.name, f"shape {output.shape}", f"shape {following.shape}")
    if not output.coincides_with(following) and following.is_placed:
        raise untraced_change(operation.name, f"the affine {output.affine.tolist()}", str(following.affine.tolist()))
    return output
