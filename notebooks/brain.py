"""The data of the notebooks: the MNI ICBM152 2009a T1 template and its tissue maps, as nilearn ships them.

They come from the McConnell Brain Imaging Centre, Montreal Neurological Institute, McGill University
(Collins et al. 1999; Fonov et al. 2009, 2011).
"""

from importlib.util import find_spec
from pathlib import Path

import torch

import monai_inv as mi

TISSUES = {1: "fluid", 2: "grey matter", 3: "white matter"}

if (_nilearn := find_spec("nilearn")) is None:
    raise ImportError('The scan comes with nilearn. In a clone of monai_inv, run: pip install ".[demo]"')
T1, _GREY, _WHITE = (
    Path(_nilearn.origin).parent / "datasets" / "data" / f"mni_icbm152_{name}_tal_nlin_sym_09a_converted.nii.gz"
    for name in ("t1", "gm", "wm")
)


def template():
    """The T1 `image` at 1 mm, and a model-labelled `label`: the likeliest of `TISSUES` by the tissue maps."""
    image, grey, white = map(mi.LoadImage(ensure_channel_first=True), (T1, _GREY, _WHITE))
    grey, white = grey / grey.max(), white / white.max()
    tissue = torch.where(torch.maximum(grey, white) < 1 - grey - white, 1, 2 + (white > grey))
    return {"image": image, "label": (tissue * (image > 0)).to(torch.uint8)}


def dice(labels, truth):
    """The Dice of each tissue, as text."""
    masks = {name: (labels == value, truth == value) for value, name in TISSUES.items()}
    scores = {
        name: 2 * (a & b).count_nonzero() / (a.count_nonzero() + b.count_nonzero()) for name, (a, b) in masks.items()
    }
    return ", ".join(f"{name} {float(score):.3f}" for name, score in scores.items())
