"""The demo's model. It needs no trained weights, and still gives labels that follow the anatomy."""

import torch
from torch import nn

_CLUSTERING_ROUNDS = 25
_CLUSTERING_SAMPLES = 50_000


class TissueModel(nn.Module):
    """One convolution: it smooths the image, and scores each class by how near its mean intensity is."""

    def __init__(self, class_means: torch.Tensor, ndim: int) -> None:
        super().__init__()
        kernel = taps = torch.tensor([0.1, 0.8, 0.1])
        for _ in range(ndim - 1):
            kernel = kernel[..., None] * taps
        convolution = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[ndim - 1]
        self.scoring = convolution(1, len(class_means), kernel_size=3, padding=1, padding_mode="replicate")
        # The nearest mean m to a value x has the highest m * x - m**2 / 2.
        weight = class_means.view(-1, 1, *[1] * ndim) * kernel
        self.scoring.load_state_dict({"weight": weight, "bias": -(class_means**2) / 2})

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.scoring(images.mean(1, keepdim=True))


def cluster_means(intensities: torch.Tensor, classes: int) -> torch.Tensor:
    """The k-means of `intensities` from 0 to 1, darkest first."""
    values = intensities.flatten().nan_to_num()
    values = values[torch.randint(len(values), (_CLUSTERING_SAMPLES,), generator=torch.Generator().manual_seed(0))]
    means = torch.linspace(0, 1, classes)
    for _ in range(_CLUSTERING_ROUNDS):
        nearest = torch.bucketize(values, (means[1:] + means[:-1]) / 2)
        means = means.scatter_reduce(0, nearest, values, "mean", include_self=False)
    return means
