"""One image on its way back through a pipeline: in single passes, between the calls of users' own inverses."""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Lambda, Lambdad, MapTransform, RandLambdad
from monai.transforms.utils import convert_applied_interp_mode, reset_ops_id
from monai.utils import TraceKeys

from monai_inv.errors import TraceError
from monai_inv.geometry import Grid
from monai_inv.inversion.alignment import align_prediction
from monai_inv.inversion.undoing import Options, undo
from monai_inv.tensors import affine_of, unwrap, wrap
from monai_inv.trace import Trace
from monai_inv.trace.trace import entries_of
from monai_inv.transforms.foreign import leaves, name_of
from monai_inv.transforms.matching import Call, acts_on, always_records, find_run, is_value_marker


class Unwinding:
    """For `data` on the grid of `like`. Each of `calls` is given `before_call()`, and its result goes to `take`."""

    def __init__(self, pipeline: Any, key: Hashable, data: Any, like: Any, options: Options) -> None:
        self.key, self.options, self.voxels, self.is_prediction = key, options, unwrap(data), data is not like
        if not isinstance(like, MetaTensor) and not any(
            acts_on(t, key) and always_records(t) for t in leaves(pipeline)
        ):
            like = wrap(unwrap(like), None, {})
        self.entries = entries_of(like)
        self.start, calls = find_run(pipeline, key, self.entries)
        self.calls = [call for call in calls if self._has_run(call)]
        self.raw, self.meta = list(like.applied_operations), like.meta
        self.grid, self.stop = Grid(unwrap(like).shape[1:], affine_of(self.meta)), len(self.entries)
        if self.is_prediction and isinstance(data, MetaTensor) and not options.ignore_affine:
            self.voxels = self._align_prediction(data)

    def _align_prediction(self, data: MetaTensor) -> torch.Tensor:
        if np.array_equal(affine_of(data.meta), self.grid.affine):  # type: ignore[arg-type]
            return self.voxels  # inherited from the network's input, as it mostly is
        return align_prediction(data, Trace.read(self.entries, self.grid, self.meta), self.options.rescale)

    def before_call(self) -> MetaTensor:
        call, options = self.calls[0], self.options
        # Only the last stretch reduces and fills as asked; a foreign inverse needs the scores themselves.
        stretch = options._replace(argmax=False, threshold=None, fill=None) if options.reduces else options
        own = reset_ops_id(copy.deepcopy(self.raw[call.start : call.stop]))
        if options.default_mode == "nearest" and not options.reduces:
            own = convert_applied_interp_mode(own, "nearest", None)
        # The call itself undoes the change of values that a marker after its entries stands for.
        is_marked = call.stop < self.stop and is_value_marker(self.entries[call.stop], name_of(call.transform))
        return self._back_to(call.stop + is_marked, stretch, [*self.raw[: call.start], *own])

    def take(self, image: Any) -> None:
        self.voxels, self.stop = unwrap(image), self.calls.pop(0).start
        affine = affine_of(image.meta) if isinstance(image, MetaTensor) else self.grid.affine
        self.grid = Grid(self.voxels.shape[1:], affine)

    def call_alone(self, others: Mapping) -> None:
        """Make the next call for this image, in a dictionary with the `others`."""
        transform, image = self.calls[0].transform, self.before_call()
        if self._changes_only_values(transform, image):
            self.take(image)
        elif isinstance(transform, Lambdad):  # whose own inverse never calls it
            self.take(self._inv_func(transform)(image))
        elif self.key is None:
            self.take(call_inverse(transform, image))
        else:
            self.take(call_inverse(transform, {**others, self.key: image})[self.key])

    def finish(self) -> MetaTensor:
        return self._back_to(self.start, self.options, self.raw[: self.start])

    def _back_to(self, start: int, options: Options, entries: list) -> MetaTensor:
        trace = Trace.read(self.entries[start : self.stop], self.grid, self.meta)
        self.grid = trace.source
        return wrap(undo(self.voxels, trace, options), trace.source.affine, self.meta, entries)

    def _has_run(self, call: Call) -> bool:
        """False for a `Lambdad` that left this key as it was."""
        if not isinstance(call.transform, Lambdad):
            return True
        if call.transform.overwrite[call.transform.keys.index(self.key)] is not True:
            return False
        is_random = isinstance(call.transform, RandLambdad) and call.start < call.stop
        return not is_random or self.entries[call.stop - 1].flag(TraceKeys.DO_TRANSFORM)

    def _inv_func(self, transform: Any) -> Callable:
        is_keyed = isinstance(transform, Lambdad)
        return transform.inv_func[transform.keys.index(self.key)] if is_keyed else transform.inv_func

    def _changes_only_values(self, transform: Any, image: MetaTensor) -> bool:
        """Whether it is an intensity step, which is not to be undone on a prediction."""
        is_spared = self.is_prediction and not self.options.intensity and isinstance(transform, (Lambda, Lambdad))
        return is_spared and _is_pointwise(self._inv_func(transform), image)


def call_inverse(transform: Any, data: Any) -> Any:
    if isinstance(transform, MapTransform):
        transform = copy.copy(transform)
        transform.allow_missing_keys = True
    try:
        return transform.inverse(data)
    except NotImplementedError as error:
        raise TraceError(f"cannot undo {type(transform).__name__}: it has no inverse. Give it one.") from error


def _is_pointwise(function: Callable, image: MetaTensor) -> bool:
    """Whether `function` changes values, and in the same way wherever they lie."""
    shape, random = unwrap(image).shape, np.random.default_rng(0)
    probe = torch.from_numpy(random.random(tuple(shape), np.float32)).to(image.device).flatten(1)
    order = torch.from_numpy(random.permutation(probe.shape[1])).to(image.device)
    plain, shuffled = (
        unwrap(function(wrap(each.reshape(shape).clone(), affine_of(image.meta), image.meta, image.applied_operations)))
        for each in (probe, probe[:, order])
    )
    if plain.shape != shape:
        return False
    plain, shuffled = plain.flatten(1).to(probe), shuffled.flatten(1).to(probe)
    return not torch.equal(plain, probe) and torch.allclose(plain[:, order], shuffled, atol=1e-4, equal_nan=True)
