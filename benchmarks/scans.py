"""The synthetic scans that the suites share."""

import numpy as np
import torch
import torch.nn.functional as F
from monai.data import MetaTensor

CT_AFFINE = np.array([[-0.8, 0, 0, 204.4], [0, -0.8, 0, 204.4], [0, 0, 3.0, -133.5], [0, 0, 0, 1]])


def ct(shape=(512, 512, 90)) -> MetaTensor:
    """A noisy elliptic body in air, in Hounsfield units: LPS, 0.8 x 0.8 x 3 mm."""
    x, y = np.meshgrid(np.linspace(-1, 1, shape[0]), np.linspace(-1, 1, shape[1]), indexing="ij")
    body = torch.from_numpy((x / 0.9) ** 2 + (y / 0.75) ** 2 < 1)[None, :, :, None]
    noise = 15 * torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    tissue = 60 + 80 * smooth(1, shape)
    return MetaTensor((torch.where(body, tissue, -1000.0) + noise).round(), affine=torch.from_numpy(CT_AFFINE))


def smooth(channels: int, shape, seed: int = 0, device=None) -> torch.Tensor:
    """Scores that vary over about 20 voxels, so that their argmax has organ-sized regions."""
    coarse = torch.randn(1, channels, *(n // 20 + 2 for n in shape), generator=torch.Generator().manual_seed(seed))
    return F.interpolate(coarse.to(device), tuple(shape), mode="trilinear" if len(shape) == 3 else "bilinear")[0]


def preprocessing(library):
    """The headline pipeline, from `monai.transforms` or `monai_inv`."""
    return library.Compose(
        [
            library.CropForegroundd("image", "image", select_fn=is_body),
            library.Orientationd("image", "RAS"),
            library.Spacingd("image", (1.5, 1.5, 2.0)),
        ]
    )


def is_body(image):
    return image > -500
