"""The one place where an entry's values are brought back from whatever collation or a device move made of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from monai_inv.convert import convert_data_type
from monai_inv.errors import MonaiInvError, TraceError
from monai_inv.geometry.matrices import Rows, Shape, rows_of

_INT, _FLOAT, _TUPLE = {int}, {float}, {tuple}
_NON_FINITE = ("nan", "inf", "-inf")  # as JSON holds them


class Fields:
    """Typed access to an entry. If its values were collated, `item` says which of `batch_size` items is wanted."""

    __slots__ = ("batch_size", "entry", "item")

    def __init__(self, entry: Any, item: int = 0, batch_size: int = 1) -> None:
        if type(entry) is not dict and not isinstance(entry, Mapping):
            raise TraceError(
                f"a trace entry must be a dictionary, got {type(entry).__name__}. If this is a batch, decollate it."
            )
        self.entry, self.item, self.batch_size = entry, item, batch_size

    def __contains__(self, key: str) -> bool:
        return key in self.entry

    def raw(self, key: str) -> Any:
        try:
            return self.entry[key]
        except KeyError:
            raise TraceError(f"a trace entry lacks the key {key!r}; it has {list(map(str, self.entry))}.") from None

    def child(self, key: str) -> "Fields":
        return Fields(self.raw(key), self.item, self.batch_size)

    def children(self, key: str) -> list["Fields"]:
        value = self.raw(key)
        if not isinstance(value, (list, tuple)):
            raise TraceError(f"{key!r} in a trace entry must be a sequence, got {type(value).__name__}.")
        return [Fields(entry, self.item, self.batch_size) for entry in value]

    def label(self, key: str) -> str | int:
        """A value that may be text or a number, as a mode or an id may."""
        value = self.raw(key)
        if isinstance(value, (list, tuple)) and value and isinstance(value[0], str):
            value = value[self._index(key, len(value))]
        return str(value) if isinstance(value, str) else int(self.number(key))

    def text(self, key: str) -> str:
        value = self.entry.get(key)
        return value if type(value) is str else str(self.label(key))

    def flag(self, key: str) -> bool:
        value = self.entry.get(key)
        return value if type(value) is bool else self.label(key) not in (0, "none")

    def number(self, key: str) -> float:
        value = self.raw(key)
        if type(value) is float or (type(value) is str and value in _NON_FINITE):
            return float(value)
        return float(self.array(key, 0))

    def floats(self, key: str) -> tuple[float, ...]:
        value = self.raw(key)
        if type(value) is tuple and set(map(type, value)) == _FLOAT:
            return value
        if type(value) is list and any(type(number) is str for number in value):
            return tuple(Fields({key: number}).number(key) for number in value)
        return tuple(self.array(key, 1).tolist())

    def ints(self, key: str) -> Shape:
        value = self.raw(key)
        if type(value) is tuple and set(map(type, value)) == _INT:
            return value
        values = self.array(key, 1).tolist()
        if not all(number.is_integer() for number in values):
            raise TraceError(f"{key!r} in a trace entry must hold whole numbers, got {values}.")
        return tuple(map(int, values))

    def rows(self, key: str) -> Rows:
        value = self.raw(key)
        if type(value) is tuple and set(map(type, value)) == _TUPLE and set(map(type, sum(value, ()))) == _FLOAT:
            return value
        return rows_of(self.array(key, 2))

    def array(self, key: str, ndim: int) -> np.ndarray:
        """This item's value in float64, with `ndim` axes."""
        value = self.raw(key)
        try:
            array = convert_data_type(value, np.ndarray, dtype=np.float64, wrap_sequence=True)[0]
        except (MonaiInvError, OverflowError) as error:
            raise TraceError(f"{key!r} in a trace entry must hold numbers in equal rows, got {value!r:.80}.") from error
        if not isinstance(array, np.ndarray):
            raise TraceError(f"{key!r} in a trace entry must be numeric, got {value!r:.60}.")
        if array.ndim == ndim + 1:
            # Collation puts the batch axis first in a tensor, and so after the axes of the sequences around it.
            axis = 0
            while isinstance(value, (list, tuple)) and value and axis < ndim:
                value, axis = value[0], axis + 1
            if axis == 0 and ndim and array.shape[0] != self.batch_size and array.shape[-1] in (1, self.batch_size):
                axis = ndim  # those sequences have been stacked since
            array = array.take(self._index(key, array.shape[axis]), axis)
        if array.ndim != ndim:
            raise TraceError(f"{key!r} in a trace entry must have {ndim} axes, got shape {array.shape}.")
        return array

    def _index(self, key: str, length: int) -> int:
        if length != self.batch_size:
            raise TraceError(
                f"{key!r} in a trace entry holds values for {length} items, but the data is "
                + ("one item. Decollate the batch." if self.batch_size == 1 else f"a batch of {self.batch_size}.")
            )
        return self.item
