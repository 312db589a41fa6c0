"""The `monai-inv` command."""

from monai_inv.cli.commands import main

__all__ = ["main"]
