"""Other libraries on the geometry of one `Step`. What they need is converted beforehand, and is not timed."""

import affiners
import numpy as np
import SimpleITK as sitk
import torch
import torch.nn.functional as F

_ITK_MODES = {"nearest": sitk.sitkNearestNeighbor, "linear": sitk.sitkLinear}


def interpolate(voxels, size, mode):
    """Less than the whole job where there is a flip, a shift or a pad."""
    names = {"linear": "trilinear" if len(size) == 3 else "bilinear", "nearest": "nearest-exact", "cubic": "bicubic"}
    as_it_is = voxels.is_floating_point() or (mode == "nearest" and voxels.dtype == torch.uint8)
    return F.interpolate((voxels if as_it_is else voxels.float())[None], size, mode=names.get(mode, mode))[0]


def resamplers(voxels, output_to_input, size, mode):
    """Each peer that can do this work, by name."""
    linear, offset = np.array(output_to_input)[:-1, :-1], np.array(output_to_input)[:-1, -1]
    arrays = [np.ascontiguousarray(each) for each in (voxels.float() if voxels.is_floating_point() else voxels).numpy()]
    found = {}
    if np.count_nonzero(linear) == len(size) and mode != "label":
        found["F.interpolate"] = lambda: interpolate(voxels, size, mode)
    if mode in _ITK_MODES:
        sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(torch.get_num_threads())
        images, resampler = [sitk.GetImageFromArray(each) for each in arrays], sitk.ResampleImageFilter()
        resampler.SetTransform(sitk.AffineTransform(linear[::-1, ::-1].ravel().tolist(), offset[::-1].tolist()))
        resampler.SetSize(size[::-1])
        resampler.SetInterpolator(_ITK_MODES[mode])
        resampler.SetOutputPixelType(sitk.sitkFloat32 if mode == "linear" else sitk.sitkUnknown)
        found["SimpleITK"] = lambda: [resampler.Execute(each) for each in images]
    if mode == "linear" and len(size) == 3 and voxels.is_floating_point() and size == voxels.shape[1:]:
        matrix, shift = np.ascontiguousarray(linear), offset.copy()
        found["affine-rs"] = lambda: [affiners.affine_transform(each, matrix, shift) for each in arrays]
    return found


def as_arrays(name, result):
    return [sitk.GetArrayViewFromImage(each) for each in result] if name == "SimpleITK" else result
