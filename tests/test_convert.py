from collections import namedtuple

import monai.utils
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

import monai_inv as mi
from monai_inv import convert_data_type
from tests.batches import assert_same, scan
from tests.images import DEVICES

OUTPUTS = [np.ndarray, torch.Tensor, MetaTensor]
STACKABLE = {
    "numbers": ([4, 5, 6], [4, 5, 6]),
    "size": (torch.Size([4, 5]), [4, 5]),
    "range": (range(2), [0, 1]),
    "0-d": ([torch.tensor(4), torch.tensor(5)], [4, 5]),
    "length 1": ([torch.tensor([4]), torch.tensor([5])], [[4], [5]]),
    "length B": ([torch.tensor([4, 7]), torch.tensor([5, 8]), torch.tensor([6, 9])], [[4, 7], [5, 8], [6, 9]]),
    "meta tensors": ([MetaTensor([4]), MetaTensor([5])], [[4], [5]]),
    "arrays": ((np.array([4, 7]), np.array([5, 8])), [[4, 7], [5, 8]]),
    "nested": ([[torch.tensor([1, 2])] * 2, (np.array([3, 4]), [5, 6])], [[[1, 2]] * 2, [[3, 4], [5, 6]]]),
    "mixed": ([1, np.float32(2.5), torch.tensor(3), True], [1, 2.5, 3, 1]),
    "object array": (np.array([4, 5], dtype=object), [4, 5]),
    "unsigned": ([torch.tensor(4, dtype=torch.uint16), torch.tensor(-5)], [4, -5]),
    "bfloat16": ([torch.tensor(0.5, dtype=torch.bfloat16), torch.tensor(2.0)], [0.5, 2]),
    "empty": ([], []),
}


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("name", STACKABLE)
def test_a_sequence_stacks_alike_for_every_output_type(name, output):
    data, expected = STACKABLE[name]
    result, original_type, device = convert_data_type(data, output, wrap_sequence=True)
    assert (type(result), original_type, device) == (output, type(data), None)
    assert result.tolist() == expected
    assert np.asarray(result).dtype.kind in "if"


@pytest.mark.parametrize("device", DEVICES)
def test_stacks_across_devices(device):
    sizes = [torch.tensor([4, 7], device=device), torch.tensor([5, 8])]
    assert convert_data_type(sizes, np.ndarray, wrap_sequence=True)[0].tolist() == [[4, 7], [5, 8]]
    assert convert_data_type(sizes, torch.Tensor, wrap_sequence=True)[0].device.type == device
    assert convert_data_type(sizes[0], np.ndarray)[2] == sizes[0].device


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize(
    "data",
    [[torch.tensor(2**24 + 1), torch.tensor(0.5)], [2**24 + 1, torch.tensor(0.5)], [0.1, torch.tensor(1)], [0.1]],
)
def test_stacking_to_float64_loses_no_digits(data, output):
    result = convert_data_type(data, output, dtype=np.float64, wrap_sequence=True)[0]
    assert result.tolist() == [float(value) for value in data]


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([[1, 2], [3]], r"ragged.*\(2,\) and \(1,\)"),
        ([torch.zeros(2), torch.zeros(3)], "ragged"),
        ([1, torch.zeros(1)], "ragged"),
        ([1, "two"], "non-numeric str 'two'"),
        ([1, None], "non-numeric NoneType"),
        ([{"a": 1}], "non-numeric dict"),
        (np.array(["a"]), "non-numeric str"),
        ([2**70], "no numeric dtype"),
    ],
)
def test_what_cannot_stack_is_an_error(data, message, output):
    with pytest.raises(mi.MonaiInvError, match=message):
        convert_data_type(data, output, wrap_sequence=True)


def test_containers_keep_their_form_and_text_passes_through():
    Pair = namedtuple("Pair", "left right")
    data = {"name": "ct", "none": None, "tags": ["a", ("b", np.ones(2))], "pair": Pair(1, np.ones(1))}
    one = torch.ones(2, dtype=torch.float64)
    expected = {"name": "ct", "none": None, "tags": ["a", ("b", one)], "pair": Pair(torch.tensor(1), one[:1])}
    assert_same(convert_data_type(data, torch.Tensor)[0], expected)


def test_default_output_type_is_that_of_the_first_array():
    assert_same(convert_data_type([None, torch.ones(1), np.ones(1, "f4")])[0], [None, torch.ones(1), torch.ones(1)])


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("dtype", [None, np.int16, torch.float64])
@pytest.mark.parametrize("data", [np.arange(6.0).reshape(2, 3), torch.arange(3), scan(), 3, 2.5, [1.5, 2.0]])
def test_agrees_with_monai(data, dtype, output):
    ours = convert_data_type(data, output, dtype=dtype, wrap_sequence=True)
    assert_same(ours, monai.utils.convert_data_type(data, output, dtype=dtype, wrap_sequence=True))


@pytest.mark.parametrize("safe", [False, True])
def test_a_meta_tensor_keeps_its_own_copy_of_the_trace(safe):
    image = scan()
    image.applied_operations = [{"class": "Flip"}]
    result = convert_data_type(image, dtype=torch.float32, safe=safe)[0]
    assert_same(result, image)
    result.applied_operations.clear()
    result.meta.clear()
    assert image.applied_operations and image.meta


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "array", [np.arange(4)[::-1], np.arange(4).astype(">i2"), np.broadcast_to(np.int8(1), (2, 2)), np.uint16(7)]
)
def test_accepts_arrays_that_torch_cannot_share(array):
    assert convert_data_type(array, torch.Tensor)[0].tolist() == array.tolist()


def test_shares_memory_with_a_fortran_array():
    array = np.zeros((3, 4), order="F")
    assert np.shares_memory(convert_data_type(array, torch.Tensor)[0].numpy(), array)


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize(
    ("data", "dtype", "expected"),
    [
        (np.array([-5.0, 300.0]), np.uint8, [0, 255]),
        (torch.tensor([-5, 300]), torch.uint8, [0, 255]),
        (np.array([5, 200], np.uint8), np.int8, [5, 127]),
        (np.array([60000], np.uint16), np.int16, [32767]),
        (np.array([2**62 + 1]), np.int64, [2**62 + 1]),
        (np.array([1e30]), np.int64, [2**63 - 1024]),
        ([70000, -70000], np.float16, [65504, -65504]),
        (300, np.uint8, 255),
    ],
)
def test_safe_clips(data, dtype, expected, output):
    assert convert_data_type(data, output, dtype=dtype, wrap_sequence=True, safe=True)[0].tolist() == expected


def test_gradients_flow():
    leaf = torch.ones(2, requires_grad=True)
    convert_data_type([leaf, leaf], MetaTensor, dtype=torch.float16, wrap_sequence=True, safe=True)[0].sum().backward()
    assert leaf.grad.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"output_type": list}, "output_type"), ({"dtype": str}, "numeric dtype"), ({"dtype": torch.bfloat16}, "NumPy")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(mi.MonaiInvError, match=message):
        convert_data_type(np.ones(2), **arguments)


def test_a_dtype_in_the_place_of_the_device():
    with pytest.raises(mi.MonaiInvError, match=r"`device` must be a device.*torch.float32. Pass it as `dtype`"):
        convert_data_type([1], torch.Tensor, torch.float32)
