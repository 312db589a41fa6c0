"""Running models on batches of views."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from tqdm.auto import tqdm

from monai_inv.errors import GeometryError, MonaiInvError
from monai_inv.tensors import unwrap
from monai_inv.tta.drawing import View

SECONDS_BEFORE_THE_BAR = 2.0


def predict(
    views: Iterator[View],
    models: Sequence[Callable],
    collate: Callable[[list], torch.Tensor],
    batch_size: int,
    take: Callable[[View, torch.Tensor], None],
    bar_length: int | None,
) -> None:
    """Call `take` with each view and each model's prediction on it. Only one batch and its output exist at a time."""
    bar = tqdm(total=bar_length, desc="TTA", unit="view", delay=SECONDS_BEFORE_THE_BAR, disable=bar_length is None)
    with bar, torch.no_grad():
        while drawn := list(itertools.islice(views, batch_size)):
            by_shape: dict[tuple, list[View]] = {}
            for view in drawn:
                by_shape.setdefault(unwrap(view.image).shape, []).append(view)
            for batch in by_shape.values():
                for model in models:
                    # Each model gets its own copy, which it may overwrite.
                    _predict_batch(model, collate([view.image for view in batch]), batch, take)
                bar.update(len(batch))


def _predict_batch(
    model: Callable, images: torch.Tensor, views: list[View], take: Callable[[View, torch.Tensor], None]
) -> None:
    given = f"a {images.dtype} batch of shape {tuple(images.shape)} on {images.device}"
    try:
        scores = scores_of(model(images))
    except RuntimeError as error:
        error.add_note(
            f"The model was given {given}. If it is on another device, name that as `device`; if it takes another "
            "shape, check that the image is (channels, *spatial)."
        )
        raise
    if scores.shape[:1] != (len(views),) or not scores.numel() or scores.is_complex():
        raise GeometryError(
            f"the model must give real numbers of shape ({len(views)}, channels, ...) for {given}, got {scores.dtype} "
            f"of shape {tuple(scores.shape)}. Keep the batch axis, and check that the image has its channel axis."
        )
    for view, prediction in zip(views, scores):
        take(view, prediction)


def scores_of(output: Any) -> torch.Tensor:
    """A model's output as a plain tensor."""
    if isinstance(output, (tuple, list, Mapping)):
        place = repr(next(iter(output), "")) if isinstance(output, Mapping) else "0"
        raise MonaiInvError(
            f"the model's output must be one tensor or array, got a {type(output).__name__}. Wrap the model to pick "
            f"the element that holds the scores, as in lambda batch: model(batch)[{place}]."
        )
    scores = unwrap(output, "the model's output")
    if scores.is_meta:
        raise MonaiInvError(
            "the model's output must hold values, but it is on the meta device. Put the model and the image on one "
            "real device."
        )
    return scores


def positive_integer(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or value < 1:
        raise MonaiInvError(f"`{name}` must be a whole number of 1 or more, got {value!r}.")
    return int(value)
