"""Any error as one line."""

from monai_inv.audit.steps import describe


def one_line(error: BaseException) -> str:
    """The cause of `error`, and the transform in which it happened."""
    return " ".join([describe(error), *getattr(error, "__notes__", [])[:1]])
