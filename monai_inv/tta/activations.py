"""The `activation` of `TTA`: a function of the batch of outputs."""

from collections.abc import Callable
from typing import Any

import torch
from monai.transforms import Activations, AsDiscrete

from monai_inv.errors import MonaiInvError
from monai_inv.trace.modes import choose
from monai_inv.transforms.foreign import leaves


def _softmax(scores: torch.Tensor) -> torch.Tensor:
    if scores.ndim < 2 or scores.shape[1] == 1:
        raise MonaiInvError(
            f'activation="softmax" needs 2 or more channels, got shape {tuple(scores.shape)}. Use "sigmoid".'
        )
    return torch.softmax(scores, dim=1, dtype=torch.float32)


_BY_NAME: dict[str, Callable] = {"softmax": _softmax, "sigmoid": torch.sigmoid}


def checked_activation(activation: Any) -> Callable | None:
    if not (activation is None or callable(activation)):
        return choose("activation", activation, _BY_NAME)
    if isinstance(activation, type):
        raise MonaiInvError(f"`activation` must be an instance, {activation.__name__}(), but the class was given.")
    if step := next(filter(_takes_the_first_axis_for_channels, leaves(activation)), None):
        raise MonaiInvError(
            f"`activation` gets a batch, whose channels are axis 1, but this {type(step).__name__} works along axis "
            '0. Give it dim=1, or pass activation="softmax".'
        )
    return activation


def is_sigmoid(activation: Any) -> bool:
    functions = (torch.sigmoid, torch.nn.functional.sigmoid, torch.special.expit, torch.Tensor.sigmoid)
    is_monais = isinstance(activation, Activations) and activation.sigmoid and activation.other is None
    return is_monais or isinstance(activation, torch.nn.Sigmoid) or activation in functions


def _takes_the_first_axis_for_channels(step: Any) -> bool:
    if isinstance(step, Activations):
        return step.softmax and step.kwargs.get("dim", 0) == 0
    return isinstance(step, AsDiscrete) and bool(step.argmax or step.to_onehot) and step.kwargs.get("dim", 0) == 0
