"""Pictures of images and of traces. Matplotlib is imported only when one is drawn."""

from monai_inv.viz.fields_of_view import plot_trace
from monai_inv.viz.images import plot

__all__ = ["plot", "plot_trace"]
