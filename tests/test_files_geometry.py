"""Ordinary files load where nibabel says, and results overlay their source in nibabel and in SimpleITK."""

import gzip
import json

import monai.data
import monai.transforms
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.data import MetaTensor

import monai_inv as mi
from monai_inv.io.header import GEOMETRY_FIELDS, decode_header

SHAPE = (6, 7, 5)


def oblique(spacing=(0.8, 1.1, 2.5), angles=(0.3, -0.2, 0.1), origin=(40, -25, 12), scale=1.0):
    return nib.affines.from_matvec(nib.eulerangles.euler2mat(*angles) * spacing * scale, np.multiply(origin, scale))


OBLIQUE = oblique()
ELSEWHERE = oblique(angles=(0, 0.4, 0), origin=(-90, 10, 200))
SHEARED = OBLIQUE @ [[1, 0, 0.5, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
FILES = {
    "oblique": {},
    "left-handed": {"sform": (oblique((-0.8, 1.1, 2.5)), 1), "qform": (oblique((-0.8, 1.1, 2.5)), 1)},
    "forms differ": {"sform": (ELSEWHERE, 4)},
    "forms differ, both scanner": {"sform": (ELSEWHERE, 1)},
    "no forms": {"sform": (OBLIQUE, 0), "qform": (OBLIQUE, 0)},
    "qform only": {"sform": (ELSEWHERE, 0)},
    "sform only": {"sform": (OBLIQUE, 2), "qform": (ELSEWHERE, 0)},
    "sheared": {"sform": (SHEARED, 2)},
    "metres": {"sform": (oblique(scale=1e-3), 1), "qform": (oblique(scale=1e-3), 1), "unit": "meter"},
    "microns": {"sform": (oblique(scale=1e3), 1), "qform": (oblique(scale=1e3), 1), "unit": "micron"},
    "2D": {"shape": (6, 7)},
    "one slice": {"shape": (6, 7, 1)},
    "one sagittal slice": {"shape": (1, 7, 5)},
    "4D": {"shape": (*SHAPE, 3)},
    "4D singleton": {"shape": (*SHAPE, 1)},
    "5D": {"shape": (*SHAPE, 2, 3)},
    "big-endian": {"endianness": ">"},
    "NIfTI-2": {"kind": nib.Nifti2Image},
    "NIfTI-2 big-endian": {"kind": nib.Nifti2Image, "endianness": ">"},
    "scaled": {"scaling": (0.25, -3)},
}


def make(path, shape=SHAPE, sform=(OBLIQUE, 1), qform=(OBLIQUE, 1), unit="mm", kind=nib.Nifti1Image, **more):
    header = kind.header_class(endianness=more.get("endianness"))
    image = kind(np.arange(np.prod(shape)).reshape(shape).astype(np.int16), None, header, dtype=np.int16)
    image.header.set_sform(*sform)
    image.header.set_qform(*qform)
    image.header.set_xyzt_units(unit, "sec")
    image.header["pixdim"][4] = 1.5
    image.header.set_slope_inter(*more.get("scaling", (None, None)))
    image.header.set_intent("z score")
    image.header["cal_max"] = 99
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"voxels start after this"))
    nib.save(image, path)
    return path


def load(path, **options):
    return mi.LoadImage(**{"ensure_channel_first": True, **options})(path)


def save(image, folder, **options):
    saver = mi.SaveImage(folder, "out", separate_folder=False, print_log=False, savepath_in_metadict=True, **options)
    return saver(image).meta["saved_to"]


def itk_geometry(path):
    image = sitk.ReadImage(str(path))
    return image.GetSize(), image.GetOrigin(), image.GetSpacing(), image.GetDirection()


@pytest.mark.parametrize("name", FILES)
def test_loads_as_nibabel_does_in_millimetres(tmp_path, name):
    path = make(tmp_path / "a.nii.gz", **FILES[name])
    image, expected = mi.LoadImage()(path), nib.load(path)
    scale = {"metres": 1e3, "microns": 1e-3}.get(name, 1)
    assert image.dtype == torch.float32
    np.testing.assert_array_equal(image.numpy(), expected.get_fdata())
    np.testing.assert_array_equal(image.affine[:3], expected.affine[:3] * scale)
    np.testing.assert_allclose(image.meta["pixdim"][1:4], nib.affines.voxel_sizes(image.affine.numpy()), rtol=1e-6)


@pytest.mark.parametrize("name", FILES)
def test_result_has_the_source_geometry(tmp_path, name):
    path = make(tmp_path / "a.nii.gz", **FILES[name])
    output = save(load(path), tmp_path)
    source, result = nib.load(path), nib.load(output)
    assert type(result) is type(source)
    for field in GEOMETRY_FIELDS:
        np.testing.assert_array_equal(result.header[field], source.header[field], field)
    np.testing.assert_array_equal(result.get_fdata(), source.get_fdata())
    assert (result.dataobj.slope, result.dataobj.inter) == (1, 0)
    assert result.header["intent_code"] == result.header["cal_max"] == 0
    if "NIfTI-2" not in name:  # SimpleITK has no reader for it
        assert itk_geometry(output) == itk_geometry(path)


@pytest.mark.parametrize("name", ["oblique", "forms differ", "forms differ, both scanner", "qform only", "metres"])
def test_new_grid_overlays_the_source_in_both_tools(tmp_path, name):
    path = make(tmp_path / "a.nii.gz", **FILES[name])
    moved = monai.transforms.Flip(0)(monai.transforms.SpatialCrop(roi_start=(1, 2, 1), roi_end=(5, 6, 4))(load(path)))
    output = save(moved, tmp_path)
    np.testing.assert_allclose(nib.load(output).affine, moved.affine, atol=1e-5)
    source, result = sitk.ReadImage(str(path)), sitk.ReadImage(output)
    for index, source_index in [((0, 0, 0), (4, 2, 1)), ((3, 3, 2), (1, 5, 3))]:
        assert result[index] == source[source_index]
        expected = source.TransformIndexToPhysicalPoint(source_index)
        np.testing.assert_allclose(result.TransformIndexToPhysicalPoint(index), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["oblique", "sheared"])
def test_a_new_sheared_grid_gets_no_qform(tmp_path, name):
    image = load(make(tmp_path / "a.nii", **FILES[name]))[:, :4]
    image.affine = SHEARED
    header = nib.load(save(image, tmp_path)).header
    assert header["sform_code"] > 0 and header["qform_code"] == 0
    np.testing.assert_allclose(header.get_sform(), SHEARED, atol=1e-5)


@pytest.mark.parametrize(
    ("source_shape", "channels", "options", "expected"),
    [
        ((6, 7, 5, 3), 1, {}, (6, 7, 5)),
        ((6, 7, 1, 3), 1, {}, (6, 7, 1)),
        ((6, 7, 5), 4, {}, (6, 7, 5, 4)),
        ((6, 7), 3, {}, (6, 7, 1, 3)),
        ((6, 7), 1, {"squeeze_end_dims": False}, (6, 7, 1, 1)),
    ],
)
def test_channels_become_the_fourth_axis(tmp_path, source_shape, channels, options, expected):
    image = load(make(tmp_path / "a.nii", source_shape, sform=(ELSEWHERE, 4)))
    scores = MetaTensor(torch.rand(channels, *image.shape[1:]), meta=image.meta)
    result = nib.load(save(scores, tmp_path, **options))
    assert result.shape == expected and result.header["sform_code"] == 4
    np.testing.assert_array_equal(result.get_fdata().ravel(), np.moveaxis(scores.numpy(), 0, -1).ravel())


@pytest.mark.parametrize("shape", [SHAPE, (6, 7), (1, 7, 5), (*SHAPE, 3)])
def test_saves_what_was_loaded_without_a_channel_axis(tmp_path, shape):
    path = make(tmp_path / "a.nii", shape)
    output = save(mi.LoadImage()(path), tmp_path)
    np.testing.assert_array_equal(nib.load(output).get_fdata(), nib.load(path).get_fdata())


def test_a_squeezed_slice_returns_to_its_place(tmp_path):
    affine = oblique(angles=(0.3, 0, 0))
    path = make(tmp_path / "a.nii", (6, 7, 1), (affine, 1), (affine, 1))
    assert itk_geometry(save(monai.transforms.SqueezeDim(3)(load(path)), tmp_path)) == itk_geometry(path)


def test_a_sagittal_plane_needs_no_third_column(tmp_path):
    affine = np.array([[0, 0, 0, 9], [2, 0, 0, 1], [0, 3, 0, 4], [0, 0, 0, 1.0]])
    mi.write_nifti(tmp_path / "a.nii", np.ones((1, 6, 7)), affine)
    header = nib.load(tmp_path / "a.nii").header
    for form in (header.get_sform(), header.get_qform()):
        np.testing.assert_allclose(form[:, [0, 1, 3]], affine[:, [0, 1, 3]], atol=1e-6)


def test_an_lps_affine_is_saved_as_ras(tmp_path):
    image = MetaTensor(torch.ones(1, *SHAPE), meta={"affine": torch.from_numpy(OBLIQUE), "space": "LPS"})
    np.testing.assert_allclose(nib.load(save(image, tmp_path)).affine, np.diag([-1, -1, 1, 1]) @ OBLIQUE, atol=1e-5)


def test_a_long_axis_is_saved_as_nifti_2(tmp_path):
    mi.write_nifti(tmp_path / "a.nii", np.ones((1, 40000, 2)), np.eye(4))
    assert mi.read_nifti(tmp_path / "a.nii").voxels.shape == (1, 40000, 2)


def test_resample_returns_to_the_source_grid(tmp_path):
    path = make(tmp_path / "a.nii", sform=(ELSEWHERE, 4))
    finer = monai.transforms.Spacing((0.4, 0.55, 1.25), mode="nearest")(monai.transforms.Flip(1)(load(path)))
    output = save(finer, tmp_path, resample=True)
    assert itk_geometry(output) == itk_geometry(path)
    np.testing.assert_array_equal(nib.load(output).dataobj, nib.load(path).dataobj)


def test_the_sform_wins_over_a_pixdim_that_disagrees(tmp_path):
    path = make(tmp_path / "a.nii", sform=(OBLIQUE, 2), qform=(np.eye(4), 0))
    np.testing.assert_allclose(load(path).affine, OBLIQUE, atol=1e-5)


@pytest.mark.parametrize("name", ["A.NII.GZ", "A.Nii", "A.nii.Gz"])
def test_any_letter_case_and_non_ascii_folders(tmp_path, name):
    content = make(tmp_path / "a.nii").read_bytes()
    path = tmp_path / "Ærø 患者" / name
    path.parent.mkdir()
    path.write_bytes(gzip.compress(content) if name.lower().endswith("gz") else content)
    output = save(load(path), path.parent, output_ext=".NII.GZ")
    assert output == str(path.with_name("A_out.NII.GZ"))
    assert torch.equal(load(output), load(tmp_path / "a.nii"))


@pytest.mark.parametrize(("name", "shape"), [("a.mgz", SHAPE), ("a.mgh", (*SHAPE, 2))])
def test_mgh_loads_and_its_result_overlays_it(tmp_path, name, shape):
    nib.save(nib.MGHImage(np.arange(np.prod(shape), dtype=np.int32).reshape(shape), OBLIQUE), tmp_path / name)
    source, image = nib.load(tmp_path / name), load(tmp_path / name)
    result = nib.load(save(image, tmp_path))
    np.testing.assert_array_equal(image.affine, source.affine)
    np.testing.assert_array_equal(result.dataobj, source.dataobj)
    np.testing.assert_allclose(result.affine, source.affine, atol=1e-5)


def test_the_header_survives_batches_and_plain_storage(tmp_path):
    paths = [make(tmp_path / f"{i}.nii", **FILES[name]) for i, name in enumerate(["forms differ", "metres"])]
    for item, path in zip(monai.data.decollate_batch(monai.data.list_data_collate([load(p) for p in paths])), paths):
        expected = itk_geometry(path)
        path.unlink()
        assert itk_geometry(save(item, tmp_path)) == expected
        torch.save(item.meta["nifti_header"], tmp_path / "header.pt")
        header = json.loads(json.dumps(torch.load(tmp_path / "header.pt", weights_only=True)))
        mi.write_nifti(tmp_path / "plain.nii", item.numpy(), item.affine.tolist(), header)
        assert itk_geometry(tmp_path / "plain.nii") == expected


@pytest.mark.parametrize("header", [7, "", "[]", "{}", "[" * 4000, " " * 5000])
def test_a_malformed_header_is_refused(tmp_path, header):
    with pytest.raises(mi.MonaiInvError, match=r"b\.nii.*`nifti_header` is malformed"):
        mi.write_nifti(tmp_path / "b.nii", np.ones((1, *SHAPE)), OBLIQUE, header)


def test_any_edit_to_a_header_is_refused_or_gives_a_file_in_the_right_place(tmp_path):
    scan = mi.read_nifti(make(tmp_path / "a.nii"))
    fields = json.loads(scan.header)
    numbers = st.integers(-3, 9) | st.integers() | st.floats()
    values = (
        numbers
        | st.none()
        | st.text(max_size=2)
        | st.sampled_from([4, 8]).flatmap(lambda size: st.lists(numbers, min_size=size, max_size=size))
    )

    @settings(max_examples=200, deadline=None, derandomize=True, database=None)
    @given(st.sampled_from(list(fields)), values, st.sampled_from([0, 1]))
    def check(name, value, start):
        header = json.dumps({**fields, name: value})
        try:
            decode_header(header)
        except mi.MonaiInvError:
            return
        mi.write_nifti(tmp_path / "b.nii", scan.voxels[:, start:], scan.affine, header)
        np.testing.assert_allclose(mi.read_nifti(tmp_path / "b.nii").affine, scan.affine, atol=1e-3)

    check()
