"""Loading, saving, and the command line."""

import subprocess
import sys
import tempfile
from pathlib import Path

import monai.transforms as mt
import nibabel as nib
import numpy as np
import SimpleITK as sitk

import monai_inv as mi
from benchmarks import scans
from benchmarks.breadth.inputs import INPUTS, SMALL, USUAL, image_of
from benchmarks.breadth.job import Job

PIPELINE = "[{_target_: Orientation, axcodes: RAS}, {_target_: Spacing, pixdim: [1.5, 1.5, 2]}]"
# MONAI has no such command, and cannot invert without running the pipeline again.
MONAI_SCRIPT = """
import pathlib, sys
import monai.transforms as mt

job, scans, predictions, out = sys.argv[1:]
load = mt.LoadImage(ensure_channel_first=True)
pipeline = mt.Compose([mt.Orientation("RAS"), mt.Spacing((1.5, 1.5, 2))])
save = mt.SaveImage(out, "", separate_folder=False, print_log=False)
for scan in pathlib.Path(scans).iterdir():
    image = pipeline(load(scan))
    if job == "invert":
        image = pipeline.inverse(load(pathlib.Path(predictions, scan.name)).copy_meta_from(image))
    save(image)
"""


def same_file(name, ours, theirs):
    ours, theirs = nib.load(ours), nib.load(theirs)
    return np.allclose(ours.affine, theirs.affine, atol=1e-3) and np.allclose(ours.dataobj, theirs.dataobj, atol=0.1)


def file_jobs(folder, label, extension):
    folder = tempfile.mkdtemp(dir=folder)  # given scan.nii.gz, ITK would read a scan.nii beside it
    image, path = image_of(label), Path(folder, f"scan{extension}")
    nib.save(nib.Nifti1Image(image.numpy()[0], image.affine.numpy()), path)
    ours, theirs = (library.LoadImage(ensure_channel_first=True) for library in (mi, mt))
    others = {"MONAI": lambda: theirs(path), "SimpleITK": lambda: sitk.ReadImage(path, sitk.sitkFloat32)}

    def same_voxels(name, ours, theirs):
        return np.array_equal(ours[0], sitk.GetArrayViewFromImage(theirs).T if name == "SimpleITK" else theirs[0])

    yield Job(f"load {extension}, {label}", lambda: ours(path), others, same_voxels, False)

    loaded, itk_image, itk_path = ours(path), sitk.ReadImage(path), Path(folder, f"itk{extension}")

    def saving(library):
        save = library.SaveImage(folder, library.__name__, extension, print_log=False, savepath_in_metadict=True)
        return lambda: save(loaded).meta["saved_to"]

    others = {"MONAI": saving(mt), "SimpleITK": lambda: sitk.WriteImage(itk_image, itk_path) or itk_path}
    yield Job(f"save {extension}, {label}", saving(mi), others, same_file, False)


def command_jobs(folder, cases=4):
    sources, done, ours, theirs = (Path(folder, name) for name in ("scans", "preprocessed", "ours", "theirs"))
    sources.mkdir()
    scan = nib.Nifti1Image(scans.ct()[0].numpy().astype(np.int16), scans.CT_AFFINE)
    for case in range(cases):
        nib.save(scan, sources / f"{case}.nii.gz")
    config = Path(folder, "pipeline.yaml")
    config.write_text(PIPELINE)

    def python(out, *arguments):
        subprocess.run([sys.executable, "-W", "ignore", *arguments], check=True, capture_output=True)
        return out / "0.nii.gz"

    def command(out, *arguments):
        return lambda: python(out, "-m", "monai_inv", *arguments, "--out", out, "--overwrite")

    command(done, "apply", config, sources)()
    commands = {"apply": (config, sources), "invert": (*sorted(done.glob("*.nii.gz")), "--traces", done)}
    for job, arguments in commands.items():
        others = {"MONAI": lambda job=job: python(theirs, "-c", MONAI_SCRIPT, job, sources, done, theirs)}
        yield Job(f"monai-inv {job}, {cases} CTs", command(ours, job, *arguments), others, same_file)


def jobs(wanted):
    with tempfile.TemporaryDirectory() as folder:
        for label in (USUAL, SMALL, *(label for label in INPUTS if "Fortran" in label)):
            for extension in (".nii.gz", ".nii"):
                yield from (job for job in file_jobs(folder, label, extension) if wanted(job.title))
        if wanted("monai-inv apply, ") or wanted("monai-inv invert, "):
            yield from (job for job in command_jobs(folder) if wanted(job.title))
