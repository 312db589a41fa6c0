"""A user's code may apply any transforms. A note before the entries that it wrote says that they are its own."""

import copy
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from monai.data import MetaTensor
from monai.transforms import Compose, InvertibleTransform

from monai_inv.tensors import with_entries
from monai_inv.trace.fields import Fields
from monai_inv.trace.operations import Note
from monai_inv.trace.trace import is_spatial
from monai_inv.transforms.foreign import name_of, writers_in
from monai_inv.transforms.origins import caller_of
from monai_inv.transforms.volume import Volume


def with_call_noted(transform: Any, data: Any, result: Any) -> Any:
    """The `result` that `transform` made of `data`, with a note in each image for which it wrote entries."""
    given = {key: value for key, value in _by_key(data) if is_item(value)}

    def noted(key: Any, value: Any) -> Any:
        if not is_item(value):
            return value
        entries = value.applied_operations
        own = given[key].applied_operations if key in given else None
        if own is not None and continues(entries, own):
            start = len(own)
        else:
            traces = [image.applied_operations for image in given.values()]
            start = max((len(trace) for trace in traces if continues(entries, trace)), default=0)
            if own is not None and start and _moves(own) == _moves(entries[:start]):  # as after `mask * image`
                entries, start = [*own, *entries[start:]], len(own)
                value = with_entries(value, entries)
        added = entries[start:]
        # An empty note keeps a call that wrote nothing from claiming what an earlier call of the same code wrote.
        if not (
            _needs_note(transform, added) if added else start in noted_spans(transform, list(map(Fields, entries)))
        ):
            return value
        note = Note(name_of(transform), caller_of(transform), tuple(value.shape[1:]) or (1,), str(len(added)))
        return with_entries(value, [*entries[:start], note.entry(), *added])

    def each(key: Any, value: Any) -> Any:
        if type(value) in (list, tuple):
            items = [each(object(), item) for item in value]
            return value if all(map(operator.is_, items, value)) else type(value)(items)
        if not isinstance(value, dict):
            return noted(key, value)
        changed = {name: new for name, old in value.items() if (new := noted(name, old)) is not old}
        twin = copy.copy(value) if changed else value
        twin.update(changed)
        return twin

    return each(None, result)


def noted_spans(transform: Any, entries: Sequence[Fields]) -> dict[int, int]:
    """For each noted call of `transform`, by where its entries stop: the place of its note."""
    name = name_of(transform)
    return {
        index + 1 + int(entry.text("choice")): index
        for index, entry in reversed(list(enumerate(entries)))
        if "choice" in entry and entry.text("class") == name and entry.text("origin") == caller_of(transform)
    }


def has_note_from(pipeline: Any, image: Any) -> bool:
    """Whether a user's code in `pipeline` wrote any entries of `image`, a MetaTensor or a volume."""
    entries = image.applied_operations if is_item(image) else image.entries if type(image) is Volume else []
    return _has_note(pipeline, list(map(Fields, entries)))


def _has_note(transform: Any, entries: Sequence[Fields]) -> bool:
    children = transform.transforms if isinstance(transform, Compose) else ()
    return bool(noted_spans(transform, entries)) or any(_has_note(child, entries) for child in children)


def _by_key(data: Any) -> Iterable[tuple[Any, Any]]:
    """A bare image has the key None."""
    if isinstance(data, Mapping):
        return data.items()
    return [(object(), item) for item in data] if isinstance(data, (list, tuple)) else [(None, data)]


def is_item(value: Any) -> bool:
    """Whether it is one item with a trace."""
    entries = value.applied_operations if isinstance(value, MetaTensor) else None
    return entries is not None and not value.is_batch and (not entries or isinstance(entries[0], Mapping))


def continues(entries: list, earlier: list) -> bool:
    """Whether `entries` begin with those `earlier`."""
    head = entries[: len(earlier)]
    if len(head) == len(earlier) and all(map(operator.is_, head, earlier)):
        return True
    return all(isinstance(entry, Mapping) for entry in (*head, *earlier)) and _signatures(head) == _signatures(earlier)


def _moves(entries: list) -> list[tuple]:
    return _signatures(list(filter(is_spatial, entries)))


def _signatures(entries: list) -> list[tuple]:
    """MONAI copies entries deeply, and they hold tensors, so neither identity nor equality tells."""
    return [(str(entry.get("class")), str(entry.get("origin")), str(entry.get("id"))) for entry in entries]


def _needs_note(transform: Any, added: list) -> bool:
    """Not if its parts account for the entries: MONAI's `inverse` of it must then find them as it left them."""
    if not isinstance(transform, InvertibleTransform):
        return True
    writers = [type(writer).__name__ for writer in writers_in(transform)]
    return len(added) > len(writers) or any(entry.get("class") not in writers for entry in added)
