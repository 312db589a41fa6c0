"""The rare steps that NumPy (padding by statistics) and SciPy (splines) execute, on the host."""

import json

import numpy as np
import torch

from monai_inv.convert import convert_data_type
from monai_inv.errors import MonaiInvError, import_extra
from monai_inv.geometry.step import Step
from monai_inv.resample.points import move_points


def apply_step(voxels: torch.Tensor, step: Step) -> torch.Tensor:
    array = convert_data_type(voxels, np.ndarray)[0]
    options = json.loads(step.options or "{}")
    result = _spline(array, step, options) if step.mode.startswith("spline") else _pad(array, step, options)
    return torch.from_numpy(np.ascontiguousarray(result)).to(voxels.device)


def _pad(array: np.ndarray, step: Step, options: dict) -> np.ndarray:
    crop, widths = [slice(None)], [(0, 0)]
    for row, length, size in zip(step.output_to_input, step.input_shape, step.output_shape):
        start = int(row[-1])
        crop.append(slice(max(start, 0), start + size))
        widths.append((max(-start, 0), max(start + size - length, 0)))
    try:
        return np.pad(array[tuple(crop)], widths, **options)
    except (TypeError, ValueError) as error:
        raise MonaiInvError(f"cannot pad with the arguments {options}: {error}") from error


def _spline(array: np.ndarray, step: Step, options: dict) -> np.ndarray:
    ndimage = import_extra("scipy.ndimage", "spline")
    arguments = {"order": int(step.mode[-1]), "mode": options.get("mode", "nearest")}
    if arguments["order"] or array.dtype == np.float16:
        array = array.astype(np.float64 if array.dtype == np.float64 else np.float32, copy=False)
    if step.warp and step.warp.values:
        outputs = np.indices(step.output_shape).reshape(len(step.output_shape), -1).T
        inputs = move_points(outputs, (step,), to_input=True).T.reshape(-1, *step.output_shape)
        return np.stack([ndimage.map_coordinates(channel, inputs, **arguments) for channel in array])
    matrix = np.array(step.output_to_input)
    return np.stack([ndimage.affine_transform(c, matrix, output_shape=step.output_shape, **arguments) for c in array])
