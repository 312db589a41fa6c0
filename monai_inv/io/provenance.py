"""Telling the files that `SaveImage` wrote, and may replace, from any others, such as a ground-truth mask."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

from isal import isal_zlib
from nibabel import Nifti1Header

from monai_inv.errors import MonaiInvError
from monai_inv.io.reading import open_decompressed, read_header

NAME_CLASH = (
    "it holds the result for another input. Keep inputs of one name apart with `data_root_dir` or another output "
    "folder, or delete the file if it is stale."
)
_FOREIGN_FILE = (
    "it exists, and SaveImage did not write it, or it has been changed since. Choose another `output_dir` or "
    "`output_postfix`, or pass overwrite=True."
)
# A NIfTI file's `descrip` is this prefix, a digest of the input's path, and a CRC of the rest of the file.
_STAMP_PREFIX, _NO_SOURCE = b"monai_inv source ", b"none"
# Other formats have no such field. Their digest goes in an extended attribute, and is remembered by this process.
_DIGEST_ATTRIBUTE = "user.monai_inv.sha256"
_written_digests: set[bytes] = set()


def create_stamp(source: str | os.PathLike | None, header: Nifti1Header, voxel_bytes: Any) -> bytes:
    return _STAMP_PREFIX + _digest_source(source) + b" " + _compute_checksum(header, voxel_bytes)


def _compute_checksum(header: Nifti1Header, voxel_bytes: Any) -> bytes:
    fields = b"".join(header[name].tobytes() for name in header.keys() if name != "descrip")  # noqa: SIM118
    return b"%08x" % isal_zlib.crc32(voxel_bytes, isal_zlib.crc32(fields))


def _digest_source(source: str | os.PathLike | None) -> bytes:
    if source is None:
        return _NO_SOURCE
    return hashlib.sha256(os.fsencode(os.path.realpath(source))).hexdigest()[:16].encode()


def require_replaceable_nifti(path: str | os.PathLike, source: str | os.PathLike | None, only_own: bool) -> None:
    """Refuse the result for another input than `source`; and, if `only_own`, any file but an unchanged result."""
    stored_source, is_own = _NO_SOURCE, os.path.getsize(path) == 0
    with contextlib.suppress(MonaiInvError), open_decompressed(path) as stream:  # a broken file is nobody's result
        header = read_header(stream)
        if (stamp := header["descrip"].item()).startswith(_STAMP_PREFIX):
            stored_source, _, checksum = stamp.removeprefix(_STAMP_PREFIX).partition(b" ")
            stream.read(max(int(header["vox_offset"]) - header.sizeof_hdr, 0))
            # Release 0.3.0 wrote no checksum.
            is_own = not (only_own and checksum) or _compute_checksum(header, stream.read()) == checksum
    if source is not None and stored_source not in (_NO_SOURCE, _digest_source(source)):
        raise MonaiInvError(NAME_CLASH)
    if only_own and not is_own:
        raise MonaiInvError(_FOREIGN_FILE)


def claim_files(temporary_directory: Path, directory: Path, overwrite: bool) -> None:
    """Mark the files that are about to move to `directory` as ours. Unless `overwrite`, refuse to replace others."""
    for part in temporary_directory.iterdir():
        digest = _digest_file(part)
        _written_digests.add(digest)
        with contextlib.suppress(AttributeError, OSError):  # not every system has extended attributes
            os.setxattr(part, _DIGEST_ATTRIBUTE, digest)
        existing = directory / part.name
        if not overwrite and existing.is_file() and existing.stat().st_size and not _is_own_file(existing):
            raise MonaiInvError(_FOREIGN_FILE)


def _is_own_file(path: Path) -> bool:
    digest = _digest_file(path)
    with contextlib.suppress(AttributeError, OSError):
        if os.getxattr(path, _DIGEST_ATTRIBUTE) == digest:
            return True
    return digest in _written_digests


def _digest_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
