"""`PersistentDataset` serves no wrong item, and opens the files of earlier releases where their scans are gone."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import monai_inv as mi
from tests import stored_caches
from tests.batches import scan, write_scan
from tests.test_files_formats import write_series

STORED_DIRECTORY = Path(__file__).parents[1] / "data" / "caches"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_dataset(path, *transforms):
    return mi.PersistentDataset([{"image": path}], [mi.LoadImaged("image"), *transforms], "cache")


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda pipeline: setattr(pipeline, "transforms", (mi.ScaleIntensityRange(0, 4),)),
        lambda pipeline: setattr(pipeline.transforms[0], "a_max", 4),
        lambda pipeline: setattr(pipeline, "transforms", (*pipeline.transforms, mi.Lambda(lambda x: x / 2))),
    ],
    ids=["replaced", "attribute", "appended"],
)
def test_a_pipeline_that_is_changed_in_place(change, is_cached):
    items, pipeline = [torch.ones(1, 2, 2)], mi.Compose([mi.ScaleIntensityRange(0, 2)])
    dataset = mi.PersistentDataset(items, pipeline, "cache")
    if is_cached:
        assert dataset[0].max() == 0.5
    change(pipeline)
    assert dataset[0].max() == 0.25
    assert mi.PersistentDataset(items, [mi.ScaleIntensityRange(0, 2)], "cache")[0].max() == 0.5


def test_state_that_the_calls_leave_behind_is_no_change():
    calls = []
    dataset = mi.PersistentDataset(
        [1, 2], mi.Lambda(lambda value: calls.append(value) or value, track_meta=False), "cache"
    )
    assert [int(dataset[index]) for index in (0, 1, 0, 1)] == [1, 2, 1, 2] and len(calls) == 2


@pytest.mark.filterwarnings("ignore")
def test_a_replaced_series():
    for positions in ([0, 2, 4], [0, 2, 4, 6]):
        shutil.rmtree("series", ignore_errors=True)
        Path("series").mkdir()
        write_series(Path("series"), positions)
        assert create_dataset("series")[0]["image"].shape[-1] == len(positions)


def test_a_rewritten_file_in_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for shape in ((4, 5, 6), (6, 5, 7)):
        write_scan(tmp_path / "ct.nii", scan(0, shape))
        assert create_dataset("~/ct.nii")[0]["image"].shape[:3] == shape


def test_a_flipped_bit_in_the_voxels_is_detected():
    voxels = torch.arange(5000.0).view(1, 50, 100)
    dataset = mi.PersistentDataset([voxels], mi.Identity(), "cache")
    dataset[0]
    (path,) = Path("cache").iterdir()
    content = bytearray(path.read_bytes())
    content[content.index(voxels.numpy().tobytes()) + 9000] ^= 1
    path.write_bytes(content)
    with pytest.warns(UserWarning, match="unreadable"):
        assert torch.equal(dataset[0], voxels)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_files_open_without_their_scans_for_their_own_pipeline_only(version, monkeypatch):
    """Format 1 was written by release 0.3.0, on Python 3.12 with torch 2.11 and NumPy 2.3."""
    monkeypatch.setattr(mi, "__version__", "99.0.0")
    shutil.copytree(STORED_DIRECTORY / version, "cache")
    image = mi.PersistentDataset(stored_caches.ITEMS, stored_caches.create_pipeline(), "cache")[0]["image"]
    np.testing.assert_allclose(image[0] * 100, np.arange(105).reshape(5, 7, 3)[::2, ::2], atol=1e-4)
    assert mi.invert(image).shape == (1, 5, 7, 3) and "nifti_header" in image.meta
    with pytest.raises(FileNotFoundError, match=r"(?s)ct\.nii.*migrate_files"):
        mi.PersistentDataset(stored_caches.ITEMS, stored_caches.create_pipeline(pixdim=3), "cache")[0]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_files_can_be_declared_to_be_a_pipelines(version):
    shutil.copytree(STORED_DIRECTORY / version, "cache")
    (path,) = Path("cache").iterdir()
    dataset = mi.PersistentDataset(stored_caches.ITEMS, stored_caches.create_pipeline(pixdim=[2, 2, 2]), "cache")
    assert dataset.migrate_files(path.stem.rpartition("-")[2]) == 1
    assert dataset[0]["image"].shape == (1, 3, 4, 3)


def test_an_upgrade_recomputes_where_the_scan_exists(monkeypatch):
    write_scan(Path("ct.nii"), scan())
    create_dataset("ct.nii")[0]
    monkeypatch.setattr(mi, "__version__", "99.0.0")
    create_dataset("ct.nii")[0]
    assert len(list(Path("cache").iterdir())) == 2


class CallCounter(mi.Transform):
    call_count = 0

    def __call__(self, data):
        self.call_count += 1
        return data


def test_datasets_threads_and_copies_that_share_a_transform_with_state_keep_their_files():
    pipeline = mi.Compose([CallCounter()])
    datasets = [mi.PersistentDataset(items, pipeline, "cache") for items in ([1, 2], [3, 4])]
    for _ in range(2):
        with ThreadPoolExecutor(2) as pool:
            assert [value for each in datasets for value in pool.map(each.__getitem__, (0, 1))] == [1, 2, 3, 4]
    assert pickle.loads(pickle.dumps(datasets[0]))[0] == 1
    assert len(list(Path("cache").iterdir())) == 4
