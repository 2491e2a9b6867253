"""Turn one device's allocator actions, and its state after them, into lifetimes."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opscope.formats.snapshot.layout import Entry
from opscope.log.notes.devices import pool_number
from opscope.trace.model import BEFORE, NEVER


class Lifetime(NamedTuple):
    """Of a block or a segment."""

    address: int
    size: int
    stream: int
    site: int
    expandable: bool = False
    alloc_ns: int = BEFORE
    free_ns: int = NEVER
    free_site: int = 0
    pool: int = 0  # of a segment


@dataclass
class State:
    blocks: list[Lifetime] = field(default_factory=list)
    segments: list[Lifetime] = field(default_factory=list)


@dataclass
class History(State):
    allocations: int = 0
    frees: int = 0
    mismatches: int = 0  # blocks on which the actions and the final state disagree


def replay(
    entries: Sequence[Entry],
    times: Sequence[int],
    sites: Sequence[int],
    final: State,
    *,
    gap: bool = False,
) -> History:
    """`times` must increase strictly. `gap` says that actions before `final` are missing.

    Whatever is freed, or is in `final`, without having been allocated was live from the start.
    """
    history = History()
    live: dict[int, Lifetime] = {}
    ranges = _Ranges(history.segments)
    actions = {entry.action for entry in entries}
    # A release is two entries, and memory is reusable from the second. Either can be left out.
    frees = {"free_completed", "free"} & actions or {"free_requested"}
    for entry, time, site in zip(entries, times, sites, strict=True):
        action, address = entry.action, entry.addr
        if action == "alloc":
            if lost := live.get(address):
                history.blocks.append(lost._replace(free_ns=time))
                history.mismatches += 1
            live[address] = Lifetime(address, entry.size, entry.stream, site, False, time)
            history.allocations += 1
        elif action in frees:
            block = live.pop(address, None) or Lifetime(address, entry.size, entry.stream, 0)
            history.blocks.append(Lifetime(*block[:6], time, site))
            history.frees += 1
        elif action in ("segment_alloc", "segment_map", "segment_free", "segment_unmap"):
            pool = pool_number(entry.pool_id or (0, 0))
            span = Lifetime(address, entry.size, entry.stream, 0, "map" in action, pool=pool)
            if action in ("segment_alloc", "segment_map"):
                ranges.add(span._replace(site=site, alloc_ns=time))
            else:
                ranges.end(span, time)

    after = times[-1] + 1 if entries else BEFORE
    if gap:
        history.blocks += [block._replace(free_ns=after) for block in live.values()]
        history.blocks += [block._replace(alloc_ns=after) for block in final.blocks]
        history.segments += [piece._replace(free_ns=after) for piece in ranges.live]
        history.segments += [segment._replace(alloc_ns=after) for segment in final.segments]
        return history
    used = {block.address for block in history.blocks}
    for block in final.blocks:
        if block.address in live:
            history.blocks.append(live.pop(block.address))
        elif block.address in used:  # allocated again after the recording stopped
            history.blocks.append(block._replace(alloc_ns=after))
            history.mismatches += 1
        else:
            history.blocks.append(block)
    # What the final state lacks was freed unseen, unless there is no final state at all.
    freed = after if final.segments else NEVER
    history.mismatches += len(live) if final.segments else 0
    history.blocks += [block._replace(free_ns=freed) for block in live.values()]
    for segment in final.segments:
        ranges.end(segment, NEVER)
    history.segments += [piece._replace(free_ns=freed) for piece in ranges.live]
    return history


class _Ranges:
    """Reserved address ranges. An unmap can end part of one range, or several at once."""

    def __init__(self, ended: list[Lifetime]) -> None:
        self.live: list[Lifetime] = []  # by address
        self._ended = ended

    def add(self, piece: Lifetime) -> None:
        if piece.size:
            self.end(piece, piece.alloc_ns, must_exist=False)
            self.live.insert(bisect_left(self.live, piece.address, key=_start), piece)

    def end(self, span: Lifetime, time: int, must_exist: bool = True) -> None:
        position, stop = span.address, _stop(span)
        first = bisect_right(self.live, position, key=_stop)
        last = max(bisect_left(self.live, stop, key=_start), first)
        kept = []
        for piece in self.live[first:last]:
            if must_exist:
                self._ended += _part(span, position, piece.address, time)
                # Where the history does not name a piece's pool, the final state does.
                piece = piece._replace(pool=piece.pool or span.pool)
            self._ended += _part(piece, span.address, stop, time)
            kept += _part(piece, 0, span.address) + _part(piece, stop, _stop(piece))
            position = _stop(piece)
        if must_exist:
            self._ended += _part(span, position, stop, time)
        self.live[first:last] = kept


def _start(piece: Lifetime) -> int:
    return piece.address


def _stop(piece: Lifetime) -> int:
    return piece.address + piece.size


def _part(piece: Lifetime, start: int, stop: int, free_ns: int = NEVER) -> list[Lifetime]:
    """What lies of `piece` between two addresses, if anything."""
    start, stop = max(start, piece.address), min(stop, _stop(piece))
    if start >= stop:
        return []
    return [piece._replace(address=start, size=stop - start, free_ns=free_ns)]
