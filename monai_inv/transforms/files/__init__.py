"""The transforms that load and save files."""

from monai_inv.transforms.files.loading import LoadImage, LoadImaged
from monai_inv.transforms.files.saving import SaveImage, SaveImaged

__all__ = ["LoadImage", "LoadImaged", "SaveImage", "SaveImaged"]
