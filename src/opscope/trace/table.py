"""Columnar tables: dataclasses whose fields are NumPy arrays of one length."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

Column = NDArray[Any]
T = TypeVar("T", bound="Table")


def column(dtype: DTypeLike, default: int = -1, refers: str | None = None) -> Any:
    """Declare a column. `refers` names the list or table of the Trace that its values index."""
    return field(default=None, metadata={"dtype": dtype, "default": default, "refers": refers})


def text_column() -> Any:
    return column(np.int32, 0, "strings")


@dataclass(eq=False)
class Table:
    """Give each column as a sequence, as one value for all rows, or not at all for its default.

    The last two take no memory and are read-only: treat every table as immutable.
    """

    def __post_init__(self) -> None:
        given = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        sized = (v for v in given.values() if v is not None and not np.isscalar(v))
        length = len(next(sized, ()))
        for spec in fields(self):
            value = given[spec.name]
            array = np.asarray(
                spec.metadata["default"] if value is None else value, spec.metadata["dtype"]
            )
            if array.ndim and len(array) != length:
                raise ValueError(f"column {spec.name} has {len(array)} rows, not {length}")
            setattr(self, spec.name, array if array.ndim else np.broadcast_to(array, length))

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def columns(self) -> dict[str, Column]:
        return {spec.name: getattr(self, spec.name) for spec in fields(self)}

    def take(self: T, rows: Column | slice) -> T:
        """The rows chosen by a mask, by indices or by a slice."""
        return replace(self, **{name: values[rows] for name, values in self.columns().items()})

    @classmethod
    def concatenate(cls: type[T], parts: Sequence[T]) -> T:
        parts = [part for part in parts if len(part)]
        if len(parts) < 2:
            return parts[0] if parts else cls()
        names = [spec.name for spec in fields(cls)]
        return cls(**{name: np.concatenate([getattr(p, name) for p in parts]) for name in names})


class Pool(list[Any]):
    """A list of distinct values, which columns refer to by position."""

    def __init__(self, *values: Any) -> None:
        super().__init__(values)
        self._positions = {value: position for position, value in enumerate(values)}

    def add(self, value: Any) -> int:
        position = self._positions.setdefault(value, len(self))
        if position == len(self):
            self.append(value)
        return position

    def find(self, value: Any) -> int:
        """The position of `value`, or -1."""
        return self._positions.get(value, -1)


def strictly_increasing(times: Column) -> Column:
    """Nudge sorted times apart by single nanoseconds, so that they alone give the order."""
    ramp = np.arange(len(times))
    return np.maximum.accumulate(np.asarray(times, np.int64) - ramp) + ramp
