"""The scans that files and folders on a command line stand for, and the name of each."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from monai_inv.errors import MissingFileError, MonaiInvError
from monai_inv.io.paths import MGH_SUFFIXES, NIFTI_SUFFIXES, has_suffix

_VOLUME_SUFFIXES = (*NIFTI_SUFFIXES, *MGH_SUFFIXES, ".nrrd", ".mha", ".mhd", ".nhdr")


def find_scans(paths: Sequence[Path], root: Path | None, skipping: Sequence[Path | None] = ()) -> dict[str, Path]:
    """Each scan by its name: its path from `root`, or else from the folder that was given, without the extension.

    Folders in `skipping` are not searched, so that an output folder may lie inside an input folder.
    """
    skipped = {path.resolve() for path in skipping if path}
    scans: dict[str, Path] = {}
    by_folded_name: dict[str, Path] = {}  # on macOS and Windows, CT and ct are one file
    for given in paths:
        if not given.exists():
            raise MissingFileError(f"cannot read {given}: no such file or folder. Check the path.")
        found = list(_scans_in(given, skipped)) if given.is_dir() else [given]
        if not found:
            raise MonaiInvError(
                f"{given} holds no scan: no file in it ends in {', '.join(_VOLUME_SUFFIXES)} or .dcm. "
                "Name files of other formats one by one."
            )
        for path in found:
            name = _name(path, root or (Path(os.path.abspath(given)).parent if path == given else given))
            first = by_folded_name.setdefault(name.casefold(), path)
            if os.path.abspath(first) != os.path.abspath(path):
                raise MonaiInvError(
                    f"{first} and {path} would both be named {name!r}. Rename one, or pass --root "
                    f"{os.path.commonpath([first.absolute().parent, path.absolute().parent])} to keep folders in names."
                )
            if first is path:
                scans[name] = path
    return scans


def find_one_scan(path: Path, skipping: Sequence[Path] = ()) -> tuple[str, Path]:
    """The name and the path of the scan that `path` is or holds."""
    (name, scan), *others = find_scans([path], None, skipping).items()
    if others:
        raise MonaiInvError(f"this command takes one scan, but found {len(others) + 1}. Name one, such as {scan}.")
    return name, scan


def _scans_in(folder: Path, skipped: set[Path]) -> Iterator[Path]:
    skipped = skipped | {folder.resolve()}  # a link may lead back up
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    if any(has_suffix(path, (".dcm",)) for path in entries):
        yield folder
    for path in entries:
        if not path.is_dir():
            if has_suffix(path, _VOLUME_SUFFIXES):
                yield path
        elif path.resolve() not in skipped:
            yield from _scans_in(path, skipped)


def _name(scan: Path, root: Path) -> str:
    relative = Path(os.path.relpath(scan, root))
    if relative.parts[:1] in ((), ("..",)):
        raise MonaiInvError(f"{scan} is not inside {root}. Give --root a folder that holds every input.")
    return relative.as_posix() if scan.is_dir() else re.sub(r"(?i)\.[^./]+(\.gz)?$", "", relative.as_posix())
