"""What adapters share. `runtime` is a module like `torch.cuda`."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from opscope.capture.faults import contained, say_once
from opscope.capture.session import Session
from opscope.common.features import own_features
from opscope.log.codes import Origin
from opscope.log.notes.devices import Card, DriverTotal, OomDetail, pool_number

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
    return own_features(provider, FEATURES, missing)


def warn(session: Session, loss: str) -> None:
    """Say what the recording lacks, both now and in its report."""
    say_once(loss)
    session.caveat(f"{loss}.")


def warn_approximate(session: Session, vendor: str, why: str) -> dict[str, str]:
    """For a device that is followed only through operators. Gives the features that are missing."""
    warn(session, f"{vendor} memory is approximate, and lacks reserved memory and OOMs: {why}")
    return dict.fromkeys(FEATURES, why)


_listeners: dict[str, Callable[..., None] | None] = {}


def _listen(
    session: Session, name: str, attach: Callable[[Any], None], listener: Callable[..., None]
) -> None:
    """torch cannot detach a callback, so one is attached once, and serves each recording."""
    attached, _listeners[name] = name in _listeners, listener
    session.cleanup.callback(_listeners.__setitem__, name, None)

    @contained
    def call_the_current_one(*args: Any) -> None:
        if current := _listeners[name]:
            current(*args)

    if not attached:
        attach(call_the_current_one)


def on_first_use(session: Session, runtime: Any, start: Callable[[], None]) -> None:
    """Call `start` once the device is initialised, and before the allocation that caused that."""
    if runtime.is_initialized():
        start()
    else:
        _listen(session, f"{runtime.__name__} use", runtime._lazy_call, start)


def observe_ooms(
    session: Session,
    type: str,
    native: Any,
    log_failure: Callable[[int, int, int], None] | None = None,
) -> None:
    """Note the process's limit at each failure, which only an observer is told.

    `log_failure` takes the device's index, the segment's size and the driver's free bytes.
    """

    def observer(index: int, size: int, limit: int, free: int) -> None:
        if log_failure:
            log_failure(index, size, free)
        session.write_note(OomDetail(limit=limit), site=0)

    if attach := getattr(native, f"_{type}_attach_out_of_memory_observer", None):  # not on XPU
        _listen(session, f"{type} oom", attach, observer)


def note_card(
    session: Session, device: str, visible: str, uuid: str = "", capacity: int | None = None
) -> None:
    """`visible` is the environment variable that chooses and orders the process's cards."""
    type, _, index = device.partition(":")
    chosen = os.environ.get(visible, "").split(",")[int(index) :]
    physical = (chosen[0].strip() if chosen else "") or index
    if physical.startswith("MIG-"):  # slices of one GPU can report its UUID
        uuid = physical
    uuid = uuid or f"{socket.gethostname()}/{type}:{physical}"
    session.write_note(Card(device, uuid, capacity), site=0)


class Extent(NamedTuple):
    """A block or a segment in a snapshot."""

    origin: int
    address: int
    size: int
    stream: int
    pool: int = 0  # of a segment


def extents(segment: dict[str, Any]) -> Iterator[Extent]:
    """A snapshot's segment, then the blocks in it that `requested_bytes` counts."""
    address, stream = segment["address"], segment["stream"]
    origin = Origin.MAPPED_RANGE if segment.get("is_expandable") else Origin.SEGMENT
    pool = pool_number(segment.get("segment_pool_id", (0, 0)))
    yield Extent(origin, address, segment["total_size"], stream, pool)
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
        total = self._ask(device)
        return total.bytes if total else -1

    def finish(self) -> None:
        for device in self._indices:
            if total := self._ask(device):
                self._session.write_note(total, site=0)
        self._indices = {}

    def _ask(self, device: int) -> DriverTotal | None:
        index = self._indices[device]
        try:
            if device not in self._in_use() or self._runtime.is_current_stream_capturing():
                return None
            free, capacity = self._runtime.mem_get_info(index)
        except RuntimeError:  # after a kernel has failed, every call does
            return None
        return DriverTotal(f"{self._type}:{index}", capacity - free, capacity)
