"""A disk cache for the deterministic start of a pipeline."""

import glob
import os
import pickle
import re
import struct
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import monai.data
from monai.data import MetaTensor, get_track_meta
from monai.data.utils import json_hashing, pickle_hashing
from monai.transforms import RandomizableTrait, Transform
from monai.utils import TraceKeys

from monai_inv.batching.cache_files import (
    CacheEntry,
    Stamps,
    compute_source_stamps,
    lacks_source,
    read_entry,
    write_entry,
)
from monai_inv.batching.change_monitor import ChangeMonitor
from monai_inv.batching.fingerprint import (
    compute_fingerprint_with_versions,
    compute_portable_fingerprint,
    fingerprint,
)
from monai_inv.convert import leaves_of, map_items
from monai_inv.errors import MonaiInvError
from monai_inv.transforms import Compose
from monai_inv.transforms.foreign import runs_in_order
from monai_inv.transforms.meta_dicts import update_meta_dicts

# Cache format 2 has the content of format 1, and adds the portable hash to each file's name.
_CONTENT_FORMAT = 1
_CORRUPTION_ERRORS = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, struct.error, RuntimeError, EOFError, OSError),
    *(ValueError, KeyError, IndexError, TypeError),
)


class PersistentDataset(monai.data.PersistentDataset):
    """Runs the transforms before the first random one once for each item, and keeps the result on disk.

    A cache hit equals a miss, affine and trace included. A file is used again only for the same item, the same
    transforms with the same arguments, and source files that have not been rewritten. Where the source files are gone,
    a file that other versions of the packages wrote is used too.

    Args:
        data: the items, usually dictionaries of file names.
        transform: a `Compose`, or a list of transforms.
        cache_dir: where the files go; processes and pipelines may share it. None turns the cache off.
        hash_func: gives the bytes that identify an item.
        pickle_module: only "pickle".
        pickle_protocol: with `weights_only`, only 2.
        hash_transform: gives the bytes that identify the list of cached transforms, in place of our digest.
        reset_ops_id: blank the `id` in MONAI's trace entries, so that another process can invert them.
        track_meta: False turns MetaTensors into plain tensors, which have no affine and no trace.
        weights_only: store plain data only, so that loading a file cannot run code. False allows any object.
    """

    def __init__(
        self,
        data: Sequence,
        transform: Sequence[Callable] | Callable,
        cache_dir: Path | str | None,
        hash_func: Callable[..., bytes] = fingerprint,
        pickle_module: str = "pickle",
        pickle_protocol: int = 2,
        hash_transform: Callable[..., bytes] | None = None,
        reset_ops_id: bool = True,
        track_meta: bool = True,
        weights_only: bool = True,
    ) -> None:
        if not isinstance(cache_dir, (str, os.PathLike, type(None))):
            raise MonaiInvError(
                f"`cache_dir` must be a folder's path or None, got a {type(cache_dir).__name__}. The order is "
                "PersistentDataset(data, transform, cache_dir)."
            )
        if pickle_module != "pickle":
            raise MonaiInvError(f"`pickle_module` must be 'pickle', got {pickle_module!r}.")
        if weights_only and pickle_protocol != 2:
            raise MonaiInvError(f"with weights_only=True, `pickle_protocol` must be 2, got {pickle_protocol}.")
        self.data = data
        self.cache_dir = None if cache_dir is None else Path(cache_dir)
        self.hash_func = hash_func
        self.pickle_module = pickle_module
        self.pickle_protocol = pickle_protocol
        self.hash_transform = hash_transform
        self.reset_ops_id = reset_ops_id
        self.track_meta = track_meta
        self.weights_only = weights_only
        self.transform = transform
        if self.cache_dir is not None:
            if self.cache_dir.is_file():
                raise MonaiInvError(f"`cache_dir` must be a folder, but {self.cache_dir} is a file.")
            self.cache_dir.mkdir(parents=True, exist_ok=True)

    @property
    def transform(self) -> Any:
        return self._pipeline

    @transform.setter
    def transform(self, transform: Any) -> None:
        self._pipeline = transform if runs_in_order(transform) else Compose(transform)
        self.set_transform_hash(self.hash_transform)

    def set_transform_hash(self, hash_xform_func: Callable[..., bytes] | None = None) -> None:
        """Take the digest of the cached transforms anew.

        Args:
            hash_xform_func: replaces `hash_transform`.
        """
        self.hash_transform = hash_xform_func
        self._first_random = self._find_first_random()
        self.transform_hash = self._compute_hash(fingerprint)
        self._portable_hash = self._compute_hash(compute_portable_fingerprint)
        self._monitor: Any = ChangeMonitor(self._list_parts())
        self._earlier_hashes: list[str] | None = None

    def _find_first_random(self) -> int | None:
        return self.transform.get_index_of_first(
            lambda step: isinstance(step, RandomizableTrait) or not isinstance(step, Transform)
        )

    def _describe_pipeline(self, identify: Callable[[Any], Any]) -> list:
        pipeline = self.transform
        cached = list(pipeline.transforms[: self._find_first_random()]) if self.cache_dir else []
        # Ours stands in for MONAI's two hashes, which do not see every argument.
        custom = None if self.hash_transform in (json_hashing, pickle_hashing) else self.hash_transform
        options = [getattr(pipeline, name) for name in ("lazy", "overrides", "map_items", "unpack_items")]
        storage = _CONTENT_FORMAT, self.reset_ops_id, self.track_meta, self.weights_only
        return [type(pipeline), custom(cached) if custom else list(map(identify, cached)), options, storage]

    def _compute_hash(self, digest: Callable[[Any], bytes]) -> str:
        return digest(self._describe_pipeline(partial(_identify, digest))).decode()

    def _list_parts(self) -> list:
        """The cached transforms, or what `hash_transform` makes of them, and all else that the hash covers."""
        kind, steps, options, storage = self._describe_pipeline(lambda step: step)
        return [(kind.__qualname__, options, storage), *(steps if isinstance(steps, list) else [steps])]

    def __getstate__(self) -> dict:
        self._detect_pipeline_change()
        return vars(self) | {"_monitor": None}  # its tokens hold only for these very objects

    def _detect_pipeline_change(self) -> None:
        if self._monitor is None:
            self._monitor = ChangeMonitor(self._list_parts())
        elif self._monitor.has_changed(self._list_parts()):
            self.set_transform_hash(self.hash_transform)
        self._first_random = self._find_first_random()

    def migrate_files(self, earlier_hash: str) -> int:
        """Declare that the files named `*-<earlier_hash>.pt` are this pipeline's, and rename them. Returns their count.

        Args:
            earlier_hash: the last part of their names, which the error for a missing source file lists.
        """
        paths = list(self.cache_dir.glob(f"*-{glob.escape(earlier_hash)}.pt")) if self.cache_dir else []
        for path in paths:
            item_hash = re.sub(r"-[0-9a-f]{32}$", "", path.name.removesuffix(f"-{earlier_hash}.pt"))
            path.replace(path.with_name(f"{item_hash}-{self._portable_hash}-{self.transform_hash}.pt"))
        return len(paths)

    def set_data(self, data: Sequence) -> None:
        """Replace the items, and delete this pipeline's cache files. Other files in `cache_dir` stay."""
        self.data = data
        for path in self.cache_dir.glob(f"*-{self.transform_hash}.pt") if self.cache_dir else ():
            path.unlink(missing_ok=True)

    def _pre_transform(self, item_transformed: Any) -> Any:
        if self._first_random == 0:
            return item_transformed
        result = self.transform(item_transformed, end=self._first_random, threading=True)
        if not self.track_meta:
            return _without_meta(result)
        for leaf in leaves_of(result):
            if self.reset_ops_id and isinstance(leaf, MetaTensor):
                leaf.applied_operations = _without_ids(leaf.applied_operations)
        return result

    def _post_transform(self, item_transformed: Any) -> Any:
        if self._first_random is None:
            return item_transformed
        return self.transform(item_transformed, start=self._first_random)

    def _cachecheck(self, item_transformed: Any) -> Any:
        item = item_transformed
        self._detect_pipeline_change()
        if self.cache_dir is None or self._first_random == 0:
            return self._pre_transform(deepcopy(item))
        item_hash = (compute_portable_fingerprint if self.hash_func is fingerprint else self.hash_func)(item).decode()
        path = self.cache_dir / f"{item_hash}-{self._portable_hash}-{self.transform_hash}.pt"
        stamps = compute_source_stamps(item)
        if entry := self._read_valid_entry(path, stamps):
            return entry.item
        try:
            with self._monitor.track_call(self._list_parts()):
                result = self._pre_transform(deepcopy(item))
        except Exception as error:  # each reader has its own type for a missing file
            if entry := self._find_earlier_entry(self.cache_dir, item, item_hash, stamps, error):
                return entry.item
            raise
        write_entry(path, CacheEntry(stamps, result, get_track_meta()), not self.weights_only, self.pickle_protocol)
        return result

    def _read_valid_entry(self, path: Path, stamps: Stamps) -> CacheEntry | None:
        try:
            entry = read_entry(path, self.weights_only)
        except FileNotFoundError:
            return None
        except _CORRUPTION_ERRORS as error:
            warnings.warn(f"cache file {path} is unreadable ({type(error).__name__}); computing it anew.", stacklevel=2)
            return None
        # A source that is gone does not count as changed: a cache may travel without its scans.
        is_valid = stamps.items() <= entry.stamps.items() and (entry.is_tracked or not get_track_meta())
        return entry if is_valid else None

    def _find_earlier_entry(
        self, directory: Path, item: Any, item_hash: str, stamps: Stamps, error: Exception
    ) -> CacheEntry | None:
        """The entry that other versions of the packages wrote for an item whose source is gone."""
        if self._earlier_hashes is None:
            self._earlier_hashes = self._list_earlier_hashes(directory)
        for earlier_hash in self._earlier_hashes:
            for name in dict.fromkeys((item_hash, self.hash_func(item).decode())):
                entry = self._read_valid_entry(directory / f"{name}-{earlier_hash}.pt", stamps)
                if entry and lacks_source(item, entry.stamps):
                    _repair_meta_dicts(entry.item)
                    return entry
        if others := sorted(
            {path.stem.rpartition("-")[2] for path in directory.glob(f"{glob.escape(item_hash)}-*.pt")}
        ):
            error.add_note(
                f"The cache holds this item only for other pipelines, with the hashes {others}. If one of them is this "
                "pipeline, call dataset.migrate_files(that_hash)."
            )
        return None

    def _list_earlier_hashes(self, directory: Path) -> list[str]:
        """The ends of the names of this pipeline's files from other versions."""
        names = [path.stem for path in directory.glob("*.pt")]
        last_parts = {name.rpartition("-")[2] for name in names}
        current = {name[name.index(self._portable_hash) :] for name in names if f"-{self._portable_hash}-" in name}
        if all(re.search(r"(-[0-9a-f]{32}){2}$", name) for name in names):
            return sorted(current)
        # Format 1 has only the hash that includes the versions, so those are searched.
        candidates = (
            self._compute_hash(partial(compute_fingerprint_with_versions, versions=versions))
            for versions in _list_format_1_versions()
        )
        return [*sorted(current), *dict.fromkeys(each for each in candidates if each in last_parts)]


def _list_format_1_versions() -> Iterator[dict[str, str]]:
    numpy_versions = [f"{series}.{patch}" for series in ("1.26", *(f"2.{n}" for n in range(6))) for patch in range(7)]
    for release in ("0.3.0", "0.2.0", "0.1.0"):
        yield {"monai_inv": release}
    for numpy_version in numpy_versions:
        yield {"monai_inv": "0.3.0", "monai": "1.6.2", "numpy": numpy_version}


def _repair_meta_dicts(item: Any) -> None:
    """In format 1, `<key>_meta_dict` kept the affine with which its image was loaded."""
    for key, image in list(item.items()) if isinstance(item, dict) else ():
        if isinstance(image, MetaTensor) and "original_affine" in image.meta:
            update_meta_dicts(item, key, image.meta, image.affine.numpy(force=True))


def _identify(digest: Callable[[Any], bytes], step: Any) -> bytes:
    try:
        return digest(step)
    except MonaiInvError as error:
        raise MonaiInvError(
            f"cannot tell when the arguments of {type(step).__name__} change: {error} Identify the pipeline yourself, "
            "as in hash_transform=lambda transforms: b'version 1'."
        ) from error


def _without_meta(value: Any) -> Any:
    return value.as_tensor() if isinstance(value, MetaTensor) else map_items(_without_meta, value)


def _without_ids(value: Any) -> Any:
    """MONAI's `reset_ops_id` would also turn the tuples in our entries into lists."""
    value = map_items(_without_ids, value)
    return {**value, TraceKeys.ID: TraceKeys.NONE} if isinstance(value, dict) and TraceKeys.ID in value else value
