"""The JSON form of a trace. What is read is untrusted, so all of it is checked."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_inv.errors import TraceError
from monai_inv.geometry import Grid
from monai_inv.geometry.matrices import rows_of
from monai_inv.trace.fields import Fields
from monai_inv.trace.limits import MAX_VOXELS, check_limits, require
from monai_inv.trace.operations import Foreign, Intensity, Layout, Operation, Spatial, read_ours

FORMAT = "monai_inv.trace"
VERSION = 1

MAX_CHARACTERS = 2**26
MAX_CONTAINERS = 2**17
MAX_ENTRIES = 1000
MAX_STEPS = 8


# The metadata that a saved result needs. It is all text.
_STORED_META = ("filename_or_obj", "nifti_header", "space", "has_affine")

Parts = tuple[list[Operation], Grid, Grid, dict[str, str]]


def is_affine_from_file(meta: Mapping[str, Any]) -> bool:
    """Whether the reader of the image found an affine. Those of pictures and arrays do not."""
    return "original_affine" in meta or "nifti_header" in meta or "has_affine" in meta


def dump(operations: Sequence[Operation], source: Grid, grid: Grid, meta: Mapping[str, Any]) -> str:
    return json.dumps(_document(operations, source, grid, meta), allow_nan=False)


def require_readable(text: str) -> str:
    """`text`, unless `load` would refuse it."""
    try:
        load(text)
    except TraceError as error:
        raise TraceError(f"this trace cannot be stored as JSON: {error.__cause__ or error}") from error
    return text


def load(text: str | bytes) -> Parts:
    document = _parse(text)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise TraceError(f'this JSON is not a trace: it must be an object with "format": "{FORMAT}".')
    version = document.get("version")
    if type(version) is bool or version != VERSION:
        is_newer = isinstance(version, (int, float)) and version > VERSION
        fix = "Upgrade monai_inv." if is_newer else "The file is damaged: a version is a number from 1."
        raise TraceError(f"the trace has format version {version!r:.20}; this release reads {VERSION}. {fix}")
    try:
        with np.errstate(over="raise", invalid="raise"):
            parts = _read(Fields(document))
            # `Fields` forgives whatever collation does to a value. A file has no such excuse.
            for key, canonical in _document(*parts).items():
                if key != "meta":
                    _require_same(document[key], canonical, key)
            check_limits(*parts[:3])
            _check_chain(*parts[:3])
    except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
        raise TraceError(f"the trace is malformed: {str(error).rstrip('.'):.400}. Write it again.") from error
    return parts


def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The members of a JSON or YAML object, where a repeated key is an error and does not replace the first."""
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r:.60} is given twice")
    return members


def _document(operations: Sequence[Operation], source: Grid, grid: Grid, meta: Mapping[str, Any]) -> dict[str, Any]:
    if is_affine_from_file(meta) and not source.is_placed and "nifti_header" not in meta:
        meta = {**meta, "has_affine": "true"}  # nothing else that is stored would say so
    document = {
        "format": FORMAT,
        "version": VERSION,
        "source": {"shape": source.shape, "affine": rows_of(source.affine)},
        "grid": {"shape": grid.shape, "affine": rows_of(grid.affine)},
        "entries": [operation.entry() for operation in operations],
        "meta": {key: str(meta[key]) for key in _STORED_META if meta.get(key) is not None},
    }
    return _with_non_finite_as_text(document)


def _with_non_finite_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_non_finite_as_text(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_with_non_finite_as_text(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _parse(text: Any) -> Any:
    if not isinstance(text, (str, bytes)):
        raise TraceError(f"expected a trace's text, got a {type(text).__name__}. For a file, pass path.read_bytes().")
    if len(text) > MAX_CHARACTERS:
        raise TraceError(f"a trace may have {MAX_CHARACTERS} characters, but this has more. Check that it is a trace.")
    content = text if isinstance(text, bytes) else text.encode(errors="surrogatepass")
    if content.count(b"[") + content.count(b"{") > MAX_CONTAINERS:  # each takes 30 times its text in memory
        raise TraceError(
            f"a trace may have {MAX_CONTAINERS} lists and objects, but this has more. Check that it is one."
        )
    try:
        return json.loads(content, object_pairs_hook=without_duplicates)
    except (ValueError, RecursionError) as error:
        raise TraceError(f"the trace is not valid JSON: {error}. Pass the text that Trace.to_json gave.") from error


def _read(document: Fields) -> Parts:
    entries = document.children("entries")
    require(len(entries) <= MAX_ENTRIES, f"it may have {MAX_ENTRIES} entries, but has {len(entries)}")
    source, grid = (Grid(part.ints("shape"), part.rows("affine")) for part in map(document.child, ("source", "grid")))
    meta = {key: value for key, value in document.child("meta").entry.items() if key in _STORED_META}
    require(all(type(value) is str for value in meta.values()), "the values in `meta` must be text")
    operations = [read_ours(fields) for fields in entries]
    for operation in operations:
        if isinstance(operation, Spatial):
            require(1 <= len(operation.steps) <= MAX_STEPS, f"{operation.name} must have 1 to {MAX_STEPS} steps")
    return operations, source, grid, meta


def _require_same(found: Any, canonical: Any, where: str) -> None:
    if found == canonical:
        return
    if isinstance(found, dict) and isinstance(canonical, dict):
        for key in found:
            require(key in canonical, f"{where} has the unknown key {key!r:.60}")
            _require_same(found[key], canonical[key], f"{where}.{key}")
    elif isinstance(found, list) and isinstance(canonical, list) and len(found) == len(canonical):
        for index, (item, canonical_item) in enumerate(zip(found, canonical)):
            _require_same(item, canonical_item, f"{where}[{index}]")
    raise TraceError(f"{where} must have the form of {json.dumps(canonical):.80}, got {json.dumps(found):.80}")


def _check_chain(operations: Sequence[Operation], source: Grid, grid: Grid) -> None:
    reached: Grid | None = source  # None after a step that is not on record
    by_affine = True
    for operation in operations:
        sizes = operation.source.shape if isinstance(operation, Spatial) else operation.shape
        require(all(0 <= size <= MAX_VOXELS for size in sizes), f"{operation.name} has the `orig_size` {sizes}")
        if isinstance(operation, Spatial):
            _check_continuity(reached, operation.source, by_affine, f"{operation.name} starts from")
            reached = operation.output()
            by_affine = bool(operation.origin)  # some of MONAI's transforms leave one that is untrue to their steps
        elif isinstance(operation, Intensity):
            require(0 < len(operation.scale) == len(operation.offset), "scale and offset must be equally long")
        elif isinstance(operation, Layout):
            _check_layout(operation, reached)
            reached = None
        elif isinstance(operation, Foreign):
            reached = None
    _check_continuity(reached, grid, by_affine, "`grid` is")


def _check_continuity(reached: Grid | None, stated: Grid, by_affine: bool, what: str) -> None:
    if reached is not None and reached != stated:
        follows = reached.coincides_with(stated) if by_affine and stated.is_placed else reached.shape == stated.shape
        require(follows, f"{what} {stated}, but the entries lead to {reached}")


def _check_layout(layout: Layout, reached: Grid | None) -> None:
    axes = set(layout.axes)
    require(1 <= len(layout.shape) <= 3 and min(layout.shape) >= 1, f"{layout.name} must start from 1 to 3 axes")
    require(axes <= set(range(len(layout.shape) + 1)) and len(axes) == len(layout.axes) > 0, "`axes` is not valid")
    require(reached is None or reached.shape == layout.shape, f"{layout.name} does not start from {reached}")
