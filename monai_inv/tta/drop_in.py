"""`TestTimeAugmentation`: MONAI's interface, on the parts that `TTA` is made of."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import EnsureChannelFirstd

from monai_inv.batching import list_data_collate
from monai_inv.convert import is_numeric
from monai_inv.errors import GeometryError, MonaiInvError
from monai_inv.inversion.undoing import Options
from monai_inv.resample.accumulate import accumulate_values
from monai_inv.resample.tally import Tally
from monai_inv.tensors import affine_of, unwrap, wrap
from monai_inv.trace import Trace
from monai_inv.trace.operations import Foreign, Layout, Spatial
from monai_inv.trace.trace import is_batch
from monai_inv.transforms.foreign import leaves
from monai_inv.transforms.volume import Volume
from monai_inv.tta import drawing
from monai_inv.tta.predicting import positive_integer, predict
from monai_inv.tta.result import TTAResult, empty_tally
from monai_inv.tta.routes import Route
from monai_inv.tta.voting import Votes

_WIDER_THAN_FLOAT32 = (torch.int32, torch.int64, torch.float64)


def _unchanged(data: Any) -> Any:
    return data


class TestTimeAugmentation:
    """MONAI's class of this name: call it on a dictionary for `(mode, mean, std, vvc)`, on the grid before `transform`.

    Unlike MONAI's, it takes each voxel's statistics over the views that saw it, keeps no stack of outputs, and runs the
    steps before the first random one once. Views are made in this process whatever `num_workers` says, and results are
    tensors whatever `to_tensor` says. They follow the trace of `orig_key` if that moved as the image did, or if only
    it has the prediction's shape; otherwise the image's.
    """

    __test__ = False  # pytest would take it for a test

    def __init__(
        self,
        transform: Callable,
        batch_size: int,
        num_workers: int = 0,
        inferrer_fn: Callable = _unchanged,
        device: str | torch.device = "cpu",
        image_key: Hashable = "image",
        orig_key: Hashable = "label",
        nearest_interp: bool = True,
        orig_meta_keys: str | None = None,
        meta_key_postfix: str = "meta_dict",
        to_tensor: bool = True,
        output_device: str | torch.device = "cpu",
        post_func: Callable = _unchanged,
        return_full_data: bool = False,
        progress: bool = True,
        apply_inverse_to_pred: bool = True,
    ) -> None:
        for name, value in (("transform", transform), ("inferrer_fn", inferrer_fn), ("post_func", post_func)):
            if not callable(value):
                raise MonaiInvError(f"`{name}` must be callable, got {value!r:.60}.")
        if callable(num_workers):
            raise MonaiInvError(
                f"`num_workers` must be a whole number, got a {type(num_workers).__name__}. Pass the model by name, "
                "as inferrer_fn=model."
            )
        if not drawing.may_vary(transform):
            warnings.warn("`transform` has no random step, so all the views will be the same.", stacklevel=2)
        self.transform, self.inferrer_fn, self.post_func = transform, inferrer_fn, post_func
        self.batch_size, self.num_workers = positive_integer("batch_size", batch_size), num_workers
        self.device, self.output_device = device, output_device
        self.image_key, self.orig_key = image_key, orig_key
        self.orig_meta_keys, self.meta_key_postfix = orig_meta_keys, meta_key_postfix
        self.nearest_interp, self.apply_inverse_to_pred = nearest_interp, apply_inverse_to_pred
        self.return_full_data, self.progress = return_full_data, progress

    def __call__(self, data: Mapping[Hashable, Any], num_examples: int = 10) -> Any:
        """`(mode, mean, std, vvc)`, or with `return_full_data` the (num_examples, channels, ...) stack of outputs.

        As in MONAI, `mode` is that of the outputs cut to whole numbers, and `vvc` is the standard deviation of all
        output values over their mean. For each structure's volume variation, use `TTA`.
        """
        count = positive_integer("num_examples", num_examples)
        if not isinstance(data, Mapping):
            raise MonaiInvError(
                f"`data` must be a dictionary with the key {self.image_key!r}, got {type(data).__name__}. For a bare "
                "image, use TTA."
            )
        if is_batch(image := data.get(self.image_key)):
            raise GeometryError(
                f"`data` must be one item, got a batch of shape {tuple(unwrap(image).shape)}. Split it with "
                "decollate_batch."
            )
        run = _Run(self, data)
        views = drawing.random_views(self.transform, self._with_affines(data), self.image_key, True, count)
        predict(views, [self.inferrer_fn], self._collated, self.batch_size, run.take, count if self.progress else None)
        return run.stack() if self.return_full_data else run.statistics()

    def _with_affines(self, data: Mapping) -> dict:
        """Plain arrays take their affines from the metadata beside them."""
        result = drawing.without_traces(data)
        for key in (self.image_key, self.orig_key):
            if type(data.get(key)) in (np.ndarray, torch.Tensor) and is_numeric(data[key]):
                meta = data.get(f"{key}_{self.meta_key_postfix}") or data.get(self.orig_meta_keys) or {}
                result[key] = wrap(unwrap(data[key]), affine_of(meta), meta)
        return result

    def _collated(self, images: list) -> torch.Tensor:
        return list_data_collate(images).to(self.device)


class _Run:
    """The state of one call. `post_func` and the mode need each inverted output, so one exists at a time."""

    tally: Tally
    votes: Votes

    def __init__(self, options: TestTimeAugmentation, data: Mapping) -> None:
        self.options, self.data = options, data
        self.shape: tuple[int, ...] | None = None
        self.place: Volume | None = None
        self.outputs: list[torch.Tensor] = []

    def take(self, view: drawing.View, scores: torch.Tensor) -> None:
        output, seen = self._undone(view, scores) if self.options.apply_inverse_to_pred else (scores.clone(), None)
        if self.shape not in (None, output.shape):
            raise GeometryError(
                f"the outputs must have one shape, got {self.shape} and {tuple(output.shape)}. Pass "
                "apply_inverse_to_pred=True for outputs that lie on the views' grids."
            )
        if self.options.return_full_data:
            self.outputs.append(output)
        else:
            lifted = output.reshape(-1, 1, 1, 1) if seen is None else output.reshape(-1, *seen.shape[1:])
            values = lifted.float()
            ballots = lifted if lifted.dtype in _WIDER_THAN_FLOAT32 else values
            if self.shape is None:
                self.tally, self.dtype = empty_tally(values.shape, values.device, std=True), output.dtype
                self.votes = Votes(ballots)
            seen = torch.ones_like(self.tally.count, dtype=torch.bool) if seen is None else seen.to(values.device)
            accumulate_values(self.tally, values, seen)
            self.votes.add(ballots, seen)
        self.shape = tuple(output.shape)

    def stack(self) -> torch.Tensor:
        stack = torch.stack(self.outputs)
        return stack if self.place is None else wrap(stack, self.place.grid.affine, self.place.meta)

    def statistics(self) -> tuple[Any, Any, Any, float]:
        result, vvc = TTAResult(self.tally, None), _variation(self.tally)
        mode = self.votes.winners(self.tally.count).to(self.dtype)
        maps = [part.reshape(self.shape or ()) for part in (mode, result.mean, result.std)]
        if self.place is not None:
            maps = [wrap(part, self.place.grid.affine, self.place.meta, self.place.entries) for part in maps]
        return maps[0], maps[1], maps[2], vvc

    def _undone(self, view: drawing.View, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        options = self.options
        if scores.ndim < 2:
            raise GeometryError(
                f"cannot invert an output of shape {tuple(scores.shape)}, which has no spatial axes. For a classifier, "
                "pass apply_inverse_to_pred=False."
            )
        key, route = self._route(view, tuple(scores.shape))
        image = route.back(scores, Options(default_mode="nearest" if options.nearest_interp else "recorded"))
        if isinstance(self.data.get(key), MetaTensor):
            image.applied_operations = list(self.data[key].applied_operations)
        self.place = self.place or Volume(image)
        route.require_source((Volume(view.data[key]) if _kept_its_axes(view, key, image) else self.place).grid)
        output = unwrap(options.post_func(image.to(options.output_device)), "post_func's result")
        if output.shape[1:] != image.shape[1:]:
            raise GeometryError(
                f"`post_func` must keep the channel axis and the spatial shape, {tuple(image.shape[1:])}, got shape "
                f"{tuple(output.shape)}. Apply anything else to the results."
            )
        return output, None if options.return_full_data else route.seen(scores.device)

    def _route(self, view: drawing.View, shape: tuple[int, ...]) -> tuple[Hashable, Route]:
        image_key, orig_key = view.key, self.options.orig_key
        other = view.sample.get(orig_key)
        fits = orig_key != image_key and isinstance(other, MetaTensor) and other.shape[1:] == shape[1:]
        if fits and (view.image.shape[1:] != shape[1:] or _motion(other) == _motion(view.image)):
            return orig_key, Route(view, orig_key, shape)
        return image_key, Route(view, image_key, shape)


def _kept_its_axes(view: drawing.View, key: Hashable, image: MetaTensor) -> bool:
    """Whether the data under `key` came as a channel-first image with the axes of the inverted `image`."""
    given = view.data.get(key)
    if not isinstance(given, MetaTensor) or given.ndim != image.ndim:
        return False
    may_move = any(isinstance(step, EnsureChannelFirstd) and key in step.keys for step in leaves(view.transform))
    return not may_move or given.shape[1:] == image.shape[1:]


def _motion(image: MetaTensor) -> list:
    """What the trace says about where the voxels went."""
    return [
        [(step.output_shape, step.output_to_input, step.warp) for step in operation.steps]
        if isinstance(operation, Spatial)
        else operation.name
        for operation in Trace.of(image)
        if isinstance(operation, (Spatial, Layout, Foreign))
    ]


def _variation(tally: Tally) -> float:
    """The standard deviation of all the values that were seen, over their mean."""
    assert tally.squares is not None
    count = tally.count[0].double()
    total = count.sum() * len(tally.mean)
    mean = sum((channel * count).sum() for channel in tally.mean) / total
    between = sum((channel.double().sub_(mean).square_() * count).sum() for channel in tally.mean)
    return float(((between + tally.squares.sum(dtype=torch.float64)) / (total - 1)).sqrt() / mean)
