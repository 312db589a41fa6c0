"""`Invertd` and `Invert`: the inverse of a pipeline, as a step of postprocessing."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import monai.transforms
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import Activations, Activationsd, AsDiscrete, AsDiscreted, MapTransform, Transform

from monai_inv.errors import GeometryError, MissingKeyError, MonaiInvError
from monai_inv.inversion.undoing import Options
from monai_inv.tensors import unwrap
from monai_inv.transforms import utility
from monai_inv.transforms.arguments import one_for_each_key, require_dictionary
from monai_inv.transforms.foreign import leaves, runs_in_order
from monai_inv.transforms.keyed import PerKey
from monai_inv.transforms.matching import acts_on
from monai_inv.transforms.pipelines import traced_image, undo_pipeline
from monai_inv.transforms.volume import Volume

__all__ = ["Invert", "Invertd"]

_DISCRETIZING_OPTIONS = ("sigmoid", "softmax", "threshold", "to_onehot")
# These pass the values on as they are.
_CONVERSIONS = (
    *(monai.transforms.SaveImage, monai.transforms.SaveImaged, monai.transforms.CopyItemsd),
    *(utility.EnsureType, utility.EnsureTyped, utility.ToTensord, utility.ToDevice, utility.ToDeviced),
    *(monai.transforms.EnsureType, monai.transforms.EnsureTyped, monai.transforms.ToDevice, monai.transforms.ToDeviced),
)


class Invert(Transform):
    """Undo `transform` on an image that carries its trace. See `Invertd` for the arguments."""

    is_discretized_next = False

    def __init__(
        self,
        transform: Any = None,
        nearest_interp: bool = True,
        device: Any = None,
        post_func: Callable | None = None,
        to_tensor: bool = True,
        **options: Any,
    ) -> None:
        require_pipeline(transform)
        if isinstance(nearest_interp, str):
            raise MonaiInvError(f"`nearest_interp` must be True or False, got {nearest_interp!r}. Pass it as `mode`.")
        if not (post_func is None or callable(post_func)):
            raise MonaiInvError(f"`post_func` must be a function or None, got {post_func!r:.60}.")
        self.transform, self.device, self.post_func = transform, device, post_func
        self.options = Options(**options, default_mode="nearest" if nearest_interp else "recorded")

    def __call__(self, data: Any) -> Any:
        return self.along(data, data, None)

    def along(self, data: Any, like: Any, key: Hashable, item: Mapping | None = None) -> Any:
        options = self.options._replace(fills_below_zero=data is not like)
        if self.is_discretized_next and options.fill is None and not options.reduces:
            options = options._replace(fill=_create_background_scores(unwrap(data)))
        result = undo_pipeline(self.transform, key, data, like, options, item)
        if not options.ignore_affine:
            _refuse_if_already_inverted(data, like, result)
        result = result if self.device is None else result.to(self.device)
        return result if self.post_func is None else self.post_func(result)


class Invertd(MapTransform):
    """Bring `keys` back to where `transform` began, along the traces of `orig_keys` (by default their own).

    The pipeline may be ours, MONAI's or mixed, and rebuilt or unpickled. `nearest_interp=False` uses the recorded
    mode. The keyword-only arguments are those of `invert`. Any argument but `fill` may hold one value for each key.
    The result is a MetaTensor whatever `to_tensor` says, as in MONAI.
    """

    def __init__(
        self,
        keys: KeysCollection,
        transform: Any,
        orig_keys: KeysCollection | None = None,
        meta_keys: KeysCollection | None = None,
        orig_meta_keys: KeysCollection | None = None,
        meta_key_postfix: str = "meta_dict",
        nearest_interp: PerKey[bool] = True,
        to_tensor: PerKey[bool] = True,
        device: Any = None,
        post_func: PerKey[Callable | None] = None,
        allow_missing_keys: bool = False,
        *,
        intensity: PerKey[bool] = False,
        mode: PerKey[str | None] = None,
        argmax: PerKey[bool] = False,
        threshold: PerKey[float | None] = None,
        fill: Any = None,
        rescale: PerKey[bool] = False,
        ignore_affine: PerKey[bool] = False,
    ) -> None:
        require_pipeline(transform)
        super().__init__(keys, allow_missing_keys)
        self.transform = transform

        def each(name: str, value: Any) -> list:
            return one_for_each_key(name, value, self.keys)

        def beside(keys: Sequence[Hashable], name: str, given: Any) -> list:
            postfixes = each("meta_key_postfix", meta_key_postfix)
            return [own or f"{key}_{end}" for own, key, end in zip(each(name, given), keys, postfixes)]

        self.orig_keys = self.keys if orig_keys is None else tuple(each("orig_keys", orig_keys))
        self.meta_keys = beside(self.keys, "meta_keys", meta_keys)
        self.orig_meta_keys = beside(self.orig_keys, "orig_meta_keys", orig_meta_keys)
        arguments = {"nearest_interp": nearest_interp, "device": device, "post_func": post_func, "intensity": intensity}
        arguments |= {"mode": mode, "argmax": argmax, "threshold": threshold, "rescale": rescale}
        arguments |= {"ignore_affine": ignore_affine}
        rows = zip(*map(each, arguments, arguments.values()))
        self.inverters = [Invert(transform, fill=fill, **dict(zip(arguments, row))) for row in rows]

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        require_dictionary(
            data, self.keys, "Call it on each item of a list; for a bare image, use Invert.", "Invertd: "
        )
        result = dict(data)
        for key, orig_key, meta_key, orig_meta_key, invert in zip(
            self.keys, self.orig_keys, self.meta_keys, self.orig_meta_keys, self.inverters
        ):
            if key not in data and self.allow_missing_keys:
                continue
            try:
                # Traces come from `data`, so that inverting an image does not take its trace from the next key.
                like = traced_image(_with_image(data, key, orig_key), orig_key, orig_meta_key)
                result[key] = invert.along(data[key], like, orig_key, data)
            except MonaiInvError as error:
                raise error.within(f"Invertd, key {key!r} along {orig_key!r}") from error.__cause__
            if orig_meta_key in data and isinstance(result[key], MetaTensor):
                result[meta_key] = result[key].meta
        return result


def adapt_to_next_steps(transform: Invert | Invertd, next_steps: Sequence[Any]) -> Invert | Invertd:
    """A copy of `transform` whose default fill is background for the activation or threshold that follows it."""
    adapted = copy.copy(transform)
    if isinstance(adapted, Invertd):
        adapted.inverters = list(map(copy.copy, adapted.inverters))
    for key, invert in zip(adapted.keys, adapted.inverters) if isinstance(adapted, Invertd) else [(None, adapted)]:
        invert.is_discretized_next = invert.post_func is None and _discretizes_first(next_steps, key)
    return adapted


def _discretizes_first(steps: Sequence[Any], key: Hashable) -> bool:
    """Whether the first of `steps` to read the values of `key` is a sigmoid, a softmax or a threshold."""
    for step in (leaf for each in steps for leaf in (leaves(each) if runs_in_order(each) else [each])):
        if not acts_on(step, key) or isinstance(step, _CONVERSIONS):
            continue
        options = vars(step) if isinstance(step, (Activations, AsDiscrete)) else {}
        if isinstance(step, (Activationsd, AsDiscreted)) and key is not None:
            index = step.keys.index(key)
            options = {name: values[index] for name, values in vars(step).items() if name in _DISCRETIZING_OPTIONS}
        is_threshold = options.get("threshold") is not None and options.get("to_onehot") is None
        return bool(options.get("sigmoid") or options.get("softmax") or is_threshold)
    return False


def _create_background_scores(voxels: torch.Tensor) -> list[float] | None:
    """A fill that is 0 after a sigmoid, and class 0 after a softmax. float16 holds it."""
    return [-1e4] + [-2e4] * (len(voxels) - 1) if voxels.is_floating_point() and voxels.ndim else None


def require_pipeline(transform: Any) -> None:
    """Any other callable would match no entry, so that nothing would be undone."""
    if not isinstance(transform, Transform):
        raise MonaiInvError(
            f"`transform` must be the pipeline to undo, a Compose or one transform, got {transform!r:.60}. Are the "
            "arguments swapped? To undo a whole trace without its pipeline, use monai_inv.invert."
        )


def _with_image(data: Mapping, key: Hashable, orig_key: Hashable) -> Mapping:
    """`data`, in which the prediction stands in for an image that is gone but whose entries were kept."""
    if key not in data:
        fix = "Set `keys` to the prediction's key, or pass allow_missing_keys=True."
    elif orig_key in data:
        return data
    elif f"{orig_key}_transforms" in data:
        return {**data, orig_key: unwrap(data[key])}
    else:
        fix = "Set `orig_keys` to the key of the network's input, and keep that image in the dictionary."
    raise MissingKeyError(f"the data has no key {orig_key if key in data else key!r}; it has {list(data)}. {fix}")


def _refuse_if_already_inverted(data: Any, like: Any, result: MetaTensor) -> None:
    """After flips and turns alone the shape still fits, and a second inverse would mirror the data again."""
    if (
        not (isinstance(data, MetaTensor) and isinstance(like, MetaTensor))
        or unwrap(data).shape != unwrap(result).shape
    ):
        return
    if len(data.applied_operations) <= len(result.applied_operations) < len(like.applied_operations):
        own, source, transformed = (Volume(image).grid for image in (data, result, like))
        if Volume(data).has_affine and own.coincides_with(source) and not own.coincides_with(transformed):
            raise GeometryError(
                "by its affine and its trace, the data is already on the grid from before the pipeline. Invert it only "
                "once, and not at all if it was never transformed. If its affine is stale, pass ignore_affine=True."
            )
