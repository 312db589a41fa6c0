"""CacheDataset and PersistentDataset."""

import datetime
import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import monai
import numpy as np
import pytest
import torch
from monai.data.utils import json_hashing

import monai_inv as mi
from tests.batches import assert_restored, assert_same, pipeline, scan, write_scan


def from_file(*more, **arguments):
    return mi.Compose([mi.LoadImaged("image", ensure_channel_first=True), *pipeline(*more, **arguments).transforms])


@pytest.fixture
def scans(tmp_path):
    return [{"image": write_scan(tmp_path / "ct.nii", scan())}]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def hit(dataset):
    """The first item, which can only come from the cache."""
    dataset._pre_transform = lambda _: pytest.fail("the item was computed again")
    return dataset[0]


@pytest.mark.parametrize("kind", ["memory", "disk"])
def test_many_epochs_with_a_random_tail(kind, scans, cache):
    pre = from_file(mi.RandLambdad("other", lambda value: value, allow_missing_keys=True), mi.Flipd("image", 0))
    dataset = (
        mi.CacheDataset(scans, pre, progress=False) if kind == "memory" else mi.PersistentDataset(scans, pre, cache)
    )
    for _ in range(4):
        item = dataset[0]
        assert item["image"].applied_operations == pre(scans[0])["image"].applied_operations
        assert_restored(pre.inverse(item)["image"], scan())
        item["image"].zero_()


@pytest.mark.parametrize("arguments", [{}, {"weights_only": False}, {"weights_only": False, "pickle_protocol": 5}])
def test_a_hit_equals_a_miss(scans, cache, arguments):
    miss = mi.PersistentDataset(scans, from_file(), cache, **arguments)[0]
    item = hit(mi.PersistentDataset(scans, from_file(), cache, **arguments))
    assert_same(item, miss)
    assert_same(item, from_file()(scans[0]))
    assert_restored(from_file().inverse(item)["image"], scan())


def test_monais_own_transforms_are_cached_as_plain_data(scans, cache):
    def theirs():
        T = monai.transforms
        return T.Compose([T.LoadImaged("image", ensure_channel_first=True), T.Spacingd("image", (1.5,) * 3)])

    used = theirs()
    miss = mi.PersistentDataset(scans, used, cache)[0]
    assert_same(hit(mi.PersistentDataset(scans, used, cache)), miss)
    (file,) = cache.iterdir()
    assert torch.serialization.get_unsafe_globals_in_checkpoint(file) == []
    item = hit(mi.PersistentDataset(scans, theirs(), cache))
    assert_same(item, miss)
    assert_restored(theirs().inverse(item)["image"], scan())


def test_values_of_every_common_kind_survive(cache):
    item = {
        "text": ["a", None, ("b", 1), b"\xff", Path("a/b"), {1, 2}, ("dict", [], [])],
        "numpy": [np.float32(1), np.array(2), np.array(["a"]), np.zeros((0, 2)), np.arange(999, dtype=">i2")[::-1]],
        "torch": [torch.eye(3).T, torch.float16, torch.Size([1])],
        3: [slice(1, None), range(3), np.dtype("f4"), datetime.date(2020, 1, 2), monai.utils.GridSampleMode.NEAREST],
    }
    dataset = mi.PersistentDataset([item], mi.DeleteItemsd("absent"), cache)
    dataset[0]
    assert_same(hit(dataset), item)


def test_a_crop_does_not_store_the_volume_that_it_views(cache):
    mi.PersistentDataset([{"image": scan(0, (64, 64, 64))}], mi.Lambdad("image", lambda x: x[:, :2, :2]), cache)[0]
    assert next(cache.iterdir()).stat().st_size < 20_000


def add(number):
    return mi.Lambdad("image", lambda x: x + number)


@pytest.mark.parametrize("hash_transform", [None, json_hashing])
def test_a_changed_pipeline_is_computed_anew(scans, cache, hash_transform):
    pipelines = [
        from_file(),
        from_file(pixdim=2),
        from_file(add(1)),
        from_file(add(2)),
        from_file(mi.Lambdad("image", lambda x: x * 2)),
        from_file(mi.Lambdad("image", lambda x: x * 3)),
        from_file(mi.Spacingd("image", (1, 1, 1))),
        mi.Compose(from_file(mi.Spacingd("image", (1, 1, 1))).transforms, lazy=True),
    ]
    for pre in pipelines:
        item = mi.PersistentDataset(scans, pre, cache, hash_transform=hash_transform)[0]
        assert torch.equal(item["image"], pre(scans[0])["image"])
    assert len(list(cache.iterdir())) == len(pipelines)


def test_assigning_another_pipeline(scans, cache):
    dataset = mi.PersistentDataset(scans, from_file(), cache)
    dataset[0]
    dataset.transform = from_file(pixdim=2)
    assert_same(dataset[0], from_file(pixdim=2)(scans[0]))


def test_a_used_pipeline_and_another_random_tail_share_the_cache(scans, cache):
    used = from_file()
    mi.PersistentDataset(scans, used, cache)[0]
    tail = mi.RandShiftIntensityd("image", (5, 5), prob=1)
    item = hit(mi.PersistentDataset(scans, [*used.transforms, tail], cache))
    assert torch.equal(item["image"], used(scans[0])["image"] + 5)


def test_a_random_choice_is_not_cached(cache):
    choice = mi.OneOf([add(1), add(2)]).set_random_state(0)
    dataset = mi.PersistentDataset([{"image": torch.zeros(1, 2, 2)}], choice, cache)
    assert {float(dataset[0]["image"].max()) for _ in range(40)} == {1, 2}


def test_a_rewritten_source_is_read_again_and_a_missing_one_is_not_needed(scans, cache):
    dataset = mi.PersistentDataset(scans, from_file(), cache)
    dataset[0]
    write_scan(scans[0]["image"], scan(1))
    assert_restored(mi.invert(dataset[0]["image"]), scan(1))
    os.remove(scans[0]["image"])
    assert_restored(mi.invert(hit(dataset)["image"]), scan(1))


def shared_dataset(cache):
    select = mi.Lambdad("image", lambda x: x * len({"a", "b", "c"} & {"b", "c", "d"}))
    return mi.PersistentDataset([{"image": scan(), "tags": {"a", "b", "c"}}], pipeline(select), cache)


def test_another_process_finds_the_cache(cache):
    code = f"from tests.test_caches import shared_dataset; shared_dataset({str(cache)!r})[0]"
    environment = {**os.environ, "PYTHONHASHSEED": "1"}
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1], env=environment)
    assert_restored(mi.invert(hit(shared_dataset(cache))["image"]) / 2, scan())


@pytest.mark.parametrize("keep", [0, 0.01, 0.5])
def test_a_truncated_file_is_replaced(scans, cache, keep):
    dataset = mi.PersistentDataset(scans, from_file(), cache)
    miss = dataset[0]
    (file,) = cache.iterdir()
    os.truncate(file, int(keep * file.stat().st_size))
    with pytest.warns(UserWarning, match="unreadable"):
        assert_same(dataset[0], miss)
    assert_same(hit(dataset), miss)


def test_a_failed_write_leaves_no_file(scans, cache, monkeypatch):
    def fill_the_disk(content, file, **_):
        file.write(b"half")
        assert not list(cache.glob("*.pt"))
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        mi.PersistentDataset(scans, from_file(), cache)[0]
    assert not list(cache.iterdir())


def test_set_data_deletes_only_its_own_files(scans, cache):
    dataset = mi.PersistentDataset(scans, from_file(), cache)
    dataset[0]
    (cache / "model.pt").touch()
    dataset.set_data([])
    assert len(dataset) == 0 and [path.name for path in cache.iterdir()] == ["model.pt"]


def test_without_track_meta_hit_and_miss_are_plain(scans, cache):
    dataset = mi.PersistentDataset(scans, from_file(), cache, track_meta=False)
    assert type(dataset[0]["image"]) is type(hit(dataset)["image"]) is torch.Tensor


def test_what_was_cached_with_tracking_off_is_not_served_with_it_on(cache):
    dataset = mi.PersistentDataset([{"image": scan()}], mi.Flipd("image", 0), cache)
    monai.data.set_track_meta(False)
    try:
        assert type(dataset[0]["image"]) is torch.Tensor
    finally:
        monai.data.set_track_meta(True)
    assert_restored(mi.invert(dataset[0]["image"]), scan())
    assert_restored(mi.invert(hit(dataset)["image"]), scan())


def test_a_file_that_does_not_say_whether_tracking_was_on_is_a_hit(scans, cache):
    dataset = mi.PersistentDataset(scans, from_file(), cache)
    miss = dataset[0]
    (file,) = cache.iterdir()
    torch.save(torch.load(file, weights_only=True)[:2], file)
    assert_same(hit(dataset), miss)


def test_a_structured_dtype_is_refused_rather_than_stored_without_its_fields(cache):
    with pytest.raises(mi.MonaiInvError, match=r"key 'layout'.*weights_only=False"):
        mi.PersistentDataset([{"image": scan(), "layout": np.dtype([("a", "f4")])}], pipeline(), cache)[0]


def test_swapped_arguments(scans, cache):
    with pytest.raises(
        mi.MonaiInvError, match=r"`cache_dir` must be a folder's path or None, got a Compose. The order"
    ):
        mi.PersistentDataset(scans, cache, pipeline())


def test_without_a_folder_nothing_is_cached(scans):
    assert_same(mi.PersistentDataset(scans, from_file(), None)[0], from_file()(scans[0]))


def test_an_arbitrary_object_needs_weights_only_off(cache):
    items = [{"image": scan(), "dose": Fraction(1, 3)}]
    with pytest.raises(mi.MonaiInvError, match=r"key 'dose'.*Fraction.*weights_only=False"):
        mi.PersistentDataset(items, pipeline(), cache)[0]
    dataset = mi.PersistentDataset(items, pipeline(), cache, weights_only=False)
    dataset[0]
    assert hit(dataset)["dose"] == Fraction(1, 3)


def test_an_unreadable_argument_needs_hash_transform(scans, cache):
    numbers = (n for n in range(9))
    pre = from_file(mi.Lambdad("image", lambda x: x + next(numbers)))
    with pytest.raises(mi.MonaiInvError, match=r"Lambdad.*generator.*hash_transform"):
        mi.PersistentDataset(scans, pre, cache)
    miss = mi.PersistentDataset(scans, pre, cache, hash_transform=lambda _: b"1")[0]
    assert_same(hit(mi.PersistentDataset(scans, pre, cache, hash_transform=lambda _: b"1")), miss)


@pytest.mark.parametrize("arguments", [{"pickle_protocol": 5}, {"pickle_module": "dill"}, {"cache_dir": __file__}])
def test_bad_arguments(arguments, cache):
    with pytest.raises(mi.MonaiInvError, match=next(iter(arguments))):
        mi.PersistentDataset([], pipeline(), **{"cache_dir": cache, **arguments})
