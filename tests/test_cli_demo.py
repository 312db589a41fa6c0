"""`monai-inv demo`."""

import re
import sys

import matplotlib.image
import nibabel as nib
import numpy as np
import pytest
from nilearn.datasets import MNI152_FILE_PATH

from tests.commands import SHAPE, blocks, fail, load, save, succeed
from tests.images import AFFINES


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def agreement(report):
    return float(re.search(r"agree with MONAI's on ([\d.]+)%", report)[1])


def assert_overlays(name, source_path):
    labels, source = nib.load(f"demo_output/{name}_labels.nii.gz"), nib.load(source_path)
    assert (labels.shape, labels.get_data_dtype()) == (source.shape, np.uint8)
    np.testing.assert_array_equal(labels.affine, source.affine)
    picture = matplotlib.image.imread(f"demo_output/{name}_labels.png")
    assert (np.ptp(picture[..., :3], axis=-1) > 0.1).mean() > 0.02  # coloured, so it shows labels


def test_the_template():
    report = succeed("demo")
    assert agreement(report) > 99.99
    assert min(map(float, re.findall(r"\(label \d\) ([\d.]+)", report))) > 0.9
    assert_overlays("mni152", MNI152_FILE_PATH)


@pytest.mark.parametrize(("shape", "affine"), [((24, 28, 18), "oblique"), ((24, 28), "LAS")])
def test_any_scan(shape, affine):
    classes = np.broadcast_to(np.arange(shape[-1]) * 4 // shape[-1], shape)
    save("ct.nii", (classes * 400 - 1000).astype(np.int16), AFFINES[affine])
    assert agreement(succeed("demo ct.nii")) > 99
    assert_overlays("ct", "ct.nii")
    assert (load("demo_output/ct_labels.nii.gz") == classes).mean() > 0.9


def test_a_scan_that_only_we_can_read():
    nib.save(nib.MGHImage(blocks(), AFFINES["LAS"]), "brain.mgz")
    assert "MONAI could not do this scan" in succeed("demo brain.mgz --out elsewhere")
    assert load("elsewhere/brain_labels.nii.gz").shape == SHAPE


def test_an_empty_scan():
    save("empty.nii", np.zeros(SHAPE, np.float32))
    assert "nothing to segment" in fail("demo empty.nii")


@pytest.mark.parametrize("module", ["matplotlib", "nilearn.datasets.struct"])
def test_a_missing_extra_gives_the_install_command(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert 'pip install ".[demo]"' in fail("demo")
