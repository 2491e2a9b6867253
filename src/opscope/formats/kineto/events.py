"""Reduce a trace's events to columns of integers, one batch at a time."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable
from operator import attrgetter
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct, field

from opscope.formats.chrome_trace import ChromeTrace, Event
from opscope.formats.files import damaged
from opscope.trace.columns import Columns
from opscope.trace.table import Column

_Bytes = Annotated[int, Meta(ge=-(2**62), le=2**62)]


class _Args(Struct, frozen=True, gc=False):
    # Keys that other kinds of event use in other ways are checked only where they are needed.
    correlation: Any = -1
    device: Any = -1
    stream: Any = -1
    external: Any = field(default=-1, name="External id")
    external_2021: Any = field(default=-1, name="external id")
    sequence: Any = field(default=-1, name="Sequence number")
    forward_thread: Any = field(default=0, name="Fwd thread id")
    stack: str = field(default="", name="Call stack")
    dims: Raw = field(default=Raw(), name="Input Dims")
    types: Raw = field(default=Raw(), name="Input type")
    size: _Bytes | None = field(default=None, name="Bytes")
    address: int = field(default=0, name="Addr")
    device_type: Annotated[int, Meta(ge=-1, le=127)] = field(default=0, name="Device Type")
    device_id: Annotated[int, Meta(ge=-1, le=4095)] = field(default=-1, name="Device Id")
    allocated: _Bytes = field(default=-1, name="Total Allocated")
    reserved: _Bytes = field(default=-1, name="Total Reserved")


class _Event(Event, gc=False):
    ts: Raw = Raw(b"null")  # a missing time is damage, not zero
    dur: Raw = Raw(b"null")
    args: _Args = _Args()


_KIND_OF_CATEGORY = {
    **dict.fromkeys(["cpu_op", "operator"], "operator"),
    **dict.fromkeys(["runtime", "driver"], "launch"),
    **dict.fromkeys(["gpu_memcpy", "gpu_memset", "memcpy", "memset"], "copy"),
    "kernel": "kernel",
    "collective": "collective",  # opscope's export marks collectives other than NCCL's so
    "user_annotation": "annotation",
    "python_function": "python",
}
_KIND_OF_INSTANT = {"[memory]": "memory", "[OutOfMemory]": "oom"}
_TASK = ("correlation", "external", "external_2021", "device", "stream")
_MEMORY = {
    "size": "i8",
    "allocated": "i8",
    "reserved": "i8",
    "device_type": "i2",
    "device_id": "i2",
}
_ARGS = {
    "operator": ("external", "external_2021", "sequence", "forward_thread"),
    "launch": ("correlation",),
    "kernel": _TASK,
    "collective": _TASK,
    "copy": _TASK,
    "annotation": (),
    "python": (),
    "memory": (),
    "oom": (),
}


class Numbering(dict[Any, int]):
    """Numbers its keys as they are first looked up."""

    def __missing__(self, key: Hashable) -> int:
        number = self[key] = len(self)
        return number

    def column(self, keys: list[Any]) -> Column:
        return np.fromiter(map(self.__getitem__, keys), np.int32, len(keys))


class Events:
    """`kinds` holds the columns of each kind of event. Readers pop them, to free the memory.

    All kinds have `begin`, `thread` and their arguments. Spans also have `end` and `name`.
    """

    def __init__(self, file: ChromeTrace) -> None:
        self.names = Numbering({"": 0})
        self.stacks = Numbering({"": 0})  # before 2022, operators carried theirs as text
        self.shapes = Numbering({(b"", b""): 0})
        self.threads = Numbering()  # (pid, tid) as text: one file can spell a tid both ways
        self._file = file
        # A buffer grows in place. Arrays kept for each batch would leave the heap full of holes.
        self.kinds = {kind: self._columns(kind, []) for kind in _ARGS}
        buffers: dict[tuple[str, str], bytearray] = defaultdict(bytearray)
        for batch in file.batches(_Event):
            for kind, events in _by_kind(batch).items():
                for key, values in self._columns(kind, events).items():
                    buffers[kind, key] += values.data
        for (kind, key), buffer in buffers.items():
            self.kinds[kind][key] = np.frombuffer(buffer, self.kinds[kind][key].dtype)

    def _columns(self, kind: str, events: list[_Event]) -> Columns:
        args = [event.args for event in events]
        spellings = Numbering()
        spelling = spellings.column([(event.pid, event.tid) for event in events])
        threads = self.threads.column([(str(pid), str(tid)) for pid, tid in spellings])
        names = [event.name for event in events]
        if kind == "python":  # built-ins have no line, and addresses make their names endless
            names = ["" if name.startswith("<built-in") else name for name in names]
        begin = self._file.nanoseconds([event.ts for event in events])
        columns = {"begin": begin, "thread": threads[spelling]}
        if kind in ("memory", "oom"):
            return columns | self._memory(args)
        if kind != "launch":
            columns["name"] = self.names.column(names)
            duration = self._file.nanoseconds([event.dur for event in events])
            columns["end"] = begin + np.maximum(duration, 0)
        columns |= {key: _ids(list(map(attrgetter(key), args))) for key in _ARGS[kind]}
        if "external" in columns:
            columns["external"] = np.maximum(columns["external"], columns.pop("external_2021"))
        if kind == "operator":
            columns["forward"] = columns.pop("forward_thread") <= 0
            columns["stack"] = self.stacks.column([a.stack for a in args])
            columns["shapes"] = self.shapes.column(
                [(bytes(a.dims), bytes(a.types)) if a.dims else (b"", b"") for a in args]
            )
        return columns

    def _memory(self, args: list[_Args]) -> Columns:
        if any(a.size is None for a in args):
            raise damaged(self._file.path, "a memory event has no Bytes")
        columns = {"address": np.array([a.address % 2**64 for a in args], np.uint64)}
        for key, dtype in _MEMORY.items():
            columns[key] = np.array(list(map(attrgetter(key), args)), dtype)
        return columns


def integer(text: str, default: Any) -> Any:
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else default


def _by_kind(batch: list[_Event]) -> dict[str, list[_Event]]:
    spans: dict[str | None, list[_Event]] = defaultdict(list)
    kinds: dict[str, list[_Event]] = defaultdict(list)
    for event in batch:
        if event.ph == "X":
            spans[event.cat].append(event)
        elif event.name in _KIND_OF_INSTANT:
            kinds[_KIND_OF_INSTANT[event.name]].append(event)
    for category, events in spans.items():
        category = (category or "").lower()
        if category.endswith(("_runtime", "_driver")):  # cuda_runtime, xpu_runtime and so on
            category = "runtime"
        if category in _KIND_OF_CATEGORY:
            kinds[_KIND_OF_CATEGORY[category]] += events
    return kinds


def _ids(values: list[Any]) -> Column:
    """-1 for anything but an integer."""
    try:
        return np.array(msgspec.convert(values, list[int], strict=False), np.int64)
    except (msgspec.ValidationError, OverflowError):
        return np.array([v if type(v) is int and abs(v) < 2**63 else -1 for v in values], np.int64)
