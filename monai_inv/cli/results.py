"""An output folder that knows what made each of its files, so that a rerun redoes just what has changed."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import click
from filelock import FileLock, Timeout

from monai_inv.errors import MonaiInvError
from monai_inv.io import atomic_write
from monai_inv.io.paths import files_of, naming

STATE_FOLDER = ".monai-inv"


class Case(NamedTuple):
    """`make()` gives the content of each of `outputs`, which are relative paths. The first input names the case."""

    name: str
    inputs: Sequence[Path]
    outputs: Sequence[str]
    make: Callable[[], Sequence[bytes | memoryview]]


@dataclass
class _Receipt:
    source: str
    settings: str
    inputs: list[str]
    outputs: dict[str, str]


class Results:
    """The `folder` for the results of `cases`. `settings` stands for all that they depend on but their inputs."""

    def __init__(self, folder: Path, cases: Sequence[Case], settings: str, overwrite: bool) -> None:
        self.folder, self.settings, self.overwrite = folder, settings, overwrite
        inputs = {path.resolve() for case in cases for path in case.inputs}
        owners: dict[str, Case] = {}
        for case in cases:
            for output in case.outputs:
                if (folder / output).resolve() in inputs:
                    raise MonaiInvError(f"{folder / output} is an input, and would be replaced. Choose another --out.")
                if (owner := owners.setdefault(output, case)) is not case:
                    raise MonaiInvError(f"{owner.name} and {case.name} would both write {folder / output}. Rename one.")
        with naming(folder, "write"):
            (folder / STATE_FOLDER).mkdir(parents=True, exist_ok=True)

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Wait for any other run that writes here: the files of one case must all come from one run."""
        lock = FileLock(self.folder / STATE_FOLDER / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            click.echo(f"Waiting for another run that writes to {self.folder}.", err=True)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def update(self, case: Case) -> bool:
        """Make the outputs of `case`, unless they are up to date. True if they were made."""
        stem = self.folder / STATE_FOLDER / hashlib.sha256(os.fsencode(case.name)).hexdigest()[:32]
        receipt_path, draft = stem.with_suffix(".json"), stem.with_suffix(".draft")
        old = _read_receipt(receipt_path)
        new = _Receipt(os.path.realpath(case.inputs[0]), self.settings, list(map(_digest, case.inputs)), {})
        present = {name: _digest(self.folder / name) for name in {*case.outputs, *old.outputs} if self._has(name)}
        if not self.overwrite:
            self._require_replaceable(present, old, new)
            if (old.settings, old.inputs, set(present)) == (new.settings, new.inputs, set(case.outputs)):
                return False
        shutil.rmtree(draft, ignore_errors=True)  # left by a kill
        try:
            for name, content in zip(case.outputs, case.make(), strict=True):
                with naming(self.folder / name, "write"), atomic_write(draft / name) as file:
                    file.write(content)
                new.outputs[name] = _digest(draft / name)
            with naming(receipt_path, "write"), atomic_write(draft / receipt_path.name) as file:
                file.write(json.dumps(vars(new)).encode())
            for name in case.outputs:  # this too can find the disk full, so it precedes any removal
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            # In this order, wherever a kill comes, each file that is there belongs to the receipt that is there.
            for name, digest in present.items():
                if name in case.outputs or digest == old.outputs[name]:
                    (self.folder / name).unlink()
            (draft / receipt_path.name).replace(receipt_path)
            for name in case.outputs:
                (draft / name).replace(self.folder / name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return True

    def _has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def _require_replaceable(self, present: dict[str, str], old: _Receipt, new: _Receipt) -> None:
        for name, digest in sorted(present.items()):
            if name not in old.outputs:
                problem = "was not written by this command"
            elif digest != old.outputs[name]:
                problem = "has been changed since it was written"
            elif old.source != new.source and old.inputs[0] != new.inputs[0]:
                problem = f"is the result for another input, {old.source}"
            else:
                continue
            raise MonaiInvError(f"{self.folder / name} {problem}. Choose another --out, or pass --overwrite.")


def _read_receipt(path: Path) -> _Receipt:
    try:
        return _Receipt(**json.loads(path.read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):  # without a receipt, no file counts as ours
        return _Receipt("", "", [], {})


def _digest(path: Path) -> str:
    """By content: copies and restores change times, and can keep them."""
    digests = []
    with naming(path, "read"):
        for part in files_of(path):
            with part.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join(digests)).hexdigest()
