"""`check`: an audit of a pipeline, by measuring where each of its steps sends the voxels."""

from monai_inv.audit.checking import check
from monai_inv.audit.report import Report

__all__ = ["Report", "check"]
