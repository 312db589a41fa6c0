import io
import sys

import matplotlib.image
import nibabel
import numpy as np
import pytest
import torch
from matplotlib import pyplot

import monai_inv as mi
from monai_inv.errors import MissingExtraError
from tests.images import AFFINES, image, noise, values

WORLD = dict(zip("RASLPI", [*np.eye(3), *-np.eye(3)]))
SIDES = {(0, 0.5): "left", (1, 0.5): "right", (0.5, 0): "bottom", (0.5, 1): "top"}


def letters(axes):
    return {SIDES[text.xy]: text.get_text() for text in axes.texts}


def pixels(figure):
    return matplotlib.image.imread(io.BytesIO(figure._repr_png_()))[..., :3]


def on_screen(picture, axes):
    """The pixels of a panel, top row first."""
    left, bottom, right, top = np.round(axes.get_window_extent().extents).astype(int)
    return picture[len(picture) - top + 2 : len(picture) - bottom - 2, left + 2 : right - 2]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


@pytest.mark.parametrize(("name", "shape"), [*((name, (20, 23, 9)) for name in AFFINES), ("sagittal", (20, 23))])
def test_pixels_letters_and_aspect_follow_the_affine(name, shape):
    matrix = AFFINES[name]
    world = np.tensordot(matrix[:3, : len(shape)], np.indices(shape), 1)
    figure = mi.plot(image(world.sum(axis=0)[None], matrix))  # brighter toward R, A and S
    picture = pixels(figure)
    expected = ["LRPA", "LRIS", "PAIS"] if len(shape) == 3 else ["PAIS"]
    assert ["".join(letters(axes)[side] for side in SIDES.values()) for axes in figure.axes] == expected
    columns = matrix[:3, : len(shape)]
    lengths = np.linalg.norm(columns, axis=0) * shape
    for axes in figure.axes:
        grey, box = on_screen(picture, axes)[..., 0], axes.get_window_extent()
        assert grey[:, -1].mean() > grey[:, 0].mean()
        assert grey[0].mean() > grey[-1].mean()
        across, up = (np.abs(WORLD[letters(axes)[side]] @ columns).argmax() for side in ("right", "top"))
        assert box.width / box.height == pytest.approx(lengths[across] / lengths[up], rel=1e-3)


def test_lps_space_mirrors_the_panels():
    scan = noise(matrix=AFFINES["RAS"])
    scan.meta["space"] = "LPS"
    axial = mi.plot(scan).axes[0]
    assert (axial.xaxis_inverted(), axial.yaxis_inverted(), letters(axial)["right"]) == (True, True, "R")


def test_data_without_anatomy_gets_no_letters():
    photograph = mi.Resize((8, 9))(torch.rand(3, 12, 10))
    for data in (np.ones((1, 4, 5, 6)), np.ones((4, 5)), photograph):
        assert not any(axes.texts for axes in mi.plot(data).axes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_a_label_is_found_and_drawn_where_it_is(dtype):
    scan, label = image(torch.zeros(1, 20, 23, 17), AFFINES["LPS"]), torch.zeros(20, 23, 17, dtype=dtype)
    label[3, 19, 12] = 7
    figure = mi.plot(scan, label)
    assert [axes.get_title() for axes in figure.axes] == ["axial, k = 12", "coronal, j = 19", "sagittal, i = 3"]
    assert legend(figure) == ["7"]
    picture = pixels(figure)
    for axes, point in zip(figure.axes, [(3, 19), (3, 12), (19, 12)]):
        x, y = axes.transData.transform(point).astype(int)
        assert np.ptp(picture[-y, x]) > 0.1
        assert (np.ptp(on_screen(picture, axes), axis=-1) > 0.1).mean() < 0.01


def test_scores_show_the_likeliest_class_and_other_values_a_heat_map():
    scan, logits = noise((6, 7)), torch.zeros(3, 6, 7)
    logits[0], logits[2, :3] = 1, 4
    for scores in (logits - 1, logits.softmax(0)):
        figure = mi.plot(scan, scores)
        opacity = figure.axes[0].images[1].get_array()[..., 3]
        assert legend(figure) == ["2"]
        np.testing.assert_allclose(
            opacity[0], 0.55 * values(logits.softmax(0))[2, :, 0] * [1, 1, 1, 0, 0, 0], atol=1e-6
        )
    panel, _colour_bar = mi.plot(scan, logits / 10).axes
    np.testing.assert_array_equal(panel.images[1].get_array().T, values(logits / 10).max(axis=0))


def test_awkward_values_are_drawn():
    scan = torch.rand(1, 5, 6, 1, requires_grad=True).bfloat16()
    figure = mi.plot(scan, torch.full((1, 5, 6, 1), torch.nan))
    assert pixels(figure).std() > 0
    assert mi.plot(torch.full((1, 5, 6), torch.inf)).axes[0].images[0].get_clim() == (0, 1)


def test_text_stays_text():
    named = type("_$\\bad{$", (mi.SpatialCrop,), {})(roi_start=(1, 1), roi_end=(4, 4))
    figure = mi.plot_trace(named(noise((6, 7), channels=1)), title=r"$\frac$ 5%")
    assert pixels(figure).size  # as mathematics, neither could be drawn
    assert figure.get_suptitle() == r"$\frac$ 5%"
    assert legend(figure)[1] == "_$\\bad{$: 3x3"


def test_pyplot_holds_a_figure_only_after_show(monkeypatch):
    monkeypatch.setattr(pyplot, "show", lambda: None)
    before = pyplot.get_fignums()
    figure = mi.plot(noise((6, 7)))
    assert pyplot.get_fignums() == before
    figure.show()
    assert pyplot.gcf() is figure
    pyplot.close(figure)


def test_a_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(MissingExtraError, match=r"\[plot\]"):
        mi.plot(noise())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mi.plot("scan.nii"), "`image` must be a tensor.*LoadImage"),
        (lambda: mi.plot(mi.list_data_collate([noise(), noise()])), r"batch.*image\[0\]"),
        (lambda: mi.plot(noise(), noise((4, 5, 6))), "`overlay` must be on the grid"),
        (lambda: mi.plot(noise(), mi.Flip(0)(noise())), "`overlay` must be on the grid"),
        (lambda: mi.plot(noise(), at=(1, 2, 17)), r"`at` must be.*\(1, 2, 17\)"),
        (lambda: mi.plot(noise(), channel=2), "`channel` must be an index from 0 to 1"),
        (lambda: mi.plot_trace(torch.ones(1, 4, 5)), "has no trace"),
        (lambda: mi.plot_trace(mi.Flip(0)(noise()), mi.Flip(0)(noise())), "`source` must be on the grid"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(mi.MonaiInvError, match=message):
        call()


def test_each_field_of_view_is_outlined_on_the_source():
    crop = mi.SpatialCrop(roi_start=(2, 5, 3), roi_end=(12, 20, 9))
    figure = mi.plot_trace(mi.Compose([crop, mi.Orientation("RAS"), mi.BorderPad(4)])(noise()))
    assert legend(figure) == ["source: 20x23x17", "SpatialCrop, Orientation: 10x15x6", "BorderPad: 18x23x14"]
    boxes = [contours.get_paths()[0].get_extents().extents for contours in figure.axes[0].collections]
    np.testing.assert_allclose(boxes, np.array([[0, 0, 20, 23], [2, 5, 12, 20], [-2, 1, 16, 24]]) - 0.5, atol=0.01)
    untinted = np.argwhere(figure.axes[0].images[1].get_array()[..., 3] == 0)
    assert (untinted.min(axis=0).tolist(), untinted.max(axis=0).tolist()) == ([5, 2], [19, 11])


def test_the_source_comes_from_the_file_or_else_from_the_inverse(tmp_path):
    voxels, path = values(noise(channels=1))[0], tmp_path / "scan.nii"
    nibabel.save(nibabel.Nifti1Image(voxels, AFFINES["LAS"]), path)
    cropped = mi.Compose([mi.LoadImage(ensure_channel_first=True), mi.SpatialCrop(roi_slices=[slice(4, None)])])(path)

    def axial():
        return mi.plot_trace(cropped, at=(9, 9, 9)).axes[0].images[0].get_array().T

    np.testing.assert_array_equal(axial().filled(-1), voxels[..., 9])
    path.unlink()
    assert axial().mask[:4].all()
    np.testing.assert_array_equal(axial()[4:], voxels[4:, :, 9])
