"""The Python engine's part in following a device by its allocator's history."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from opscope.capture.engine import Block
from opscope.capture.fallback.blocks import Blocks
from opscope.capture.fallback.growth import Growth
from opscope.capture.fallback.log import Log
from opscope.capture.fallback.sites import Sites
from opscope.log.codes import Origin

_SIGHTINGS_AT_ONCE = 8192


class _Operator(threading.local):
    began = 0


class DeviceBlocks(Blocks):
    """Also notes the first sight of each storage on such a device, and logs its exact blocks."""

    def __init__(
        self, log: Log, sites: Sites, growth: Growth, read_history: Callable[[], None]
    ) -> None:
        super().__init__(log, sites, growth)
        self._read_history = read_history
        self._operator = _Operator()
        self._streams = {0: 0}
        self.by_history: set[str] = set()
        self.sightings: list[tuple[int, ...]] = []
        self.placed: dict[int, Block] = {}

    def before_operator(self) -> None:
        if self.by_history:
            if len(self.sightings) >= _SIGHTINGS_AT_ONCE:
                self._read_history()
            self._operator.began = self._log.now()

    def block(self, storage: Any, origin: Origin, site: int) -> Block:
        if not self.by_history or storage.device.type not in self.by_history:
            return super().block(storage, origin, site)
        new = self.key(storage) not in self.live
        block = super().block(storage, Origin.OBSERVED, site)
        if new:
            after = self._operator.began if origin == Origin.ALLOCATED else 0
            self.sightings.append(
                (block.device, block.address, block.size, block.time, site, after)
            )
        return block

    def stream_number(self, stream: int) -> int:
        return self._streams.setdefault(stream, len(self._streams))

    def place_alloc(
        self, device: int, origin: int, address: int, size: int, stream: int, time: int, site: int
    ) -> int:
        block = Block(next(self._serials), address, size, time, site, 0, 0, device, origin)
        self.placed[block.serial] = block
        self._log.alloc(block, self.stream_number(stream))
        return block.serial

    def place_free(self, serial: int, time: int, site: int) -> None:
        if self.placed.pop(serial, None):
            self._log.free(serial, site, time)
