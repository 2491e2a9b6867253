"""Joins allocations to their frees and tags."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from opscope.log.codes import Origin
from opscope.log.reader.definitions import Definitions
from opscope.log.reader.words import Columns
from opscope.trace.model import BEFORE, NEVER, Blocks, Segments
from opscope.trace.table import Column

_LIVE_ROW = np.dtype(
    [
        *((name, "<i8") for name in ("serial", "address", "size", "alloc_ns")),
        *((name, "<u4") for name in ("site", "category", "module")),
        *(("device", "u1"), ("origin", "u1"), ("stream", "<u2")),
    ]
)
_SLICE = 1 << 20


def read_live(file: Path) -> tuple[Columns, Columns]:
    """The allocations and the tags of the blocks that were live when a volume began."""
    data = file.read_bytes()
    rows = np.frombuffer(data, _LIVE_ROW, len(data) // _LIVE_ROW.itemsize)
    allocs = {name: rows[name].astype(np.int64) for name in _LIVE_ROW.names or ()}
    for name, bits in (("serial", 40), ("size", 40), ("alloc_ns", 62), ("origin", 7)):
        allocs[name] &= 2**bits - 1
    allocs["op"] = np.full(len(rows), -1)
    tags = {key: allocs.pop(key) for key in ("category", "module")}
    return allocs, {"serial": allocs["serial"], **tags}


class SerialIndex:
    """Finds rows by serial number: by table for the recent, dense ones, and else by search."""

    def __init__(self, serials: Column) -> None:
        self._base = max(int(serials.max(initial=0)) - 2 * len(serials) - 2**20, 0)
        self._table = np.full(int(serials.max(initial=0)) - self._base + 2, -1, np.int32)
        for start in range(0, len(serials), _SLICE):
            part = serials[start : start + _SLICE]
            self._table[np.maximum(part - self._base, 0)] = np.arange(start, start + len(part))
        self._table[0] = -1
        old = np.flatnonzero(serials <= self._base)
        self._old_rows = old[np.argsort(serials[old])]
        self._old_serials = serials[self._old_rows]

    def rows(self, serials: Column) -> Column:
        found = np.empty(len(serials), np.int32)
        for start in range(0, len(serials), _SLICE):
            part = serials[start : start + _SLICE] - self._base
            self._table.take(part, mode="clip", out=found[start : start + _SLICE])
        if len(self._old_rows):
            old = np.flatnonzero(serials <= self._base)
            at = np.searchsorted(self._old_serials[:-1], serials[old])
            found[old] = np.where(self._old_serials[at] == serials[old], self._old_rows[at], -1)
        return found


def join_blocks(
    allocs: Columns, frees: Columns, tags: Columns, definitions: Definitions, carried: int
) -> tuple[Blocks, Segments]:
    """The first `carried` allocations are from a list of live blocks, and may recur in the rest."""
    if carried:
        repeated = np.isin(allocs["serial"][:carried], allocs["serial"][carried:])
        if repeated.any():
            allocs = {key: np.delete(v, np.flatnonzero(repeated)) for key, v in allocs.items()}
    index, count = SerialIndex(allocs["serial"]), len(allocs["serial"])

    # A spare last row takes the frees and tags of unknown blocks, which have row -1.
    free_ns, free_site = np.full(count + 1, NEVER), np.zeros(count + 1, np.int32)
    rows = index.rows(frees.pop("serial"))
    free_ns[rows], free_site[rows] = frees.pop("time_ns"), frees.pop("site")
    free_ns = np.maximum(free_ns[:-1], allocs["alloc_ns"] + 1, out=free_ns[:-1])

    category, module = np.zeros(count + 1, np.int32), np.zeros(count + 1, np.int32)
    rows = index.rows(tags["serial"])
    module[rows] = tags["module"]
    names, by_user = definitions.translate("label", tags["category"]), tags["category"] % 2 == 1
    category[rows] = names
    category[rows[by_user]] = names[by_user]

    earlier = allocs["origin"] == Origin.EARLIER
    if earlier.any():
        allocs["alloc_ns"] = np.where(earlier, BEFORE, allocs["alloc_ns"])
    allocs["address"] = allocs["address"].view(np.uint64)
    blocks = Blocks(
        **allocs,
        free_ns=free_ns,
        free_site=free_site[:-1],
        category=category[:-1],
        module=module[:-1],
    )
    reserved = blocks.origin >= Origin.SEGMENT
    if not reserved.any():
        return blocks, Segments()
    held = blocks.take(reserved)
    shared = {key: value for key, value in held.columns().items() if hasattr(Segments(), key)}
    return blocks.take(~reserved), Segments(**shared, expandable=held.origin == Origin.MAPPED_RANGE)
