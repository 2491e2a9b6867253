"""A Chrome trace in torch.profiler's dialect, for ui.perfetto.dev and the tools that read those."""

from __future__ import annotations

import gzip
import json
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from opscope.formats.chrome_trace import opening_text
from opscope.formats.export.allocations import changes, own_blocks
from opscope.formats.export.common import (
    Export,
    Memory,
    busy_devices,
    device_numbers,
    distinct_pids,
    rows,
    valid,
)
from opscope.formats.torch_names import DEVICE_TYPES, PRIVATE_USE, ROCM
from opscope.log.codes import Role
from opscope.trace.lookup import at_rows
from opscope.trace.model import BEFORE, NEVER, KernelKind, Ops, Process
from opscope.trace.table import Column

_TYPE_CODES = {name: code for code, name in DEVICE_TYPES.items() if code != ROCM}
_LARGE_BYTES = 2**29
_COMPRESSED = (".gz", ".pftrace", ".perfetto-trace", ".perfetto")  # Perfetto unpacks by content


def may_replace(path: Path) -> bool:
    return bool(opening_text(path))


def write(export: Export, path: Path) -> None:
    events, size = _Events(export), 0
    header: dict[str, Any] = {
        "schemaVersion": 1,
        "displayTimeUnit": "ns",
        # Times count from here: a double cannot hold the nanoseconds of a Unix time.
        "baseTimeNanoseconds": events.begin_ns,
    }
    if len(export.trace.processes) == 1 and (rank := export.trace.processes[0].rank) is not None:
        header["distributedInfo"] = {"rank": rank}
    zipped = path.suffix in _COMPRESSED
    with gzip.open(path, "wt", compresslevel=3) if zipped else path.open("w") as file:
        file.write(f'{json.dumps(header)[:-1]}, "traceEvents": [')
        for event in events:
            size += file.write(f"{',' if size else ''}\n{{{event}}}")
        file.write("\n]}\n")
    if not export.trace.timed:
        export.notes.append("The input has no times: the time axis only gives the order of events.")
    if size > _LARGE_BYTES:
        export.notes.append(
            "A browser may struggle with this much: export a few --steps, or open it with"
            " `trace_processor --httpd`."
        )


def _category(kind: int, name: str) -> str:
    # The dialect knows NCCL's collectives by name. Any other would pass for compute.
    if kind == KernelKind.COMMUNICATION and "nccl" not in name.lower():
        return "collective"
    return "gpu_memcpy" if kind == KernelKind.COPY else "kernel"


def _quoted(text: str) -> str:
    return json.dumps(valid(text))


def _micro(nanoseconds: int) -> str:
    return f"{nanoseconds // 1000}.{nanoseconds % 1000:03}"


class _Events:
    """The members of each event's JSON object, as text."""

    def __init__(self, export: Export) -> None:
        trace = self._trace = export.trace
        self._export = export
        self.begin_ns, self._end_ns = trace.span()
        self._text = [_quoted(text) for text in trace.strings]
        self._site = cache(self._site_arguments)
        self._processes = trace.processes or [Process()]
        self._pids = distinct_pids(trace)
        self._numbers = device_numbers(busy_devices(export))
        self._device_pids = {name: max(self._pids) + 1 + n for name, n in self._numbers.items()}
        # Perfetto's thread ids have 32 bits, and it takes 0 for the idle task.
        threads = np.unique(trace.ops.thread).tolist()
        fit = all(0 < thread < 2**30 for thread in threads)
        self._tids = {thread: thread if fit else n for n, thread in enumerate(threads, 1)}
        self._last_tid = max([*self._tids.values(), *self._device_pids.values(), *self._pids])
        self._tracks: dict[tuple[int, str], int] = {}

    def __iter__(self) -> Iterator[str]:
        for pid, process in zip(self._pids, self._processes, strict=True):
            name = f"pid {process.pid}" if process.pid else "host"
            yield _name(
                "process", pid, 0, name if process.rank is None else f"rank {process.rank}, {name}"
            )
        for device, pid in self._device_pids.items():
            yield _name("process", pid, 0, device)
        yield from self._ops()
        yield from self._kernels()
        yield from self._annotations()
        for device, memory in self._export.memory.items():
            yield from self._counters(device, memory)
            yield from self._allocations(device, memory)
        yield from map(self._finding, self._export.findings)
        for (pid, name), tid in self._tracks.items():
            yield _name("thread", pid, tid, name)

    def _track(self, pid: int, name: str) -> str:
        tid = self._tracks.setdefault((pid, name), self._last_tid + 1 + len(self._tracks))
        return f'"pid":{pid},"tid":{tid}'

    def _at(self, time_ns: int) -> str:
        return f'"ts":{_micro(max(time_ns - self.begin_ns, 0))}'

    def _span(self, category: str, name: str, track: str, begin: int, end: int) -> str:
        begin = max(begin, self.begin_ns)
        duration = _micro(max((self._end_ns if end == NEVER else end) - begin, 0))
        return (
            f'"ph":"X","cat":"{category}","name":{name},{track},{self._at(begin)},"dur":{duration}'
        )

    def _instant(self, category: str, name: str, track: str, time_ns: int) -> str:
        return f'"ph":"i","s":"t","cat":"{category}","name":{name},{track},{self._at(time_ns)}'

    def _thread(self, process: int, thread: int) -> str:
        return f'"pid":{self._pids[process]},"tid":{self._tids[thread]}'

    def _site_arguments(self, site_id: int) -> str:
        site = self._trace.sites[site_id]
        line = f"{site.location.file}:{site.location.line}" if site.location else ""
        known = {"line": line, "module": site.module, "scope": site.scope, "backward": site.node}
        return "".join(f',"{key}":{_quoted(text)}' for key, text in known.items() if text)

    def _ops(self) -> Iterator[str]:
        @cache
        def tensor(role: int, layout_id: int) -> str:
            layout = self._trace.layouts[layout_id]
            return _quoted(f"{Role(role).name.lower()} {layout.dtype}{list(layout.shape)}")

        ops, touched = self._trace.ops, self._trace.accesses
        touched = touched.take(touched.op >= 0)
        accesses = rows(touched.role, touched.layout)
        counts = np.bincount(touched.op, minlength=len(ops))
        for number, (begin, end, name, site, process, thread, count) in enumerate(
            rows(ops.begin_ns, ops.end_ns, ops.name, ops.site, ops.process, ops.thread, counts)
        ):
            span = self._span("cpu_op", self._text[name], self._thread(process, thread), begin, end)
            unfinished = ',"finished":false' if end == NEVER else ""
            tensors = ",".join(tensor(*access) for access in islice(accesses, count))
            details = self._site(site) + f',"tensors":[{tensors}]' * (count > 0) + unfinished
            yield f'{span},"args":{{"External id":{number + 1}{details}}}'

    def _kernels(self) -> Iterator[str]:
        ops = self._trace.ops
        k = self._trace.kernels.take(np.argsort(self._trace.kernels.begin_ns, kind="stable"))
        lanes: dict[tuple[int, int], list[int]] = {}
        launch = (
            _launch_times(ops, k.op, k.launch_ns),
            at_rows(ops.process, k.op),
            at_rows(ops.thread, k.op),
        )
        columns = k.begin_ns, k.end_ns, k.name, k.kind, k.device, k.stream, k.op
        for number, row in enumerate(rows(*columns, *launch), 1):
            begin, end, name, kind, device_id, stream, op, launch_ns, *thread = row
            # Perfetto drops a slice that overlaps another of its track, so that gets a new track.
            ends = lanes.setdefault((device_id, stream), [])
            lane = next((lane for lane, busy in enumerate(ends) if busy <= begin), len(ends))
            ends[lane : lane + 1] = [end]
            title = f"stream {stream}" if stream >= 0 else "kernels"
            title += f" ({lane + 1})" if lane else ""
            device = self._trace.strings[device_id]
            track = self._track(self._device_pids[device], title)
            category = _category(kind, self._trace.strings[name])
            arguments = f'"device":{self._numbers[device]},"stream":{stream},"correlation":{number}'
            arguments += f',"External id":{op + 1}' * (op >= 0)
            span = self._span(category, self._text[name], track, begin, end)
            yield f'{span},"args":{{{arguments}}}'
            if op >= 0:
                host, flow = self._thread(*thread), f'"cat":"ac2g","name":"ac2g","id":{number}'
                span = self._span("cuda_runtime", '"launch"', host, launch_ns, launch_ns)
                yield f'{span},"args":{{"correlation":{number},"External id":{op + 1}}}'
                yield f'"ph":"s",{flow},{host},{self._at(min(launch_ns, begin))}'
                yield f'"ph":"f","bp":"e",{flow},{track},{self._at(begin)}'

    def _annotations(self) -> Iterator[str]:
        steps, marks, ooms = self._trace.steps, self._trace.marks, self._trace.ooms
        for begin, end, number, process in rows(*steps.columns().values()):
            track = self._track(self._pids[process], "steps")
            yield self._span("user_annotation", f'"ProfilerStep#{number}"', track, begin, end)
        for time, name, process in rows(marks.time_ns, marks.name, marks.process):
            track = self._track(self._pids[process], "marks")
            yield self._instant("mark", self._text[name], track, time)
        for time, size, device, site, process in rows(
            ooms.time_ns, ooms.size.clip(0), ooms.device, ooms.site, ooms.process
        ):
            track = self._track(self._pids[process], "memory")
            arguments = (
                f'"Bytes":{size},{self._device(self._trace.strings[device])}{self._site(site)}'
            )
            instant = self._instant("cpu_instant_event", '"[OutOfMemory]"', track, time)
            yield f'{instant},"args":{{{arguments}}}'

    def _device(self, device: str) -> str:
        kind = _TYPE_CODES.get(device.partition(":")[0], PRIVATE_USE)
        return (
            f'"Device Type":{kind},"Device Id":{-1 if device == "cpu" else self._numbers[device]}'
        )

    def _counters(self, device: str, memory: Memory) -> Iterator[str]:
        for total, curve in memory._asdict().items():
            if curve is None:
                continue
            start = (
                f'"ph":"C","name":{_quoted(f"{device} {total}")},"pid":{self._device_pids[device]}'
            )
            for time, level in rows(curve.times, curve.levels):
                yield f'{start},{self._at(time)},"args":{{"bytes":{level}}}'

    def _allocations(self, device: str, memory: Memory) -> Iterator[str]:
        """One event an allocation or free, and one wherever only the total is known to change."""
        blocks = self._trace.blocks.take(own_blocks(self._trace, device))
        times, row, sizes = changes(blocks)
        curve, during = memory.allocated, times != BEFORE
        alone = ~np.isin(curve.times, times) & (np.diff(curve.levels, prepend=0) != 0)
        alone[0] = not during.any() and len(alone) == 1  # else the first event implies the opening
        times = np.append(times[during], curve.times[alone])
        order = np.argsort(times, kind="stable")
        times, row = times[order], np.append(row[during], np.full(alone.sum(), -1))[order]
        sizes = np.append(sizes[during], np.diff(curve.levels, prepend=0)[alone])[order]
        running = np.cumsum(sizes)
        still_to_come = running[np.searchsorted(times, times, "right") - 1] - running
        allocated = np.minimum(curve.at(times) - still_to_come, curve.levels.max()).clip(0)
        reserved = memory.reserved.at(times) if memory.reserved else np.zeros_like(allocated)
        site = np.where(sizes > 0, at_rows(blocks.site, row), at_rows(blocks.free_site, row))
        op = np.where(sizes > 0, at_rows(blocks.op, row, -1), -1)
        columns = (at_rows(blocks.address, row), at_rows(blocks.process, row), site, op)
        which = self._device(device)
        for time, size, level, held, thread, address, process, site_id, op_id in rows(
            times, sizes, allocated, reserved, at_rows(self._trace.ops.thread, op), *columns
        ):
            pid = self._pids[process]
            track = self._thread(process, thread) if op_id >= 0 else self._track(pid, "memory")
            arguments = f'"Bytes":{size},{which},"Total Allocated":{level},"Total Reserved":{held}'
            arguments += f',"Addr":{address}' * (address != 0) + self._site(site_id)
            instant = self._instant("cpu_instant_event", '"[memory]"', track, time)
            yield f'{instant},"args":{{{arguments}}}'

    def _finding(self, finding: dict[str, Any]) -> str:
        """At the failure, else at its first block, else at the peak; a crash at the end."""
        trace, time = self._trace, self._end_ns
        allocated = trace.blocks.alloc_ns[np.array(finding["blocks"], int)]
        if finding["kind"] == "oom" and len(trace.ooms):
            time = int(trace.ooms.time_ns.max())
        elif finding["kind"] != "crash" and (allocated != BEFORE).any():
            time = int(allocated[allocated != BEFORE].min())
        elif finding["kind"] != "crash" and finding["device"] in self._export.memory:
            curve = self._export.memory[finding["device"]].allocated
            time = int(curve.times[curve.levels.argmax()])
        shown = ("kind", "severity", "message", "remedy", "holder", "op", "bytes", "bytes_per_step")
        known = {key: finding[key] for key in shown if finding[key]}
        if location := finding["location"]:
            known["line"] = f"{location['file']}:{location['line']}"
        arguments = json.dumps({k: valid(v) if isinstance(v, str) else v for k, v in known.items()})
        ranks = [process.rank for process in self._processes]
        pid = self._pids[ranks.index(finding["rank"]) if finding["rank"] in ranks else 0]
        name = _quoted(f"{finding['severity']}: {finding['kind']}")
        instant = self._instant("finding", name, self._track(pid, "findings"), time)
        return f'{instant},"args":{arguments}'


def _name(what: str, pid: int, tid: int, name: str) -> str:
    return (
        f'"ph":"M","name":"{what}_name","pid":{pid},"tid":{tid},"args":{{"name":{_quoted(name)}}}'
    )


def _launch_times(ops: Ops, op: Column, launch_ns: Column) -> Column:
    """Where each flow starts. It must be inside the operator, though a queue may launch later."""
    begin, end = at_rows(ops.begin_ns, op), at_rows(ops.end_ns, op)
    return np.clip(launch_ns, begin, np.maximum(end - 1, begin))
