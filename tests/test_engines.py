"""MONAI's inferers and engines, with our loader and postprocessing."""

import pytest
import torch
from monai.engines import SupervisedEvaluator
from monai.inferers import SlidingWindowInferer, sliding_window_inference

import monai_inv as mi
from tests.batches import assert_restored, pipeline, scan
from tests.images import DEVICES

TAGS = [["a", "b", "c"], ["d"]]


def identity_network(device):
    network = torch.nn.Conv3d(3, 3, 1, bias=False, dtype=torch.float32)
    torch.nn.init.dirac_(network.weight)
    return network.to(device)


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(allow_tf32=False):
        yield


def loader(pre):
    items = [{"image": scan(index), "tags": TAGS[index]} for index in range(2)]
    return mi.DataLoader(mi.Dataset(items, pre), batch_size=2, collate_fn=mi.pad_list_data_collate)


@pytest.mark.parametrize("device", DEVICES)
def test_sliding_window_inference(device):
    images = next(iter(loader(pipeline())))["image"].to(device)
    with torch.no_grad():
        scores = sliding_window_inference(images, (8, 8, 8), 4, identity_network(device))
    for restored in (mi.invert(scores, like=images), map(mi.invert, mi.decollate_batch(scores))):
        first, second = restored
        assert_restored(first, scan(0))
        assert_restored(second, scan(1))


@pytest.mark.parametrize("device", DEVICES)
def test_supervised_evaluator(device):
    pre = pipeline(mi.EnsureTyped("image"))
    evaluator = SupervisedEvaluator(
        device,
        loader(pre),
        identity_network(device),
        inferer=SlidingWindowInferer((8, 8, 8), 4),
        postprocessing=mi.Compose([mi.Invertd("pred", pre, orig_keys="image", nearest_interp=False)]),
    )
    evaluator.run()
    assert [item["tags"] for item in evaluator.state.batch] == TAGS
    first, second = evaluator.state.output
    assert_restored(first["pred"], scan(0))
    assert_restored(second["pred"], scan(1))
