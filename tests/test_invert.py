"""`invert`, `coverage`, `replay`, points and boxes: modes, fill, batches and errors."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from monai.data import MetaTensor

import monai_inv as mi
from tests.images import DEVICES, affine, assert_on_grid, assert_restored, image, noise, ramp, values

PIPELINE = mi.Compose([mi.CenterSpatialCrop((16, 20, 13)), mi.Orientation("RAS"), mi.Spacing((1.37, 1.5, 1.1))])
SOURCE = ramp()
LIKE = PIPELINE(SOURCE)
SEEN = values(mi.coverage(LIKE))[0]
SCORES = noise(LIKE.shape[1:], channels=5).as_tensor() - 0.5
LABELS = SCORES.argmax(0, keepdim=True)


def test_coverage_is_the_crop():
    expected = np.zeros(SOURCE.shape[1:], bool)
    expected[2:18, 1:21, 2:15] = True
    np.testing.assert_array_equal(SEEN, expected)
    assert_on_grid(mi.coverage(LIKE), SOURCE)


@pytest.mark.parametrize("convert", [values, torch.clone, MetaTensor])
@pytest.mark.parametrize("like", [LIKE, mi.Trace.of(LIKE)], ids=["image", "trace"])
def test_any_kind_of_data_and_like(convert, like):
    assert_restored(mi.invert(convert(LIKE.as_tensor()), like=like), SOURCE)


@pytest.mark.parametrize("device", DEVICES)
def test_argmax_threshold_and_label(device):
    scores = SCORES.to(device)
    linear = mi.invert(scores, LIKE).as_tensor()
    seen = torch.from_numpy(SEEN).to(device)
    labels, masks = mi.invert(scores, LIKE, argmax=True), mi.invert(scores, LIKE, threshold=-0.1)
    assert labels.dtype == masks.dtype == torch.uint8
    assert torch.equal(labels[0], linear.argmax(0).byte())
    assert torch.equal(masks, ((linear >= -0.1) & seen).byte())
    assert (mi.invert(scores, LIKE, argmax=True, fill=255)[0, ~seen] == 255).all()
    one_hot = mi.invert(F.one_hot(LABELS[0]).permute(3, 0, 1, 2).double(), LIKE, mode="linear").as_tensor()
    lowest_of_the_heaviest = (one_hot >= one_hot.amax(0) - 1e-6).byte().argmax(0)
    assert torch.equal(mi.invert(LABELS.to(device), LIKE, mode="label")[0].cpu(), lowest_of_the_heaviest)


def test_argmax_of_many_classes_and_of_ties():
    scores = torch.zeros(300, *LIKE.shape[1:])
    scores[[280, 290]] = 1
    labels = mi.invert(scores, LIKE, argmax=True)
    assert labels.dtype == torch.int16
    np.testing.assert_array_equal(values(labels)[0], SEEN * 280)


def test_the_mode_follows_the_data():
    for data, mode in ((LABELS, "nearest"), (LABELS.float(), "nearest"), (LABELS > 2, "nearest"), (SCORES, "linear")):
        result = mi.invert(data, LIKE)
        assert result.dtype == data.dtype
        assert torch.equal(result, mi.invert(data, LIKE, mode=mode))
    assert torch.equal(
        mi.invert(LABELS.float().requires_grad_(), LIKE).round(decimals=2).detach() % 1 > 0,
        mi.invert(LABELS, LIKE, mode="linear").round(decimals=2) % 1 > 0,
    )


def test_an_image_is_inverted_with_its_recorded_mode():
    assert torch.equal(mi.invert(LIKE), mi.invert(LIKE, mode="linear"))
    labels = LIKE.round()
    assert torch.equal(mi.invert(labels), mi.invert(labels, mode="nearest"))
    coarse = mi.Spacing(1.5, mode="nearest")(noise())
    assert torch.equal(mi.invert(coarse), mi.invert(coarse, mode="nearest"))


def test_cubic_restores_a_parabola_that_linear_does_not():
    squared = PIPELINE(SOURCE) ** 2
    assert_restored(mi.invert(squared, mode="cubic"), SOURCE**2)
    assert (mi.invert(squared, mode="linear") - SOURCE**2)[:, 9, 9, 9].max() > 0.05


def test_fill():
    def unseen(data, **options):
        return np.unique(values(mi.invert(data, LIKE, **options))[:, ~SEEN]).tolist()

    spoiled = SCORES.clone()
    spoiled[0, 0, 0, :2] = torch.tensor([-torch.inf, torch.nan])
    assert unseen(spoiled) == [spoiled[spoiled.isfinite()].min()]
    assert unseen(SCORES + 3) == [0]
    assert unseen(LABELS - 1) == unseen(LABELS - 1.0) == [0]
    assert unseen(SCORES, fill=-1000) == [-1000]
    assert unseen(SCORES, fill=torch.arange(5)) == [0, 1, 2, 3, 4]
    assert np.isnan(unseen(SCORES, fill=np.nan)).all()


def test_gradients_reach_the_prediction_but_not_through_the_fill():
    scores = SCORES.clone().requires_grad_()
    mi.invert(scores, LIKE).sum().backward()
    assert scores.grad.sum() == pytest.approx(5 * SEEN.sum(), rel=1e-5)


def test_rescale_takes_a_prediction_of_another_resolution():
    like = mi.CenterSpatialCrop(16)(SOURCE)
    assert_restored(mi.invert(F.avg_pool3d(like.as_tensor(), 2), like, rescale=True), SOURCE)


@pytest.mark.parametrize("device", DEVICES)
def test_intensity_comes_back_only_when_asked(device):
    source = (noise() * 2000 - 1000).to(device)
    steps = [
        mi.ScaleIntensityRange(-1000, 1000, 0, 1),
        mi.CenterSpatialCrop(15),
        mi.NormalizeIntensity(channel_wise=True),
    ]
    result = mi.Compose(steps)(source)
    seen = mi.coverage(result)[0]
    assert mi.invert(result).abs().max() < 2
    back = mi.invert(result, intensity=True, fill=-1024)
    torch.testing.assert_close(back[:, seen], source[:, seen], atol=1e-3, rtol=0)
    assert (back[:, ~seen] == -1024).all()
    with pytest.raises(mi.TraceError, match="2 channels separately"):
        mi.invert(result[:1], intensity=True)


def test_nonzero_normalisation_keeps_background_apart_from_the_mean():
    source = image(np.array([[[0, 1, 2, 3, 0]]], np.int16))
    assert mi.invert(mi.NormalizeIntensity(nonzero=True)(source), intensity=True).flatten().tolist() == pytest.approx(
        [0, 1, 2, 3, 0]
    )


def test_a_constant_image_comes_back_from_scaling():
    assert (mi.invert(mi.ScaleIntensity()(torch.full((1, 3, 3), 7.0)), intensity=True) == 7).all()


@pytest.mark.parametrize("transform", [mi.Transpose((2, 0, 3, 1)), mi.Transpose(None), mi.SqueezeDim(0)])
def test_the_channel_axis_can_move(transform):
    source = noise(channels=1)
    back = mi.invert(mi.Compose([mi.Flip(0), transform, mi.Flip(1)])(source))
    assert_on_grid(back, source)
    assert torch.equal(back, source)


def test_a_batch_gives_a_list():
    sources = [SOURCE, ramp((18, 25, 16), affine((1, -1.2, 2)))]
    items = [mi.Compose([PIPELINE, mi.ResizeWithPadOrCrop(14)])(source) for source in sources]
    batch = mi.list_data_collate(items)
    assert mi.Trace.of_batch(batch) == [mi.Trace.of(item) for item in items]
    for results in (mi.invert(batch), mi.invert(values(batch), batch), mi.invert(batch.as_tensor(), items)):
        for result, source in zip(results, sources, strict=True):
            assert_restored(result, source)
    assert [mask.shape[1:] for mask in mi.coverage(batch)] == [source.shape[1:] for source in sources]


def test_replay_keeps_labels_and_pads_them_with_zero():
    like = mi.Compose([mi.Rotate((0.2, 0, 0)), mi.SpatialPad(25, value=-1000)])(SOURCE)
    labels = (SOURCE[:1].long() % 2 + 1) * 3
    result = mi.replay(labels, like)
    assert_on_grid(result, like)
    assert result.dtype == torch.int64 and result.unique().tolist() == [0, 3, 6]
    assert mi.replay(labels.float(), like, mode="label").unique().tolist() == [0, 3, 6]
    assert_on_grid(mi.invert(result), SOURCE)


def test_points_follow_the_voxels_and_keep_their_kind():
    points = torch.tensor([[3, 4, 5], [7, 2, 9]])
    moved = mi.invert_points(points, LIKE)
    assert moved.dtype == torch.float64
    np.testing.assert_allclose(moved, values(LIKE)[:, *points.T].T, atol=1e-5)
    assert mi.replay_points(moved[0].tolist(), LIKE) == pytest.approx([3, 4, 5])
    assert mi.invert_points([], LIKE).shape == (0, 3)


@pytest.mark.parametrize(
    "transform",
    [
        mi.Compose([mi.Flip(0), mi.Rotate90(), mi.SpatialPad(30), mi.Resize(60, mode="nearest")]),
        mi.Rotate((0.4, 0, 0), mode="nearest"),
        mi.Rand3DElastic((4, 4), (60, 60), 1, mode="nearest").set_random_state(0),
    ],
    ids=["exact", "turned", "bent"],
)
def test_a_box_encloses_its_voxels(transform):
    mask, box = torch.zeros(1, 20, 23, 17), [4, 6, 5, 13, 15, 11]
    mask[0, 4:13, 6:15, 5:11] = 1
    result = transform(mask)
    found = np.argwhere(values(result)[0])
    (moved,) = mi.replay_boxes([box], result)
    exact = isinstance(transform, mi.Compose)
    np.testing.assert_allclose(moved, [*found.min(axis=0), *found.max(axis=0) + 1], atol=1e-9 if exact else 1)
    returned = mi.invert_boxes(moved, result)
    assert (returned[:3] <= np.add(box[:3], 1e-4)).all() and (returned[3:] >= np.subtract(box[3:], 1e-4)).all()
    assert not exact or returned == pytest.approx(box)


def test_a_batch_may_hold_affines_of_two_sizes():
    sources = [ramp((8, 9), np.diag([2.0, 3, 1])), ramp((8, 9))]
    results = mi.invert(mi.list_data_collate([mi.Flip(0)(source) for source in sources]))
    for result, source in zip(results, sources, strict=True):
        assert_on_grid(result, source)
        np.testing.assert_array_equal(values(result), values(source))


def test_a_star_import_gives_ours_and_the_rest_of_monais():
    names = {}
    exec("from monai_inv import *", names)
    assert names["SpacingD"] is mi.Spacingd and names["invert"] is mi.invert
    assert names["RandGaussianNoised"].__module__.startswith("monai.")
    assert not {"io", "monai", "Any", "ModuleType"} & set(names)


def flipped_without_an_entry():
    flipped = mi.Flip(0)(LIKE)
    flipped.applied_operations = LIKE.applied_operations
    return flipped


MISTAKES = {
    "no channel axis": (
        lambda: mi.invert(SCORES[0], LIKE),
        r"expected .*\(channels, 12, 16, 23\).*Add the channel axis",
    ),
    "channels last": (lambda: mi.invert(SCORES.permute(1, 2, 3, 0), LIKE), "channel axis first"),
    "a batch for an item": (lambda: mi.invert(SCORES[None], LIKE), "looks like a batch"),
    "an item for a batch": (lambda: mi.invert(SCORES, mi.list_data_collate([LIKE, LIKE])), r"like=batch\[i\]"),
    "another batch": (lambda: mi.invert(SCORES[None], mi.list_data_collate([LIKE, LIKE])), "1 items, but `like` has 2"),
    "one trace": (lambda: mi.invert(torch.stack([LIKE, LIKE])), "2 items has only one trace.*list_data_collate"),
    "another size": (lambda: mi.invert(SCORES[:, 1:], LIKE), r"got \(5, 11, 16, 23\).*rescale=True"),
    "a tuple from the model": (lambda: mi.invert((SCORES, SCORES), LIKE), "got tuple.*pick the element"),
    "the item as like": (lambda: mi.invert(SCORES, {"image": LIKE}), "dict has no trace"),
    "no like": (lambda: mi.invert(SCORES), "Tensor has no trace.*like=image"),
    "swapped arguments": (lambda: mi.invert(LIKE, SCORES), "Tensor has no trace.*like=image"),
    "the source as like": (lambda: mi.invert(SCORES, SOURCE), "no trace"),
    "an unrecorded flip": (
        lambda: mi.invert(flipped_without_an_entry()),
        "Spacing gave the affine.*without leaving an entry",
    ),
    "argmax of one channel": (lambda: mi.invert(LABELS, LIKE, argmax=True), "2 or more channels.*threshold"),
    "argmax and threshold": (lambda: mi.invert(SCORES, LIKE, argmax=True, threshold=0.5), "choose one"),
    "unknown mode": (lambda: mi.invert(SCORES, LIKE, mode="spline"), "`mode` must be one of 'nearest'.*got 'spline'"),
    "fill that does not fit": (lambda: mi.invert(LABELS.byte(), LIKE, fill=-1), r"\[-1\] does not fit.*uint8"),
    "fill for other channels": (lambda: mi.invert(SCORES, LIKE, fill=[1, 2]), "each of the 5 channels, got 2"),
    "replay on another grid": (
        lambda: mi.replay(ramp(matrix=np.diag([2.0, 2, 2, 1])), LIKE),
        "source grid.*ResampleToMatch",
    ),
    "2D points": (lambda: mi.invert_points([[1, 2]], LIKE), r"shape \(N, 3\), got \(1, 2\)"),
    "spacing in metres": (lambda: mi.Spacing(0.001)(SOURCE), "Spacing: .*too large to be meant.*mm"),
    "singular affine": (lambda: mi.Spacing(1)(ramp(matrix=np.diag([1.0, 0, 1, 1]))), "singular.*header"),
    "NaN affine": (lambda: mi.Flip(0)(ramp(matrix=np.diag([1.0, np.nan, 1, 1]))), "must be finite"),
    "scale of 0": (lambda: mi.Affine(scale_params=(0, 1, 1))(SOURCE), "singular.*scale 0"),
    "a batch into a transform": (lambda: mi.Flip(0)(SOURCE[None]), "1 to 3 .*axes.*decollate"),
    "a 2D batch into a transform": (lambda: mi.Flip(0)(mi.list_data_collate([ramp((5, 6))] * 2)), "batch"),
    "no channel axis in a transform": (lambda: mi.Resize((8, 8, 8))(SOURCE[0]), "2 spatial axes.*channel axis missing"),
    "wrong key": (lambda: mi.Flipd("img")({"image": SOURCE}), r"Flipd, key 'img'.*it has \['image'\]"),
    "array form on a dictionary": (lambda: mi.Flip(0)({"image": SOURCE}), "Use Flipd"),
    "dictionary form on an image": (lambda: mi.Flipd("image")(SOURCE), "expected a dictionary.*got MetaTensor"),
    "a path for an image": (lambda: mi.Flipd("image")({"image": "ct.nii"}), "got str.*LoadImage"),
    "modes for other keys": (
        lambda: mi.Spacingd("image", 1, mode=("bilinear", "nearest")),
        r"`mode` .*each of the keys.*got \('bilinear', 'nearest'\)",
    ),
    "a class for a transform": (lambda: mi.Compose([mi.Flip]), r"transform 0 .*as in Flip\(0\)"),
    "Invertd's arguments swapped": (lambda: mi.Invertd(PIPELINE, "pred"), "swapped"),
    "the postprocessing for the pipeline": (
        lambda: mi.Invertd("pred", mi.Compose([mi.Activationsd("pred")]), "image")({"image": LIKE, "pred": SCORES}),
        "does nothing to the key 'image'",
    ),
    "a function around the pipeline": (
        lambda: mi.Invertd("pred", mi.Compose([lambda item: item]), "image")({"image": LIKE, "pred": SCORES}),
        "not a function that calls",
    ),
    "an array of text": (lambda: mi.invert(np.array([["a"]]), LIKE), "`data` must hold numbers, got an array of <U1"),
    "text for an axis": (lambda: mi.Flip("None")(SOURCE), "`spatial_axis` must name .*got 'None'"),
    "text for a size": (lambda: mi.Resize("96")(SOURCE), "`spatial_size` must be whole numbers.*got '96'"),
    "a crop outside": (lambda: mi.SpatialCrop(roi_start=(30, 0, 0), roi_end=(40, 5, 5))(SOURCE), "holds no voxel"),
    "pad value that does not fit": (
        lambda: mi.SpatialPadd("label", 30, value=-1)({"label": LABELS.byte()}),
        "'label'.*does not fit",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gets_its_cause_and_its_fix(name):
    mistake, message = MISTAKES[name]
    with pytest.raises(mi.MonaiInvError, match=message):
        mistake()


def test_invert_inside_a_compiled_function_follows_each_calls_trace():
    def compute_loss(scores, image):
        return mi.invert(scores * 2, like=image).as_tensor().square().sum()

    compiled = torch.compile(compute_loss, backend="aot_eager")
    for angle in (0.1, 0.4):
        image = mi.Rotate(angle)(ramp((9, 11)))
        scores = image.as_tensor().clone().requires_grad_()
        actual, expected = (torch.autograd.grad(each(scores, image), scores) for each in (compiled, compute_loss))
        torch.testing.assert_close(actual, expected)
