"""An msMemScope database, laid out as MindStudio Insight expects it."""

from __future__ import annotations

import heapq
import json
import math
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.formats.export.allocations import (
    changes,
    own_blocks,
    replayable_blocks,
    replayable_segments,
)
from opscope.formats.export.common import (
    Export,
    busy_devices,
    device_numbers,
    distinct_pids,
    rows,
    valid,
)
from opscope.formats.memscope.dump import is_dump
from opscope.formats.sqlite import is_sqlite
from opscope.log.codes import Role
from opscope.trace.lookup import at_rows
from opscope.trace.model import NEVER, KernelKind

# Insight reads the columns by position.
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE memscope_dump (
        "ID" INTEGER PRIMARY KEY, "Event" TEXT, "Event Type" TEXT, "Name" TEXT,
        "Timestamp(ns)" INTEGER, "Process Id" INTEGER, "Thread Id" INTEGER, "Device Id" TEXT,
        "Ptr" TEXT, "Attr" TEXT, "Call Stack(Python)" TEXT, "Call Stack(C)" TEXT
    );
"""
_NAME = re.compile(r"(?:memscope|leaks)_dump_[0-9]+\.db")
_OWNERS = {
    "": "PTA",
    "parameter": "PTA@model@weight",
    "gradient": "PTA@model@gradient",
    "optimizer_state": "PTA@model@optimizer_state",
}
_NONE = "N/A"


class _Row(NamedTuple):
    time_ns: int
    event: str
    type: str
    name: str
    process: int
    device: str
    thread: int = 0
    pointer: str = _NONE
    attributes: str = ""
    site: int = 0


def may_replace(path: Path) -> bool:
    return is_sqlite(path) and is_dump(path)


def write(export: Export, path: Path) -> None:
    trace = export.trace
    if not any(memory.allocated.levels.any() for memory in export.memory.values()):
        raise OpscopeError(f"{trace.path} has no allocations: export it with --to perfetto")
    if not _NAME.fullmatch(path.name):
        export.notes.append(
            "MindStudio Insight opens it only under a name like memscope_dump_1.db."
        )
    begin, end = trace.span()
    shift = max(2 - begin, 0)  # times must be positive, those of earlier blocks too
    pids = distinct_pids(trace)
    threads = dict(rows(trace.ops.process[::-1], trace.ops.thread[::-1]))

    @cache
    def stack(site_id: int) -> str:
        frames = trace.sites[site_id].call_path
        return valid("".join(f"{f.file}({f.line}): {f.function}\n" for f in frames))

    source = _Source(export, begin - 1)
    records = (
        (
            *(number, row.event, row.type, row.name, max(row.time_ns, begin - 1) + shift),
            pids[row.process],
            row.thread or threads.get(row.process, pids[row.process]),
            *(row.device, row.pointer, row.attributes, stack(row.site), ""),
        )
        for number, row in enumerate(source.all_rows(end + 1))
    )
    try:
        with closing(sqlite3.connect(path)) as database, database:
            database.executescript(_SCHEMA)
            database.executemany(f"INSERT INTO memscope_dump VALUES (?{', ?' * 11})", records)
    except sqlite3.OperationalError as error:
        raise OpscopeError(f"cannot write {path.name} ({error}): give -o another place") from None


def _attributes(**values: object) -> str:
    """Insight drops an event whose values are not strings."""
    return json.dumps({key: str(value) for key, value in values.items()}, separators=(",", ":"))


class _Source:
    """Each kind of row, in order of time."""

    def __init__(self, export: Export, start_ns: int) -> None:
        trace = self._trace = export.trace
        self._export, self._start_ns = export, start_ns
        self._text = [valid(text) for text in trace.strings]
        numbers = device_numbers(busy_devices(export) - {"cpu"})
        self._devices = {name: str(number) for name, number in numbers.items()}
        self._devices["cpu"] = "cpu"
        self._blocks = {device: replayable_blocks(export, device) for device in export.memory}
        self._address = np.zeros(len(trace.blocks), np.uint64)
        self._ids, spare = {}, len(trace.blocks) + 1
        for device, blocks in self._blocks.items():
            own = own_blocks(trace, device)
            self._address[own] = blocks.address[: len(own)]
            self._ids[device], spare = np.append(own + 1, spare), spare + 1
        self._spare_id = spare
        self._home = [self._busiest(process) for process in range(max(len(trace.processes), 1))]

    def _busiest(self, process: int) -> str:
        """Insight shows one device at a time, so operators and steps go on this one."""
        counts = {d: int((blocks.process == process).sum()) for d, blocks in self._blocks.items()}
        return self._devices[max(counts, key=lambda d: (counts[d] > 0, d != "cpu", counts[d]))]

    def all_rows(self, end_ns: int) -> Iterator[_Row]:
        home = self._home[0]
        yield _Row(self._start_ns, "SYSTEM", "START_TRACE", _NONE, 0, home)
        memory = [
            part(device) for part in (self._segments, self._memory) for device in self._blocks
        ]
        parts = [self._steps(), self._ops(), *memory, self._accesses(), self._kernels()]
        yield from heapq.merge(*parts, self._marks(), self._ooms(), key=itemgetter(0))
        yield _Row(end_ns, "SYSTEM", "STOP_TRACE", _NONE, 0, home)

    def _memory(self, device: str) -> Iterator[_Row]:
        blocks, reserved = self._blocks[device], self._export.memory[device].reserved
        times, row, sizes = changes(blocks)
        b = blocks.take(row)
        # The curve sums the processes, and a row is about one.
        known = len(np.unique(blocks.process)) == 1
        total = reserved.at(times) if reserved and known else np.zeros_like(sizes)
        thread = np.where(sizes > 0, at_rows(self._trace.ops.thread, b.op), 0)
        columns = (b.address, self._ids[device][row], b.category, b.process, thread)
        for time, size, whole, site, address, number, category, process, tid in rows(
            times, sizes, total, np.where(sizes > 0, b.site, b.free_site), *columns
        ):
            pointer, label = f"{address:#018x}", self._text[category]
            attributes = _attributes(
                allocation_id=number,
                addr=pointer,
                size=abs(size),
                **{"total": whole} if whole else {},
                owner=_OWNERS.get(label) or f"PTA@{label}",
            )
            event = "MALLOC" if size > 0 else "FREE"
            place = process, self._devices[device], tid
            yield _Row(time, event, "PTA", _NONE, *place, pointer, attributes, site)

    def _segments(self, device: str) -> Iterator[_Row]:
        if not len(self._blocks[device]):
            return  # without a pool above them, the driver's rows would pass for allocations
        segments = replayable_segments(self._export, device)
        first_id, self._spare_id = self._spare_id, self._spare_id + len(segments)
        times, row, sizes = changes(segments)
        for time, size, number, address, process in rows(
            times, sizes, row + first_id, segments.address[row], segments.process[row]
        ):
            pointer, event = f"{address:#018x}", "MALLOC" if size > 0 else "FREE"
            attributes = _attributes(allocation_id=number, addr=pointer, size=abs(size))
            place = process, self._devices[device], 0
            yield _Row(time, event, "HAL", _NONE, *place, pointer, attributes)

    def _ops(self) -> Iterator[_Row]:
        ops = self._trace.ops
        times = np.column_stack([ops.begin_ns, ops.end_ns]).ravel()
        order = np.argsort(times, kind="stable")[: (times != NEVER).sum()]
        op = order // 2
        for time, ends, name, process, thread, site in rows(
            times[order], order % 2, ops.name[op], ops.process[op], ops.thread[op], ops.site[op]
        ):
            kind = "ATEN_END" if ends else "ATEN_START"
            place = process, self._home[process], thread
            yield _Row(time, "OP_LAUNCH", kind, self._text[name], *place, site=0 if ends else site)

    def _accesses(self) -> Iterator[_Row]:
        trace, ops, blocks = self._trace, self._trace.ops, self._trace.blocks
        a = trace.accesses
        a = a.take((a.role < Role.VIEW) & (a.op >= 0) & (at_rows(self._address, a.block) != 0))
        times = np.maximum(ops.begin_ns[a.op], blocks.alloc_ns[a.block])
        order = np.argsort(times, kind="stable")
        a = a.take(order)
        of_block = (a.block + 1, self._address[a.block], blocks.device[a.block])
        of_op = (ops.name[a.op], ops.process[a.op], ops.thread[a.op])
        for time, role, layout_id, offset, number, address, device, name, process, thread in rows(
            times[order], a.role, a.layout, a.offset, *of_block, *of_op
        ):
            layout = trace.layouts[layout_id]
            pointer = f"{address + offset * layout.itemsize:#018x}"
            attributes = _attributes(
                allocation_id=number,
                addr=pointer,
                size=math.prod(layout.shape) * layout.itemsize,
                type="PTA",
                dtype=f"torch.{layout.dtype}",
                shape=f"torch.Size({list(layout.shape)})",
            )
            kind = "READ" if role == Role.READ else "WRITE"
            place = process, self._devices[trace.strings[device]], thread
            yield _Row(time, "ACCESS", kind, self._text[name], *place, pointer, attributes)

    def _kernels(self) -> Iterator[_Row]:
        k = self._trace.kernels.take(self._trace.kernels.kind == KernelKind.COMPUTE)
        launch_ns = np.minimum(np.where(k.launch_ns < 0, NEVER, k.launch_ns), k.begin_ns - 1)
        times = np.column_stack([launch_ns, k.begin_ns, k.end_ns]).ravel()
        order = np.argsort(times, kind="stable")
        # The ids tie a kernel's three rows together, so its row number stands in for a missing one.
        task = np.where(k.task_id < 0, np.arange(len(k)), k.task_id)[order // 3]
        k = k.take(order // 3)
        thread = at_rows(self._trace.ops.thread, k.op)
        for time, stage, name, process, device, tid, stream, task_id in rows(
            times[order], order % 3, k.name, k.process, k.device, thread, k.stream.clip(0), task
        ):
            kind = ("KERNEL_LAUNCH", "KERNEL_EXECUTE_START", "KERNEL_EXECUTE_END")[stage]
            place = process, self._devices[self._trace.strings[device]], tid
            attributes = _attributes(streamId=stream, taskId=task_id)
            yield _Row(time, "KERNEL_LAUNCH", kind, self._text[name], *place, _NONE, attributes)

    def _steps(self) -> list[_Row]:
        steps = self._trace.steps
        edges = (
            _Row(time, "MSTX", kind, name, process, self._home[process])
            for begin, end, process in rows(steps.begin_ns, steps.end_ns, steps.process)
            for time, kind, name in (
                (begin, "Range_start", "step start"),
                (end, "Range_end", _NONE),
            )
        )
        return sorted(edges, key=itemgetter(0))

    def _marks(self) -> list[_Row]:
        marks = self._trace.marks
        return sorted(
            _Row(time, "MSTX", "Mark", self._text[name], process, self._home[process])
            for time, name, process in rows(marks.time_ns, marks.name, marks.process)
        )

    def _ooms(self) -> Iterator[_Row]:
        o = self._trace.ooms
        for time, size, device, process, site in sorted(
            rows(o.time_ns, o.size.clip(0), o.device, o.process, o.site)
        ):
            place = process, self._devices[self._trace.strings[device]], 0
            attributes = _attributes(req_size=size)
            yield _Row(time, "OOM_DETAIL", "OOM_TRIGGER", _NONE, *place, _NONE, attributes, site)
