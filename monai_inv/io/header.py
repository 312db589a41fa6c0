"""The geometry of a NIfTI header: as JSON text, as an affine in millimetres, and carried to another grid."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from nibabel import Nifti1Header, Nifti2Header
from nibabel.spatialimages import HeaderDataError

from monai_inv.errors import GeometryError, MonaiInvError
from monai_inv.geometry import matrices

HEADER_KEY = "nifti_header"
HEADER_CLASSES = {1: Nifti1Header, 2: Nifti2Header}
_QFORM_FIELDS = ("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z")
_SFORM_FIELDS = ("srow_x", "srow_y", "srow_z")
GEOMETRY_FIELDS = ("dim", "pixdim", "xyzt_units", "toffset", "qform_code", "sform_code", *_QFORM_FIELDS, *_SFORM_FIELDS)

_MAX_HEADER_CHARACTERS = 4096
_SPATIAL_UNIT_BITS, _TIME_UNIT_BITS = 0b000111, 0b111000
_METRES, _MILLIMETRES, _MICRONS = 1, 2, 3
_SCANNER_SPACE = 1
_SAME_GRID_VOXELS = 1e-3  # above float32 rounding of an affine, far below any deliberate shift
_SHEAR_COSINE = 1e-5


def encode_header(header: Nifti1Header) -> str:
    """The geometry fields of `header`, exactly as stored, as a JSON object."""
    # JSON has no NaN. It can only be in a field that `header_affine` does not use.
    fields = {name: np.nan_to_num(header[name], posinf=0, neginf=0).tolist() for name in GEOMETRY_FIELDS}
    if not np.isfinite([header[name] for name in _QFORM_FIELDS]).all():
        fields["qform_code"] = 0
    return json.dumps({"nifti_version": 2 if isinstance(header, Nifti2Header) else 1, **fields}, separators=(",", ":"))


def decode_header(text: Any) -> Nifti1Header:
    """A fresh header with the geometry that `encode_header` wrote. `text` is untrusted."""
    try:
        if not isinstance(text, str) or len(text) > _MAX_HEADER_CHARACTERS:
            raise ValueError(f"expected a str of at most {_MAX_HEADER_CHARACTERS} characters, got {text!r:.40}")
        fields = json.loads(text)
        if not isinstance(fields, dict) or set(fields) != {"nifti_version", *GEOMETRY_FIELDS}:
            raise ValueError(f"expected a JSON object with nifti_version, {', '.join(GEOMETRY_FIELDS)}")
        if fields["nifti_version"] not in tuple(HEADER_CLASSES):
            raise ValueError(f"nifti_version must be 1 or 2, got {fields['nifti_version']!r:.40}")
        header = HEADER_CLASSES[fields["nifti_version"]]()
        for name in GEOMETRY_FIELDS:
            value, slot = np.array(fields[name]), header[name]
            kinds, limits = ("if", np.finfo(slot.dtype)) if slot.dtype.kind == "f" else ("i", np.iinfo(slot.dtype))
            if not (
                value.shape == slot.shape
                and value.dtype.kind in kinds
                and ((limits.min <= value) & (value <= limits.max)).all()
            ):
                raise ValueError(f"{name} must be {slot.size} finite {slot.dtype.name}, got {fields[name]!r:.80}")
            header[name] = value
        header_affine(header)
    except (ValueError, RecursionError) as error:
        raise MonaiInvError(
            f"`{HEADER_KEY}` is malformed: {str(error).rstrip('.')}. Pass it on as it was loaded, or leave it out."
        ) from error
    return header


def header_shape(header: Nifti1Header) -> tuple[int, ...]:
    """The shape of the file's array: up to three spatial axes, then any others."""
    rank, *sizes = header["dim"].tolist()
    if not 1 <= rank <= 7 or min(sizes[:rank]) < 1:
        raise GeometryError(f"`dim` must give 1 to 7 axes of positive size, got {[rank, *sizes]}. Repair the header.")
    return tuple(sizes[:rank])


def header_affine(header: Nifti1Header) -> np.ndarray:
    """Voxel indices to RAS millimetres, chosen as nibabel does: the sform, else the qform, else pixdim alone."""
    ndim = min(len(header_shape(header)), 3)
    try:
        with np.errstate(all="ignore"):
            affine = _in_millimetres(_repaired(header).get_best_affine(), header)
    except (ValueError, HeaderDataError) as error:
        raise GeometryError(f"the qform is not a rotation ({error}). Repair the header.") from error
    check_affine(affine, ndim)
    return affine


def check_affine(affine: np.ndarray, ndim: int) -> None:
    """Refuse an affine that does not give each voxel of `ndim` axes its own place."""
    if not np.isfinite(affine).all():
        raise GeometryError(f"the affine must be finite, got {affine.tolist()}. Repair it at its source.")
    if np.linalg.matrix_rank(affine[:-1, :ndim], tol=1e-7 * np.abs(affine[:-1, :ndim]).max()) < ndim:
        raise GeometryError(f"the affine {affine.tolist()} is singular on {ndim} axes. Repair it at its source.")


def same_grid(shape: Sequence[int], affine: np.ndarray, other_shape: Sequence[int], other_affine: np.ndarray) -> bool:
    """Whether two grids have the same voxels in the same places. Trailing axes of size 1 do not count."""
    if pad_shape(shape) != pad_shape(other_shape):
        return False
    # MONAI's SqueezeDim leaves a slice a 3x3 affine: compare what both affines say.
    rows = min(len(affine), len(other_affine)) - 1
    ndim = min(len(shape), len(other_shape), rows)
    columns = [*range(ndim), -1]
    reach = np.abs(affine[:rows, columns] - other_affine[:rows, columns]) @ [*shape[:ndim], 1]
    return bool(reach.max() <= _SAME_GRID_VOXELS * np.linalg.norm(affine[:-1, :ndim], axis=0).min())


def pad_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """`shape` with at least NIfTI's three spatial axes."""
    return (*shape, *(1,) * (3 - len(shape)))


def header_for_grid(shape: Sequence[int], affine: np.ndarray, source: Nifti1Header | None = None) -> Nifti1Header:
    """A header in millimetres for a file of `shape` on a new grid, in the spaces that `source` names."""
    header = Nifti2Header() if max(shape) > np.iinfo(np.int16).max else Nifti1Header()
    header.set_data_shape(shape)
    header["xyzt_units"] = _MILLIMETRES
    sform = qform = as_4x4(affine, min(len(shape), 3))
    sform_code = qform_code = _SCANNER_SPACE
    if source is not None:
        repaired = _repaired(source)
        sform_code = int(repaired["sform_code"] or repaired["qform_code"] or _SCANNER_SPACE)
        qform_code = int(repaired["qform_code"] or sform_code)
        if repaired["sform_code"] and repaired["qform_code"]:
            qform = _carry_qform(repaired, sform)
        header["pixdim"][4:], header["toffset"] = source["pixdim"][4:], source["toffset"]
        header["xyzt_units"] |= source["xyzt_units"] & _TIME_UNIT_BITS
    header.set_sform(sform, sform_code)
    header["pixdim"][1:4] = np.linalg.norm(sform[:3, :3], axis=0)
    if not _is_sheared(sform):  # a quaternion cannot hold a shear
        header.set_qform(*((sform, sform_code) if _is_sheared(qform) else (qform, qform_code)))
    return header


def _carry_qform(source: Nifti1Header, sform: np.ndarray) -> np.ndarray:
    """The new grid in the space of the source's qform, which need not be that of its sform."""
    source_sform = as_4x4(header_affine(source), min(len(header_shape(source)), 3))
    try:
        source_qform = _in_millimetres(source.get_qform(), source)
    except ValueError:  # not a rotation, so no tool has used it
        return sform
    return source_qform @ np.linalg.solve(source_sform, sform)


def _repaired(header: Nifti1Header) -> Nifti1Header:
    """The geometry of `header` after the repairs that nibabel makes on loading, such as a pixdim of 0 read as 1."""
    repaired = type(header)()
    for name in GEOMETRY_FIELDS:
        repaired[name] = header[name]
    repaired.check_fix()
    return repaired


def _in_millimetres(affine: np.ndarray, header: Nifti1Header) -> np.ndarray:
    scale = {_METRES: 1e3, _MICRONS: 1e-3}.get(int(header["xyzt_units"]) & _SPATIAL_UNIT_BITS, 1.0)
    return affine * np.array([[scale], [scale], [scale], [1.0]])


def as_4x4(affine: np.ndarray, ndim: int) -> np.ndarray:
    """An invertible 4x4 affine that agrees with `affine` on its first `ndim` axes."""
    full = matrices.resized(affine, 4).copy()
    if np.linalg.matrix_rank(full[:3, :3]) < 3:
        rank = min(ndim, np.linalg.matrix_rank(full[:3, :ndim]))
        full[:3, rank:3] = np.linalg.svd(full[:3, :rank])[0][:, rank:]
    return full


def _is_sheared(affine: np.ndarray) -> bool:
    directions = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    return not np.allclose(directions.T @ directions, np.eye(3), rtol=0, atol=_SHEAR_COSINE)
