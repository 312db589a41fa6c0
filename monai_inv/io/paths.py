"""What a file's name says about its format, and errors that carry the name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from monai_inv.errors import MissingFileError, MonaiInvError

NIFTI_SUFFIXES = (".nii", ".nii.gz")
MGH_SUFFIXES = (".mgh", ".mgz")
GZIP_SUFFIXES = (".gz", ".mgz")
_DETACHED_HEADERS = (".mhd", ".nhdr", ".hdr")
FORMATS_HINT = 'For more formats, run this in a clone of monai_inv: pip install ".[formats]"'


def has_suffix(path: str | os.PathLike, suffixes: tuple[str, ...]) -> bool:
    """Whether `path` ends in one of `suffixes`, in any letter case."""
    return os.fspath(path).lower().endswith(suffixes)


@contextmanager
def naming(path: str | os.PathLike, verb: str) -> Iterator[None]:
    """Make what goes wrong in the block a `MonaiInvError` that starts with "cannot `verb` `path`"."""
    context = f"cannot {verb} {os.fspath(path)}"
    try:
        yield
    except MonaiInvError as error:
        error.within(context)
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"{context}: no such file or folder. Check the path.") from error
    except OSError as error:
        raise MonaiInvError(f"{context}: {error.strerror or error}. Check the path and its disk.") from error


def files_of(scan: Path) -> list[Path]:
    """Every file that holds a part of `scan`."""
    if scan.is_dir():
        return sorted(path for path in scan.iterdir() if path.is_file())
    if has_suffix(scan, _DETACHED_HEADERS):
        return sorted(path for path in scan.parent.iterdir() if path.name.startswith(f"{scan.stem}."))
    return [scan]
