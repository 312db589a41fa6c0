"""No random transform repeats its draws by accident, wherever it is held."""

import monai.data
import monai.transforms as mt
import pytest
import torch

import monai_inv as mi
from tests.images import ramp


class Draw(mi.Randomizable, mi.Transform):
    def __call__(self, _):
        return self.R.rand()


GLOBAL_DRAW = Draw().set_random_state(0)


class Holder(torch.utils.data.Dataset):
    def __init__(self):
        self.steps = {"train": Draw().set_random_state(0)}

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.steps["train"](index)


class UserOfGlobal(Holder):
    def __getitem__(self, index):
        return GLOBAL_DRAW(index)


def create_closure():
    draw = Draw().set_random_state(0)
    return lambda value: draw(value)


DATASETS = {
    "Lambda": lambda: mi.Dataset(range(4), mi.Compose([mt.Lambda(Draw(), track_meta=False)])),
    "closure": lambda: mi.Dataset(range(4), mi.Compose([create_closure()])),
    "built in each call": lambda: mi.Dataset(range(4), lambda value: Draw()(value)),
    "attribute": Holder,
    "global": UserOfGlobal,
}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("create_dataset", DATASETS.values(), ids=DATASETS)
def test_each_worker_and_epoch_draws_anew_and_follows_the_seed(create_dataset):
    def run_two_epochs():
        generator = torch.Generator().manual_seed(0)
        loader = mi.DataLoader(create_dataset(), 2, multiprocessing_context="fork", generator=generator)
        return [float(value) for _ in range(2) for value in loader]

    draws = run_two_epochs()
    assert len(set(draws)) == 8 and run_two_epochs() == draws


def test_the_seed_of_a_compose_reaches_into_a_lambda():
    pipeline = mi.Compose([mt.Lambda(Draw(), track_meta=False)])
    first, second, third = (float(pipeline.set_random_state(seed)(0)) for seed in (1, 2, 1))
    assert first == third != second


@pytest.mark.parametrize("wrap", [lambda step: step, mt.Compose, mt.RandLambda], ids=["alone", "nested", "RandLambda"])
def test_threading_draws_anew_in_each_call_and_follows_the_seed(wrap):
    pipeline = mi.Compose([wrap(mt.RandShiftIntensity(0.4, prob=1))])

    def draw_offsets():
        pipeline.set_random_state(0)
        return [float(pipeline(ramp(), threading=True)[0, 0, 0, 0]) for _ in range(5)]

    assert len(set(draw_offsets())) == 5 and draw_offsets() == draw_offsets()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("loader", [mi.DataLoader, monai.data.DataLoader])
@pytest.mark.parametrize("is_closure", [False, True])
def test_nested_transforms_that_were_seeded_alike_stay_alike(is_closure, loader):
    first, second = (Draw().set_random_state(7) for _ in range(2))
    steps = [mt.Lambdad("a", first, track_meta=False), mt.Lambdad("b", second, track_meta=False)]
    pipeline = mi.Compose([lambda item: {"a": first(0), "b": second(0)}] if is_closure else steps)
    batches = loader(mi.Dataset([{"a": 0, "b": 0}] * 4, pipeline), num_workers=2, multiprocessing_context="fork")
    pairs = [(float(batch["a"]), float(batch["b"])) for _ in range(2) for batch in batches]
    assert len({a for a, b in pairs if a == b}) == 8
