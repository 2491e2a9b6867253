"""Fill a Trace from one process's file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.formats.chrome_trace import ChromeTrace
from opscope.formats.features import features_of
from opscope.formats.files import damaged
from opscope.formats.kineto.events import Events, integer
from opscope.formats.kineto.host import Host
from opscope.formats.kineto.memory import add_memory
from opscope.formats.kineto.shapes import input_accesses
from opscope.formats.kineto.tasks import find_tasks, task_devices
from opscope.formats.torch_names import ROCM
from opscope.trace.model import Kernels, Ops, Process, Trace
from opscope.trace.table import Column

_MAX_NS = 2**62 - 2**32
_MAX_TOTAL = 2**62


def read_file(path: Path) -> Trace:
    file = ChromeTrace(path)
    events = Events(file)
    if not events.threads and "schemaVersion" not in file.metadata:
        raise OpscopeError(
            f"{path} is a Chrome trace with no PyTorch operators, kernels or memory events:"
            " give one from torch.profiler's export_chrome_trace"
        )
    trace = Trace("kineto", complete=file.complete)
    process = _process(events, file.metadata)
    process.begin_ns, process.end_ns = _move_to_unix_time(events, file)
    trace.processes = [process]
    names = list(events.names)
    host = Host(events, trace.sites)

    def text(name: Column) -> Column:
        numbers = np.zeros(len(names), np.int32)
        for used in np.flatnonzero(np.bincount(name)):
            numbers[used] = trace.strings.add(names[used])
        return numbers[name]

    top = host.operators
    tids = np.array([integer(tid, -1 - n) for n, (_, tid) in enumerate(events.threads)], np.int64)
    sites = host.sites_at(top.thread, top.begin)
    trace.ops = Ops(top.begin, top.end, text(top.columns["name"]), sites, tids[top.thread])
    trace.accesses = input_accesses(trace, top.columns["shapes"], list(events.shapes))
    rocm = bool((events.kinds["memory"]["device_type"] == ROCM).any())
    add_memory(trace, host, events.kinds.pop("memory"), events.kinds.pop("oom"))
    tasks = find_tasks(events, host)
    trace.kernels = Kernels(
        begin_ns=tasks["begin"],
        end_ns=tasks["end"],
        name=text(tasks["name"]),
        kind=tasks["kind"],
        type=text(tasks["call"]),
        device=task_devices(trace, tasks["device"], rocm),
        stream=tasks["stream"],
        op=tasks["op"],
        launch_ns=tasks["launch"],
    )
    trace.steps, process.step_source = host.steps(process.begin_ns)
    _describe(trace, exact_lines=len(events.stacks) > 1)
    return trace


def _process(events: Events, metadata: dict[str, Any]) -> Process:
    on_host = [events.kinds[kind]["thread"][:1] for kind in ("operator", "memory", "launch")]
    pids = [list(events.threads)[thread][0] for thread in np.concatenate(on_host)]
    job = metadata.get("distributedInfo")
    job = job if isinstance(job, dict) else {}
    rank, world_size = (integer(str(job.get(key)), -1) for key in ("rank", "world_size"))
    host = metadata.get("host_name")
    return Process(
        pid=integer(pids[0], None) if pids else None,
        rank=rank if 0 <= rank < 2**31 else None,
        world_size=world_size if 0 < world_size < 2**31 else None,
        host=host if isinstance(host, str) else "",
    )


def _move_to_unix_time(events: Events, file: ChromeTrace) -> tuple[int, int]:
    """Ranks then share a clock. Gives the first time and the last."""
    times = [c[key] for c in events.kinds.values() for key in ("begin", "end") if key in c]
    edges = [int(edge) for values in times if len(values) for edge in (values.min(), values.max())]
    first, last = min(edges, default=0), max(edges, default=0)
    base = file.metadata.get("baseTimeNanoseconds", 0)
    if isinstance(base, str | float):  # a tool that rewrote the file may have changed its type
        base = _whole(base)
    sums = [np.abs(events.kinds["memory"]["size"]).sum(dtype=float)]
    sums += [(c["end"] - c["begin"]).sum(dtype=float) for c in events.kinds.values() if "end" in c]
    if not isinstance(base, int) or first + base < 0 or last + base > _MAX_NS or base < 0:
        raise damaged(file.path, "its times are impossible")
    if max(sums) > _MAX_TOTAL:
        raise damaged(file.path, "its totals are impossible")
    for values in times:
        values += base
    return first + base, last + base


def _whole(value: str | float) -> int | None:
    try:
        return int(value)
    except ValueError:
        return None


def _describe(trace: Trace, exact_lines: bool) -> None:
    trace.features = features_of(trace)
    has_stacks = "stacks" in trace.features
    if not trace.complete:
        trace.caveats.append("The trace is cut short, so its totals cover only what could be read.")
    if len(trace.blocks) and not has_stacks:
        trace.caveats.append("The trace has no stacks: profile with with_stack=True to see lines.")
    elif has_stacks and not exact_lines:
        trace.caveats.append(
            "torch.profiler records functions, not statements, so each line is where its function"
            " begins, or where it stood when profiling began."
        )
