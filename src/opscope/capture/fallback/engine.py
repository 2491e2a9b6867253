"""The Python engine's side of the interface that capture/engine.py describes."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from opscope.capture.fallback.blocks import plain_storage
from opscope.capture.fallback.devices import DeviceBlocks
from opscope.capture.fallback.dispatch import Interceptor
from opscope.capture.fallback.growth import Growth
from opscope.capture.fallback.log import Log
from opscope.capture.fallback.operators import Operators, ThreadState
from opscope.capture.fallback.sites import Sites
from opscope.log.codes import Origin


class PythonEngine:
    """Between recordings it keeps the last one's parts, whose closed log ignores events."""

    def __init__(self) -> None:
        self.thread = ThreadState()
        self._interceptor: Interceptor | None = None

    def start(
        self,
        folder: bytes,
        quota_bytes: int,
        spare_bytes: int,
        clock_offset: int,
        inherited: list[int] | None,
        serve: Callable[[str], None],
    ) -> None:
        path = Path(os.fsdecode(folder))
        self._forked = inherited is not None
        self._log = Log(path, quota_bytes, spare_bytes, clock_offset, self._all_live)
        self._sites = Sites(self._log, lambda: serve("modules"))
        self._growth = Growth(lambda: serve("holders"))
        self._blocks = DeviceBlocks(self._log, self._sites, self._growth, lambda: serve("devices"))
        self._operators = Operators(self._log, self._sites, self._blocks, self.thread, self._forked)
        self._interceptor = Interceptor(self._observe)

    def _observe(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.thread.muted:
            self._blocks.before_operator()
        return self._operators.observe(func, args, kwargs)

    def _all_live(self) -> list[Any]:
        return [*self._blocks.live.values(), *self._blocks.placed.values()]

    def stop(self) -> None:
        if self._interceptor:
            self._interceptor.remove()
            self._interceptor = None
            self._blocks.forget_all()
            self._log.close()

    def record_operators(self, on: bool) -> None:
        self._operators.logged = on

    def mute(self, on: bool) -> None:
        self.thread.muted += 1 if on else -1

    def tag(self, tensor: Any, category: int, module: int, earlier: bool) -> int | None:
        with torch._C.DisableTorchFunction():
            storage = plain_storage(tensor)
        if storage is None or not self._interceptor:
            return None
        block = self._blocks.live.get(self._blocks.key(storage))
        site = 0 if earlier or block else self._sites.current(may_name_modules=False)
        unseen = Origin.INHERITED if self._forked else Origin.EXTERNAL
        block = self._blocks.block(storage, Origin.EARLIER if earlier else unseen, site)
        if category:
            self._blocks.tag(block, category, module)
        return block.module

    def block_of(self, tensor: Any) -> tuple[int, ...] | None:
        with torch._C.DisableTorchFunction():
            storage = plain_storage(tensor)
        return None if storage is None else self._blocks.live.get(self._blocks.key(storage))

    def live_blocks(self) -> list[Any]:
        return list(self._blocks.live.values())

    def take_growth(self) -> list[tuple[int, int, int]]:
        return self._growth.take()

    def growing_blocks(self, sites: list[int], large: int) -> list[Any]:
        wanted = set(sites)
        return [b for b in self.live_blocks() if b.site in wanted or b.size >= large]

    def node_site(self, number: int) -> int:
        return self._sites.forward.get(number, 0)

    def polled_addresses(self) -> list[int]:
        return []

    def name_module(self, address: int, module: int) -> None:
        if module:
            self._sites.modules[address] = module
        else:
            self._sites.modules.pop(address, None)

    def set_scope(self, label: int) -> None:
        self._sites.thread.scope = label

    def mark(self, label: int) -> None:
        self._log.mark(label)

    def site(self) -> int:
        return self.thread.site or self._sites.current()

    def now(self) -> int:
        return self._log.now()

    def take_levels(self) -> list[tuple[int, int, int]]:
        levels, peaks = self._blocks.levels, self._blocks.peaks
        self._blocks.peaks = levels.copy()
        return [(device, level, peaks[device]) for device, level in list(levels.items())]

    def fail(self, errno: int) -> None:
        self._log.fail(errno)

    def device_number(self, name: str) -> int:
        return self._log.intern("device", name)

    def reporter(self) -> None:
        return None

    def seed_from(self, take_snapshot: Callable[[], list[tuple[int, ...]]]) -> None:
        raise NotImplementedError("allocators report only to the native engine")

    def reserving_devices(self) -> None:
        return None

    def collect_sightings(self, device_type: str) -> None:
        self._blocks.by_history.add(device_type)

    def take_sightings(self) -> list[tuple[int, ...]]:
        taken, self._blocks.sightings = self._blocks.sightings, []
        return taken

    def place_alloc(
        self, device: int, origin: int, address: int, size: int, stream: int, time: int, site: int
    ) -> int:
        return self._blocks.place_alloc(device, origin, address, size, stream, time, site)

    def place_free(self, serial: int, time: int, site: int) -> None:
        self._blocks.place_free(serial, time, site)

    def site_of(self, stack: tuple[tuple[str, int, str], ...]) -> int:
        return self._log.intern("site", self._sites.intern_stack(stack), 0, 0, 0, 0)

    def out_of_memory(self, device: int, size: int, device_free: int, stream: int) -> None:
        if not self.thread.muted:
            where = self.now(), self.site(), threading.get_native_id(), device
            self._log.define("oom", *where, size, device_free, self._blocks.stream_number(stream))
