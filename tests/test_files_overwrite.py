"""`SaveImage` replaces only the files that it wrote."""

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image

import monai_inv as mi


@pytest.fixture
def scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mi.write_nifti("ct.nii.gz", torch.ones(1, 4, 5), np.eye(4))
    return mi.LoadImage(ensure_channel_first=True)("ct.nii.gz")


def save(image, suffix, filename=None, **options):
    mi.SaveImage(".", "seg", suffix, separate_folder=False, print_log=False, **options)(image, filename=filename)
    return float(mi.LoadImage()(f"ct_seg{suffix}").max())


def write_ground_truth(suffix):
    if suffix == ".png":
        Image.fromarray(np.full((4, 5), 77, np.uint8)).save("ct_seg.png")
    else:
        nib.save(nib.Nifti1Image(np.full((4, 5), 77, np.uint8), np.eye(4)), f"ct_seg{suffix}")


@pytest.mark.parametrize("filename", [None, "ct_seg"])
@pytest.mark.parametrize("suffix", [".nii.gz", ".nii", ".png"])
def test_another_programs_file_needs_overwrite_and_a_result_does_not(scan, suffix, filename):
    write_ground_truth(suffix)
    with pytest.raises(mi.MonaiInvError, match=r"ct_seg.*did not write it.*overwrite=True"):
        save(scan, suffix, filename)
    assert mi.LoadImage()(f"ct_seg{suffix}").max() == 77
    assert save(scan, suffix, filename, overwrite=True) == 1
    assert save(scan * 2, suffix, filename) == 2


@pytest.mark.parametrize(("value", "spacing"), [(0, 1), (1, 2)], ids=["voxels", "affine"])
def test_a_result_that_was_corrected_since_is_kept(scan, value, spacing):
    save(scan, ".nii.gz")
    result = nib.load("ct_seg.nii.gz")
    nib.save(
        nib.Nifti1Image(np.full(result.shape, value, np.uint8), np.diag([spacing, 1, 1, 1]), result.header),
        "ct_seg.nii.gz",
    )
    with pytest.raises(mi.MonaiInvError, match="changed since"):
        save(scan, ".nii.gz")


def test_overwrite_never_replaces_the_input(scan):
    with pytest.raises(mi.MonaiInvError, match="replace the input"):
        mi.SaveImaged("image", output_postfix="", separate_folder=False, overwrite=True)({"image": scan})
