"""Through real loaders and worker processes."""

import multiprocessing
from functools import partial

import monai
import pytest
import torch

import monai_inv as mi
from tests.batches import assert_restored, assert_same, pipeline, scan, write_scan

RAGGED = [{"name": "a", "note": None, "tags": ["x", "y"], "size": (1, 2), "site": 3}, {"name": "b", "tags": ["z"]}]
PRE = pipeline(mi.ResizeWithPadOrCropd("image", (24, 24, 24)), mi.EnsureTyped("image"))
PRE = mi.Compose([mi.LoadImaged("image", ensure_channel_first=True), *PRE.transforms])


@pytest.fixture
def scans(tmp_path):
    return [{"image": write_scan(tmp_path / f"{index}.nii", scan(index))} for index in range(2)]


@pytest.fixture(autouse=True)
def restore_torch_generator():
    with torch.random.fork_rng():
        yield


def assert_inverts(batch):
    for decollate in (mi.decollate_batch, monai.data.decollate_batch):
        for index, image in enumerate(decollate(batch["image"])):
            assert image.meta["filename_or_obj"].endswith(f"{index}.nii")
            assert_restored(PRE.inverse({"image": image})["image"], scan(index))
    assert_restored(mi.invert(batch["image"][1]), scan(1))


def collate_three_ways(items):
    """One worker serves the collate functions of all three loaders, since starting it is slow."""
    images = [{"image": item["image"]} for item in items]
    # torch's goes first, to show in a spawned worker that importing the package is enough: MONAI's registers itself.
    return torch.utils.data.default_collate(images), monai.data.list_data_collate(images), mi.list_data_collate(items)


@pytest.mark.parametrize("start_method", multiprocessing.get_all_start_methods())
def test_batches_cross_from_a_worker(scans, start_method, tmp_path):
    PRE(scans[0])  # the kernels' threads are running when the worker forks
    dataset = mi.PersistentDataset([item | extra for item, extra in zip(scans, RAGGED)], PRE, tmp_path / "cache")
    dataset[0]  # the worker meets one hit and one miss
    batches = next(
        iter(
            mi.DataLoader(dataset, 1, batch_size=2, collate_fn=collate_three_ways, multiprocessing_context=start_method)
        )
    )
    for batch in batches:
        assert_inverts(batch)
    del batches[-1]["image"]
    assert_same(mi.decollate_batch(batches[-1]), RAGGED)
    assert len(list((tmp_path / "cache").iterdir())) == 2


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("loader", [mi.DataLoader, monai.data.DataLoader, torch.utils.data.DataLoader])
def test_every_loader(scans, loader, num_workers):
    assert_inverts(next(iter(loader(mi.Dataset(scans, PRE), batch_size=2, num_workers=num_workers))))


def test_a_large_batch_crosses_from_a_worker():
    items = [mi.Flip(index)(scan(index, (64, 64, 64))) for index in range(2)]
    assert_same(mi.decollate_batch(next(iter(mi.DataLoader(items, 1, batch_size=2)))), items)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_pinned_memory_goes_to_cuda(scans):
    dataset = mi.Dataset([item | extra for item, extra in zip(scans, RAGGED)], PRE)
    batch = next(iter(mi.DataLoader(dataset, batch_size=2, pin_memory=True)))
    assert batch["image"].is_pinned()
    assert_inverts({"image": batch.pop("image").to("cuda", non_blocking=True)})
    assert_same(mi.decollate_batch(batch), RAGGED)


class Draw(mi.Randomizable, mi.Transform):
    def __call__(self, _):
        return self.R.rand()


def draws(**arguments):
    return [float(value) for value in mi.DataLoader(mi.Dataset(range(4), Draw()), **arguments)]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_draws_follow_the_seed_and_do_not_repeat(num_workers):
    torch.manual_seed(0)
    first = draws(num_workers=num_workers) + draws(num_workers=num_workers)
    torch.manual_seed(0)
    assert draws(num_workers=num_workers) == first[:4]
    assert len(set(first)) == 8


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: torch.utils.data.Subset(dataset, range(4))])
def test_the_transforms_of_a_dataset_that_is_random_itself_are_seeded(wrap, num_workers):
    def two_epochs():
        dataset = monai.data.SmartCacheDataset(list(range(8)), Draw(), 0.5, cache_num=4, progress=False)
        torch.manual_seed(0)
        loader = mi.DataLoader(wrap(dataset), num_workers)
        return [float(value) for _ in range(2) for value in loader]

    first = two_epochs()
    assert len(set(first)) == 8 and two_epochs() == first


@pytest.mark.parametrize("num_workers", [0, 2])
def test_zipped_datasets_draw_alike_and_concatenated_ones_do_not(num_workers):
    def datasets():
        return [mi.Dataset(range(4), Draw()) for _ in range(2)]

    pairs = list(mi.DataLoader(monai.data.ZipDataset(datasets()), num_workers))
    assert len({float(first) for first, second in pairs if first == second}) == 4
    assert len(set(map(float, mi.DataLoader(torch.utils.data.ConcatDataset(datasets()), num_workers)))) == 8


def test_a_loader_does_not_rewind_torchs_generator():
    torch.manual_seed(0)
    before = torch.rand(3)
    mi.DataLoader([1])
    assert not set(before.tolist()) & set(torch.rand(3).tolist())


def test_its_own_generator_decides_the_draws():
    assert draws(generator=torch.Generator().manual_seed(1)) == draws(generator=torch.Generator().manual_seed(1))


def mark_worker(folder, worker_id):
    (folder / str(worker_id)).touch()


def test_workers_are_seeded_also_with_a_worker_init_fn(tmp_path):
    assert len(set(draws(num_workers=2, worker_init_fn=partial(mark_worker, tmp_path)))) == 4
    assert {path.name for path in tmp_path.iterdir()} == {"0", "1"}


def test_without_a_batch_size_only_lists_are_collated():
    single, several = mi.DataLoader([{"image": scan()}, [{"image": scan()}] * 2], batch_size=None)
    assert_same(single, {"image": scan()})
    assert several["image"].shape == (2, *scan().shape)
