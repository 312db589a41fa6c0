"""Which entries of a trace a pipeline wrote. The pipeline is a pattern, and is matched from its end backward."""

from collections.abc import Hashable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import monai.transforms as monai_transforms
from monai.transforms import InvertibleTransform, LazyTrait, MapTransform

from monai_inv.errors import TraceError
from monai_inv.trace.fields import Fields
from monai_inv.trace.monai_entries import is_readable
from monai_inv.trace.operations import Foreign
from monai_inv.trace.trace import is_spatial
from monai_inv.transforms.callers import noted_spans
from monai_inv.transforms.foreign import (
    has_own_inverse,
    is_monais,
    is_opaque,
    is_ours,
    leaves,
    name_of,
    untraceable,
    writers_in,
)


class Call(NamedTuple):
    """Entries `start` to `stop` (perhaps none) are undone by calling `transform.inverse`."""

    start: int
    stop: int
    transform: Any


# Where a match has got to, and the calls that it has passed, latest first. The preferred match comes first.
Matches = dict[int, tuple[Call, ...]]


def find_run(pipeline: Any, key: Hashable, entries: Sequence[Fields]) -> tuple[int, tuple[Call, ...]]:
    """Where the last run of `entries` that `pipeline` wrote on `key` (None for a bare image) starts, and its calls."""
    for by_id in (True, False):
        matcher = _Matcher(pipeline, key, entries, by_id)
        runs = matcher.runs()
        found = next(runs, None)
        if found is None:
            continue
        if not by_id and matcher.used_class and any(start != found[0] for start, _ in runs):
            raise TraceError(
                f"the trace, {_names(entries)}, has several runs of this pipeline's classes, and none with its ids. "
                "Use the very pipeline object that was applied, or monai_inv.invert to undo the whole trace."
            )
        return found
    if key is not None and _is_for_other_keys(pipeline, key, entries):
        raise TraceError(
            f"the pipeline does nothing to the key {key!r}, and none of its entries are there. Set `orig_keys` to the "
            "key of the network's input, and `transform` to the pipeline that made it, not a function that calls "
            "that. monai_inv.invert undoes the whole trace."
        )
    if unrecorded := matcher.before(pipeline, {len(entries): ()}):  # the pipeline wrote no entry, and needed none
        return next(iter(unrecorded.items()))
    own_names = set(map(name_of, leaves(pipeline)))
    for entry in entries:
        if "advice" in entry and entry.text("class") in own_names:
            raise Foreign(entry.text("class"), "", (1,), entry.text("advice")).error()
    names = [type(leaf).__name__ for leaf in leaves(pipeline) if acts_on(leaf, key) and always_records(leaf)]
    raise TraceError(
        f"the trace, {_names(entries)}, has no run of entries from this pipeline, {names}. Use the pipeline that was "
        "applied, with the same arguments, or monai_inv.invert to undo the whole trace. If entries are missing: "
        "MONAI's ToTensor(d) erases them, and a plain tensor or array has none."
    )


def is_value_marker(entry: Fields, name: str) -> bool:
    """Whether it is the entry that our `Compose` wrote when the transform called `name` changed values unrecorded."""
    return "undoable" in entry and not entry.text("origin") and entry.text("class") == name


def acts_on(transform: Any, key: Hashable) -> bool:
    return key is None or not isinstance(transform, MapTransform) or key in transform.keys


def keys_made_by(transform: Any) -> tuple[Hashable, ...]:
    """Keys that take over the trace of another key."""
    if is_ours(transform):
        return ()
    if isinstance(transform, monai_transforms.CopyItemsd):
        return tuple(transform.names)
    return (transform.name,) if isinstance(transform, monai_transforms.ConcatItemsd) else ()


def _is_for_other_keys(pipeline: Any, key: Hashable, entries: Sequence[Fields]) -> bool:
    """Whether no transform names the key, although the pipeline or the trace has something to undo."""
    transforms = list(leaves(pipeline))
    was_moved = bool(transforms) and any(is_spatial(each.entry) for each in entries)
    return (was_moved or any(map(always_records, transforms))) and not any(
        key in (*each.keys, *keys_made_by(each)) if isinstance(each, MapTransform) else has_own_inverse(each)
        for each in transforms
    )


def always_records(transform: Any) -> bool:
    if is_ours(transform):
        return True
    moves = isinstance(transform, LazyTrait) and isinstance(
        transform, (InvertibleTransform, monai_transforms.MultiSampleTrait)
    )
    return moves and is_monais(type(transform).__call__)


def _names(entries: Sequence[Fields]) -> list[str]:
    return [entry.text("class") if "class" in entry else "?" for entry in entries]


class _Matcher:
    def __init__(self, pipeline: Any, key: Hashable, entries: Sequence[Fields], by_id: bool) -> None:
        self.pipeline, self.key, self.entries, self.by_id = pipeline, key, entries, by_id
        self.names = _names(entries)
        self.origins = [entry.text("origin") if "origin" in entry else None for entry in entries]
        self.has_notes = any("choice" in entry for entry in entries)
        self.has_markers = any("undoable" in entry and not origin for entry, origin in zip(entries, self.origins))
        self.used_class = False
        self.inherits = False  # whether the match has passed the transform that made the key from another

    def runs(self) -> Iterator[tuple[int, tuple[Call, ...]]]:
        """The preferred non-empty match that ends at each place, latest first."""
        for stop in range(len(self.entries), 0, -1):
            self.inherits = False
            matches = self.before(self.pipeline, {stop: ()})
            found = next(iter(matches.items()), (stop, ()))
            if found[0] < stop:
                yield found

    def before(self, transform: Any, matches: Matches) -> Matches:
        """Extend `matches` backward over `transform`."""
        if self.has_markers:
            name, unmarked = name_of(transform), dict[int, tuple[Call, ...]]()
            for stop, calls in matches.items():
                unmarked.setdefault(stop - (stop > 0 and is_value_marker(self.entries[stop - 1], name)), calls)
            matches = unmarked
        if not (matches and self.has_notes and (spans := noted_spans(transform, self.entries))):
            return self._before_unnoted(transform, matches)
        extended: Matches = {}
        for stop, calls in matches.items():
            found = self._before_unnoted(transform, {stop: calls})
            if stop in spans:
                found = {spans[stop]: found.get(spans[stop] + 1, next(iter(found.values()), calls))}
            extended |= {start: own for start, own in found.items() if start not in extended}
        return extended

    def _before_unnoted(self, transform: Any, matches: Matches) -> Matches:
        if not matches:
            return matches
        if not isinstance(transform, monai_transforms.Compose):
            return self._before_leaf(transform, matches)
        if not isinstance(transform, (monai_transforms.OneOf, monai_transforms.SomeOf, monai_transforms.RandomOrder)):
            return self._before_all(transform.transforms, matches)
        extended: Matches = {}
        for stop, calls in matches.items():
            if stop and self._wrote(transform, stop - 1, by_class=not self.by_id):
                chosen = self._chosen(self.entries[stop - 1])
                if all(index < len(transform.transforms) for index in chosen):
                    children = [transform.transforms[index] for index in chosen]
                    for start, found in self._before_all(children, {stop - 1: calls}).items():
                        extended.setdefault(start, found)
            elif not any(acts_on(leaf, self.key) and always_records(leaf) for leaf in leaves(transform)):
                extended.setdefault(stop, calls)
        return extended

    def _before_all(self, transforms: Sequence[Any], matches: Matches) -> Matches:
        for transform in reversed(transforms):
            matches = self.before(transform, matches)
        return matches

    def _before_leaf(self, leaf: Any, matches: Matches) -> Matches:
        acts = acts_on(leaf, self.key)
        if acts and is_ours(leaf) and not has_own_inverse(leaf):
            origins, origin = self.origins, leaf.origin
            return {stop - 1: calls for stop, calls in matches.items() if stop and origins[stop - 1] == origin}
        if acts and (problem := untraceable(leaf)):
            raise problem.error()
        self.inherits |= self.key in keys_made_by(leaf)
        required = acts and always_records(leaf)
        writers = list(writers_in(leaf))
        # A function may name a transform without calling it.
        by_class = not self.by_id if required else (acts or self.inherits) and not isinstance(leaf, FunctionType)
        extended: Matches = {}
        for stop, calls in matches.items():
            start = stop
            while start and stop - start < (1 if required else len(writers)):
                if not any(self._wrote(writer, start - 1, by_class) for writer in writers):
                    break
                start -= 1
            starts = list(range(start, stop if required else stop + 1))
            if acts and not required and is_opaque(leaf):
                starts += range(start - 1, -1, -1)  # as a last resort
            for start in starts:
                unreadable = any(not (self.origins[i] or is_readable(self.names[i])) for i in range(start, stop))
                is_call = acts and (has_own_inverse(leaf) or (unreadable and isinstance(leaf, InvertibleTransform)))
                extended.setdefault(start, (*calls, Call(start, stop, leaf)) if is_call else calls)
        return extended

    def _wrote(self, writer: Any, index: int, by_class: bool) -> bool:
        if is_ours(writer):
            return self.origins[index] == writer.origin
        if self.names[index] != type(writer).__name__ or self.origins[index]:
            return False
        if "id" in self.entries[index] and str(self.entries[index].label("id")) == str(id(writer)):
            return True
        self.used_class |= by_class and always_records(writer)
        return by_class

    @staticmethod
    def _chosen(entry: Fields) -> Sequence[int]:
        if "choice" in entry:
            return [int(index) for index in entry.text("choice").split(",") if index]
        extra = entry.child("extra_info")
        return extra.ints("applied_order") if "applied_order" in extra else [int(extra.number("index"))]
