"""Damaged files are refused, labels keep their values, and no result is lost."""

import gzip
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import MetaTensor, list_data_collate

import monai_inv as mi
from tests.test_files_geometry import OBLIQUE, SHAPE, load, make, save


def edited(path, **fields):
    content = make(path.with_name("plain.nii")).read_bytes()
    header = nib.Nifti1Header(content[:348])
    for name, value in fields.items():
        header[name] = value
    content = header.binaryblock + content[348:]
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def holding(values, dtype):
    return MetaTensor(torch.tensor(values, dtype=dtype).reshape(1, -1, 1, 1))


@pytest.mark.parametrize("name", ["a.nii.gz", "a.mgz"])
def test_no_flipped_bit_changes_a_scan_silently(tmp_path, name):
    path = tmp_path / name
    nib.save(nib.Nifti1Image(np.random.default_rng(0).integers(0, 99, SHAPE, np.int16), OBLIQUE), path)
    content, original, refused = path.read_bytes(), mi.read_nifti(path), 0
    for position in range(len(content)):
        damaged = bytearray(content)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        try:
            scan = mi.read_nifti(path)
        except mi.MonaiInvError as error:
            assert str(path) in str(error)
            refused += 1
        else:  # a bit of the gzip's timestamp, say
            assert np.array_equal(scan.voxels, original.voxels) and scan.header == original.header
    assert refused > 0.9 * len(content)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nii"])
@pytest.mark.parametrize("end", [0, 100, -20, -1])
@pytest.mark.parametrize("reader", [None, "NibabelReader"])
def test_a_truncated_file_is_refused(tmp_path, name, end, reader):
    path = make(tmp_path / name)
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(mi.MonaiInvError, match=rf"cannot read .*{name}.*(truncated|whole NIfTI header)"):
        load(path, reader=reader)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"srow_x": [np.nan, 0, 0, 0]}, "must be finite"),
        ({"sform_code": 0, "qoffset_x": np.inf}, "must be finite"),
        ({"srow_x": [0, 0, 0, 5]}, "singular"),
        ({"srow_x": [1, 2, 3, 0], "srow_y": [2, 4, 6, 0]}, "singular"),
        ({"sform_code": 0, "quatern_b": 3}, "not a rotation"),
        ({"dim": [3, 6, -7, 5, 1, 1, 1, 1]}, "positive size"),
        ({"dim": [3, 6, 7, 6, 1, 1, 1, 1]}, "truncated"),
        ({"datatype": 77}, "datatype"),
        ({"datatype": 128}, "RGB"),
        ({"vox_offset": np.nan}, "vox_offset"),
        ({"magic": b"ni1"}, "NIfTI header"),
    ],
)
def test_a_bad_header_is_refused(tmp_path, fields, message):
    with pytest.raises(mi.MonaiInvError, match=rf"a\.nii\.gz: .*{message}"):
        load(edited(tmp_path / "a.nii.gz", **fields))


def test_nan_in_an_unused_form_is_harmless(tmp_path):
    header = nib.load(save(load(edited(tmp_path / "a.nii", qoffset_x=np.nan)), tmp_path)).header
    assert (header["sform_code"], header["qform_code"]) == (1, 0)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_an_impossible_size_is_refused_before_allocation(tmp_path, name):
    path = edited(tmp_path / name, dim=[3, 1000, 1000, 1000, 1, 1, 1, 1])
    tracemalloc.start()
    try:
        with pytest.raises(mi.MonaiInvError, match="bytes can hold"):
            mi.read_nifti(path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_the_memory_limit_counts_the_loaded_dtype(tmp_path):
    data = {"image": make(tmp_path / "a.nii")}
    assert mi.LoadImaged("image", max_bytes=840)(data)["image"].shape == SHAPE
    with pytest.raises(mi.MonaiInvError, match=r"840 bytes.*raise `max_bytes`"):
        mi.LoadImaged("image", max_bytes=839)(data)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.png", "a.mha"])
def test_a_missing_file(tmp_path, name):
    with pytest.raises(mi.MonaiInvError, match=f"{name}: no such file") as caught:
        load(tmp_path / name)
    assert isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize(
    ("values", "dtype", "stored"),
    [
        ([0, 3], torch.float32, np.uint8),
        ([0, 300], torch.float32, np.int16),
        ([-1000, 3], torch.float16, np.int16),
        ([0, 3], torch.int32, np.int32),
        ([0, 40000], torch.int64, np.uint16),
        ([0, 2**24 + 1], torch.int64, np.int32),
        ([0, 2**53 + 1], torch.int64, np.int64),
        ([0, 2**40 + 1], torch.float64, np.float64),
        ([False, True], torch.bool, np.uint8),
        ([0, 0.5, 1], torch.float64, np.float32),
        ([0, 0.5], torch.bfloat16, np.float32),
        ([0, np.nan, np.inf], torch.float32, np.float32),
    ],
)
def test_default_dtype_keeps_values(tmp_path, values, dtype, stored):
    result = nib.load(save(holding(values, dtype), tmp_path))
    assert result.get_data_dtype() == stored
    np.testing.assert_equal(np.asarray(result.dataobj).tolist(), values)


@pytest.mark.parametrize(("asked", "stored"), [(np.float32, "f4"), (torch.int16, "i2"), ("uint8", "u1"), (None, "i8")])
def test_an_explicit_dtype_is_used(tmp_path, asked, stored):
    assert nib.load(save(holding([0, 3], torch.int64), tmp_path, output_dtype=asked)).get_data_dtype() == stored


@pytest.mark.parametrize(
    ("value", "dtype", "asked"),
    [
        (300, torch.int16, np.uint8),
        (-1, torch.int8, np.uint8),
        (300, torch.float32, np.uint8),
        (0.75, torch.float32, np.uint8),
        (np.nan, torch.float32, np.int16),
        (2**24 + 1, torch.int32, np.float32),
        (2**24 + 1, torch.float64, np.float32),
        (2**53 + 1, torch.int64, np.float64),
        (1e300, torch.float64, np.float32),
        (1j, torch.complex64, np.float32),
    ],
)
def test_a_cast_that_changes_a_label_is_refused(tmp_path, value, dtype, asked):
    image = holding([0, value], dtype)
    with pytest.raises(mi.MonaiInvError, match=r"cannot write .*0_out\.nii\.gz: a cast .* would change"):
        save(image, tmp_path, output_dtype=asked)
    assert not list(tmp_path.iterdir())
    with pytest.raises(mi.MonaiInvError, match=r"cannot read .*0_out\.nii\.gz: a cast .* would change"):
        load(save(image, tmp_path, output_dtype=None), dtype=asked)


@pytest.fixture
def twins(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
    return [load(make(tmp_path / folder / "scan.nii", (6, 7))) + i for i, folder in enumerate("ab")]


def test_inputs_of_one_name_keep_their_results(tmp_path, twins):
    output = save(twins[0], tmp_path)
    assert save(twins[0], tmp_path) == output  # a rerun may replace its own
    with pytest.raises(mi.MonaiInvError, match=r"another input.*data_root_dir"):
        save(twins[1], tmp_path)
    assert torch.equal(load(output), twins[0])
    for image, path in [(image, save(image, tmp_path / "out", data_root_dir=tmp_path)) for image in twins]:
        assert torch.equal(load(path), image)


def test_of_two_racing_writers_only_one_gets_the_name(tmp_path, twins):
    with ThreadPoolExecutor(2) as pool:
        for attempt in range(10):
            jobs = [pool.submit(save, image, tmp_path / str(attempt)) for image in twins]
            assert sum(isinstance(job.exception(), mi.MonaiInvError) for job in jobs) == 1


def test_one_saver_guards_other_formats_too(tmp_path, twins):
    saver = mi.SaveImage(tmp_path, output_ext=".png", print_log=False)
    saver(twins[0])
    with pytest.raises(mi.MonaiInvError, match="another input"):
        saver(twins[1])


def test_two_keys_of_one_name_are_refused(tmp_path, twins):
    with pytest.raises(mi.MonaiInvError, match="both 'image' and 'pred'"):
        mi.SaveImaged(["image", "pred"], output_dir=tmp_path)({"image": twins[0], "pred": twins[0] > 3})


def test_the_input_is_not_replaced(tmp_path, twins):
    with pytest.raises(mi.MonaiInvError, match="replace the input"):
        mi.SaveImage(tmp_path / "a", "", ".nii", separate_folder=False)(twins[0])


def test_a_batch_is_refused(tmp_path, twins):
    with pytest.raises(mi.MonaiInvError, match="decollate_batch"):
        save(list_data_collate(twins), tmp_path)


@pytest.mark.parametrize("transform", [mi.Identity(), mi.Spacing(2.0)], ids=["untraced", "traced"])
def test_a_batch_of_one_from_a_network_is_refused(tmp_path, transform):
    image = transform(load(make(tmp_path / "a.nii")))
    scores = torch.nn.Conv3d(1, 2, 1)(image[None])
    with pytest.raises(mi.MonaiInvError, match="batch"):
        save(scores, tmp_path)
    assert nib.load(save(scores[0], tmp_path)).shape == (*image.shape[1:], 2)


def test_stacked_slices_are_no_batch(tmp_path):
    image = mi.Flip(0)(load(make(tmp_path / "a.nii", (6, 7))))
    volume = torch.stack([image, image + 1], dim=-1)
    np.testing.assert_array_equal(nib.load(save(volume, tmp_path)).dataobj, volume[0])


@pytest.mark.parametrize("shape", [SHAPE, (*SHAPE, 3)])
def test_an_array_in_nibabels_order_is_refused(tmp_path, shape):
    path = make(tmp_path / "a.nii", shape)
    with pytest.raises(mi.GeometryError, match=r"b\.nii: .*Put a channel axis first"):
        mi.write_nifti(tmp_path / "b.nii", nib.load(path).get_fdata(), *mi.read_nifti(path)[1:])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda path: mi.LoadImage()({"image": path}), "got a dictionary. Use LoadImaged"),
        (lambda path: mi.LoadImaged("image")(path), "got the path .* Use LoadImage"),
        (lambda path: load(path, channel_dim="last"), "`channel_dim` must be .* got 'last'"),
        (lambda path: load(path, ensure_chanel_first=True), "ensure_chanel_first.* neither arguments"),
        (lambda path: mi.SaveImage(path.parent)(load(path), "b.nii"), "got 'b.nii'. Pass a name as `filename=`"),
        (lambda path: mi.SaveImage(path.parent)({"image": load(path)}), "got dict"),
        (lambda path: mi.SaveImaged("image", output_dir=path.parent)(load(path)), "got MetaTensor. Use SaveImage"),
    ],
)
def test_first_mistakes_name_the_fix_and_write_nothing(tmp_path, mistake, message):
    path = make(tmp_path / "a.nii")
    with pytest.raises(mi.MonaiInvError, match=message):
        mistake(path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("affine", [np.zeros((4, 4)), np.full((4, 4), np.nan), np.eye(3), np.eye(4)[None], None])
def test_a_bad_affine_is_not_written(tmp_path, affine):
    with pytest.raises(mi.GeometryError, match=r"a\.nii: .*affine"):
        mi.write_nifti(tmp_path / "a.nii", np.ones((1, *SHAPE)), affine)
