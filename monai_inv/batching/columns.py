"""What batches are made of."""

from collections.abc import Iterable
from typing import Any


class PerItem(list):
    """One value for each item of a batch, untouched. Items that lack the key show None, and are listed in `absent`."""

    def __init__(self, values: Iterable[Any] = (), absent: Iterable[int] = ()) -> None:
        super().__init__(values)
        self.absent = tuple(absent)

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return PerItem, (list(self), self.absent)
