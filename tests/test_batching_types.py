"""EnsureType, ToTensor and ToDevice."""

import copy

import monai
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

import monai_inv as mi
from tests.batches import assert_restored, assert_same, pipeline, scan
from tests.images import DEVICES

CONVERTERS = {
    "EnsureTyped": lambda keys, device, **more: mi.EnsureTyped(keys, device=device, **more),
    "ToTensord": lambda keys, device, **more: mi.ToTensord(keys, device=device, **more),
    "ToDeviced": lambda keys, device, **more: mi.ToDeviced(keys, device, **more),
}
every_converter = pytest.mark.parametrize("converter", CONVERTERS.values(), ids=CONVERTERS)


@every_converter
@pytest.mark.parametrize("device", DEVICES)
def test_the_trace_survives(converter, device):
    pre = pipeline(converter("image", device))
    item = pre({"image": scan()})
    assert item["image"].device.type == device
    assert item["image"].applied_operations == pipeline()({"image": scan()})["image"].applied_operations
    result = mi.Invertd("pred", pre, orig_keys="image", nearest_interp=False)({**item, "pred": item["image"].clone()})
    assert_restored(result["pred"], scan())


@every_converter
@pytest.mark.parametrize("device", [*DEVICES, "meta"])
def test_a_ragged_batch_moves_as_a_whole(converter, device):
    items = [
        {"image": scan(), "name": "a", "note": None, "tags": ["x", "y"], "pair": ("x", 1), "mask": torch.ones(1, 2)},
        {"image": scan(), "name": "b", "note": None, "tags": ["z"], "pair": ("y", 2)},
    ]
    batch = mi.list_data_collate(items)
    first, second = mi.decollate_batch(converter(list(batch), device)(batch))
    assert {first.pop("image").device.type, second.pop("image").device.type, first.pop("mask").device.type} == {device}
    assert_same([first, second], [{key: item[key] for key in ("name", "note", "tags", "pair")} for item in items])


@every_converter
def test_a_missing_key(converter):
    assert converter("label", "cpu", allow_missing_keys=True)({"image": 1}) == {"image": 1}
    with pytest.raises(mi.MonaiInvError, match=r"'label'.*allow_missing_keys"):
        converter("label", "cpu")({"image": 1})


@pytest.mark.parametrize("data", [np.eye(2), np.ones(2, np.uint16), torch.ones(2), scan(), 3, [1.5, 2], (1, 2), "a"])
@pytest.mark.parametrize(
    "arguments", [{}, {"dtype": torch.float64}, {"track_meta": False}, {"data_type": "numpy"}, {"wrap_sequence": False}]
)
def test_agrees_with_monai(data, arguments):
    assert_same(mi.EnsureType(**arguments)(data), monai.transforms.EnsureType(**arguments)(data))


def test_one_dtype_for_each_key():
    result = mi.EnsureTyped(["a", "b"], dtype=[torch.float16, np.uint8])({"a": np.ones(2), "b": np.ones(2)})
    assert (result["a"].dtype, result["b"].dtype) == (torch.float16, torch.uint8)


def test_images_in_a_list_keep_their_affines():
    images = [scan(0, (4, 4, 4)), scan(1, (4, 4, 4))]
    assert_same(mi.EnsureType()(images), images)


def test_collated_lists_keep_their_items_unless_they_are_stacked():
    batch = mi.list_data_collate([{"size": [1, 2]}, {"size": [3, 4]}])
    converted = mi.EnsureTyped("size", dtype=torch.int16, wrap_sequence=False)(batch)
    assert mi.decollate_batch(converted) == [{"size": [1, 2]}, {"size": [3, 4]}]


def test_unequal_arrays_stay_in_their_list():
    assert_same(mi.ToTensor(track_meta=False)([np.ones(1, "f4"), np.ones(2, "f4")]), [torch.ones(1), torch.ones(2)])


def test_to_tensor_leaves_its_input_alone():
    image = mi.Flip(0)(scan())
    assert len(mi.ToTensor()(image).applied_operations) == len(image.applied_operations) == 1


def test_an_empty_tensor_can_be_copied():
    empty = copy.deepcopy(mi.EnsureType()(torch.zeros(0)))
    assert isinstance(empty, MetaTensor) and empty.numel() == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mi.EnsureType("list"), "'tensor' or 'numpy', got 'list'"),
        (lambda: mi.EnsureTyped("image", "label"), "got 'label'.*several keys go in one list"),
        (lambda: mi.EnsureTyped(["a", "b"], dtype=[np.uint8]), "one for each of the keys"),
        (lambda: mi.EnsureTyped("a")(scan()), "needs a dictionary.*Use EnsureType"),
        (lambda: mi.ToDeviced("a", "cpu")({"a": np.ones(1)}), "key 'a'.*NumPy.*EnsureType"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(mi.MonaiInvError, match=message):
        call()
