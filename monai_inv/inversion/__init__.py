"""Along a trace, either way: images, masks of what was seen, points and boxes."""

from monai_inv.inversion.images import coverage, invert, replay
from monai_inv.inversion.points import invert_boxes, invert_points, replay_boxes, replay_points

__all__ = ["coverage", "invert", "invert_boxes", "invert_points", "replay", "replay_boxes", "replay_points"]
