"""Batches of unequal shapes, and their inverse."""

import monai
import numpy as np
import pytest
import torch

import monai_inv as mi
from tests.batches import assert_restored, assert_same, pipeline, scan

FLIP = mi.Compose([mi.Flipd("image", 0), mi.SpatialPadd("image", (16, 16, 16))])


def items(transform=FLIP):
    return [transform({"image": scan(index), "tags": ["a"] * index}) for index in range(2)]


@pytest.mark.parametrize("arguments", [{}, {"method": "end"}, {"mode": "edge"}, {"value": -1000}])
def test_pads_as_monai_does_and_leaves_the_items_alone(arguments):
    given = [{"image": scan(index)} for index in range(2)]
    ours = mi.pad_list_data_collate(given, **arguments)["image"]
    assert_same(given, [{"image": scan(index)} for index in range(2)])
    theirs = monai.data.pad_list_data_collate(given, **arguments)["image"]
    assert torch.equal(ours, theirs)
    np.testing.assert_allclose(ours.affine, theirs.affine)


@pytest.mark.parametrize("collate", [mi.pad_list_data_collate, mi.PadListDataCollate("end", "reflect")])
def test_every_inverse_removes_the_padding(collate):
    loader = mi.DataLoader(items(), batch_size=2, collate_fn=collate)
    batch = next(iter(loader))
    invertd = mi.Invertd("pred", FLIP, orig_keys="image")
    for restored in (
        mi.invert(batch["image"]),
        [item["image"] for item in mi.BatchInverseTransform(FLIP, loader)(batch)],
        [FLIP.inverse(item)["image"] for item in mi.decollate_batch(batch)],
        [invertd(item)["pred"] for item in mi.decollate_batch({**batch, "pred": batch["image"].as_tensor()})],
    ):
        assert [image.tolist() for image in restored] == [scan(0).tolist(), scan(1).tolist()]
        for index, image in enumerate(restored):
            assert_restored(image, scan(index))


def test_the_padding_alone_can_be_removed():
    for padded, item in zip(mi.decollate_batch(mi.pad_list_data_collate(items())), items()):
        unpadded = mi.PadListDataCollate.inverse(padded)
        assert_same(unpadded, item)
        assert_same(mi.PadListDataCollate.inverse(unpadded), item)


@pytest.mark.parametrize(
    ("form", "pick"),
    [
        (lambda image: image, lambda batch: batch),
        (lambda image: image.numpy(), lambda batch: batch),
        (lambda image: (image, "name"), lambda batch: batch[0]),
        (lambda image: [{"image": image}], lambda batch: batch["image"]),
    ],
)
def test_pads_items_of_any_form(form, pick):
    batch = pick(mi.pad_list_data_collate([form(scan(index)) for index in range(2)]))
    assert [image.tolist() for image in mi.invert(batch)] == [scan(0).tolist(), scan(1).tolist()]


def test_channels_are_not_padded():
    with pytest.raises(mi.MonaiInvError, match=r"key 'image'.*Only spatial axes"):
        mi.pad_list_data_collate([{"image": scan()}, {"image": scan()[:1]}])


def test_a_bad_mode_is_refused_at_once():
    with pytest.raises(mi.MonaiInvError, match="sideways"):
        mi.PadListDataCollate(mode="sideways")


def test_the_class_is_no_collate_function():
    with pytest.raises(mi.MonaiInvError, match=r"`collate_fn` must be an instance, PadListDataCollate\(\)"):
        next(iter(mi.DataLoader(items(), batch_size=2, collate_fn=mi.PadListDataCollate)))


def test_batch_inverse_returns_every_patch_and_can_collate_them():
    pre = pipeline()
    loader = mi.DataLoader([[pre({"image": scan()})] * 3], batch_size=1)
    batch = mi.BatchInverseTransform(pre, loader, collate_fn=None)(next(iter(loader)))
    assert len(batch["image"]) == 3
    assert_restored(batch["image"][2], scan())


def test_batch_inverse_unpads_keys_that_the_pipeline_did_not_touch():
    batch = mi.pad_list_data_collate([item | {"mask": scan(index)} for index, item in enumerate(items())])
    assert_restored(mi.BatchInverseTransform(FLIP)(batch)[0]["mask"], scan(0))


@pytest.mark.parametrize("collate", [mi.pad_list_data_collate, monai.data.pad_list_data_collate])
def test_batch_inverse_of_monais_pipeline(collate):
    pre = monai.transforms.Compose([monai.transforms.Flipd("image", 0)])
    batch = collate([pre({"image": scan(index)}) for index in range(2)])
    for index, item in enumerate(mi.BatchInverseTransform(pre)(batch)):
        assert_restored(item["image"], scan(index))


def test_batch_inverse_needs_a_batch():
    with pytest.raises(mi.MonaiInvError, match="collated batch"):
        mi.BatchInverseTransform(FLIP)({"image": "ct.nii"})
