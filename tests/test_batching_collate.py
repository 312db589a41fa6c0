"""Collating and decollating, in one process."""

import copy
import io
import json
import pickle
from collections import namedtuple
from pathlib import Path

import monai
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from torch.utils.data._utils.pin_memory import pin_memory

import monai_inv as mi
from tests.batches import assert_same, scan, write_scan
from tests.images import DEVICES

Pair = namedtuple("Pair", "image label")
RAGGED = {
    "text": ["a", "bc"],
    "none": [None, None],
    "some none": [None, 3],
    "tensor or none": [torch.ones(3, 2), None],
    "lists of text": [["a", "b", "c"], ["d"]],
    "equal lists of text": [["a", "b"], ["c", "d"]],
    "tuples": [(1, 2), (3, 4)],
    "unequal lists": [[1], [2, 3]],
    "empty lists": [[], []],
    "paths": [Path("a"), Path("b")],
    "mixed": ["a", {"b": 1}],
    "string arrays": [np.array(["a", "b"]), np.array(["c"])],
}


def images():
    """Same shape; different affines, traces and metadata keys."""
    first, second = scan(0, (4, 5, 6)), scan(1, (4, 5, 6))
    second.add_(1)
    first.applied_operations = [{"class": "A", "orig_size": (1, 2, 3)}, {"class": "B"}]
    first.meta.update(site="x", echoes=[1, 2, 3], files=["a", "b", "c"], age=40)
    second.meta.update(files=["d"], age=50, operator=7)
    return [first, second]


def test_items_come_back_as_they_went_in():
    items = [
        {
            "image": image,
            "n": n,
            "x": n / 3,
            "flag": bool(n),
            "nested": {"t": torch.ones(2) * n},
            "hot": [n, 1],
            "e": {},
        }
        | {"pair": Pair(image, n), "scales": [torch.ones(1, 2), torch.ones(1, 4)]}
        for n, image in enumerate(images())
    ]
    assert_same(mi.decollate_batch(mi.list_data_collate(items)), items)


def test_a_regular_batch_is_laid_out_as_monais(tmp_path):
    load = monai.transforms.LoadImage(ensure_channel_first=True)
    scans = [load(write_scan(tmp_path / f"{n}.nii", scan(n, (4, 5, 6)))) for n in range(2)]
    items = [{"image": monai.transforms.Flip(0)(ct), "a": np.ones(3), "hot": [0, 1], "x": 0.1} for ct in scans]
    ours, theirs = mi.list_data_collate(items), monai.data.list_data_collate(items)
    assert_same(ours, theirs)
    assert ours["image"].is_batch
    for batch in (ours, theirs):
        assert_same(mi.decollate_batch(batch), monai.data.decollate_batch(theirs))


@pytest.mark.parametrize("decollate", [mi.decollate_batch, monai.data.decollate_batch])
@pytest.mark.parametrize("name", RAGGED)
def test_ragged_values_pass_through(name, decollate):
    values = RAGGED[name]
    batch = mi.list_data_collate([{"image": image, "value": value} for image, value in zip(images(), values)])
    assert_same(list(batch["value"]), values)
    assert_same([item["value"] for item in decollate(batch)], values)


@pytest.mark.parametrize("holder", [0, 1])
@pytest.mark.parametrize("value", ["note", None, 3, ["a", "b", "c"], scan()], ids=lambda value: type(value).__name__)
@pytest.mark.parametrize("carry", [copy.copy, copy.deepcopy, lambda batch: pickle.loads(pickle.dumps(batch))])
def test_a_key_that_one_item_has(holder, value, carry):
    items = [{"n": 0}, {"n": 1}]
    items[holder]["extra"] = value
    batch = carry(mi.list_data_collate(items))
    assert batch["extra"][1 - holder] is None
    assert_same(mi.decollate_batch(batch), items)


def test_pinning_keeps_ragged_values():
    items = [{"tags": ["a", "b"], "note": None}, {"tags": ("c",)}]
    assert_same(mi.decollate_batch(pin_memory(mi.list_data_collate(items))), items)


def save_and_load(batch):
    file = io.BytesIO()
    torch.save(batch, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "split",
    [
        mi.decollate_batch,
        monai.data.decollate_batch,
        list,
        lambda batch: [batch[0], batch[-1]],
        lambda batch: mi.decollate_batch(batch.clone()),
        lambda batch: mi.decollate_batch(torch.nn.Conv3d(3, 1, 1)(batch)),
    ],
)
def test_each_item_keeps_its_trace_affine_and_metadata(split):
    items = split(mi.list_data_collate(images()))
    assert len(items) == 2
    for item, image in zip(items, images()):
        assert not item.is_batch
        assert item.applied_operations == image.applied_operations
        assert_same({key: value for key, value in item.meta.items() if value is not None}, image.meta)


def test_a_saved_batch_loads_with_weights_only():
    items = images()
    for image in items:
        image.meta = {str(key): value for key, value in image.meta.items() if key != "space"}
    assert_same(mi.decollate_batch(save_and_load(mi.list_data_collate(items))), items)


def test_a_slice_of_a_batch_keeps_its_items_traces():
    items = [scan(index, (4, 5, 6)) for index in (0, 1, 0)]
    items[1].applied_operations = [{"class": "A"}]
    assert_same(mi.decollate_batch(mi.list_data_collate(items)[1:]), items[1:])


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_moves_to_a_device(device):
    items = mi.decollate_batch(mi.list_data_collate(images()).to(device))
    assert {item.device.type for item in items} == {device}
    assert_same([item.cpu() for item in items], images())


def test_nothing_that_holds_a_trace_is_shared():
    items = images()
    batch = mi.list_data_collate(items)
    first = mi.decollate_batch(batch)[0]
    first.applied_operations.pop()
    first.meta.clear()
    assert_same(mi.decollate_batch(batch), images())
    batch.applied_operations[0].pop()
    batch.zero_()
    assert_same(items, images())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_large_items_of_any_layout(dtype):
    items = [torch.rand(130, 130, 130, 1).round().to(dtype).permute(3, 2, 1, 0) for _ in range(2)]
    batch = mi.list_data_collate(items)
    assert batch.is_contiguous() and batch.dtype == dtype and torch.equal(batch, torch.stack(items))


def test_mixed_dtypes_are_promoted():
    assert mi.list_data_collate([torch.ones(1, dtype=torch.uint8), np.array([0.5])]).tolist() == [[1], [0.5]]
    assert mi.list_data_collate([np.uint16([60000]), np.int16([-1])]).tolist() == [[60000], [-1]]
    assert mi.list_data_collate([1, 0.1]).tolist() == [1, 0.1]


@pytest.mark.parametrize(
    "values",
    [
        [2**63 + 1, 1],
        [2**53 + 1, 0.5],
        [np.uint64(2**63 + 1), np.int64(-1)],
        [np.uint64([2**63 + 1]), np.int64([1])],
        [torch.tensor([2**53 + 1]), torch.tensor([0.5])],
    ],
)
def test_integers_that_no_common_dtype_holds_are_not_rounded(values):
    items = [{"id": value} for value in values]
    assert_same(mi.decollate_batch(mi.list_data_collate(items)), items)


def test_the_input_list_is_not_handed_back():
    names = ["a", "b"]
    assert mi.decollate_batch(names) == names and mi.decollate_batch(names) is not names


def test_gradients_flow_unless_detached():
    leaf = torch.ones(1, 2, requires_grad=True)
    batch = mi.list_data_collate([MetaTensor(leaf)] * 2)
    assert not mi.decollate_batch(batch)[0].requires_grad
    mi.decollate_batch(batch, detach=False)[0].sum().backward()
    assert leaf.grad.tolist() == [[1, 1]]


def test_patches_count_as_items_and_tuples_as_fields():
    first, second = images()
    assert mi.list_data_collate([[{"image": first}] * 2, [{"image": second}]])["image"].shape[0] == 3
    batch, names = mi.list_data_collate([(first, "a"), (second, "b")])
    assert_same(mi.decollate_batch([batch, names]), [[first, "a"], [second, "b"]])


def test_a_trace_and_metadata_beside_their_image_stay_whole():
    items = [{"image_transforms": [{"a": torch.eye(n)}], "image_meta_dict": {"a": torch.eye(n)}} for n in (3, 4)]
    assert_same(mi.decollate_batch(mi.list_data_collate(items)), items)


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (
            [{"ct": scan(0)}, {"ct": scan(1)}],
            r"key 'ct'.*\(3, 15, 17, 13\) and \(3, 18, 20, 16\).*pad_list_data_collate",
        ),
        ([{"boxes": np.ones((2, 4))}, {"boxes": np.ones((3, 4))}], "key 'boxes'.*no_collation"),
        (
            [{"ct": torch.ones(1)}, {"ct": torch.ones(1, device="meta")}],
            r"key 'ct'.*devices \['cpu', 'meta'\].*ToDevice",
        ),
        ([torch.ones(4, 5, 6), torch.ones(5, 6, 7)], r"\(4, 5, 6\) and \(5, 6, 7\).*EnsureChannelFirst"),
        ([monai.transforms.Flip(0, lazy=True)(scan())], "lazy operations pending"),
        ([], "empty batch"),
        ({"ct": scan()}, "`batch` must be a list of items, got one dict. Wrap it"),
    ],
)
def test_what_cannot_be_collated(items, message):
    with pytest.raises(mi.MonaiInvError, match=message):
        mi.list_data_collate(items)


def test_values_with_no_batch_axis_are_repeated():
    batch = {"x": np.eye(2, 3), "n": np.array(7), "loss": torch.tensor(0.5), "name": "ct", "config": {"a": 1}}
    rest = {"n": 7, "loss": 0.5, "name": "ct", "config": {"a": 1}}
    assert_same(mi.decollate_batch(batch), [{"x": row, **rest} for row in np.eye(2, 3)])
    assert mi.decollate_batch({"loss": torch.tensor(0.5), "name": "ct"}) == {"loss": 0.5, "name": "ct"}


@pytest.mark.parametrize("arguments", [{}, {"fill_value": -1}, {"pad": False}])
def test_values_of_unequal_length_as_in_monai(arguments):
    batch = {"a": [1, 2, 3], "b": torch.arange(2)}
    assert mi.decollate_batch(batch, **arguments) == monai.data.decollate_batch(batch, **arguments)


def test_one_image_with_a_new_axis_is_a_batch_of_one():
    assert_same(mi.decollate_batch(images()[0][None]), images()[:1])


@pytest.mark.parametrize("join", [torch.stack, lambda items: torch.cat([mi.list_data_collate(items)] * 2)])
def test_a_batch_with_too_few_traces_is_an_error(join):
    with pytest.raises(mi.TraceError, match=r"key 'image'.*batch of \d items.*list_data_collate"):
        mi.decollate_batch({"image": join(images())})


def test_an_item_is_not_a_batch():
    with pytest.raises(mi.TraceError, match=r"\(3, 4, 5, 6\) is one item with 3 channels, it needs no decollating"):
        mi.decollate_batch(images()[0])


def test_decollated():
    batch = {"a": np.eye(2, 3), "b": ["x", "y"]}
    assert_same(mi.Decollated()(batch), mi.decollate_batch(batch))
    assert mi.Decollated(["b", "c"], allow_missing_keys=True)(batch) == [{"b": "x"}, {"b": "y"}]
    with pytest.raises(mi.MonaiInvError, match=r"\['c'\].*allow_missing_keys"):
        mi.Decollated(["b", "c"])(batch)


def test_a_ragged_value_is_a_list_to_every_consumer():
    findings = mi.list_data_collate([{"findings": ["cyst", "stone"]}, {"findings": []}])["findings"]
    assert not np.isscalar(findings) and not isinstance(findings, float) and not hasattr(findings, "ndim")
    assert "".join(json.JSONEncoder().iterencode(findings)) == '[["cyst", "stone"], []]'
    assert monai.data.decollate_batch(findings) == [["cyst", "stone"], []]


@pytest.mark.parametrize(
    ("select", "order"),
    [
        (lambda batch: batch[torch.tensor([2, 0, 1])], [2, 0, 1]),
        (lambda batch: batch[torch.tensor([True, False, True])], [0, 2]),
        (lambda batch: batch[[2, 0]], [2, 0]),
        (lambda batch: batch[np.array([1, 1]), :], [1, 1]),
        (lambda batch: batch[1:], [1, 2]),
        (lambda batch: batch.flipud(), [2, 1, 0]),
        (lambda batch: torch.flip(input=batch, dims=[0]), [2, 1, 0]),
        (lambda batch: batch.repeat_interleave(2, 0), [0, 0, 1, 1, 2, 2]),
        (lambda batch: torch.roll(batch, shifts=1, dims=0), [2, 0, 1]),
        (lambda batch: batch.index_select(0, torch.tensor([1, 0])), [1, 0]),
        (lambda batch: batch.flip(2).flip(dims=[2]), [0, 1, 2]),
    ],
)
def test_selected_and_reordered_items_keep_their_traces(select, order):
    items = [mi.Flip(axis)(scan()) for axis in range(3)]
    batch = mi.list_data_collate(items)
    assert_same(mi.decollate_batch(select(batch)), [items[index] for index in order])
    assert batch[torch.tensor(True)].shape[:2] == (1, 3) and batch.mean().flip([]).ndim == 0
    assert_same(batch[torch.tensor(order[0])], items[order[0]])
