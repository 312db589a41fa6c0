"""The record of what was done to an image: its entries, how they are read, and their JSON form."""

from monai_inv.trace.trace import Trace

__all__ = ["Trace"]
