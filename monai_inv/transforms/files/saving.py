"""`SaveImage`. NIfTI goes through `monai_inv.io`; other formats go to MONAI's writers."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import monai.transforms
import numpy as np
import torch
from monai.data import FolderLayoutBase, ITKWriter, MetaTensor, NibabelWriter, PILWriter
from monai.data.image_writer import logger
from monai.data.utils import orientation_ras_lps

from monai_inv.convert import convert_data_type
from monai_inv.errors import GeometryError, MonaiInvError
from monai_inv.io.header import HEADER_KEY, same_grid
from monai_inv.io.metadata import loaded_shape, meta_array
from monai_inv.io.monai_writers import WriterOptions, write_with_monai
from monai_inv.io.paths import NIFTI_SUFFIXES, has_suffix, naming
from monai_inv.io.provenance import NAME_CLASH, create_stamp, require_replaceable_nifti
from monai_inv.io.writing import encode_nifti, write_encoded
from monai_inv.tensors import unwrap, wrap
from monai_inv.trace.trace import is_batch
from monai_inv.transforms.arguments import require_dictionary
from monai_inv.transforms.spacing import SpatialResample

_NIFTI_OPTIONS = {
    *("output_dtype", "scale", "squeeze_end_dims", "channel_dim", "verbose"),
    *("resample", "mode", "padding_mode", "dtype"),
}


class SaveImage(monai.transforms.SaveImage):
    """Save an image, atomically. The arguments are MONAI's, but for the default of `output_dtype`.

    A NIfTI result on its source's grid gets that source's header geometry. Replacing the input, a file that it did
    not write, or the result for another input of the same name, is an error.

    Args:
        output_dtype: "auto" stores whole numbers as integers and other data as float32; None keeps the dtype.
            A cast that would change a label is an error.
        overwrite: replace any existing file, except the input and a result that this object wrote for another input.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike = "./",
        output_postfix: str = "trans",
        output_ext: str = ".nii.gz",
        output_dtype: Any = "auto",
        resample: bool = False,
        mode: str = "nearest",
        padding_mode: str = "border",
        scale: int | None = None,
        dtype: Any = np.float64,
        squeeze_end_dims: bool = True,
        data_root_dir: str | os.PathLike = "",
        separate_folder: bool = True,
        print_log: bool = True,
        output_format: str = "",
        writer: Any = None,
        channel_dim: int | None = 0,
        output_name_formatter: Callable[[dict, Any], dict] | None = None,
        folder_layout: FolderLayoutBase | None = None,
        savepath_in_metadict: bool = False,
        *,
        overwrite: bool = False,
    ) -> None:
        super().__init__(**_arguments(locals(), "overwrite"))
        self.overwrite = overwrite
        self.init_kwargs["output_dtype"] = output_dtype  # MONAI puts uint8 here for PNG, whatever the values
        self._source_of_output: dict[str, str] = {}

    def __call__(self, img: Any, meta_data: dict | None = None, filename: str | os.PathLike | None = None) -> Any:
        voxels = unwrap(img, "img").detach()
        if isinstance(meta_data, (str, os.PathLike)):
            raise MonaiInvError(f"`meta_data` must be a dictionary, got {meta_data!r:.60}. Pass a name as `filename=`.")
        meta = img.meta if isinstance(img, MetaTensor) else {} if meta_data is None else meta_data
        # By their trace, slices that were stacked into a volume look like a batch too.
        if getattr(img, "is_batch", False) or (voxels.ndim > 4 and is_batch(img)):
            raise MonaiInvError(
                f"expected one image, got a batch of {len(img)}. Take img[0], or split it with decollate_batch."
            )
        path = self._output_path(meta) if filename is None else f"{filename}{self.output_ext}"
        source = meta.get("filename_or_obj") if filename is None else None  # an explicit name is the caller's to reuse
        is_nifti = (
            has_suffix(path, NIFTI_SUFFIXES)
            and NibabelWriter in self.writers
            and set(self.writers) <= {NibabelWriter, ITKWriter}
        )
        with naming(path, "write"):
            self._check_options(is_nifti)
            if source is not None:
                source = os.path.realpath(str(source))
                self._claim(path, source)
            affine = meta_array(meta, "affine", np.eye(4))
            voxels = self._channel_first(voxels, affine, meta)
            if self.meta_kwargs["resample"] and PILWriter not in self.writers:  # PILWriter resizes by itself
                voxels, affine = self._on_original_grid(voxels, affine, meta)
            affine = self._in_ras(affine, meta)
            if not is_nifti:
                array = convert_data_type(voxels, np.ndarray)[0]
                write_with_monai(Path(path), array, affine, meta, self.writers, self._writer_options(), self.overwrite)
            else:
                dtype, squeeze = self.init_kwargs["output_dtype"], self.data_kwargs["squeeze_end_dims"]
                parts = encode_nifti(
                    voxels, affine, meta.get(HEADER_KEY), dtype, squeeze, partial(create_stamp, source)
                )
                check = partial(require_replaceable_nifti, path, source, only_own=True)
                write_encoded(path, parts, None if self.overwrite else check)
        if self.write_kwargs["verbose"]:
            logger.info(f"writing: {path}")
        self._data_index += 1
        if self.savepath_in_metadict:
            meta["saved_to"] = path
        return img

    def _output_path(self, meta: dict) -> str:
        fields = self.fname_formatter(meta, self)
        if isinstance(fields.get("subject"), str):  # MONAI's layout strips only a lower-case ".gz"
            fields = {**fields, "subject": re.sub(r"(?i)\.gz$", ".gz", fields["subject"])}
        with naming(str(fields.get("subject")), "make the output folder for"):
            return os.fspath(self.folder_layout.filename(**fields))

    def _check_options(self, is_nifti: bool) -> None:
        if self.init_kwargs["scale"] is not None and set(self.writers) <= {NibabelWriter, ITKWriter}:
            raise MonaiInvError("`scale` is for picture formats such as PNG. Use ScaleIntensityRange before saving.")
        options = {*self.init_kwargs, *self.data_kwargs, *self.meta_kwargs, *self.write_kwargs}
        if is_nifti and (unknown := sorted(options - _NIFTI_OPTIONS)):
            raise MonaiInvError(f"{unknown} are not options for NIfTI. Remove them from `set_options`.")

    def _claim(self, path: str, source: str) -> None:
        output = os.path.realpath(path)
        if output == source:
            raise MonaiInvError("that would replace the input. Set `output_postfix` or another `output_dir`.")
        if self._source_of_output.setdefault(output, source) != source and os.path.exists(output):
            raise MonaiInvError(NAME_CLASH)
        self._source_of_output[output] = source

    def _channel_first(self, voxels: torch.Tensor, affine: np.ndarray, meta: dict) -> torch.Tensor:
        channel_dim, shape = self.data_kwargs["channel_dim"], tuple(voxels.shape)
        loaded = loaded_shape(meta)
        if channel_dim == 0 and loaded:
            # The default must also suit an image that was loaded without `ensure_channel_first`.
            is_channel_first_slice = shape[0] == 1 or len(affine) <= len(shape)
            if shape == loaded or (len(shape) <= len(loaded) and not is_channel_first_slice):
                channel_dim = None
            elif shape[: len(loaded)] == loaded != shape[1 : 1 + len(loaded)] and _was_channel_last(meta):
                channel_dim = -1
        if channel_dim is None:
            return voxels[None]
        if not isinstance(channel_dim, int) or not -len(shape) <= channel_dim < len(shape):
            raise GeometryError(f"`channel_dim` must be None or an axis of the shape {shape}, got {channel_dim!r}.")
        return voxels.movedim(channel_dim, 0)

    def _on_original_grid(self, voxels: torch.Tensor, affine: np.ndarray, meta: dict) -> tuple[torch.Tensor, Any]:
        shape = loaded_shape(meta)
        if not shape and "original_affine" not in meta:  # never loaded, so this is its original grid
            return voxels, affine
        shape = shape or tuple(voxels.shape[1:4])
        target = meta_array(meta, "original_affine", np.eye(len(affine)))
        if same_grid(voxels.shape[1:4], affine, shape, target):
            return voxels, affine
        if voxels.ndim - 1 != len(shape):
            raise GeometryError(f"cannot resample {tuple(voxels.shape[1:])} to {shape}. Pass resample=False.")
        resample = SpatialResample(self.meta_kwargs["mode"], self.meta_kwargs["padding_mode"])
        return unwrap(resample(wrap(voxels, affine, {}), target, shape)), target

    def _in_ras(self, affine: np.ndarray, meta: dict) -> np.ndarray:
        is_lps = meta.get("space") == "LPS" or self.init_kwargs.get("affine_lps_to_ras") is False
        return orientation_ras_lps(affine) if is_lps else affine

    def _writer_options(self) -> WriterOptions:
        """The user's, less those that `__call__` has acted on."""
        return WriterOptions(
            {name: value for name, value in self.init_kwargs.items() if name != "affine_lps_to_ras"},
            self.data_kwargs,
            {**self.meta_kwargs, "resample": self.meta_kwargs["resample"] and PILWriter in self.writers},
            {**self.write_kwargs, "verbose": False},
        )


class SaveImaged(monai.transforms.SaveImaged):
    """Dictionary form of `SaveImage`. Two keys that would be saved under one name are an error."""

    def __init__(
        self,
        keys: Any,
        meta_keys: Any = None,
        meta_key_postfix: str = "meta_dict",
        output_dir: str | os.PathLike = "./",
        output_postfix: str = "trans",
        output_ext: str = ".nii.gz",
        resample: bool = False,
        mode: str = "nearest",
        padding_mode: str = "border",
        scale: int | None = None,
        dtype: Any = np.float64,
        output_dtype: Any = "auto",
        allow_missing_keys: bool = False,
        squeeze_end_dims: bool = True,
        data_root_dir: str = "",
        separate_folder: bool = True,
        print_log: bool = True,
        output_format: str = "",
        writer: Any = None,
        output_name_formatter: Callable[[dict, Any], dict] | None = None,
        folder_layout: FolderLayoutBase | None = None,
        savepath_in_metadict: bool = False,
        *,
        overwrite: bool = False,
    ) -> None:
        self.saver: SaveImage
        options = _arguments(locals(), "keys", "meta_keys", "meta_key_postfix", "allow_missing_keys")
        super().__init__(keys, meta_keys, meta_key_postfix, allow_missing_keys=allow_missing_keys)
        self.saver = SaveImage(**options)

    def __call__(self, data: Mapping) -> dict:
        require_dictionary(data, self.keys, "Use SaveImage.")
        key_of_path: dict[str, Any] = {}
        for key, meta_key, postfix in self.key_iterator(data, self.meta_keys, self.meta_key_postfix):
            meta = getattr(data[key], "meta", None) or data.get(meta_key or f"{key}_{postfix}") or {}
            if len(self.keys) > 1 and "filename_or_obj" in meta:  # without one, each gets its own number
                path = self.saver._output_path(meta)
                if (first := key_of_path.setdefault(path, key)) != key:
                    raise MonaiInvError(
                        f"cannot write {path}: it is the name for both {first!r} and {key!r}. "
                        "Give each key a SaveImaged with its own `output_postfix`."
                    )
        return super().__call__(data)


def _arguments(local_names: dict[str, Any], *without: str) -> dict[str, Any]:
    return {name: value for name, value in local_names.items() if name not in ("self", "__class__", *without)}


def _was_channel_last(meta: dict) -> bool:
    """Whether the file had its channels last, and no transform has moved the image since."""
    unmoved = np.array_equal(meta_array(meta, "affine", np.eye(4)), meta_array(meta, "original_affine", np.eye(4)))
    return unmoved and bool(meta_array(meta, "original_channel_dim", 0) == -1)
