"""Whether an image has an affine. Its value cannot tell: a file's may be the identity, and a padded array's is not."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_inv.errors import MonaiInvError
from monai_inv.geometry import Grid
from monai_inv.trace.fields import Fields
from monai_inv.trace.storage import is_affine_from_file
from monai_inv.trace.trace import Trace


def has_affine(grid: Grid, meta: Mapping[str, Any], entries: Sequence[Mapping] = ()) -> bool:
    """Whether the image on `grid` was read with an affine, or had been given one when its trace began."""
    if is_affine_from_file(meta):
        return True
    try:
        grid = Trace.read(list(map(Fields, entries)), grid, meta).source
    except MonaiInvError:  # the affine was assigned after the last entry
        return grid.is_placed
    return not np.allclose(grid.affine, np.eye(len(grid.affine)), rtol=0, atol=1e-9)  # MONAI's entries leave rounding
