"""One device's blocks and segments, as far as its allocator's history has been read."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import NamedTuple

from opscope.capture.devices.common import Extent
from opscope.capture.devices.placing import Entry
from opscope.capture.session import Session
from opscope.log.codes import Origin
from opscope.log.notes.devices import PrivateSegment

_ALLOCATED = int(Origin.ALLOCATED)
_RESERVATIONS = {"segment_alloc": Origin.SEGMENT, "segment_map": Origin.MAPPED_RANGE}


class _Segment(NamedTuple):
    extent: Extent
    site: int
    serial: int


class Ledger:
    def __init__(self, session: Session, device: int) -> None:
        self._session, self._engine, self.device = session, session.engine, device
        self._blocks: dict[int, tuple[int, int]] = {}  # the size and serial, by address
        self._segments: list[_Segment] = []  # by address
        self._level = self._peak = self._last_ns = 0
        self._failure: Entry | None = None
        self._agreed = True
        self.reserved = self.read_ns = 0

    def size_at(self, address: int) -> int | None:
        return self._blocks[address][0] if address in self._blocks else None

    def take_level(self) -> tuple[int, int, int]:
        peak, self._peak = self._peak, self._level
        return self.device, self._level, peak

    def take_failure(self) -> Entry | None:
        failure, self._failure = self._failure, None
        return failure

    def apply(self, entry: Entry) -> None:
        action, address, time = entry.action, entry.address, entry.time
        if action == "alloc":
            if address in self._blocks:
                self._agreed &= not self._free(address, time, 0)
            self._allocate(_ALLOCATED, address, entry.size, entry.stream, time, entry.site)
        elif action == "free_completed":
            self._agreed &= self._free(address, time, entry.site)
        elif action in _RESERVATIONS:
            extent = Extent(_RESERVATIONS[action], address, entry.size, entry.stream, entry.pool)
            self._reserve(extent, time, entry.site)
        elif action == "oom":
            self._failure = entry
        else:
            self._release(Extent(0, address, entry.size, 0), time)

    def settle(self, state: list[Extent], time: int, first: bool) -> bool:
        """Catch up with a snapshot. False if the entries since the last one had not led to it."""
        blocks = {item.address: item for item in state if item.origin < Origin.SEGMENT}
        for address, (size, _) in list(self._blocks.items()):
            if address not in blocks or blocks[address].size != size:
                self._agreed &= not self._free(address, time, 0)
        # torch_npu's workspaces are segments with no entries, so these may differ innocently.
        segments = [item for item in state if item.origin >= Origin.SEGMENT]
        if sum(segment.size for segment in segments) != self.reserved:
            self._settle_segments(sorted(segments, key=lambda segment: segment.address), time)
        for segment in segments:
            if segment.pool:
                self._learn_pool(segment)
        origin = Origin.EARLIER if first else Origin.ALLOCATED
        for address in sorted(blocks.keys() - self._blocks.keys()):
            self._allocate(origin, address, blocks[address].size, blocks[address].stream, time, 0)
            self._agreed = False
        agreed, self._agreed, self.read_ns = self._agreed, True, time
        return agreed

    def _settle_segments(self, segments: list[Extent], time: int) -> None:
        position = 0
        for segment in segments:
            self._release(Extent(0, position, segment.address - position, 0), time)
            pieces = [logged.extent for logged in self._segments[self._overlapping(segment)]]
            position = _end(segment)
            covered = sum(min(_end(p), position) - max(p.address, segment.address) for p in pieces)
            if covered != segment.size:
                self._reserve(segment, time, 0)
        self._release(Extent(0, position, 2**64, 0), time)

    def _learn_pool(self, segment: Extent) -> None:
        """Older releases name the pool in a snapshot, but not in the history."""
        span = self._overlapping(segment)
        for index, logged in enumerate(self._segments[span], span.start):
            if not logged.extent.pool:
                extent = logged.extent._replace(pool=segment.pool)
                self._segments[index] = logged._replace(extent=extent)
                self._session.write_note(PrivateSegment(logged.serial, segment.pool), site=0)

    def _allocate(
        self, origin: int, address: int, size: int, stream: int, time: int, site: int
    ) -> None:
        time = self._after_the_last(time)
        serial = self._engine.place_alloc(self.device, origin, address, size, stream, time, site)
        self._blocks[address] = size, serial
        self._level += size
        if self._level > self._peak:
            self._peak = self._level

    def _free(self, address: int, time: int, site: int) -> bool:
        if logged := self._blocks.pop(address, None):
            size, serial = logged
            self._engine.place_free(serial, self._after_the_last(time), site)
            self._level -= size
        return logged is not None

    def _reserve(self, segment: Extent, time: int, site: int) -> None:
        if segment.size:
            self._release(segment, time)
            self._segments[self._overlapping(segment)] = [self._log_segment(segment, time, site)]
            self.reserved += segment.size

    def _release(self, span: Extent, time: int) -> None:
        """An unmap can end part of one range, or several. What is left is logged anew."""
        if not span.size:
            return
        overlapping, kept = self._overlapping(span), []
        for piece, site, serial in self._segments[overlapping]:
            self._engine.place_free(serial, self._after_the_last(time), 0)
            self.reserved -= piece.size
            for begin, end in ((piece.address, span.address), (_end(span), _end(piece))):
                if begin < end:
                    rest = piece._replace(address=begin, size=end - begin)
                    kept.append(self._log_segment(rest, time, site))
                    self.reserved += end - begin
        self._segments[overlapping] = kept

    def _overlapping(self, span: Extent) -> slice:
        first = bisect_right(self._segments, span.address, key=lambda logged: _end(logged.extent))
        last = bisect_left(self._segments, _end(span), key=lambda logged: logged.extent.address)
        return slice(first, last)

    def _log_segment(self, extent: Extent, time: int, site: int) -> _Segment:
        origin, address, size, stream, pool = extent
        time = self._after_the_last(time)
        serial = self._engine.place_alloc(self.device, origin, address, size, stream, time, site)
        if pool:
            self._session.write_note(PrivateSegment(serial, pool), site=0)
        return _Segment(extent, site, serial)

    def _after_the_last(self, time: int) -> int:
        self._last_ns = time if time > self._last_ns else self._last_ns + 1
        return self._last_ns


def _end(extent: Extent) -> int:
    return extent.address + extent.size
