"""The exceptions that the package raises."""

import importlib
from types import ModuleType

__all__ = ["GeometryError", "MonaiInvError", "TraceError"]


class MonaiInvError(ValueError):
    """Base of every deliberate error. The message says what was expected, what came and the fix."""

    def within(self, context: str) -> "MonaiInvError":
        """This same error, with where it happened put in front of its message."""
        self.args = (f"{context}: {self}",)
        return self


class GeometryError(MonaiInvError):
    """A shape, affine or argument that describes no usable grid."""


class TraceError(MonaiInvError):
    """A trace that is missing, malformed, or does not belong to the data."""


class MissingKeyError(MonaiInvError, KeyError):
    """A dictionary lacks a key. Also a `KeyError`, as in MONAI."""

    __str__ = MonaiInvError.__str__


class MissingFileError(MonaiInvError, FileNotFoundError):
    """A path leads to no file. Also a `FileNotFoundError`, as in MONAI."""


class MissingExtraError(MonaiInvError, ImportError):
    """A feature needs a package that is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'{module} is not installed. In a clone of monai_inv, run: pip install ".[{extra}]"'
        ) from error
