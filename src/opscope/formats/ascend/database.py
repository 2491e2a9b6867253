"""The database of the PyTorch profiler or of msprof. Tables are scanned, then joined as arrays."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

from opscope.formats.ascend.file_data import (
    Allocations,
    FileData,
    Readings,
    Spans,
    first_release,
    or_unknown,
)
from opscope.formats.cann import parse_stack
from opscope.formats.cells import LARGEST, is_blank, normalise
from opscope.formats.files import damaged
from opscope.formats.sqlite import Database, open_database
from opscope.trace.columns import find, look_up, translate
from opscope.trace.lookup import at_rows
from opscope.trace.model import BEFORE, NEVER, KernelKind, Kernels, Steps, Trace
from opscope.trace.sites import Site
from opscope.trace.table import Column

_OPERATOR = 50001  # in PYTORCH_API.type; the others are queue events and Python functions
_THREAD = 2**32 - 1  # the low half of a globalTid. The high half is the pid.


def read_database(path: Path, trace: Trace) -> FileData:
    with open_database(path) as database:
        reader = _Reader(database, trace)
        data = FileData(complete=database.complete)
        reader.identify_process()
        reader.add_kernels(data, *reader.add_spans(data))
        reader.add_memory(data)
        number, begin, end = reader.table("STEP_TIME", "id startNs endNs")
        data.steps = Steps(begin, end, number).take((begin >= 0) & (end >= begin))
        return data


class _Reader:
    def __init__(self, database: Database, trace: Trace) -> None:
        self.database = database
        self.trace = trace
        self.strings = {
            int(key): value
            for rows in database.chunks("STRING_IDS", ("id", "value"), "TEXT")
            for key, value in rows
            if key.isdecimal() and len(key) < 20
        }

    def table(self, name: str, required: str, optional: str = "") -> Column:
        """One row of integers for each column, -1 for NULL. A missing table has no rows."""
        columns, names = self.database.columns(name), f"{required} {optional}".split()
        for title in required.split():
            if columns and normalise(title) not in columns:
                raise damaged(self.database.path, f"{name} has no column {title}")
        chunks = [np.array(rows, np.int64) for rows in self.database.chunks(name, names, "INTEGER")]
        values = np.concatenate([np.zeros((0, len(names)), np.int64), *chunks]).T
        for title, column in zip(names, values, strict=True):
            measured = title.endswith(("Ns", "Time", "stamp", "size", "Allocated", "Reserved"))
            if measured and ((column < -LARGEST) | (column > LARGEST)).any():
                raise damaged(self.database.path, f"{name}.{title} is out of range")
        return values

    def labels(self, ids: Column, spelling: Callable[[str], str] = str) -> Column:
        def add(key: int) -> int:
            text = self.strings.get(key, "")
            return 0 if is_blank(text) else self.trace.strings.add(spelling(text))

        return translate(ids, add)

    def devices(self, ids: Column) -> Column:
        return translate(
            or_unknown(ids), lambda n: self.trace.strings.add(f"npu:{n}") if n >= 0 else 0
        )

    def identify_process(self) -> None:
        process = self.trace.processes[0]
        (ranks,) = self.table("RANK_DEVICE_MAP", "", "rankId")
        if len(known := np.unique(ranks[or_unknown(ranks) >= 0])) == 1:
            process.rank = int(known[0])
        for rows in self.database.chunks("HOST_INFO", ["hostName"], "TEXT"):
            process.host = rows[0][0]

    def add_spans(self, data: FileData) -> tuple[Column, Column]:
        """Also gives the connection ids of device tasks, and the span that launched each."""
        table = self.table(
            "PYTORCH_API",
            "startNs endNs globalTid name",
            "type connectionId sequenceNumber callchainId",
        )
        begin, end, _, _, kind, *_ = table
        usable = np.isin(kind, (_OPERATOR, -1)) & (begin >= 0) & (end >= begin)
        begin, end, thread, name, _, connection, sequence, chain = table[:, usable]
        data.spans = Spans(
            begin, end, self.labels(name), thread & _THREAD, self._sites(chain), sequence
        )
        if len(thread):
            self.trace.processes[0].pid = int(thread[0] >> 32)
        own, theirs = self.table("CONNECTION_IDS", "id connectionId")
        span = find(connection, own)
        return theirs[span >= 0], span[span >= 0]

    def add_kernels(self, data: FileData, connections: Column, launchers: Column) -> None:
        begin, end, task, device, stream, connection, task_id, task_type, pid = self.table(
            "TASK",
            "startNs endNs globalTaskId",
            "deviceId streamId connectionId taskId taskType globalPid",
        )
        if len(pid) and pid[0] > 0 and self.trace.processes[0].pid is None:
            self.trace.processes[0].pid = int(pid[0])
        described, name, op_type = self.table("COMPUTE_TASK_INFO", "globalTaskId name", "opType")
        info = find(described, task)
        copy_types = [
            key for key, text in self.strings.items() if text.startswith(("MEMCPY", "MEMSET"))
        ]
        tasks = Kernels(
            begin_ns=begin,
            end_ns=end,
            name=self.labels(np.where(info >= 0, at_rows(name, info, -1), task_type)),
            kind=np.where(info >= 0, KernelKind.COMPUTE, KernelKind.COPY),
            type=self.labels(at_rows(op_type, info, -1)),
            device=self.devices(device),
            stream=or_unknown(stream),
            task_id=or_unknown(task_id),
        )
        chosen = (info >= 0) | np.isin(task_type, [key for key in copy_types if key < 2**63])
        begin, end, name, op_type, links, own_device = self.table(
            "COMMUNICATION_OP", "startNs endNs opName", "opType connectionId deviceId"
        )
        collectives = Kernels(
            begin_ns=begin,
            end_ns=end,
            name=self.labels(name),
            kind=np.full(len(begin), KernelKind.COMMUNICATION),
            type=self.labels(op_type),
            device=self.devices(
                np.where(own_device >= 0, own_device, look_up(connection, device, links))
            ),
        )
        kernels = Kernels.concatenate([tasks.take(chosen), collectives])
        if ((kernels.begin_ns < 0) | (kernels.end_ns < kernels.begin_ns)).any():
            raise damaged(self.database.path, "a task has no start, or ends before it")
        links = np.concatenate([connection[chosen], links])
        span = look_up(connections, launchers, links)
        call_begin, call = self.table("CANN_API", "", "startNs connectionId")
        launch_ns = at_rows(data.spans.begin_ns, span, -1)
        kernels.launch_ns = np.where(span >= 0, launch_ns, look_up(call, call_begin, links))
        data.kernels, data.launch_threads = kernels, at_rows(data.spans.thread, span, -1)

    def add_memory(self, data: FileData) -> None:
        time, component, allocated, reserved, device = self.table(
            "MEMORY_RECORD", "timestamp component totalAllocated", "totalReserved deviceId"
        )
        if not len(time):  # msprof knows only the operators' workspace
            time, component, allocated, reserved, device = self.table(
                "NPU_OP_MEM", "timestampNs", "component totalAllocate totalReserve deviceId"
            )
        pools = Readings(
            time, self.labels(component, normalise), self.devices(device), allocated, reserved
        )
        time, scope, used, device = self.table("NPU_MEM", "", "timestampNs type hbm deviceId")
        samples = Readings(time, self.labels(scope, normalise), self.devices(device), reserved=used)
        readings = Readings.concatenate([pools, samples])
        data.readings = readings.take(readings.time_ns >= 0)
        size, alloc_ns, free_ns, name, device, stream, active_free_ns, *totals = self.table(
            "OP_MEMORY",
            "size allocationTime releaseTime",
            "name deviceId streamPtr activeReleaseTime allocationTotalAllocated"
            " allocationTotalReserved releaseTotalAllocated releaseTotalReserved",
        )
        free_ns = first_release(free_ns, active_free_ns)
        # Unlike the CSV, this table does not mark the operators' workspace in its names.
        (workspace_times,) = self.table("NPU_OP_MEM", "timestampNs")
        workspace = np.isin(alloc_ns, workspace_times) & (stream <= 0)
        data.allocations = Allocations(
            np.abs(size),
            np.where(workspace, self.trace.strings.add("cann::workspace"), self.labels(name)),
            self.devices(device),
            stream.clip(0),
            np.where(alloc_ns < 0, BEFORE, alloc_ns),
            np.where(free_ns < 0, NEVER, free_ns),
            *totals,
        )

    def _sites(self, chains: Column) -> Column:
        chain, line, depth = self.table("PYTORCH_CALLCHAINS", "id stack", "stackDepth")
        order = np.lexsort((depth, chain))
        chain, lines = chain[order], line[order].tolist()
        ids, starts = np.unique(chain, return_index=True)
        known: dict[tuple[int, ...], int] = {}
        sites = []
        for start, stop in zip(starts.tolist(), [*starts[1:].tolist(), len(lines)], strict=False):
            if (stack := tuple(lines[start:stop])) not in known:
                text = "\n".join(self.strings.get(key, "") for key in stack)
                known[stack] = self.trace.sites.add(Site(parse_stack(text)))
            sites.append(known[stack])
        return look_up(ids, np.array(sites, np.int64), chains, 0)
