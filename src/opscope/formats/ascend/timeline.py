"""trace_view.json and msprof's timeline: host ranges, device tasks and the flows between them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct, field

from opscope.formats.ascend.file_data import NOT_A_KERNEL, FileData, Spans, task_kind
from opscope.formats.cann import parse_stack
from opscope.formats.chrome_trace import ChromeTrace, Event
from opscope.formats.files import damaged
from opscope.formats.nesting import latest
from opscope.trace.columns import look_up
from opscope.trace.lookup import at_rows
from opscope.trace.model import KernelKind, Kernels, Trace
from opscope.trace.sites import Site
from opscope.trace.table import Column, Pool

_FLOW_SLACK_NS = 1000  # older files round a flow's end and its task's start differently
_FLOWS = ("async_npu", "HostToDevice")  # from an operator, and from a call into CANN


class _Args(Struct, frozen=True, gc=False):
    name: Any = None
    labels: Any = None
    stack: Any = field(default="", name="Call stack")
    sequence: Any = field(default=-1, name="Sequence number")
    task_type: Any = field(default=None, name="Task Type")
    task_id: Any = field(default=-1, name="Task Id")
    batch_id: Any = field(default=-1, name="Batch Id")


class _Event(Event, gc=False):
    id: int | float | str | None = None  # of a flow; `jq` makes a float of a long one
    args: _Args | None = None


def read_timelines(paths: Sequence[Path], trace: Trace) -> FileData:
    """Several files are slices of one timeline."""
    reader = _Reader(trace)
    complete = True
    for path in paths:
        file = ChromeTrace(path)
        for events in file.batches(_Event):
            reader.add(file, events)
        complete &= file.complete
    spans = Spans(*reader.columns("spans", 6))
    kernels, tracks = reader.kernels()
    threads = reader.link(kernels, tracks)
    return FileData(kernels=kernels, launch_threads=threads, spans=spans, complete=complete)


class _Reader:
    """Metadata can come last, so events are kept by track, a pid and tid, until the end."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.tracks, self.flow_ids = Pool(), Pool()
        self.process_names: dict[Any, str] = {}
        self.process_labels: dict[Any, str] = {}
        self.thread_names: dict[Any, str] = {}
        self.batches: dict[str, list[Column]] = {"spans": [], "tasks": [], "flows": []}
        self._site = cache(lambda text: trace.sites.add(Site(parse_stack(text))))
        self._kind = cache(task_kind)

    def add(self, file: ChromeTrace, events: list[_Event]) -> None:
        spans, tasks, flows = [], [], []
        for event in events:
            if event.ph == "X":
                if event.cat == "cpu_op":
                    spans.append(event)
                elif not event.cat and self._may_be_task(event):
                    tasks.append(event)
            elif event.cat in _FLOWS and event.ph in ("s", "f"):
                flows.append(event)
            elif event.ph == "M" and event.args:
                self._add_metadata(event, event.args)
        if spans and (pid := _integer(spans[0].pid)) >= 0:
            self.trace.processes[0].pid = self.trace.processes[0].pid or pid
        self._keep("spans", file, spans, [self._span(e, e.args or _Args()) for e in spans])
        self._keep("tasks", file, tasks, [self._task(e, e.args or _Args()) for e in tasks])
        self._keep("flows", file, flows, [self._flow(event) for event in flows])

    def columns(self, table: str, width: int) -> Column:
        return np.concatenate([np.zeros((width, 0), np.int64), *self.batches[table]], axis=1)

    def kernels(self) -> tuple[Kernels, Column]:
        begin, end, name, track, kind, task_id, batch_id = self.columns("tasks", 7)
        device = np.array([self._device(pid) for pid, _ in self.tracks], np.int64)
        stream = np.array([self._stream(key) for key in self.tracks], np.int64)
        of_collectives = np.array([self._lists_collectives(key) for key in self.tracks], bool)
        named = np.array([text.lower().startswith("hcom_") for text in self.trace.strings])[name]
        # A file cut before its metadata still has the collectives' names.
        unnamed = np.array([pid not in self.process_names for pid, _ in self.tracks], bool)[track]
        collective = (kind < 0) & (of_collectives[track] | (named & unnamed))
        kernels = Kernels(
            begin_ns=begin,
            end_ns=end,
            name=name,
            kind=np.where(collective, KernelKind.COMMUNICATION, kind.clip(0)),
            device=device[track],
            stream=np.where(collective, -1, stream[track]),
            task_id=task_id,
            batch_id=batch_id,
        )
        real = collective | (kind >= 0)
        return kernels.take(real), track[real]

    def link(self, kernels: Kernels, tracks: Column) -> Column:
        """Set each kernel's launch time. Gives the thread of the operator that launched it."""
        time, _, source, is_start, flow, track, thread = self.columns("flows", 7)
        threads, kernels.launch_ns = np.full(len(kernels), -1), np.full(len(kernels), -1)
        for index in reversed(range(len(_FLOWS))):
            starts = np.flatnonzero((source == index) & (is_start == 1))
            ends = np.flatnonzero((source == index) & (is_start == 0))
            exact = latest(track[ends], time[ends], tracks, kernels.begin_ns)
            near = latest(track[ends], time[ends], tracks, kernels.begin_ns + _FLOW_SLACK_NS)
            end_ns = np.append(time[ends], -(2**62))
            end = np.where(end_ns[exact] == kernels.begin_ns, exact, near)
            end[np.abs(end_ns[end] - kernels.begin_ns) > _FLOW_SLACK_NS] = -1
            start = look_up(flow[starts], starts, at_rows(flow[ends], end, -1))
            kernels.launch_ns[start >= 0] = time[start[start >= 0]]
            if _FLOWS[index] == "async_npu":
                threads[start >= 0] = thread[start[start >= 0]]
        return threads

    def _may_be_task(self, event: _Event) -> bool:
        if event.args and event.args.task_type is not None:
            return self._kind(str(event.args.task_type), event.name) != NOT_A_KERNEL
        return self.process_names.get(event.pid, "HCCL") in ("HCCL", "Communication")

    def _keep(self, table: str, file: ChromeTrace, events: list[_Event], rows: list[Any]) -> None:
        if events:
            begin = file.nanoseconds([event.ts for event in events])
            duration = file.nanoseconds([event.dur for event in events])
            if begin.min() < 0:
                raise damaged(file.path, "a time is negative")
            times = [begin, begin + duration.clip(0)]
            self.batches[table].append(np.vstack([times, np.array(rows, np.int64).T]))

    def _span(self, event: _Event, args: _Args) -> tuple[int, ...]:
        site = self._site(args.stack) if isinstance(args.stack, str) else 0
        return (
            self.trace.strings.add(event.name),
            _integer(event.tid),
            site,
            _integer(args.sequence),
        )

    def _task(self, event: _Event, args: _Args) -> tuple[int, ...]:
        # Without a type it is a collective or nothing, which only its track's name can tell.
        kind = -1 if args.task_type is None else self._kind(str(args.task_type), event.name)
        name, track = self.trace.strings.add(event.name), self.tracks.add((event.pid, event.tid))
        return name, track, kind, _integer(args.task_id), _integer(args.batch_id)

    def _flow(self, event: _Event) -> tuple[int, ...]:
        source, track = _FLOWS.index(event.cat), self.tracks.add((event.pid, event.tid))
        return source, event.ph == "s", self.flow_ids.add(event.id), track, _integer(event.tid)

    def _add_metadata(self, event: _Event, args: _Args) -> None:
        if event.name == "process_name":
            self.process_names[event.pid] = str(args.name)
        elif event.name == "process_labels":
            self.process_labels[event.pid] = str(args.labels)
        elif event.name == "thread_name":
            self.thread_names[event.pid, event.tid] = str(args.name)

    def _lists_collectives(self, track: tuple[Any, Any]) -> bool:
        """The other threads of that process, named Plane, list the tasks of each collective."""
        in_hccl = self.process_names.get(track[0]) in ("HCCL", "Communication")
        return in_hccl and "Communication" in self.thread_names.get(track, "")

    def _device(self, pid: Any) -> int:
        if match := re.search(r"NPU\W?(\d{1,5})", self.process_labels.get(pid, "")):
            return self.trace.strings.add(f"npu:{match[1]}")
        # msprof packs a pid from the host's, the row's rank on screen and five bits of device.
        pid = _integer(pid)
        packed = pid >= 2**10 and (pid >> 5) % 32 >= 12 and pid % 32 < 31
        return self.trace.strings.add(f"npu:{pid % 32}") if packed else 0

    def _stream(self, track: tuple[Any, Any]) -> int:
        match = re.search(r"Stream (\d{1,9})", self.thread_names.get(track, str(track[1])))
        return int(match[1]) if match else _integer(track[1])


def _integer(value: Any) -> int:
    if isinstance(value, str) and value.isdecimal() and len(value) < 19:
        return int(value)
    return value if isinstance(value, int) and 0 <= value < 2**62 else -1
