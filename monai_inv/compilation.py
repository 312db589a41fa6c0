"""Keeping the package's Python out of `torch.compile`."""

import functools
import sys
from collections.abc import Callable

import torch


def exclude_from_compilation[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Make `function` a graph break. Its plan depends on a trace, which differs from call to call and has no guard."""
    # Unlike `torch.compiler.disable`, this imports the compiler, which takes seconds, only when it is called.
    excluded = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return (excluded if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call
