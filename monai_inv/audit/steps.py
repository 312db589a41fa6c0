"""One step of a pipeline, made ready to run alone; and the inverse of some of them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import monai.transforms
import numpy as np
from monai.data import MetaTensor

from monai_inv.audit.borrowing import Randomness, is_from_library
from monai_inv.audit.items import copy_with, images_in
from monai_inv.errors import MonaiInvError, TraceError
from monai_inv.inversion.undoing import Options, undo
from monai_inv.tensors import unwrap, wrap
from monai_inv.trace.trace import Trace, entries_of
from monai_inv.transforms.foreign import leaves, untraceable
from monai_inv.transforms.matching import acts_on, find_run
from monai_inv.transforms.observation import detects_motion
from monai_inv.transforms.pipelines import undo_pipeline

# Some of these swap or resample voxels, but only as noise that no inverse should undo.
_KEEP_VOXELS_IN_PLACE = (
    *("monai.transforms.intensity.", "monai.transforms.regularization.", "monai.transforms.post."),
    *("monai_inv.transforms.intensity", "monai_inv.transforms.utility"),
)
_LOW_RESOLUTION = (monai.transforms.RandSimulateLowResolution, monai.transforms.RandSimulateLowResolutiond)


class Trial(NamedTuple):
    """`transform` on `item`, with the draws of `seed`. `call` runs it as its containers would."""

    name: str
    transform: Any
    call: Callable
    item: Any
    randomness: Randomness
    seed: int = 0

    def result(self, replacements: Mapping[Hashable, np.ndarray]) -> Any:
        self.randomness.seed(self.seed)
        token = detects_motion.set(False)
        try:
            result = self.call(copy_with(self.item, replacements))
        finally:
            detects_motion.reset(token)
        return result[:1] if isinstance(result, list) else result

    def real_result(self) -> Any:
        try:
            return self.result({})
        except Exception as error:  # a user's transform may raise anything
            raise MonaiInvError(
                f"step {self.name} fails on `sample`, with {describe(error)} "
                "Give check a sample that the pipeline runs on."
            ) from error

    def images(self, replacements: Mapping[Hashable, np.ndarray]) -> dict[Hashable, Any]:
        """The images that come of a test pattern. A step has every right to refuse one."""
        try:
            return images_in(self.result(replacements))
        except Exception:
            return {}

    @property
    def runs_users_code(self) -> bool:
        wraps = isinstance(self.transform, (monai.transforms.Lambda, monai.transforms.Lambdad))
        return wraps or not is_from_library(type(self.transform).__call__)

    def may_move(self, key: Hashable) -> bool:
        """False where the transform is known to leave the voxels of `key` in place."""
        if self.runs_users_code:
            return True
        is_still = any(kind.__module__.startswith(_KEEP_VOXELS_IN_PLACE) for kind in type(self.transform).__mro__)
        return acts_on(self.transform, key) and not is_still and not isinstance(self.transform, _LOW_RESOLUTION)


class Inverse:
    """What `Invertd` does for `transforms`, which wrote all the entries of `like` under `key`."""

    def __init__(self, transforms: Sequence[Any], key: Hashable, like: MetaTensor) -> None:
        self.pipeline, self.key, self.like = monai.transforms.Compose(), key, like
        self.pipeline.transforms = tuple(transforms)
        for leaf in leaves(self.pipeline):
            if acts_on(leaf, key) and (problem := untraceable(leaf)):
                raise problem.error()
        try:
            self.calls_their_code = bool(find_run(self.pipeline, key, entries_of(like))[1])
        except TraceError:  # such as a function that applies transforms of its own; the trace may still say it all
            self.calls_their_code = False

    def __call__(self, voxels: Any, mode: str) -> MetaTensor:
        options = Options(fill=0, default_mode=mode)
        if self.calls_their_code:
            return undo_pipeline(self.pipeline, self.key, unwrap(voxels).clone(), self.like, options)
        trace = Trace.of(self.like)
        return wrap(undo(unwrap(voxels), trace, options), trace.source.affine, {})

    def share_in_view(self) -> float:
        ones = np.ones(self.like.shape if self.calls_their_code else (1, *self.like.shape[1:]), np.float32)
        seen = unwrap(self(ones, "nearest"))[0] != 0
        return int(seen.count_nonzero()) / seen.numel()


def describe(error: BaseException) -> str:
    """The error that started it all, as a sentence."""
    while type(error) is RuntimeError and error.__cause__:  # MONAI wraps each in one
        error = error.__cause__
    text = str(error) if isinstance(error, MonaiInvError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split()).rstrip(".") + "."
