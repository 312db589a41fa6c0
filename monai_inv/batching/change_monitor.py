"""Detecting that the user changed a pipeline in place, as opposed to a transform changing itself in a call."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from monai_inv.batching.fingerprint import compute_change_token

# By `id`, and for all monitors, since datasets share transforms: those that a call was seen to change.
_stateful_parts: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_running_calls: list[object] = []


class ChangeMonitor:
    """Remembers the state of the `parts` of a pipeline. One that its own calls change counts by identity alone."""

    def __init__(self, parts: list) -> None:
        self._parts, self._tokens = parts, list(map(compute_change_token, parts))

    def has_changed(self, parts: list) -> bool:
        if len(parts) != len(self._parts):
            return True
        # While another thread is in a call, a change of state may be that call's.
        has_running_call = bool(_running_calls)
        changed = self._find_changed(parts)
        has_running_call = has_running_call or bool(_running_calls)
        return any(new is not old or not (has_running_call or id(new) in _stateful_parts) for new, old in changed)

    @contextlib.contextmanager
    def track_call(self, parts: list) -> Iterator[None]:
        """Whichever of `parts` changes in this block is stateful."""
        _running_calls.append(marker := object())
        try:
            yield
        finally:
            for part, _ in self._find_changed(parts):
                with contextlib.suppress(TypeError):  # an option, not a transform
                    _stateful_parts[id(part)] = part
            _running_calls.remove(marker)

    def _find_changed(self, parts: list) -> list[tuple[Any, Any]]:
        return [
            (new, old)
            for new, old, token in zip(parts, self._parts, self._tokens)
            if not (new is old and id(new) in _stateful_parts) and compute_change_token(new) != token
        ]
