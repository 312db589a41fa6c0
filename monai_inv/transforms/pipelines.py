"""Undoing what a pipeline did: our entries and MONAI's in one pass, and a foreign transform by calling its inverse."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from monai.data import MetaTensor
from monai.transforms import Compose, Lambda, Lambdad, MapTransform

from monai_inv.errors import MissingKeyError, MonaiInvError
from monai_inv.inversion.undoing import Options
from monai_inv.tensors import affine_of, unwrap, wrap
from monai_inv.transforms.callers import has_note_from
from monai_inv.transforms.foreign import has_own_inverse, leaves, runs_in_order, runs_user_code
from monai_inv.transforms.matching import acts_on, always_records, keys_made_by
from monai_inv.transforms.meta_dicts import update_meta_dicts
from monai_inv.transforms.unwinding import Unwinding, call_inverse


def inverse(pipeline: Any, data: Any, intensity: bool) -> Any:
    """`data` (an image, a dictionary, or a list of either) as it was before `pipeline`."""
    options = Options(intensity=intensity, default_mode="own")
    if isinstance(data, (list, tuple)):
        return [inverse(pipeline, item, intensity) for item in data]
    if not isinstance(data, Mapping):
        return undo_pipeline(pipeline, None, data, data, options)
    result, images, has_user_code = dict(data), {}, runs_user_code(pipeline)
    for key in list(_keys_to_undo(pipeline, data, has_user_code)):
        like = _for_key(key, traced_image, data, key)
        images[key] = _for_key(key, Unwinding, pipeline, key, like, like, options)
    if has_user_code or any(image.calls for image in images.values()):
        result = _call_inverses(pipeline, result, images)
    for key, image in images.items():
        result[key] = _for_key(key, image.finish)
        update_meta_dicts(result, key, image.meta, image.grid.affine)
        if f"{key}_transforms" in data:
            result[f"{key}_transforms"] = result[key].applied_operations
    return result


def _for_key(key: Hashable, function: Callable, *arguments: Any) -> Any:
    """Call `function`, and name the key in its errors."""
    try:
        return function(*arguments)
    except MonaiInvError as error:
        raise error.within(f"key {key!r}") from error.__cause__


def _keys_to_undo(pipeline: Any, data: Mapping, has_user_code: bool) -> Iterator[Hashable]:
    transforms = list(leaves(pipeline))
    keyed = [transform for transform in transforms if isinstance(transform, MapTransform)]
    keys = dict.fromkeys(key for transform in keyed for key in (*transform.keys, *keys_made_by(transform)))
    if any(has_own_inverse(each) for each in transforms if each not in keyed):  # which may have changed any image
        keys |= {key: None for key, value in data.items() if isinstance(value, MetaTensor) and value.applied_operations}
    if has_user_code:
        keys |= {key: None for key, value in data.items() if has_note_from(pipeline, value)}
    deleted = {key for transform in keyed if type(transform).__name__ == "DeleteItemsd" for key in transform.keys}
    excused = keys if getattr(pipeline, "allow_missing_keys", False) else deleted
    for key in keys:
        recorders = [transform for transform in keyed if acts_on(transform, key) and always_records(transform)]
        if key in data and (recorders or isinstance(data[key], MetaTensor) or f"{key}_transforms" in data):
            yield key
        elif key not in data and key not in excused and not all(each.allow_missing_keys for each in recorders):
            raise MissingKeyError(
                f"the data has no key {key!r} to invert; it has {list(data)}. To invert only some keys, use "
                "Invertd, or MONAI's allow_missing_keys_mode."
            )


def _call_inverses(pipeline: Any, data: dict, images: dict[Hashable, Unwinding]) -> dict:
    """Each gets the whole dictionary once, with its images brought back to its place. Returns the other values."""
    for transform in _in_order_of_undoing(pipeline, data, images):
        own = {key: image for key, image in images.items() if image.calls and image.calls[0].transform is transform}
        if isinstance(transform, Lambdad):
            for key, image in own.items():
                _for_key(key, image.call_alone, {})
            continue
        ready = {key: _for_key(key, image.before_call) for key, image in own.items()}
        data = dict(call_inverse(transform, data | ready))
        for key, image in own.items():
            if key in data:
                image.take(data[key])
            else:
                del images[key]
    return data


def _in_order_of_undoing(pipeline: Any, data: dict, images: dict[Hashable, Unwinding]) -> Iterator[Any]:
    """Merges the images' calls, and those of the transforms that changed only other values."""
    transforms = list(leaves(pipeline))
    position = {id(leaf): index for index, leaf in enumerate(transforms)}
    queues = [[position[id(call.transform)] for call in image.calls] for image in images.values()]
    others = [position[id(leaf)] for leaf in _sure_to_have_run(pipeline) if _has_values_to_undo(leaf, data)]
    queues.append([each for each in reversed(others) if not any(each in queue for queue in queues)])
    while queues := [queue for queue in queues if queue]:
        waiting = {later for queue in queues for later in queue if later != queue[0]}
        chosen = max((queue[0] for queue in queues), key=lambda head: (head not in waiting, head))
        queues = [queue[queue[0] == chosen :] for queue in queues]
        yield transforms[chosen]


def _sure_to_have_run(transform: Any) -> Iterator[Any]:
    if not isinstance(transform, Compose):
        yield transform
    for child in transform.transforms if runs_in_order(transform) else ():
        yield from _sure_to_have_run(child)


def _has_values_to_undo(leaf: Any, data: dict) -> bool:
    is_needed = not isinstance(leaf, MapTransform) or any(key in data for key in leaf.keys)
    return is_needed and has_own_inverse(leaf) and not isinstance(leaf, (Lambda, Lambdad))


def traced_image(data: Mapping, key: Hashable, meta_key: Hashable = None) -> Any:
    """`data[key]` with its trace, which for a plain tensor or array lies under `<key>_transforms`."""
    image, entries = data[key], data.get(f"{key}_transforms")
    if entries is None or (isinstance(image, MetaTensor) and image.applied_operations):
        return image
    meta = image.meta if isinstance(image, MetaTensor) else data.get(meta_key or f"{key}_meta_dict") or {}
    return wrap(unwrap(image), affine_of(meta), meta, entries)


def undo_pipeline(
    pipeline: Any, key: Hashable, data: Any, like: Any, options: Options, item: Mapping | None = None
) -> MetaTensor:
    """`data`, which lies on the grid of `like`, on the grid that `like` had under `key` before `pipeline`.

    A user's inverse also gets those values of the `item` that are no images.
    """
    image = Unwinding(pipeline, key, data, like, options)
    while image.calls:
        own_keys = getattr(image.calls[0].transform, "keys", ())
        image.call_alone({name: value for name, value in side_values(item or {}).items() if name not in own_keys})
    return image.finish()


def side_values(item: Mapping) -> dict:
    return {
        key: value
        for key, value in item.items()
        if not (isinstance(value, MetaTensor) or str(key).endswith("_transforms") or f"{key}_transforms" in item)
    }
