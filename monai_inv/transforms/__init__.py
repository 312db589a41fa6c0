"""The transforms, with MONAI's names and signatures; a file for each family."""

from monai_inv.transforms.base import *  # noqa: F403
from monai_inv.transforms.compose import *  # noqa: F403
from monai_inv.transforms.cropping import *  # noqa: F403
from monai_inv.transforms.deforming import *  # noqa: F403
from monai_inv.transforms.files import *  # noqa: F403
from monai_inv.transforms.intensity import *  # noqa: F403
from monai_inv.transforms.inverting import *  # noqa: F403
from monai_inv.transforms.keyed import *  # noqa: F403
from monai_inv.transforms.orienting import *  # noqa: F403
from monai_inv.transforms.padding import *  # noqa: F403
from monai_inv.transforms.resizing import *  # noqa: F403
from monai_inv.transforms.rotating import *  # noqa: F403
from monai_inv.transforms.sampling import *  # noqa: F403
from monai_inv.transforms.spacing import *  # noqa: F403
from monai_inv.transforms.utility import *  # noqa: F403
