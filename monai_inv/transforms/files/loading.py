"""`LoadImage`. NIfTI and MGZ go through `monai_inv.io`; other formats go to MONAI's readers."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import monai.transforms
import numpy as np
import torch
from monai.data import ImageReader, MetaTensor, NibabelReader
from monai.utils import ensure_tuple

from monai_inv.convert import convert_data_type
from monai_inv.errors import MonaiInvError
from monai_inv.io.casting import cast_exactly
from monai_inv.io.metadata import read_with_meta
from monai_inv.io.monai_readers import ExactNrrdReader, require_slices_in_place, why_unreadable
from monai_inv.io.paths import MGH_SUFFIXES, NIFTI_SUFFIXES, has_suffix, naming
from monai_inv.io.reading import MAX_BYTES
from monai_inv.tensors import unwrap


class LoadImage(monai.transforms.LoadImage):
    """Load a file, or stack several as channels. The arguments are MONAI's.

    NIfTI and MGZ files load in millimetres, and their header's geometry goes in `meta["nifti_header"]`. A damaged
    file is an error, and so is a `dtype` that would change a label.

    Args:
        max_bytes: refuse a NIfTI or MGZ file whose voxels would take more memory than this.
    """

    def __init__(
        self,
        reader: Any = None,
        image_only: bool = True,
        dtype: Any = np.float32,
        ensure_channel_first: bool = False,
        simple_keys: bool = False,
        prune_meta_pattern: str | None = None,
        prune_meta_sep: str = ".",
        expanduser: bool = True,
        *args: Any,
        max_bytes: int = MAX_BYTES,
        **kwargs: Any,
    ) -> None:
        pruning = (simple_keys, prune_meta_pattern, prune_meta_sep)
        super().__init__(reader, image_only, dtype, ensure_channel_first, *pruning, expanduser, *args, **kwargs)
        self.max_bytes = max_bytes
        self.readers: list[ImageReader]
        if self.auto_select:
            self.readers = [ExactNrrdReader.in_place_of(each) for each in self.readers]

    def __call__(self, filename: Any, reader: ImageReader | None = None) -> Any:
        if isinstance(filename, Mapping):
            raise MonaiInvError("expected a path or a list of paths, got a dictionary. Use LoadImaged with keys.")
        names = ensure_tuple(filename)
        if not names or (self.expanduser and not all(isinstance(name, (str, os.PathLike)) for name in names)):
            raise MonaiInvError(f"expected a path or a list of paths, got {filename!r:.60}. Is it loaded already?")
        if self.expanduser:
            names = tuple(str(Path(name).expanduser()) for name in names)
        options = self._nibabel_reader(names, reader)
        if options is None:
            image, meta = self._load_with_monai(names, reader)
        else:
            voxels, meta = read_with_meta([os.fspath(name) for name in names], options, self.dtype, self.max_bytes)
            image = MetaTensor.ensure_torch_and_prune_meta(
                unwrap(voxels), meta, self.simple_keys, pattern=self.pattern, sep=self.sep
            )
            if self.ensure_channel_first:
                image = monai.transforms.EnsureChannelFirst()(image, meta_dict=meta)
        return image if self.image_only else (image, getattr(image, "meta", meta))

    def _nibabel_reader(self, names: tuple, reader: ImageReader | None) -> NibabelReader | None:
        """The reader whose place we take, or None where the format or the user asks for another."""
        suffixes = NIFTI_SUFFIXES + MGH_SUFFIXES
        if not all(isinstance(name, (str, os.PathLike)) and has_suffix(name, suffixes) for name in names):
            return None
        reader = reader or next(
            candidate
            for candidate in reversed(self.readers)
            if type(candidate) is NibabelReader or not self.auto_select or candidate.verify_suffix(names)
        )
        return reader if type(reader) is NibabelReader and not reader.to_gpu else None

    def _load_with_monai(self, names: tuple, reader: ImageReader | None) -> tuple[torch.Tensor, dict]:
        uncast = copy.copy(self)
        uncast.dtype, uncast.image_only = None, False
        paths = [Path(name) for name in names if isinstance(name, (str, os.PathLike))]
        try:
            image, meta = monai.transforms.LoadImage.__call__(uncast, names, reader)
        except Exception as error:  # each reader's library has its own types
            for path in paths:
                with naming(path, "read"):
                    path.stat()  # a missing file is the cause, whatever the reader made of it
            raise MonaiInvError(f"cannot read {', '.join(map(str, names))}: {why_unreadable(paths, error)}") from error
        with naming(str(names[0]), "read"):
            has_only_default_readers = reader is None and self.auto_select and type(self.readers[-1]) is NibabelReader
            if has_only_default_readers and paths:
                require_slices_in_place(paths[0], meta)
            voxels = unwrap(cast_exactly(convert_data_type(image, np.ndarray)[0], self.dtype)).to(image.device)
        if isinstance(image, MetaTensor):
            return MetaTensor(voxels).copy_meta_from(image, copy_attr=False), meta
        return voxels, meta


class LoadImaged(monai.transforms.LoadImaged):
    """Dictionary form of `LoadImage`."""

    def __init__(
        self,
        keys: Any,
        reader: Any = None,
        dtype: Any = np.float32,
        meta_keys: Any = None,
        meta_key_postfix: str = "meta_dict",
        overwriting: bool = False,
        image_only: bool = True,
        ensure_channel_first: bool = False,
        simple_keys: bool = False,
        prune_meta_pattern: str | None = None,
        prune_meta_sep: str = ".",
        allow_missing_keys: bool = False,
        expanduser: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            keys, None, dtype, meta_keys, meta_key_postfix, overwriting, allow_missing_keys=allow_missing_keys
        )
        pruning = (simple_keys, prune_meta_pattern, prune_meta_sep)
        self._loader = LoadImage(reader, image_only, dtype, ensure_channel_first, *pruning, expanduser, *args, **kwargs)

    def __call__(self, data: Mapping, reader: ImageReader | None = None) -> dict:
        if isinstance(data, (str, os.PathLike)):
            raise MonaiInvError(f"expected a dictionary with the keys {self.keys}, got the path {data}. Use LoadImage.")
        return super().__call__(data, reader)
