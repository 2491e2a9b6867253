"""Gathers the decoded batches of one process into whole columns."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from opscope.log.reader.definitions import Definitions
from opscope.log.reader.words import Columns, Events, ThreadDecoder, batches, by_thread
from opscope.trace.table import Column

_TRANSLATED = {
    "ops": {"name": "op", "site": "site"},
    "accesses": {"layout": "layout"},
    "allocs": {"site": "site", "device": "device"},
    "frees": {"site": "site"},
    "marks": {"name": "label"},
    "tags": {"module": "module"},
}


class Growing:
    """A column that takes no memory while all its values are equal, and grows without copying."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = np.dtype(dtype)
        self._data = bytearray()
        self._constant: Column = np.zeros(1, dtype)
        self._length = 0

    def extend(self, values: Column) -> None:
        if not len(values):
            return
        if not self._length:
            self._constant = values[:1].astype(self._dtype)
        if self._data or (values != self._constant[0]).any():
            if not self._data:
                self._data += self._constant.tobytes() * self._length
            self._data += np.ascontiguousarray(values, self._dtype).data.cast("B")
        self._length += len(values)

    def finish(self) -> Column:
        if self._data:
            return np.frombuffer(self._data, self._dtype)
        return np.broadcast_to(self._constant[0], self._length)


class Gatherer:
    def __init__(self, definitions: Definitions) -> None:
        self._definitions = definitions
        self._tables: dict[str, dict[str, Growing]] = {name: {} for name in _TRANSLATED}
        self._decoders: dict[int, ThreadDecoder] = defaultdict(ThreadDecoder)
        self._op_count = 0
        self._late_ends: list[tuple[int, int, bool]] = []
        self.damaged = False
        self._add(0, ThreadDecoder().decode(np.zeros(0, np.int64), 0))  # declares every column

    def read(self, volume: Path) -> None:
        # Freeing one large array makes glibc keep a batch's temporaries for the next one, where
        # it would hand them back to the system and fault them in again.
        np.empty(24 * 2**20, np.uint8)
        thread = 0
        for batch in batches(volume):
            parts, thread = by_thread(batch, thread)
            for owner, words in parts:
                self._add(owner, self._decoders[owner].decode(words, self._op_count))

    def _add(self, thread: int, events: Events) -> None:
        count = len(events.ops["name"])
        events.ops["thread"] = np.broadcast_to(thread, count)
        events.allocs["origin"] = events.allocs["origin"].astype(np.uint8)
        self._op_count += count
        self.damaged |= events.damaged
        if events.earlier_end:
            self._late_ends.append(events.earlier_end)
        for name in _TRANSLATED:
            self.append(name, getattr(events, name))

    def append(self, name: str, columns: Columns) -> None:
        table = self._tables[name]
        for key, values in columns.items():
            if key in _TRANSLATED[name]:
                values = self._definitions.translate(_TRANSLATED[name][key], values)
            if key not in table:
                table[key] = Growing(values.dtype)
            table[key].extend(values)

    def take(self, name: str) -> Columns:
        columns = {key: column.finish() for key, column in self._tables.pop(name).items()}
        if name == "ops" and self._late_ends:
            rows, *values = zip(*self._late_ends, strict=True)
            for key, late in zip(("end_ns", "builds_graph"), values, strict=True):
                columns[key] = np.require(columns[key], requirements="W")
                columns[key][list(rows)] = late
        return columns
