"""MONAI's arguments work as in MONAI, and other formats reach its readers and writers."""

import inspect
import pickle

import monai.data
import monai.transforms
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from PIL import Image

import monai_inv as mi
from tests.test_files_geometry import OBLIQUE, SHAPE, load, make, save


@pytest.mark.parametrize("name", ["LoadImage", "LoadImaged", "SaveImage", "SaveImaged"])
def test_signatures_are_monais(name):
    def defaults(library):
        parameters = inspect.signature(getattr(library, name)).parameters.values()
        return [(p.name, p.name == "output_dtype" or p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    assert defaults(mi) == defaults(monai.transforms)


@pytest.mark.parametrize(
    ("shape", "count", "options"),
    [
        (SHAPE, 1, {}),
        (SHAPE, 1, {"dtype": None, "ensure_channel_first": True}),
        (SHAPE, 2, {"ensure_channel_first": True}),
        (SHAPE, 1, {"as_closest_canonical": True}),
        (SHAPE, 1, {"simple_keys": True, "prune_meta_pattern": ".*_code$", "prune_meta_sep": " "}),
        ((6, 7), 1, {"ensure_channel_first": True}),
        ((*SHAPE, 3), 2, {"ensure_channel_first": True}),
        ((*SHAPE, 3), 1, {"ensure_channel_first": True, "channel_dim": 0}),
        ((*SHAPE, 1, 3), 1, {"ensure_channel_first": True}),
        ((*SHAPE, 1, 3), 1, {"reader": "NibabelReader", "squeeze_non_spatial_dims": True}),
    ],
)
def test_loading_matches_monai(tmp_path, shape, count, options):
    affine = np.diag([-1, 1, -1, 1]) @ OBLIQUE
    data = {"x": [make(tmp_path / f"{i}.nii.gz", shape, (affine, 1), (affine, 1)) for i in range(count)]}
    loader = pickle.loads(pickle.dumps(mi.LoadImaged("x", image_only=False, **options)))
    ours, theirs = loader(data), monai.transforms.LoadImaged("x", image_only=False, **options)(data)
    assert ours["x"].dtype == theirs["x"].dtype and torch.equal(ours["x"], theirs["x"])
    assert ours["x_meta_dict"] is ours["x"].meta
    for key in ("affine", "original_affine", "spatial_shape", "original_channel_dim", "filename_or_obj", "space"):
        np.testing.assert_array_equal(ours["x"].meta[key], theirs["x"].meta[key], key)
    for key in ("dim", "sform_code", *["pixdim"] * (shape == SHAPE)):  # MONAI garbles pixdim in 2D and 4D
        np.testing.assert_allclose(ours["x"].meta.get(key, -1), theirs["x"].meta.get(key, -1), rtol=1e-6)


def test_files_on_different_grids_do_not_stack(tmp_path):
    with pytest.raises(mi.GeometryError, match=r"cannot stack .*b\.nii"):
        load([make(tmp_path / "a.nii"), make(tmp_path / "b.nii", sform=(np.eye(4), 1))])


def test_a_custom_reader_is_used(tmp_path):
    class Doubling(monai.data.NibabelReader):
        def get_data(self, img):
            voxels, meta = super().get_data(img)
            return voxels * 2, meta

    path, registered = make(tmp_path / "a.nii"), mi.LoadImage()
    registered.register(Doubling())
    for image in (mi.LoadImage(Doubling)(path), mi.LoadImage()(path, Doubling()), registered(path)):
        assert torch.equal(image, 2 * mi.LoadImage()(path))


def test_options_that_would_do_nothing_are_refused(tmp_path):
    path = make(tmp_path / "a.nii")
    with pytest.raises(mi.MonaiInvError, match="reverse_indexing"):
        load(path, reverse_indexing=True)
    with pytest.raises(mi.MonaiInvError, match="`scale` is for picture formats"):
        save(load(path), tmp_path, scale=255)
    with pytest.raises(mi.MonaiInvError, match="spatial_ndim"):
        mi.SaveImage(tmp_path).set_options(data_kwargs={"spatial_ndim": 2})(load(path))


def test_output_names_match_monai(tmp_path):
    image = load(make(tmp_path / "a.nii.gz"))
    patch = image.clone()
    patch.meta["patch_index"] = 2
    for folder, library in {"ours": mi, "theirs": monai.transforms}.items():
        saver = library.SaveImaged("x", output_dir=tmp_path / folder, output_postfix="seg", print_log=False)
        for data in ({"x": image}, {"x": patch}, {"x": image.numpy()}):
            saver(data)
        saver({"x": image.numpy(), "x_meta_dict": {**image.meta, "filename_or_obj": "b.nii"}})
        saver.saver(image, filename=tmp_path / folder / "named")
    names = sorted(path.relative_to(tmp_path / "theirs") for path in (tmp_path / "theirs").rglob("*.gz"))
    assert len(names) == 5
    for name in names:
        ours, theirs = nib.load(tmp_path / "ours" / name), nib.load(tmp_path / "theirs" / name)
        np.testing.assert_array_equal(ours.dataobj, theirs.dataobj)
        np.testing.assert_array_equal(ours.affine, theirs.affine)


@pytest.mark.filterwarnings("ignore")  # the readers' own
@pytest.mark.parametrize(("name", "shape"), [("a.nrrd", SHAPE), ("a.dcm", (6, 7)), ("a.png", (6, 7))])
def test_other_formats_load_as_in_monai(tmp_path, name, shape):
    path = tmp_path / name
    sitk.WriteImage(sitk.GetImageFromArray(np.arange(np.prod(shape), dtype=np.uint16).reshape(shape) + 300), str(path))
    ours, theirs = load(path), monai.transforms.LoadImage(ensure_channel_first=True)(path)
    assert ours.dtype == torch.float32 and torch.equal(ours, theirs) and torch.equal(ours.affine, theirs.affine)
    np.testing.assert_array_equal(load(save(ours, tmp_path)).numpy().squeeze(), theirs.numpy().squeeze())
    with pytest.raises(mi.MonaiInvError, match=f"{name}: a cast"):
        load(path, dtype=np.uint8)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([0, 1, 2, 255], {}, [0, 1, 2, 255]),
        ([0, 1, 2, 300], {}, [0, 1, 2, 300]),
        ([0, 0.5, 1, 2], {"scale": 255}, [0, 127, 255, 255]),
        ([0, 0.5, 1, 2], {"scale": 65535}, [0, 32767, 65535, 65535]),
    ],
)
def test_png_keeps_values(tmp_path, values, options, expected):
    image = monai.data.MetaTensor(torch.tensor(values, dtype=torch.float32).reshape(1, 2, 2))
    with Image.open(save(image, tmp_path, output_ext=".png", **options)) as picture:
        assert np.asarray(picture).T.ravel().tolist() == expected


def test_the_next_writer_is_tried_and_failures_are_named(tmp_path):
    image, saver = load(make(tmp_path / "a.nii", (6, 7))), mi.SaveImage(tmp_path, output_ext=".mgz", print_log=False)
    saver.writers = (monai.data.PILWriter,)
    with pytest.raises(mi.MonaiInvError, match=r"a_trans\.mgz: .*PILWriter.*\[formats\]"):
        saver(image)
    saver.writers += (monai.data.NibabelWriter,)
    saver(image)
    assert torch.equal(load(tmp_path / "a" / "a_trans.mgz"), image[..., None])
