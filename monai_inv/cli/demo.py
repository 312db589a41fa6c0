"""`monai-inv demo`: the main job on one scan, with this package and with MONAI."""

import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import monai.data
import monai.transforms
import numpy as np
import torch
from monai.data import MetaTensor

import monai_inv as mi
from monai_inv.cli.finding import find_one_scan
from monai_inv.cli.messages import one_line
from monai_inv.cli.tissue_model import TissueModel, cluster_means
from monai_inv.errors import MonaiInvError, import_extra
from monai_inv.io.header import HEADER_KEY
from monai_inv.tensors import unwrap

_CLASSES = 4
_COARSENING = 1.5
_TISSUES = {2: "grey matter", 3: "white matter"}  # 1 is fluid
_CREDIT = "MNI ICBM152 2009a template (Fonov et al., McGill University), as shipped with nilearn"


class _Run(NamedTuple):
    labels: MetaTensor
    network_shape: tuple[int, ...]
    preprocessing_seconds: float
    inverse_seconds: float


def run_demo(scan: Path | None, out: Path) -> None:
    import_extra("matplotlib", "demo")  # before the work, not after it
    if scan is None:
        name, (scan, *tissue_maps) = "mni152", _template_files()
    else:
        (name, scan), tissue_maps = find_one_scan(scan, skipping=[out]), []
    source = mi.LoadImage(ensure_channel_first=True)(scan)
    spacing = mi.Trace.of(source).grid.spacing
    click.echo(f"Scan: {_CREDIT if tissue_maps else scan}")
    click.echo(f"      {_times(source.shape[1:])} voxels of {_times(spacing)} mm")

    intensities = unwrap(source).mean(0)
    window = _window(intensities, scan)
    scaled = ((intensities - window[0]) / (window[1] - window[0])).clamp(0, 1)
    atlas = _atlas_labels(intensities, tissue_maps) if tissue_maps else None
    means = cluster_means(scaled, _CLASSES) if atlas is None else [scaled[atlas == k].mean() for k in range(_CLASSES)]
    model = TissueModel(torch.stack(list(means)), len(spacing)).eval()
    pixdim = tuple(_COARSENING * distance for distance in spacing)

    def run(transforms: Any, loader: Any, to_labels: Callable) -> list[_Run]:
        pipeline = _pipeline(transforms, window, pixdim)
        return [_segment(scan, pipeline, loader, model, to_labels) for _ in range(2)]

    first, ours = run(mi, mi.DataLoader, _our_inverse)
    click.echo(f"Model: {_CLASSES} intensity classes, on {_times(ours.network_shape)} voxels of {_times(pixdim)} mm\n")
    _report_time("", "load and preprocess", "invert to labels")
    _report_time("monai_inv", *(f"{seconds:.3f} s" for seconds in ours[2:]))
    try:
        with warnings.catch_warnings(action="ignore"):
            theirs = run(monai.transforms, monai.data.DataLoader, _monai_inverse)[1]
    except Exception as error:  # MONAI does not read every file that we do
        click.echo(f"MONAI could not do this scan: {one_line(error):.200}")
    else:
        _report_comparison(ours, theirs)
    click.echo(
        f"Times are of each library's second run. Our first took {sum(first[2:]):.2f} s, with the kernels being\n"
        "compiled (once for each installation) or loaded from their cache."
    )
    if atlas is not None:
        scores = (
            f"{tissue} (label {k}) {_dice(unwrap(ours.labels)[0] == k, atlas == k):.3f}"
            for k, tissue in _TISSUES.items()
        )
        click.echo(f"Dice against the tissue maps, which also gave the class means:\n  {', '.join(scores)}")
    _save(source, ours.labels, out, Path(name).name)


def _template_files() -> list[Path]:
    datasets = import_extra("nilearn.datasets.struct", "demo")
    return [
        Path(path) for path in (datasets.MNI152_FILE_PATH, datasets.GM_MNI152_FILE_PATH, datasets.WM_MNI152_FILE_PATH)
    ]


def _window(intensities: torch.Tensor, scan: Path) -> tuple[float, float]:
    finite = intensities[intensities.isfinite()].numpy()
    low, high = np.percentile(finite, (0.5, 99.5)).tolist() if finite.size else (0, 0)
    if low == high:
        raise MonaiInvError(f"nearly all voxels of {scan} have one value, so there is nothing to segment. Try another.")
    return low, high


def _atlas_labels(intensities: torch.Tensor, tissue_maps: Sequence[Path]) -> torch.Tensor:
    """0 outside the brain; in it, the likeliest of fluid (1), grey matter (2) and white matter (3)."""
    grey, white = (tissue / tissue.max() for tissue in (unwrap(mi.LoadImage()(path)) for path in tissue_maps))
    return (torch.stack([1 - grey - white, grey, white]).max(0).indices + 1) * (intensities > 0)


def _pipeline(transforms: Any, window: tuple[float, float], pixdim: tuple[float, ...]) -> Any:
    """The same steps from `monai_inv` or from `monai.transforms`."""
    return transforms.Compose(
        [
            transforms.LoadImaged("image", ensure_channel_first=True),
            transforms.Lambdad("image", torch.nan_to_num),
            transforms.ScaleIntensityRanged("image", *window, 0.0, 1.0, clip=True),
            transforms.CropForegroundd("image", "image", select_fn=lambda image: image > 0.05),
            *([transforms.Orientationd("image", "RAS")] if len(pixdim) == 3 else []),
            transforms.Spacingd("image", pixdim),
            transforms.EnsureTyped("image"),
        ]
    )


def _segment(scan: Path, pipeline: Any, loader: Any, model: torch.nn.Module, to_labels: Callable) -> _Run:
    started = time.perf_counter()
    (batch,) = loader(monai.data.Dataset([{"image": scan}], pipeline), batch_size=1)
    preprocessed = time.perf_counter()
    with torch.no_grad():
        scores = model(unwrap(batch["image"]))
    predicted = time.perf_counter()
    labels = to_labels(scores, batch, pipeline)
    return _Run(labels, tuple(scores.shape[2:]), preprocessed - started, time.perf_counter() - predicted)


def _our_inverse(scores: torch.Tensor, batch: dict, pipeline: Any) -> MetaTensor:
    return mi.invert(scores, like=batch["image"], argmax=True)[0]


def _monai_inverse(scores: torch.Tensor, batch: dict, pipeline: Any) -> MetaTensor:
    item = {**monai.data.decollate_batch(batch)[0], "pred": MetaTensor(scores[0])}
    item = monai.transforms.Invertd("pred", pipeline, orig_keys="image", nearest_interp=False)(item)
    return monai.transforms.AsDiscrete(argmax=True)(item["pred"])


def _report_time(library: str, preprocessing: str, inverse: str) -> None:
    click.echo(f"{library:<12}{preprocessing:>20}{inverse:>20}")


def _report_comparison(ours: _Run, theirs: _Run) -> None:
    _report_time("MONAI", *(f"{seconds:.3f} s" for seconds in theirs[2:]))
    _report_time("speed-up", *(f"{slow / fast:.1f} x" for fast, slow in zip(ours[2:], theirs[2:])))
    if ours.labels.shape == theirs.labels.shape:
        agreement = (unwrap(ours.labels) == unwrap(theirs.labels)).double().mean().item()
        click.echo(f"\nThe labels agree with MONAI's on {agreement:.3%} of the source's voxels.")
    else:
        click.echo(f"\nMONAI's labels have the shape {tuple(theirs.labels.shape[1:])}, which is not the source's.")


def _save(source: MetaTensor, labels: MetaTensor, out: Path, name: str) -> None:
    labels_path, picture_path = out / f"{name}_labels.nii.gz", out / f"{name}_labels.png"
    mi.write_nifti(labels_path, labels, labels.affine, labels.meta.get(HEADER_KEY))
    with mi.atomic_write(picture_path) as file:
        mi.plot(source, overlay=labels).savefig(file, format="png", dpi=120)
    click.echo(f"\nWrote {labels_path}, which overlays {source.meta['filename_or_obj']},\nand {picture_path}")


def _dice(mask: torch.Tensor, reference: torch.Tensor) -> float:
    return float(2 * (mask & reference).count_nonzero() / (mask.count_nonzero() + reference.count_nonzero()))


def _times(sizes: Sequence[float]) -> str:
    return " x ".join(f"{size:.4g}" for size in sizes)
