"""`Compose` and the random containers. Consecutive transforms of ours share their passes over the voxels."""

import copy
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import monai.transforms
import numpy as np
import torch
from monai.transforms import MapTransform, ThreadUnsafe
from monai.transforms.traits import ReduceTrait

from monai_inv.errors import MonaiInvError
from monai_inv.trace.operations import Note
from monai_inv.transforms.base import ImageTransform, Recorded
from monai_inv.transforms.callers import has_note_from
from monai_inv.transforms.calling import call_foreign
from monai_inv.transforms.foreign import leaves, name_of, runs_user_code
from monai_inv.transforms.inverting import Invert, Invertd, adapt_to_next_steps
from monai_inv.transforms.keyed import Keyed
from monai_inv.transforms.losses import Losses
from monai_inv.transforms.random_state import copy_with_new_seed, seed_nested_transforms
from monai_inv.transforms.volume import Volume, finished

__all__ = ["Compose", "OneOf", "RandomOrder", "SomeOf"]

Transforms = Sequence[Callable] | Callable | None

_OVERRIDABLE = ("mode", "padding_mode", "dtype", "resample_mode")


class _Settings(NamedTuple):
    lazy: bool | None
    threading: bool
    overrides: Mapping | None
    losses: Losses


class Compose(Recorded, monai.transforms.Compose, MapTransform):
    """Apply `transforms` in turn: ours, MONAI's, or any callables.

    By default steps are fused only where the values stay the same. With `lazy=True`, consecutive interpolations of
    one mode are also merged into one; with `lazy=None`, each transform's own flag decides. `overrides` then replaces
    the `mode` and `padding_mode` of the interpolating transforms: for dictionaries, as `{key: {"mode": ...}}`.
    """

    def __init__(
        self,
        transforms: Transforms = None,
        map_items: bool | int = True,
        unpack_items: bool = False,
        log_stats: bool | str = False,
        lazy: bool | None = False,
        overrides: dict | None = None,
    ) -> None:
        monai.transforms.Compose.__init__(self, transforms, map_items, unpack_items, log_stats, lazy, overrides)
        self._check()

    # As a MapTransform, it is told by MONAI's Invertd to pass over the keys that are not being inverted.
    allow_missing_keys = False

    @property
    def keys(self) -> tuple[Hashable, ...]:
        return tuple(dict.fromkeys(key for leaf in leaves(self) if isinstance(leaf, MapTransform) for key in leaf.keys))

    @property
    def requires_current_data(self) -> bool:
        return True

    def __call__(
        self, input_: Any, start: int = 0, end: int | None = None, threading: bool = False, lazy: bool | None = None
    ) -> Any:
        stop = len(self.transforms) if end is None else end
        if start is None or not 0 <= start <= stop <= len(self.transforms):
            raise MonaiInvError(f"expected 0 <= start <= end <= {len(self.transforms)}, got start={start}, end={end}.")
        if start == stop:
            return input_
        settings = _Settings(self._lazy if lazy is None else lazy, threading, self.overrides, Losses())
        return finished(self._run(input_, settings, range(start, stop)))

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> "Compose":
        """Seed every random transform, also those that a `Lambda` or a user's transform holds."""
        super().set_random_state(seed, state)
        seed_nested_transforms(self)
        return self

    def flatten(self) -> "Compose":
        """The same pipeline, with the plain `Compose`s in it opened."""
        transforms: list[Callable] = []
        for transform in self.transforms:
            opens = type(transform) in (Compose, monai.transforms.Compose) and transform.map_items == self.map_items
            transforms += transform.flatten().transforms if opens else [transform]
        flat = copy.copy(self)  # a new Compose would seed the transforms again
        flat.transforms = tuple(transforms)
        return flat

    def _check(self) -> None:
        for position, transform in enumerate(self.transforms):
            if not callable(transform) or isinstance(transform, type):
                raise MonaiInvError(
                    f"transform {position} must be a callable object, as in Flip(0), got {transform!r}."
                )
        for name, value in (self.overrides or {}).items():
            if unknown := set(value if isinstance(value, Mapping) else [name]) - set(_OVERRIDABLE):
                raise MonaiInvError(f"`overrides` may set {_OVERRIDABLE}, got {sorted(unknown)}.")

    def _run(self, data: Any, settings: _Settings, positions: Sequence[int]) -> Any:
        for index, position in enumerate(positions):
            transform = self.transforms[position]
            if settings.threading and isinstance(transform, ThreadUnsafe) and not isinstance(transform, Recorded):
                transform = copy_with_new_seed(transform)
            elif isinstance(transform, (Invert, Invertd)):
                transform = adapt_to_next_steps(transform, [self.transforms[each] for each in positions[index + 1 :]])
            try:
                data = self._apply(transform, data, settings, int(self.map_items))
                data = (
                    settings.losses.marked(data) if settings.losses.traces or settings.losses.deferred_entries else data
                )
            except Exception as error:
                where = f"transform {position} ({name_of(transform)})"
                error.add_note(f"In {where} of a {type(self).__name__}.")
                if self.log_stats:
                    logging.getLogger(self.log_stats if isinstance(self.log_stats, str) else __name__).error(
                        "%s failed", where
                    )
                raise
        return data

    def _apply(self, transform: Any, data: Any, settings: _Settings, depth: int) -> Any:
        if (
            depth
            and isinstance(data, (list, tuple))
            and not isinstance(transform, (ReduceTrait, monai.transforms.Compose))
        ):
            return [self._apply(transform, item, settings, depth - 1) for item in data]
        # A subclass's own __call__ must run, and it needs real voxels.
        if not (isinstance(transform, Recorded) and type(transform).__call__.__module__.startswith("monai_inv.")):
            return call_foreign(transform, finished(data), self.unpack_items, settings.losses)
        if isinstance(transform, Compose):
            lazy = transform._lazy if settings.lazy is None else settings.lazy
            inner = settings._replace(lazy=lazy, overrides=transform.overrides or settings.overrides)
            return transform._run(data, inner, range(len(transform.transforms)))
        if self.unpack_items and isinstance(data, tuple):
            return transform(*finished(list(data)))
        if settings.losses.affines:
            settings.losses.require_affines(transform, data)
        if settings.overrides and (transform._lazy if settings.lazy is None else settings.lazy):
            transform = _overridden(transform, settings.overrides)
        return transform.run(data, settings.lazy)


def _overridden(transform: Any, overrides: Mapping) -> Any:
    def one(own: ImageTransform, options: Mapping) -> ImageTransform:
        if not hasattr(own, "padding_mode") and not hasattr(own, "size_mode"):
            return own  # it does not interpolate
        options = {name: options[name] for name in ("mode", "padding_mode") if name in options}
        if hasattr(own, "kwargs") and "padding_mode" in options:  # Zoom takes NumPy's names
            rule = options["padding_mode"]
            options["padding_mode"] = {"zeros": "constant", "border": "edge", "reflection": "symmetric"}.get(rule, rule)
        return own.with_options(**options)

    if not isinstance(transform, Keyed):
        return one(transform, overrides)
    transform = copy.copy(transform)
    transform.for_each_key = [
        one(own, overrides.get(key, {})) for key, own in zip(transform.keys, transform.for_each_key)
    ]
    return transform


class _Choosing(Compose):
    """Runs some of its transforms, and notes which in the trace."""

    def choose(self) -> list[int]:
        raise NotImplementedError

    def flatten(self) -> "Compose":
        return self  # opening a Compose in it would change what is drawn

    def _run(self, data: Any, settings: _Settings, positions: Sequence[int]) -> Any:
        if len(positions) != len(self.transforms):
            raise MonaiInvError(f"{type(self).__name__} runs as a whole, so it takes no `start` or `end`.")
        if isinstance(data, list) and self.map_items:
            return [self._run(item, settings, positions) for item in data]  # each sample gets its own choice
        chosen = self.choose() if self.transforms else []
        return self._noted(super()._run(data, settings, chosen), ",".join(map(str, chosen)))

    def _noted(self, data: Any, choice: str) -> Any:
        if isinstance(data, list):
            return [self._noted(item, choice) for item in data]
        if isinstance(data, Mapping):
            keys = [key for key in self.keys if key in data and not isinstance(data[key], (list, Mapping))]
            if runs_user_code(self):  # which may have changed any image
                keys += [key for key, value in data.items() if has_note_from(self, value)]
            return {**data, **{key: self._noted(data[key], choice) for key in dict.fromkeys(keys)}}
        if not (isinstance(data, (Volume, torch.Tensor, np.ndarray)) and self.is_traced):
            return data
        volume = Volume.of(data)
        volume.note(Note(type(self).__name__, self.origin, volume.shape[1:] or (1,), choice))
        return volume


class OneOf(_Choosing, monai.transforms.OneOf):
    """Apply one of `transforms`, drawn in proportion to `weights`."""

    def __init__(
        self,
        transforms: Transforms = None,
        weights: Sequence[float] | float | None = None,
        map_items: bool = True,
        unpack_items: bool = False,
        log_stats: bool | str = False,
        lazy: bool | None = False,
        overrides: dict | None = None,
    ) -> None:
        monai.transforms.OneOf.__init__(self, transforms, weights, map_items, unpack_items, log_stats, lazy, overrides)
        self._check()

    def choose(self) -> list[int]:
        return [int(self.R.choice(len(self.transforms), p=self.weights))]


class SomeOf(_Choosing, monai.transforms.SomeOf):
    """Apply `num_transforms` of `transforms` (a number or a range), drawn in proportion to `weights`."""

    def __init__(
        self,
        transforms: Transforms = None,
        map_items: bool = True,
        unpack_items: bool = False,
        log_stats: bool | str = False,
        num_transforms: int | tuple[int, int] | None = None,
        replace: bool = False,
        weights: list[int] | None = None,
        lazy: bool | None = False,
        overrides: dict | None = None,
    ) -> None:
        monai.transforms.SomeOf.__init__(
            self, transforms, map_items, unpack_items, log_stats, num_transforms, replace, weights, lazy, overrides
        )
        self._check()

    def choose(self) -> list[int]:
        count = self.R.randint(self.min_num_transforms, self.max_num_transforms + 1)
        return self.R.choice(len(self.transforms), count, replace=self.replace, p=self.weights).tolist()


class RandomOrder(_Choosing, monai.transforms.RandomOrder):
    """Apply all of `transforms`, in a random order."""

    def choose(self) -> list[int]:
        return self.R.permutation(len(self.transforms)).tolist()
