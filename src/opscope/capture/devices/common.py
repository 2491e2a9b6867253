"""What adapters share. `runtime` is a module like `torch.cuda`."""

from __future__ import annotations

import time
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from opscope.capture.faults import contained
from opscope.capture.session import Session
from opscope.common.features import Feature, negotiate
from opscope.log.codes import Origin

Rows = list[dict[str, Any]]

FEATURES = {
    "exact_blocks": "each block of the caching allocator, with its stack and stream",
    "reserved_memory": "the allocator's segments, for reserved memory and fragmentation",
    "out_of_memory": "each allocation that failed",
    "driver_total": "the memory that the driver counts as used",
    "crash_proof": "blocks are logged as they change, so a killed process loses none",
}
_DRIVER_INTERVAL = 0.1  # seconds: asking takes a system call, and steps can be short


def feature_rows(provider: str, missing: dict[str, str]) -> Rows:
    offered = [
        Feature(name, component="opscope", message=message)
        for name, message in FEATURES.items()
        if name not in missing
    ]
    return negotiate(provider, offered, dict.fromkeys(FEATURES, "1"), missing=missing)


_waiting: dict[str, Callable[[], None] | None] = {}  # torch's queue cannot be taken from


def on_first_use(session: Session, runtime: Any, start: Callable[[], None]) -> None:
    """Call `start` once the device is initialised, and before the allocation that caused that."""
    if runtime.is_initialized():
        return start()
    name = runtime.__name__
    queued, _waiting[name] = name in _waiting, start
    session.cleanup.callback(_waiting.__setitem__, name, None)

    @contained
    def start_the_current_one() -> None:
        if waiting := _waiting[name]:
            waiting()

    if not queued:
        runtime._lazy_call(start_the_current_one)
    return None


class Extent(NamedTuple):
    """A block or a segment in a snapshot."""

    origin: int
    address: int
    size: int
    stream: int


def extents(segment: dict[str, Any]) -> Iterator[Extent]:
    """A snapshot's segment, then the blocks in it that `requested_bytes` counts."""
    address, stream = segment["address"], segment["stream"]
    origin = Origin.MAPPED_RANGE if segment.get("is_expandable") else Origin.SEGMENT
    yield Extent(origin, address, segment["total_size"], stream)
    for block in segment["blocks"]:
        if block["state"] != "inactive":
            yield Extent(Origin.EARLIER, address, block["requested_size"], stream)
        address += block["size"]


class DriverTotals:
    """Samples the driver at steps and at the end.

    Asking about a device creates a context on it, so only those `in_use` are asked.
    """

    def __init__(
        self, session: Session, runtime: Any, type: str, in_use: Callable[[], Container[int]]
    ) -> None:
        self._session, self._runtime, self._type, self._in_use = session, runtime, type, in_use
        count = runtime.device_count()
        self._indices = {session.engine.device_number(f"{type}:{i}"): i for i in range(count)}
        self._due: dict[int, float] = {}
        self._other_devices, session.driver_bytes = session.driver_bytes, self._at_step

    def _at_step(self, device: int) -> int:
        if device not in self._indices:
            return self._other_devices(device)
        now = time.monotonic()
        if now < self._due.get(device, now):
            return -1
        self._due[device] = now + _DRIVER_INTERVAL
        return self._used(device)

    def finish(self) -> None:
        for device, index in self._indices.items():
            if (used := self._used(device)) >= 0:
                self._session.note("driver", {"device": f"{self._type}:{index}", "bytes": used}, 0)
        self._indices = {}

    def _used(self, device: int) -> int:
        try:
            if device not in self._in_use() or self._runtime.is_current_stream_capturing():
                return -1
            free, total = self._runtime.mem_get_info(self._indices[device])
        except RuntimeError:  # after a kernel has failed, every call does
            return -1
        return total - free
