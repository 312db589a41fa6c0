"""A user's pipeline, run on files: what it must be given, and whether its result can be inverted."""

import copy
import itertools
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import monai.transforms as mt
from monai.data import MetaTensor

from monai_inv.cli.config import build_transform
from monai_inv.errors import MonaiInvError, TraceError
from monai_inv.io.header import same_grid
from monai_inv.io.metadata import loaded_shape, meta_array
from monai_inv.io.paths import naming
from monai_inv.trace import Trace
from monai_inv.transforms.files import LoadImage
from monai_inv.transforms.foreign import is_opaque, leaves
from monai_inv.transforms.matching import acts_on, keys_made_by

IMAGE_KEY, LABEL_KEY = "image", "label"
_LABEL_ENCODERS = (mt.AsDiscreted, mt.ConvertToMultiChannelBasedOnBratsClassesd, mt.LabelToMaskd)


class Pipeline:
    """The `transform` in a config, and the `key` under which it takes a scan. For the array form that is None."""

    def __init__(self, path: Path, key: str | None, label_key: str, has_labels: bool) -> None:
        self.transform = build_transform(path)
        steps = list(leaves(self.transform))
        keyed = [step for step in steps if isinstance(step, mt.MapTransform)]
        keys = list(dict.fromkeys(name for step in keyed for name in step.keys))
        self.label_key = label_key
        self.key: Hashable = key or (IMAGE_KEY if IMAGE_KEY in keys else next(iter(keys), None))
        self._loaded = _keys_of(steps, mt.LoadImage, mt.LoadImaged)
        self._gets_channel = _keys_of(steps, mt.EnsureChannelFirst, mt.EnsureChannelFirstd)
        with naming(path, "use"):
            if None in keys:
                raise MonaiInvError("a transform's `keys` is empty. Give it a name, such as image.")
            if key is not None and key not in keys:
                raise MonaiInvError(f"--key must be one of its keys, {keys}, got {key!r}.")
            if has_labels and (label_key not in keys or label_key == self.key):
                raise MonaiInvError(
                    f"--label needs the key {label_key!r} beside the scan's, but it has {keys}. "
                    "Add that key to the transforms, or name another with --label-key."
                )
            self._check_keys(keyed, has_labels)

    def _check_keys(self, keyed: list[Any], has_labels: bool) -> None:
        known = {self.key, self.label_key}
        for step in keyed:
            unknown = [name for name in step.keys if name not in known]
            if unknown and isinstance(step, mt.LoadImaged) and not step.allow_missing_keys:
                raise MonaiInvError(
                    f"it loads {unknown[0]!r} as well as the scan, {self.key!r}. If that is a label, pass "
                    f"--label-key {unknown[0]}; if it is another modality, stack them in one 4D file."
                )
            # A training pipeline runs without its labels, but a misspelt key or a lost channel stays an error.
            skips_label = not has_labels and self.label_key != self.key and self.label_key in step.keys
            if skips_label and not unknown and not isinstance(step, mt.ConcatItemsd):
                step.allow_missing_keys = True
            known.update(keys_made_by(step))

    def may_encode_label(self, before: str) -> bool:
        """Whether the label's classes may become masks, which can be interpolated, ahead of the step named `before`."""
        steps = (step for step in leaves(self.transform) if acts_on(step, self.label_key))
        earlier = itertools.takewhile(lambda step: type(step).__name__ != before, steps)
        return any(isinstance(step, _LABEL_ENCODERS) or is_opaque(step) for step in earlier)

    def sample(self, scan: Path, label: Path | None) -> Any:
        """What `transform` takes: paths where it loads them itself, and otherwise images."""
        if self.key is None:
            return self._input(None, scan)
        files = {self.key: scan, self.label_key: label} if label else {self.key: scan}
        return {key: self._input(key, path) for key, path in files.items()}

    def _input(self, key: Hashable, path: Path) -> Any:
        if key in self._loaded:
            return str(path)
        return LoadImage(ensure_channel_first=key not in self._gets_channel)(path)

    def __call__(self, scan: Path, label: Path | None, seed: int) -> tuple[MetaTensor, MetaTensor | None]:
        """The transformed scan and label. Several threads may call this at once."""
        transform = copy.deepcopy(self.transform)
        transform.set_random_state(seed)
        result = transform(self.sample(scan, label))
        if isinstance(result, (list, tuple)):
            if len(result) != 1:
                raise MonaiInvError(f"the pipeline makes {len(result)} samples of one scan. Remove its sampler.")
            result = result[0]
        if self.key is None:
            return result, None
        if self.key not in result:
            raise MonaiInvError(f"the pipeline's result has no key {self.key!r}. Keep the scan under that key.")
        return result[self.key], result[self.label_key] if label else None


def _keys_of(steps: list[Any], *kinds: type) -> set[Hashable]:
    """The keys that the `steps` of `kinds` act on. None stands for the image of an array form."""
    return {key for step in steps if isinstance(step, kinds) for key in getattr(step, "keys", [None])}


def complete_trace(image: Any) -> Trace:
    """The trace of `image`, as a reader of its JSON gets it. An error unless it leads all the way back to the file."""
    if not isinstance(image, MetaTensor) or "spatial_shape" not in image.meta:
        raise TraceError(
            "the pipeline's result has lost its trace. Remove the transform that drops it, "
            "such as ToNumpy(d), or EnsureType(d) with track_meta: false."
        )
    shape = loaded_shape(image.meta)
    trace = Trace.of(image)
    if trace.source.ndim < len(shape):
        raise TraceError(
            f"the pipeline took the first axis of {shape} for channels. Load with ensure_channel_first: true."
        )
    trace.steps  # noqa: B018 (raises if a step is not on record)
    affine = meta_array(image.meta, "original_affine", trace.source.affine)
    if not same_grid(trace.source.shape, trace.source.affine, shape, affine):
        raise TraceError(
            f"the trace leads back to {trace.source}, not to the file's grid of shape {shape}. Remove the step or "
            "loader option that moves voxels off the record; `monai-inv check` finds it."
        )
    require_ras(trace)
    return Trace.from_json(trace.to_json())


def require_ras(trace: Trace) -> None:
    if (space := trace.meta.get("space", "RAS")) != "RAS":
        raise TraceError(f"the scan was loaded in {space} space, not RAS. Load it with affine_lps_to_ras: true.")
