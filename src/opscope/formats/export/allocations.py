"""Blocks as the consumers need them: they replay from zero, and match a free by its address."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

import numpy as np

from opscope.common.units import format_bytes
from opscope.formats.export.common import Export
from opscope.log.codes import Origin
from opscope.trace.model import NEVER, Blocks, Segments, Trace
from opscope.trace.table import Column

Lifetimes = TypeVar("Lifetimes", Blocks, Segments)

_PROCESS_SHIFT = np.uint64(48)  # above every real address
_MADE_UP_ADDRESSES = 2**52  # viewers are JavaScript, whose integers are exact up to 2**53
_SPARE_BYTES = 2**46  # of made-up addresses, for each device


def own_blocks(trace: Trace, device: str) -> Column:
    """The rows of the blocks that count towards the device's level."""
    blocks = trace.blocks
    counted = (blocks.origin != Origin.INHERITED) & (blocks.size > 0)
    counted &= blocks.alloc_ns < blocks.free_ns
    return np.flatnonzero(counted & (blocks.device == trace.strings.find(device)))


def changes(table: Blocks | Segments) -> tuple[Column, Column, Column]:
    """The time, row and signed size of each allocation and free. Frees come first at one time."""
    freed = np.flatnonzero(table.free_ns != NEVER)
    times = np.append(table.free_ns[freed], table.alloc_ns)
    order = np.argsort(times, kind="stable")
    row = np.append(freed, np.arange(len(table)))[order]
    return times[order], row, np.where(order < len(freed), -1, 1) * table.size[row]


def replayable_blocks(export: Export, device: str) -> Blocks:
    """The `own_blocks` with distinct addresses, then one for any memory that they leave out."""
    blocks = export.trace.blocks.take(own_blocks(export.trace, device))
    curve = export.memory[device].allocated
    peak, peak_ns = int(curve.levels.max()), curve.times[curve.levels.argmax()]
    explained = blocks.size[(blocks.alloc_ns <= peak_ns) & (peak_ns < blocks.free_ns)].sum()
    if explained < peak:
        blocks = Blocks.concatenate([blocks, Blocks(np.array([peak - explained]))])
        export.notes.append(
            f"On {device}, the input does not list {format_bytes(peak - explained)} of its peak."
            " That is written as one block, live throughout."
        )
    if (replayed := int(np.cumsum(changes(blocks)[2]).max(initial=0))) != peak:
        export.notes.append(
            f"On {device}, the input's blocks do not add up to its totals, so the export peaks at"
            f" {replayed:,} bytes in place of {peak:,}."
        )
    return _distinct_addresses(blocks, _spare_range(export, device))


def replayable_segments(export: Export, device: str) -> Segments:
    segments = export.trace.segments
    own = (segments.device == export.trace.strings.find(device)) & (segments.size > 0)
    segments = segments.take(own & (segments.alloc_ns < segments.free_ns))
    return _distinct_addresses(segments, _spare_range(export, device) + _SPARE_BYTES // 2)


def _spare_range(export: Export, device: str) -> int:
    return _MADE_UP_ADDRESSES + list(export.memory).index(device) * _SPARE_BYTES


def _distinct_addresses(table: Lifetimes, spare: int) -> Lifetimes:
    """Give each process its own range, and make up the addresses that are unknown or shared."""
    apart = np.unique(table.process, return_inverse=True)[1].astype(np.uint64) << _PROCESS_SHIFT
    address = table.address + apart
    order = np.lexsort((table.alloc_ns, address))
    earlier, later = order[:-1], order[1:]
    clash = (address[earlier] == address[later]) & (table.alloc_ns[later] < table.free_ns[earlier])
    moved = (table.address == 0) | (address >= _MADE_UP_ADDRESSES)
    moved |= np.isin(address, address[later[clash]])
    sizes = table.size[moved]
    address[moved] = spare + np.cumsum(sizes) - sizes
    return replace(table, address=address)
