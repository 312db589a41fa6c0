"""Grids, and the steps between them. Plain NumPy in float64; nothing here touches a voxel."""

from monai_inv.geometry.grid import Grid
from monai_inv.geometry.step import Step

__all__ = ["Grid", "Step"]
