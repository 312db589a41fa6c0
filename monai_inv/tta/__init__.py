"""Test-time augmentation: views, and statistics that stream over the predictions on them."""

from monai_inv.tta.drop_in import TestTimeAugmentation
from monai_inv.tta.engine import TTA
from monai_inv.tta.result import TTAResult
from monai_inv.tta.views import mirror_views, rotation_views

__all__ = ["TTA", "TTAResult", "TestTimeAugmentation", "mirror_views", "rotation_views"]
