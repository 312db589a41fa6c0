"""Files that appear whole or not at all."""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike, before_replacing: Callable[[], None] | None = None) -> Iterator[BinaryIO]:
    """Open a binary file that takes the name `path` only when the block ends without an error.

    Missing folders are made. A killed process can leave a hidden `.partial` file, but never a short `path`.

    Args:
        path: the file to make or replace.
        before_replacing: may raise to keep a file that is already at `path`.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            os.link(partial, path)  # of several processes that want one new name, only one gets it here
        except OSError:
            if before_replacing is not None and path.exists():
                before_replacing()
            os.replace(partial, path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):  # a full disk's error names no file
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_draft(path: Path) -> Iterator[Path]:
    """As `atomic_write`, for a library that opens the file itself. What it writes beside the draft moves with it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        parts = sorted(Path(folder).iterdir(), key=lambda part: part == draft)  # a header must not precede its voxels
        for part in parts:
            with part.open("r+b") as file:
                os.fsync(file.fileno())
        for part in parts:
            part.replace(path.with_name(part.name))
