"""Scans in and out of files. Voxels are channel-first, and affines map voxel indices to RAS millimetres."""

from monai_inv.io.atomic import atomic_write
from monai_inv.io.reading import Scan, read_nifti
from monai_inv.io.writing import write_nifti

__all__ = ["Scan", "atomic_write", "read_nifti", "write_nifti"]
