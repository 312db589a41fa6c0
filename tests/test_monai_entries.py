"""Pipelines of MONAI's own transforms, and mixed ones, invert through us."""

import copy

import monai
import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

import monai_inv as mi
from tests.catalogue import CASES, first
from tests.images import assert_on_grid, assert_restored, image, ramp, values

pytestmark = pytest.mark.filterwarnings("ignore")

RECORDING = [case for case in CASES if not (case.bends or case.intensity or case.name == "SqueezeDim")]
each_case = pytest.mark.parametrize(("case", "ndim"), [(c, n) for c in RECORDING for n in c.dimensions], ids=str)


def assert_inverts(result, source, back):
    assert_on_grid(back, source)
    seen = values(mi.coverage(result))[0]
    error = np.abs(values(back) - values(source)).max(axis=0)[seen]
    assert seen.mean() > 0.1
    assert np.quantile(error, 0.5) < 1e-3
    assert error.max() < 1.5  # at the edge, coordinates clamp


def source_for(case, ndim):
    source = case.source(ndim, "oblique")
    if ndim == 2 and case.name == "ResampleToMatch":  # MONAI's takes over the target's third axis, and its metadata
        source.affine = source.affine[[0, 1, 3]][:, [0, 1, 3]]
    else:
        source.meta["original_affine"] = source.affine.clone()  # lazily, MONAI cuts a 2D image's affine down to 3x3
    return source


def surrounded(library, transform, lazy=False):
    """Between two steps whose entries depend on its being read rightly."""
    return library.Compose([mt.Flipd("image", 0), transform, mt.CenterScaleCropd("image", 0.9)], lazy=lazy)


@each_case
@pytest.mark.parametrize("lazy", [False, True], ids=["eager", "lazy"])
def test_every_entry_of_the_dictionary_forms(case, ndim, lazy):
    source = source_for(case, ndim)
    can_skip = "prob" in case.arguments and not (lazy and ndim == 2)  # there MONAI's own forward pass fails
    for changes in [{}, {"prob": 0.0}] if can_skip else [{}]:
        changes |= {"mode": "edge"} if case.name == "DivisiblePad" else {}
        pipeline = surrounded(mt, case.dictionary(ndim, mt, **changes), lazy).set_random_state(0)
        item = first(pipeline(case.item(source.clone())))
        result = item["image"]
        assert_inverts(result, source, mi.invert(result, mode="linear"))
        for twin in (pipeline, copy.deepcopy(pipeline)):
            undone = mi.Invertd("pred", twin, "image", mode="linear")(item | {"pred": result.as_tensor()})
            assert_inverts(result, source, undone["pred"])
        trace = mi.Trace.of(result)
        assert mi.Trace.from_json(trace.to_json()) == trace


@each_case
def test_every_entry_of_the_array_forms(case, ndim):
    if case.name == "Transpose":
        with pytest.raises(mi.TraceError, match=r"monai_inv\.Transpose"):
            mi.Invert(case.array(ndim, mt))(case.source(ndim))
        return
    source, transform = source_for(case, ndim), case.array(ndim, mt)
    result = case.call(transform, source.clone())
    assert_inverts(result, source, mi.invert(result))
    assert_inverts(result, source, mi.Invert(transform, nearest_interp=False)(result))


@pytest.mark.parametrize(
    "transform",
    [
        mt.Resized("image", (15, 30, 12), mode="trilinear", align_corners=True),
        mt.Zoomd("image", (1.2, 0.8, 1), mode="trilinear", align_corners=True),
        mt.Affined("image", 0.2, spatial_size=18, align_corners=True),
        mt.Spacingd("image", (0.4, 2.2, 0.5)),
        mt.Spacingd("image", 1.5, mode=3),
        mt.Flipd("image"),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_arguments_that_change_what_an_entry_means(transform):
    source = ramp()
    result = surrounded(mt, transform)({"image": source.clone()})["image"]
    assert_restored(mi.invert(result), source, tolerance=0.01)


def test_spacing_of_an_oblique_file_leaves_no_fill():
    source = ramp(matrix=CASES[0].source(3, "oblique").affine.float().numpy())
    for library in (mt, mi):
        assert mi.coverage(library.Spacing((0.3, 2.3, 0.4))(source)).all()


def preprocessing(library, *more):
    steps = [library.Orientationd("image", "RAS"), library.Spacingd("image", (1.5, 1.5, 1.5))]
    return library.Compose([*steps, *more])


@pytest.mark.parametrize("library", [mt, mi])
@pytest.mark.parametrize(
    "spoil",
    [
        list,
        np.array,
        torch.tensor,
        torch.Size,
        lambda s: [torch.tensor(n) for n in s],
        lambda s: [torch.tensor([n]) for n in s],
    ],
)
def test_orig_size_in_any_form(library, spoil):
    result = preprocessing(library, library.SpatialPadd("image", 24))({"image": ramp()})["image"]
    expected = mi.Trace.of(result)
    result.applied_operations = [
        {**e, "orig_size": spoil([int(n) for n in e["orig_size"]])} for e in result.applied_operations
    ]
    assert mi.Trace.of(result) == expected
    assert all(type(n) is int for entry in expected.entries for n in entry["orig_size"])


@pytest.mark.parametrize("library", [mt, mi])
@pytest.mark.parametrize("size", [1, 3, 4])
def test_entries_that_were_collated_one_by_one(library, size):
    more = [
        library.Flipd("image", (0, 2)),
        library.Rotated("image", (0.1, 0, 0)),
        library.ResizeWithPadOrCropd("image", 15),
    ]
    pipeline, sources = preprocessing(library, *more), [ramp((18 + n, 23, 17 - n)) for n in range(size)]
    results = [pipeline({"image": source})["image"] for source in sources]
    batch = monai.data.list_data_collate(results)
    batch.applied_operations = torch.utils.data.default_collate([result.applied_operations for result in results])
    for back, source in zip(mi.invert(batch), sources, strict=True):
        assert_restored(back, source)


@pytest.mark.parametrize("library", [mt, mi])
@pytest.mark.parametrize("detach", [True, False])
def test_entries_under_a_key_of_their_own(library, detach):
    pipeline, sources = preprocessing(library, library.ResizeWithPadOrCropd("image", 15)), [ramp(), ramp((18, 20, 16))]
    items = [pipeline({"image": source})["image"].as_dict("image") for source in sources]
    for item, source in zip(
        monai.data.decollate_batch(torch.utils.data.default_collate(items), detach=detach), sources
    ):
        assert_restored(
            mi.Invertd("pred", pipeline, "image", nearest_interp=False)(item | {"pred": item["image"]})["pred"], source
        )


MIXTURES = {
    "ours in MONAI's": lambda: mt.Compose(
        [mi.Orientationd("image", "RAS"), mt.Spacingd("image", 1.5), mi.Flipd("image", 1)]
    ),
    "ours in MONAI's, lazy": lambda: mt.Compose(
        [mt.Spacingd("image", 1.5), mi.Flipd("image", 1), mt.Rotate90d("image")], lazy=True
    ),
    "MONAI's in ours": lambda: mi.Compose(
        [mt.Orientationd("image", "RAS"), mi.Spacingd("image", 1.5), mt.Flipd("image", 1)]
    ),
    "ours nested in MONAI's": lambda: mt.Compose(
        [mt.Flipd("image", 0), preprocessing(mi, mi.Flipd("label", 0, True)), mt.Flipd("image", 2)]
    ),
    "MONAI's nested in ours": lambda: mi.Compose(
        [mi.Flipd("image", 0), preprocessing(mt), mt.Lambdad("image", torch.clone)], lazy=True
    ),
    "containers": lambda: mt.Compose(
        [
            mi.OneOf([mt.Flipd("image", 0), mi.Zoomd("image", 1.2, "bilinear")]),
            mt.RandomOrder([mi.Flipd("image", 1), mt.Spacingd("image", 1.5)]),
        ]
    ),
    "ours": lambda: preprocessing(mi, mi.NormalizeIntensityd("label", allow_missing_keys=True)),
}


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("library", [mt, mi])
def test_mixed_pipelines(name, library):
    pipeline, source = MIXTURES[name](), ramp()
    item = pipeline({"image": source.clone(), "label": ramp()})
    undone = library.Invertd("pred", pipeline, "image", nearest_interp=False)(
        {"image": item["image"], "pred": item["image"].clone()}
    )
    assert_restored(undone["pred"], source)
    assert undone["pred"].applied_operations == []
    assert_restored(pipeline.inverse(item)["image"], source)


class Roll(mt.InvertibleTransform):
    """A user's transform in MONAI's style."""

    def __call__(self, img):
        rolled = img.roll(3, 1)
        self.push_transform(rolled, extra_info={"shift": 3})
        return rolled

    def inverse(self, img):
        return img.roll(-self.pop_transform(img)["extra_info"]["shift"], 1)


class Rolld(mt.MapTransform, mt.InvertibleTransform):
    def __init__(self, keys, transform):
        super().__init__(keys)
        self.transform = transform

    def __call__(self, data):
        return data | {key: self.transform(data[key]) for key in self.key_iterator(data)}

    def inverse(self, data):
        return data | {key: self.transform.inverse(data[key]) for key in self.key_iterator(data)}


class UnrecordedRoll(mt.InvertibleTransform):
    def __call__(self, img):
        return img.roll(3, 1)

    def inverse(self, img):
        return img.roll(-3, 1)


@pytest.mark.parametrize("library", [mt, mi])
@pytest.mark.parametrize(
    "build",
    [
        lambda: Rolld(["image", "label"], Roll()),
        lambda: Rolld("image", UnrecordedRoll()),
        lambda: mt.Lambdad("image", lambda x: x.roll(3, 1), inv_func=lambda x: x.roll(-3, 1)),
    ],
    ids=["recorded", "unrecorded", "lambda"],
)
def test_a_users_inverse_is_called_at_its_place(library, build):
    def pipeline():
        return preprocessing(library, build(), library.Flipd("image", 0), library.SpatialPadd("image", 25))

    item = pipeline()({"image": ramp(), "label": ramp()})
    undone = mi.Invertd("pred", pipeline(), "image", nearest_interp=False)(item | {"pred": item["image"].as_tensor()})
    assert_restored(undone["pred"], ramp())


def test_invert_names_a_step_that_it_cannot_read():
    with pytest.raises(mi.TraceError, match=r"cannot undo Roll.*Invertd"):
        mi.invert(mi.Compose([mi.Flip(0), Roll(), mi.Flip(1)])(ramp()))


@pytest.mark.parametrize("library", [mt, mi])
def test_monais_elastic_is_refused_by_name(library):
    pipeline = preprocessing(library, mt.Rand3DElasticd("image", (3, 4), (50, 60), prob=1))
    item = pipeline({"image": ramp()})
    with pytest.raises(mi.TraceError, match=r"cannot undo Rand3DElasticd.*monai_inv\.Rand3DElasticd"):
        mi.Invertd("image", pipeline)(item)
    if library is mi:
        with pytest.raises(mi.TraceError, match="Rand3DElasticd"):
            mi.invert(item["image"])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (mt.Lambdad("image", lambda x: x[:, 1:]), "gave shape"),
        (mt.ToTensord("image"), "ToTensor"),
        (mt.Spacingd("image", 2.1, recompute_affine=True), "recompute_affine"),
    ],
)
def test_steps_that_spoil_the_trace_are_loud(step, message):
    pipeline = mt.Compose([mt.Flipd("image", 0), step])
    with pytest.raises(mi.TraceError, match=message):
        mi.Invertd("image", pipeline)(pipeline({"image": ramp()}))


@pytest.mark.parametrize(
    "resampler", [mt.Spacingd("image", 1.5), mt.Resized("image", (15,) * 3), mi.Resized("image", 15)]
)
def test_our_compose_notices_a_function_that_changes_the_shape(resampler):
    result = mi.Compose([resampler, mt.Lambdad("image", lambda x: x[:, 2:])])({"image": ramp()})
    with pytest.raises(mi.TraceError, match="Lambdad"):
        mi.invert(result["image"])


def test_a_lost_affine_is_loud():
    result = mt.Spacing(1.5)(ramp())
    with pytest.raises(mi.TraceError, match="true affine"):
        mi.invert(MetaTensor(result.as_tensor(), applied_operations=result.applied_operations))


def body(ndim):
    """A bright ball in a dim box in air, and the mask of the ball."""
    shape = (36, 40, 22)[:ndim]
    radius = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) / shape - (0.45, 0.55, 0.5)[:ndim], axis=-1)
    voxels = np.where(radius < 0.2, 300.0, 0.0)
    voxels[(slice(5, -4),) * ndim] += 100
    return image(voxels[None].astype(np.float32)), radius[None] < 0.2


def two_classes(x):
    logit = x - (x.max() * 5 + x.min() * 3) / 8
    return torch.cat([-logit, logit]) / x.std() * 5


# The steps before the network, the network, and the steps before and after Invertd.
SHAPES_OF_PIPELINE = {
    "a": lambda t: (
        preprocessing(t, t.ScaleIntensityRanged("image", 0, 400, 0, 1), t.CropForegroundd("image", "image")),
        two_classes,
        [mt.Activationsd("pred", softmax=True)],
        [mt.AsDiscreted("pred", argmax=True)],
    ),
    "b": lambda t: (
        preprocessing(t, t.NormalizeIntensityd("image")),
        two_classes,
        [mt.AsDiscreted("pred", argmax=True)],
        [],
    ),
    "c": lambda t: (
        t.Compose([t.NormalizeIntensityd("image")]),
        lambda x: two_classes(x)[1:],
        [mt.Activationsd("pred", sigmoid=True)],
        [mt.AsDiscreted("pred", threshold=0.5)],
    ),
    "d": lambda t: (t.Compose([t.Resized("image", (64, 64))]), two_classes, [], [mt.AsDiscreted("pred", argmax=True)]),
    "e": lambda t: (
        t.Compose([t.CropForegroundd("image", "image")]),
        lambda x: (x - 250) / 30,
        [],
        [mt.Activationsd("pred", sigmoid=True), mt.AsDiscreted("pred", threshold=0.5)],
    ),
}


@pytest.mark.parametrize("library", [mt, mi])
@pytest.mark.parametrize("name", SHAPES_OF_PIPELINE)
def test_common_pipelines_give_the_right_labels(name, library):
    source, truth = body(2 if name == "d" else 3)
    pipeline, network, before, after = SHAPES_OF_PIPELINE[name](library)
    item = pipeline({"image": source.clone()})
    post = mt.Compose([*before, mi.Invertd("pred", pipeline, "image", nearest_interp=name == "b"), *after])
    labels = post(item | {"pred": network(item["image"])})["pred"]
    assert_on_grid(labels, source)
    assert set(np.unique(values(labels))) == {0, 1}
    assert (values(labels) != truth).sum() <= (0 if name in "ce" else 0.15 * truth.sum())
