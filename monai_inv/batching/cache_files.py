"""One file of `PersistentDataset`: its content, its checksums, and the source files that it was computed from."""

import hashlib
import mmap
import os
import struct
import zipfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from isal import isal_zlib
from torch.utils.serialization import config as serialization_config

from monai_inv.batching.plain import from_plain, to_plain
from monai_inv.convert import leaves_of
from monai_inv.io.atomic import atomic_write
from monai_inv.io.paths import files_of

Stamps = dict[str, tuple[int, int]]


class CacheEntry(NamedTuple):
    """`item` was computed from files with `stamps`. `is_tracked` is MONAI's `get_track_meta()` at that time."""

    stamps: Stamps
    item: Any
    is_tracked: bool = True


def write_entry(path: Path, entry: CacheEntry, allow_objects: bool, pickle_protocol: int) -> None:
    content = to_plain(list(entry), allow_objects)
    with atomic_write(path) as file, serialization_config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
        torch.save(content, file, pickle_protocol=pickle_protocol)


def read_entry(path: Path, weights_only: bool) -> CacheEntry:
    with open(path, "rb") as file:
        _verify_checksums(file)
        file.seek(0)
        return CacheEntry(*from_plain(torch.load(file, weights_only=weights_only)))


def _verify_checksums(file: BinaryIO) -> None:
    """torch's format is a ZIP archive with a CRC for each record, which `torch.load` does not check."""
    with zipfile.ZipFile(file) as archive, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for record in archive.infolist():
            # In place and with isal, since `ZipFile.testzip` takes longer than the load.
            start = record.header_offset + 30 + sum(struct.unpack_from("<HH", content, record.header_offset + 26))
            with memoryview(content)[start : start + record.compress_size] as data:
                if isal_zlib.crc32(data) != record.CRC:
                    raise zipfile.BadZipFile(f"the checksum of {record.filename} does not match")


def compute_source_stamps(item: Any) -> Stamps:
    """For each path in `item` that exists: a file's size and modification time, or a digest of those of its parts."""
    stamps = {}
    for name in (os.fspath(leaf) for leaf in leaves_of(item) if isinstance(leaf, (str, Path))):
        path = os.path.expanduser(name)
        if not os.path.exists(path) or not (parts := files_of(Path(path))):
            continue
        stats = [(part.name, stat.st_size, stat.st_mtime_ns) for part, stat in zip(parts, map(os.stat, parts))]
        digest = int.from_bytes(hashlib.sha256(repr(stats).encode()).digest()[:7])
        stamps[name] = stats[0][1:] if parts == [Path(path)] else (len(parts), digest)
    return stamps


def lacks_source(item: Any, stored_stamps: Stamps) -> bool:
    """Whether a path of `item` is gone. Format 1 has no stamps for directories and for paths that start with `~`."""
    names = {os.fspath(leaf) for leaf in leaves_of(item) if isinstance(leaf, (str, Path))}
    present = compute_source_stamps(item).keys()
    return bool(stored_stamps.keys() - present) or (bool(names) and not present)
