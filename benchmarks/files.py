"""Loading a noisy CT, saving its labels, and the whole way from file to file, as `.nii.gz`."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import monai.transforms
import nibabel as nib
import numpy as np
import torch
from monai.data import MetaTensor

import monai_inv
from benchmarks.harness import Row, compare
from benchmarks.scans import CT_AFFINE, ct, preprocessing, smooth


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ct.nii.gz")
        nib.save(nib.Nifti1Image(ct()[0].numpy().astype(np.int16), CT_AFFINE), path)
        yield from load(path)
        yield from save_labels(path)
        yield from file_to_file(path)


def load(path: Path) -> Iterator[Row]:
    ours, theirs = (library.LoadImage(ensure_channel_first=True) for library in (monai_inv, monai.transforms))

    def check(name, our_image, their_image):
        assert torch.equal(our_image, their_image) and torch.equal(our_image.affine, their_image.affine), name

    yield from compare("load a 512x512x90 CT", lambda: ours(path), {"MONAI": (lambda: theirs(path), 2.5)}, check)


def save_labels(path: Path) -> Iterator[Row]:
    image = monai_inv.LoadImage(ensure_channel_first=True)(path)
    labels = MetaTensor(smooth(14, image.shape[1:]).max(0, keepdim=True).indices.to(torch.uint8), meta=image.meta)

    def saving(library, postfix, **options):
        saver = library.SaveImage(path.parent, postfix, print_log=False, savepath_in_metadict=True, **options)
        return lambda: saver(labels).meta["saved_to"]

    def check(name, our_path, their_path):
        ours, theirs = nib.load(our_path), nib.load(their_path)
        assert np.array_equal(ours.dataobj, theirs.dataobj) and np.allclose(ours.affine, theirs.affine), name

    peers = {
        "MONAI": (saving(monai.transforms, "float32"), 5.0),
        "MONAI, output_dtype=uint8": (saving(monai.transforms, "uint8", output_dtype=np.uint8), None),
    }
    yield from compare("save its 14 labels", saving(monai_inv, "ours"), peers, check)


def file_to_file(path: Path) -> Iterator[Row]:
    """The scores are made beforehand, so that no network is timed. Both libraries save uint8."""
    image = preprocessing(monai_inv)({"image": monai_inv.LoadImage(ensure_channel_first=True)(path)})["image"]
    scores = smooth(14, image.shape[1:])

    def job(library, to_labels):
        pipeline = library.Compose([library.LoadImaged("image", ensure_channel_first=True), preprocessing(library)])
        saver = library.SaveImage(
            path.parent, library.__name__, output_dtype=np.uint8, print_log=False, savepath_in_metadict=True
        )
        return lambda: saver(to_labels(pipeline, pipeline({"image": path}))).meta["saved_to"]

    def our_labels(pipeline, item):
        return monai_inv.invert(scores, like=item["image"], argmax=True)

    def their_labels(pipeline, item):
        undo = monai.transforms.Invertd("pred", pipeline, orig_keys="image", nearest_interp=False)
        return monai.transforms.AsDiscreted("pred", argmax=True)(undo({**item, "pred": MetaTensor(scores)}))["pred"]

    def check(name, our_path, their_path):
        ours, theirs = nib.load(our_path), nib.load(their_path)
        assert np.equal(ours.dataobj, theirs.dataobj).mean() > 0.9999 and np.allclose(ours.affine, theirs.affine), name

    work = "file to file: load, preprocess, 14 classes to labels, save"
    yield from compare(work, job(monai_inv, our_labels), {"MONAI": (job(monai.transforms, their_labels), 20.0)}, check)
