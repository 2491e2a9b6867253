"""Decode a dump's cells. The generations differ in their columns, names and units."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from opscope.formats import cells
from opscope.formats.cann import device_name, parse_stack
from opscope.formats.cells import (
    LARGEST,
    MISSING,
    BadCell,
    is_blank,
    mapped,
    mapped_pairs,
    normalise,
)
from opscope.formats.chunk import Chunk
from opscope.formats.memscope.events import Allocator, Events, Kind, layout, operator_name
from opscope.trace.model import Trace
from opscope.trace.sites import Site
from opscope.trace.table import Column

TIMES = ("timestampns", "timestampus", "timestamp")
STACKS = ("callstackpython", "callstackc")
_ALLOCATORS = {
    "hal": Allocator.HAL,
    "": Allocator.HAL,
    "na": Allocator.HAL,
    "host": Allocator.HOST,
    "hostpinned": Allocator.HOST,
    "pta": Allocator.PTA,
    "pytorch": Allocator.PTA,
    "ptacaching": Allocator.PTA,
    "ptaworkspace": Allocator.WORKSPACE,
    "atb": Allocator.ATB,
    "mindspore": Allocator.MINDSPORE,
}
_MEMORY = {"malloc": Kind.MALLOC, "free": Kind.FREE}
_KINDS: dict[str, dict[Any, Kind]] = {
    "access": {"read": Kind.READ, "write": Kind.WRITE, None: Kind.READ_OR_WRITE},
    "oplaunch": dict.fromkeys(("atenstart", "atbstart"), Kind.OP_BEGIN)
    | dict.fromkeys(("atenend", "atbend"), Kind.OP_END),
    "kernellaunch": {
        "kernelexecutestart": Kind.KERNEL_BEGIN,
        "kernelexecuteend": Kind.KERNEL_END,
        "kernelstart": Kind.OTHER,  # ATB's host side of a launch that has a row of its own
        "kernelend": Kind.OTHER,
        None: Kind.LAUNCH,
    },
    "mstx": {"mark": Kind.MARK, "rangestart": Kind.RANGE_BEGIN, "rangeend": Kind.RANGE_END},
    "system": {"step": Kind.STEP_END},
    "oomdetail": {"oomtrigger": Kind.OOM},
    "snapshot": {None: Kind.SNAPSHOT},
    "aclitfrecord": {},
    "cleanup": {},
}
_CATEGORIES = {"weight": "parameter", "optimizer_state": "optimizer_state", "gradient": "gradient"}
_NO_LABEL = re.compile(r"pta|ops|aten|model|", re.IGNORECASE)
_HEXADECIMAL = re.compile(r"\s*0[xX][0-9a-fA-F]{1,16}\s*")
_UNKNOWN_EVENT = 255
# Epoch times from 1973 on: nanoseconds are above this range, and microseconds within it.
_EPOCH_MICROSECONDS = (10**14, 10**17)


class Decoder:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.rounded = ""
        self.skipped = 0
        self._name = cache(self._add_name)
        self._site = cache(self._add_site)
        self._layout = cache(lambda dtype, shape: trace.layouts.add(layout(dtype, shape)))
        self._category = cache(lambda owner: trace.strings.add(_category(owner)))

    def decode(self, chunk: Chunk) -> Events:
        codes = mapped_pairs(chunk.text("event"), chunk.text("eventtype"), _classify)
        allocator, kind = np.divmod(codes, 256)
        time_ns = chunk.times(*TIMES, scale=1)
        chunk.require(time_ns >= 0, *TIMES)
        self.rounded = self.rounded or chunk.rounded
        in_microseconds = (time_ns < _EPOCH_MICROSECONDS[1]) & (
            (time_ns >= _EPOCH_MICROSECONDS[0]) | ("timestampns" not in chunk.columns)
        )
        chunk.require(~in_microseconds | (time_ns < LARGEST // 1000), *TIMES)
        pid = chunk.numbers("processid")
        events = Events(
            time_ns=np.where(in_microseconds, time_ns * 1000, time_ns),
            serial=chunk.numbers("id", "recordindex"),
            kind=kind,
            allocator=allocator,
            device=chunk.convert(lambda c: self.trace.strings.add(device_name(c)), "deviceid"),
            name=chunk.convert(self._name, "name"),
            process=np.maximum(pid, 0),
            thread=np.maximum(chunk.numbers("threadid"), 0),
            address=chunk.convert(_pointer, "ptr", "addr", dtype=np.uint64),
            size=chunk.numbers("sizebyte"),
            used=chunk.numbers("totalallocatedbyte"),
            total=chunk.numbers("totalreservedbyte"),
            detail=np.zeros(len(kind)),
            shadow=np.zeros(len(kind)),
            site=mapped_pairs(chunk.text(STACKS[0]), chunk.text(STACKS[1]), self._site),
        )
        if "attr" in chunk.columns:
            try:
                self._read_attributes(chunk.text("attr"), events)
            except BadCell as error:
                raise chunk.bad_cell("attr", error) from None
        else:  # the earliest dumps name no range, and recorded only those of steps
            events.name[kind == Kind.RANGE_BEGIN] = self._name("step start")
        memory = allocator != Allocator.NONE
        chunk.require(~memory | (pid >= 0), "processid")
        plausible = (events.size == MISSING) | (abs(events.size) < 2**50)
        chunk.require(~memory | plausible, "attr", "sizebyte")
        lost = (kind == _UNKNOWN_EVENT) | ((kind == Kind.MALLOC) & (events.size < 0))
        self.skipped += int(lost.sum())
        return events.take(~lost) if lost.any() else events

    def _read_attributes(self, texts: Sequence[str], events: Events) -> None:
        def rows_of(*kinds: Kind) -> tuple[Column, _Attributes]:
            rows = np.flatnonzero(np.isin(events.kind, kinds))
            return rows, _Attributes([texts[row] for row in rows.tolist()])

        rows, found = rows_of(Kind.MALLOC, Kind.FREE)
        events.size[rows], events.used[rows], events.total[rows] = (
            cells.numbers(found.values(key)) for key in ("size", "used", "total")
        )
        events.detail[rows] = mapped(found.values("owner"), self._category)
        events.shadow[rows] = mapped(found.values("shadow"), lambda flag: normalise(flag) == "true")
        rows, found = rows_of(Kind.READ, Kind.WRITE, Kind.READ_OR_WRITE)
        shapes = found.values("shape", r'[^\[:\n]*\[[^\]\n]*|[^:}"\n]*')
        events.detail[rows] = mapped_pairs(found.values("dtype"), shapes, self._layout)
        rows, found = rows_of(Kind.KERNEL_BEGIN, Kind.KERNEL_END, Kind.LAUNCH)
        stream, task = (cells.numbers(found.values(key)) for key in ("streamid", "taskid"))
        events.address[rows] = (stream.clip(0, 2**31 - 1) << 32) + task.clip(0, 2**32 - 1)
        rows, found = rows_of(Kind.OOM)
        events.size[rows] = np.maximum(
            *(cells.numbers(found.values(k)) for k in ("req_size", "size"))
        )
        rows, found = rows_of(Kind.SNAPSHOT)
        events.used[rows], events.total[rows] = (
            cells.numbers(found.values(key)) for key in ("allocated", "reserved")
        )

    def _add_name(self, name: str) -> int:
        name = name.strip().strip('"').strip()
        return self.trace.strings.add("" if is_blank(name) else operator_name(name))

    def _add_site(self, python: str, native: str) -> int:
        return self.trace.sites.add(Site(parse_stack(python) or parse_stack(native)))


class _Attributes:
    """Cells like `{size:512,owner:}` or its JSON, searched as one text for speed."""

    def __init__(self, texts: list[str]) -> None:
        self.count = len(texts)
        text = "\n".join(texts)
        if text.count("\n") >= self.count:
            text = "\n".join(cell.replace("\n", " ") for cell in texts)
        text = text.replace('"', "").replace("{", ",")
        self.text = re.sub(r"(?<=[,:]) +", "", text) if " " in text else text
        self.lowered = self.text.lower()

    def values(self, key: str, value: str = r"[^,}\n]*") -> list[str]:
        found = [""] * self.count
        if f",{key}:" not in self.lowered:
            return found
        text = self.text if key == "owner" else self.lowered
        return re.findall(rf"(?m)^(?:.*?,(?i:{key}):({value}))?.*$", text)


@cache
def _classify(event: str, kind: str) -> int:
    """The allocator times 256, plus the kind."""
    event, kind = normalise(event), normalise(kind)
    if kind in _MEMORY:  # the earliest dumps put a pool's name first
        event, kind = kind, event
    if event in _MEMORY and kind in _ALLOCATORS:
        return _ALLOCATORS[kind] * 256 + _MEMORY[event]
    kinds = _KINDS.get(event)
    return _UNKNOWN_EVENT if kinds is None else kinds.get(kind, kinds.get(None, Kind.OTHER))


def _pointer(cell: str) -> int:
    if _HEXADECIMAL.fullmatch(cell):
        return int(cell, 16)
    if cell.isdecimal() and len(cell) <= 20 and int(cell) < 2**64:
        return int(cell)
    return max(int(cells.numbers([cell])[0]), 0)


def _category(owner: str) -> str:
    """A recording's name for a known detail, or else the most specific of the labels."""
    labels = [label for label in owner.strip().split("@") if not _NO_LABEL.fullmatch(label)]
    if not labels or is_blank(labels[-1]):
        return ""
    if labels[0].upper() == "CANN":
        return "@".join(labels)
    return _CATEGORIES.get(labels[-1].lower(), labels[-1])
