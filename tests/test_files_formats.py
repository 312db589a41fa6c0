"""Formats other than NIfTI keep the voxels and their place, or are refused."""

import importlib.util

import monai.data
import nibabel as nib
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from monai.data import MetaTensor
from PIL import Image

import monai_inv as mi
from tests.test_files_geometry import OBLIQUE, SHAPE, SHEARED, load, save

pytestmark = pytest.mark.filterwarnings("ignore")  # the readers' own
HAS_ITK = importlib.util.find_spec("itk") is not None
needs_itk = pytest.mark.skipif(not HAS_ITK, reason="needs the formats extra")
RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])
LEFT_HANDED = OBLIQUE @ np.diag([1, 1, -1, 1])


def numbered(shape=SHAPE, affine=OBLIQUE, **meta):
    voxels = torch.arange(np.prod(shape), dtype=torch.float32).reshape(1, *shape)
    return MetaTensor(voxels, meta={"affine": torch.from_numpy(affine), **meta})


def assert_refused(image, folder, message, **options):
    with pytest.raises(mi.MonaiInvError, match=rf"cannot write .*0_out.*{message}.*\.nii\.gz"):
        save(image, folder, **options)
    assert not list(folder.iterdir())


def assert_itk_finds(path, image, affine):
    stored = sitk.ReadImage(path)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(stored).T.squeeze(), image.numpy().squeeze())
    for index in ((0, 0, 0), tuple(size - 1 for size in stored.GetSize())):
        expected = (RAS_TO_LPS @ affine @ [*index, 1])[:3]
        np.testing.assert_allclose(stored.TransformIndexToPhysicalPoint(index), expected, atol=1e-4)


@needs_itk
@pytest.mark.parametrize("shape", [SHAPE, (6, 7, 1), (6, 7)])
@pytest.mark.parametrize("extension", [".dcm", ".nrrd", ".mha", ".mhd"])
def test_itks_formats_keep_volumes_and_slices_in_place(tmp_path, extension, shape):
    assert_itk_finds(save(numbered(shape), tmp_path, output_ext=extension), numbered(shape), OBLIQUE)


@needs_itk
@pytest.mark.parametrize(("extension", "affine"), [(".dcm", LEFT_HANDED), (".dcm", SHEARED), (".vtk", OBLIQUE)])
def test_an_affine_that_the_format_cannot_hold_is_refused(tmp_path, extension, affine):
    assert_refused(numbered(affine=affine), tmp_path, "cannot hold its affine", output_ext=extension)


def test_a_writer_that_moves_the_image_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(nib.MGHImage, "from_image", lambda image: nib.MGHImage(image.dataobj, LEFT_HANDED))
    assert_refused(numbered(), tmp_path, "cannot hold its affine", output_ext=".mgz")


def test_axes_that_a_writer_would_drop_are_refused(tmp_path):
    assert_refused(numbered((*SHAPE, 2)), tmp_path, "would change its voxels", output_ext=".mgz")


@pytest.mark.parametrize("extension", [".mgz", pytest.param(".nrrd", marks=needs_itk)])
def test_an_lps_affine_is_converted_once(tmp_path, extension):
    path = save(numbered(affine=RAS_TO_LPS @ OBLIQUE, space="LPS"), tmp_path, output_ext=extension)
    np.testing.assert_allclose(load(path).affine, OBLIQUE, atol=1e-4)
    saver = mi.SaveImage(output_ext=extension, print_log=False).set_options({"affine_lps_to_ras": False})
    saver(numbered(affine=RAS_TO_LPS @ OBLIQUE, space="LPS"), filename=tmp_path / "asked")
    np.testing.assert_allclose(load(tmp_path / f"asked{extension}").affine, OBLIQUE, atol=1e-4)


@pytest.mark.parametrize("extension", [".png", ".jpg", ".bmp", ".tif"])
def test_a_volume_is_no_picture(tmp_path, extension):
    assert_refused(numbered(), tmp_path, r"one plane.*\(6, 7, 5\)", output_ext=extension)


@pytest.mark.parametrize("shape", [(6, 7), (6, 7, 1)])
@pytest.mark.parametrize("extension", [".png", ".bmp", ".tif"])
def test_a_slice_is_a_picture_wherever_it_lies(tmp_path, extension, shape):
    with Image.open(save(numbered(shape), tmp_path, output_ext=extension)) as picture:
        np.testing.assert_array_equal(np.asarray(picture).T, np.arange(42).reshape(6, 7))


@pytest.mark.parametrize(
    ("extension", "value", "dtype"),
    [(".png", -1, "i2"), (".png", 0.5, "f4"), (".bmp", 300, "i2"), (".tif", 2**31 + 1, "f8"), (".dcm", -1, "i2")],
)
def test_values_that_a_format_cannot_hold_are_refused(tmp_path, extension, value, dtype):
    image = MetaTensor(np.full((1, 2, 2), value, dtype))
    assert_refused(image, tmp_path, "holds uint8.*would change", output_ext=extension)


def test_colours_loaded_without_a_channel_axis_are_saved_as_colours(tmp_path):
    colours = np.arange(126, dtype=np.uint8).reshape(6, 7, 3)
    Image.fromarray(colours).save(tmp_path / "a.png")
    with Image.open(save(mi.LoadImage()(tmp_path / "a.png"), tmp_path, output_ext=".png")) as picture:
        np.testing.assert_array_equal(picture, colours)


def test_a_writer_of_several_files(tmp_path):
    stored = nib.load(save(numbered(), tmp_path, output_ext=".img", writer=monai.data.NibabelWriter))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0_out.hdr", "0_out.img"]
    np.testing.assert_array_equal(stored.dataobj, numbered()[0])


@pytest.mark.parametrize("name", ["notes.txt", "notes", "a.dcm", "a.png"])
def test_a_file_that_is_no_image(tmp_path, name):
    (tmp_path / name).write_text("Dear colleague, " * 20)
    with pytest.raises(mi.MonaiInvError, match=f"{name}: it is no image.*Check that this is the scan") as caught:
        load(tmp_path / name)
    assert "force=True" not in str(caught.value)


def test_a_folder_that_is_no_series(tmp_path):
    with pytest.raises(mi.MonaiInvError, match=r"one DICOM series.*Name a file in it"):
        load(tmp_path)


@pytest.mark.skipif(HAS_ITK, reason="itk is installed")
def test_a_format_that_needs_itk(tmp_path):
    sitk.WriteImage(sitk.Image(SHAPE, sitk.sitkUInt8), tmp_path / "a.mha")
    with pytest.raises(mi.MonaiInvError, match=r"a\.mha: its format needs itk.*\[formats\]"):
        load(tmp_path / "a.mha")


def write_nrrd(path, voxels, space="left-posterior-superior", signs=(-1, -1, 1)):
    directions, origin = OBLIQUE[:3, :3].T * signs, OBLIQUE[:3, 3] * signs
    nrrd.write(str(path), voxels, {"space": space, "space directions": directions, "space origin": origin})
    return path


@pytest.mark.parametrize(
    ("space", "signs"),
    [("right-anterior-superior", (1, 1, 1)), ("left-anterior-superior", (-1, 1, 1)), ("LPS", (-1, -1, 1))],
)
def test_nrrd_loads_in_ras_from_any_space(tmp_path, space, signs):
    path = write_nrrd(tmp_path / "a.nrrd", numbered()[0].numpy(), space, signs)
    assert_itk_finds(path, numbered(), OBLIQUE)
    np.testing.assert_allclose(load(path).affine, OBLIQUE)
    assert load(path).meta["space"] == "RAS"


def test_nrrd_keeps_large_labels(tmp_path):
    path = write_nrrd(tmp_path / "a.nrrd", np.full(SHAPE, 2**24 + 1, np.uint32))
    assert load(path, dtype=None).numpy().max().item() == 2**24 + 1
    with pytest.raises(mi.MonaiInvError, match="would change 16777217"):
        load(path)


def write_series(folder, heights):
    for number, height in enumerate(heights):
        dataset = pydicom.Dataset()
        dataset.set_pixel_data(np.full((7, 6), number, np.uint16), "MONOCHROME2", 16)
        dataset.SOPClassUID, dataset.SeriesInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
        dataset.InstanceNumber, dataset.PixelSpacing = number, [0.5, 0.5]
        dataset.ImagePositionPatient, dataset.ImageOrientationPatient = [4, 5, height], [1, 0, 0, 0, 1, 0]
        dataset.save_as(folder / f"{number}.dcm", enforce_file_format=True)
    (folder / "notes.txt").write_text("no slice")


@pytest.mark.parametrize("lps_to_ras", [True, False])
def test_a_series_with_rounded_positions_loads(tmp_path, lps_to_ras):
    write_series(tmp_path, [10, 10.6, 11.3, 11.9, 12.5])
    affine = np.array([[0.5, 0, 0, 4], [0, 0.5, 0, 5], [0, 0, 0.625, 10], [0, 0, 0, 1]])
    image = load(tmp_path, affine_lps_to_ras=lps_to_ras)
    np.testing.assert_allclose(image.affine, RAS_TO_LPS @ affine if lps_to_ras else affine)
    assert image[0, 0, 0].tolist() == [0, 1, 2, 3, 4]


def test_a_series_with_a_missing_slice_is_refused(tmp_path):
    write_series(tmp_path, [0, 2, 4, 8, 10, 12])
    with pytest.raises(mi.GeometryError, match=r"0\.8 mm from their recorded positions.*`reader`"):
        load(tmp_path)
    assert load(tmp_path, reader="PydicomReader").shape == (1, 6, 7, 6)


def test_frames_are_in_place_or_refused(tmp_path):
    volume = sitk.Image(SHAPE, sitk.sitkUInt8)
    volume.SetOrigin((40, 50, 60))
    sitk.WriteImage(volume, tmp_path / "a.dcm")
    if HAS_ITK:
        assert load(tmp_path / "a.dcm").affine[:3, 3].tolist() == [-40, -50, 60]
    else:
        with pytest.raises(mi.GeometryError, match="multi-frame file is read without itk"):
            load(tmp_path / "a.dcm")
