"""Follows a caching allocator by reading its history as the run goes.

The history is emptied at each reading, which bounds its memory. While the program records a history
of its own, that one is left as it is, and read from the mark that the last snapshot left in it.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from opscope.capture import collector, patches, values
from opscope.capture.devices.common import DriverTotals, Extent, extents, observe_ooms
from opscope.capture.devices.ledger import Ledger
from opscope.capture.devices.placing import Entry, Sighting, Stacks, place
from opscope.capture.faults import contained
from opscope.capture.session import Session
from opscope.log.notes.devices import Attached, OomDetail

MAX_ENTRIES = 1 << 19  # for each device, between readings
IDLE_SECONDS = 2.0  # the longest between readings, for a program with no steps or operators
_SHARE_OF_TIME = 0.1  # for reading the program's own history, which grows


class Unsupported(Exception):
    """The allocator keeps no history."""


@dataclass
class Allocator:
    """torch_npu copies torch.cuda's interface, with its own prefix on the native functions."""

    type: str
    runtime: Any  # like `torch.cuda`
    native: Any  # like `torch._C`
    record_options: dict[str, Any] = field(default_factory=dict)
    workspace_sizes: tuple[int, ...] = ()

    def function(self, name: str) -> Any:
        return getattr(self.native, f"_{self.type}_{name}", None)

    def restart_history(self) -> None:
        # A stack at each free would take the GIL, which torch_npu can hold while it waits for the
        # thread that frees.
        self.runtime.memory._record_memory_history(
            "all", context="alloc", stacks="python", max_entries=MAX_ENTRIES, **self.record_options
        )

    def stop_history(self) -> None:
        self.runtime.memory._record_memory_history(None)


def follow(session: Session, allocator: Allocator) -> None:
    is_enabled = allocator.function("isHistoryEnabled")
    if not is_enabled:
        raise Unsupported("this release cannot say whether a history is being kept")
    try:
        programs_own = is_enabled()
    except RuntimeError:
        raise Unsupported("the allocator in use keeps no history") from None
    history = History(session, allocator, programs_own)
    observe_ooms(session, allocator.type, allocator.native, history.out_of_memory)


class History:
    def __init__(self, session: Session, allocator: Allocator, programs_own: bool) -> None:
        self._session, self._allocator, self._programs_own = session, allocator, programs_own
        self._engine, self._stacks = session.engine, Stacks(session.engine)
        self._ledgers: dict[int, Ledger] = {}  # by the device's index
        self._lock = threading.RLock()
        self._busy = self._paused_collector = self._ended = self._missed = False
        self._marked = False  # the last reading left a mark in the history
        self._read_at = self._due = 0.0

        self._engine.collect_sightings(allocator.type)
        with self._exclusive():
            self._read(first=True)
        session.write_note(Attached(allocator.type, True, allocator.workspace_sizes), site=0)
        self._driver = DriverTotals(session, allocator.runtime, allocator.type, self._in_use)

        self._intercept("record_memory_history", self._program_records)
        self._intercept("record_memory_history_legacy", self._program_records)
        # Its snapshot leaves a mark too, so all before that must have been read.
        self._intercept("memorySnapshot", lambda call, *_: call())
        self._other_levels, session.take_levels = session.take_levels, self._take_levels
        session.requests["devices"] = self._on_request
        session.on_stop.append(self._finish)
        atexit.register(self._finish)  # before the handler that shuts the device down
        session.cleanup.callback(self._detach)
        threading.Thread(target=self._read_when_idle, name="opscope", daemon=True).start()

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """The collector stays off, or a snapshot's many objects would set it freeing tensors."""
        with self._lock:
            self._busy, self._paused_collector = True, collector.pause()
            try:
                yield
            finally:
                self._resume()

    def _resume(self) -> None:
        if self._paused_collector:
            gc.enable()
        self._busy = self._paused_collector = False

    def _detach(self) -> None:
        """Also in a forked child, where the thread that was reading is gone: so take no lock."""
        self._ended = True
        self._resume()
        atexit.unregister(self._finish)

    @contained
    def read(self, at_once: bool = False, in_background: bool = False) -> bool:
        """In the background, the program goes on meanwhile on another thread."""
        with self._lock:
            if self._busy or self._ended or not (at_once or time.monotonic() >= self._due):
                return False
            with self._exclusive():
                self._read(in_background=in_background)
            return True

    def _read(self, first: bool = False, in_background: bool = False) -> None:
        began, until = time.monotonic(), self._engine.now()
        sightings: dict[int, list[Sighting]] = defaultdict(list)
        for device, *fields in self._engine.take_sightings() or ():
            sightings[device].append(Sighting(*fields))
        snapshot = self._allocator.runtime.memory._snapshot()
        # Emptying loses what other threads have done since the snapshot, so it can be put off.
        long = any(len(trace) > MAX_ENTRIES // 8 for trace in snapshot["device_traces"])
        emptied = not self._programs_own and (long or not in_background)
        if emptied:
            self._allocator.restart_history()
        own = values.own_memory(self._session)
        state: dict[int, list[Extent]] = defaultdict(list)
        for segment in snapshot["segments"]:
            state[segment["device"]] += (
                x for x in extents(segment) if (x.address, x.size) not in own
            )

        for index, trace in enumerate(snapshot["device_traces"]):
            unread = [] if first else self._unread(trace)
            if own:
                unread = [x for x in unread if (x.get("addr"), x["size"]) not in own]
            entries = self._stacks.entries(unread, with_free_sites=self._programs_own)
            if not (entries or index in state or index in self._ledgers):
                continue
            if index not in self._ledgers:
                number = self._engine.device_number(f"{self._allocator.type}:{index}")
                self._ledgers[index] = Ledger(self._session, number)
            ledger = self._ledgers[index]
            for entry in place(entries, sightings[ledger.device], ledger, until):
                ledger.apply(entry)
            overflowed = len(trace) >= MAX_ENTRIES and not self._marked
            if (not ledger.settle(state[index], until, first) or overflowed) and not first:
                self._note_gap()
        self._marked, self._read_at = not emptied, time.monotonic()
        self._due = began + (self._read_at - began) / _SHARE_OF_TIME if self._programs_own else 0

    def _unread(self, trace: list[dict[str, Any]]) -> list[dict[str, Any]]:
        start = 0
        # torch_npu heads each trace with three entries for each workspace that it holds just then.
        while start < len(trace) and trace[start]["action"] == "workspace_snapshot":
            start += 3
        if not self._marked:
            return trace[start:]
        for position in reversed(range(start, len(trace))):
            if trace[position]["action"] == "snapshot":
                return trace[position + 1 :]
        if len(trace) > start:  # too short to have kept the mark
            self._note_gap()
        return []

    def _note_gap(self) -> None:
        if not self._missed:
            self._missed = True
            self._session.caveat(
                f"Part of the {self._allocator.type} allocator's history was missed: its state was"
                " caught up with, but the peak may be off."
            )

    def _on_request(self) -> None:
        self.read(at_once=True)

    def _read_when_idle(self) -> None:
        while not self._ended:
            time.sleep(IDLE_SECONDS / 4)
            if time.monotonic() - self._read_at > IDLE_SECONDS:
                self.read(in_background=True)

    def _in_use(self) -> list[int]:
        return [ledger.device for ledger in list(self._ledgers.values()) if ledger.reserved]

    def _take_levels(self) -> list[tuple[int, int, int]]:
        """The engine's own levels for these devices are those of the storages that it saw."""
        with self._lock:
            current, ledgers = self.read(), self._ledgers.values()
            ours = {ledger.device for ledger in ledgers}
            rows = [row for row in self._other_levels() or () if row[0] not in ours]
            return rows + [ledger.take_level() for ledger in ledgers if current]

    def out_of_memory(self, index: int, size: int, device_free: int) -> None:
        self.read(at_once=True)
        ledger = self._ledgers.get(index)
        # The observer is told the size of the segment, and the history that of the block.
        failure = (ledger and ledger.take_failure()) or Entry("oom", 0, size, 0, 0)
        device = self._engine.device_number(f"{self._allocator.type}:{index}")
        self._engine.out_of_memory(device, failure.size, device_free, failure.stream)
        if failure.pool:
            self._session.write_note(OomDetail(pool=failure.pool), site=0)

    def _intercept(self, name: str, handler: Callable[..., Any]) -> None:
        """Hear of the program's own calls to a native function, whichever wrapper it uses."""

        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            def intercepted(*args: Any, **kwargs: Any) -> Any:
                with self._lock:
                    if self._busy or self._ended:
                        return original(*args, **kwargs)
                    self.read(at_once=True)
                    with self._exclusive():
                        return handler(lambda: original(*args, **kwargs), *args)

            return intercepted

        allocator = self._allocator
        patches.replace(self._session, allocator.native, f"_{allocator.type}_{name}", wrap)

    def _program_records(self, call: Callable[[], None], enabled: Any = True, *_: Any) -> None:
        call()
        self._programs_own = self._marked = bool(enabled)
        if enabled:  # leave a mark, whether or not that call has emptied the history
            self._allocator.runtime.memory._snapshot()
        else:
            self._allocator.restart_history()

    @contained
    def _finish(self) -> None:
        with self._lock:
            if self._ended:
                return
            self.read(at_once=True)
            self._ended = True
            self._driver.finish()
            if not self._programs_own:
                self._allocator.stop_history()
