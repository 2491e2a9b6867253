"""Link the kernels and copies on a device to the host's launches and operators."""

from __future__ import annotations

import re

import numpy as np

from opscope.formats.kineto.events import Events, integer
from opscope.formats.kineto.host import Host
from opscope.trace.columns import Columns, find, keep, translate
from opscope.trace.lookup import at_rows
from opscope.trace.model import KernelKind, Trace
from opscope.trace.table import Column

_COMMUNICATION = re.compile(r"(?:.*[\W_])?(?:nccl|rccl|msccl)", re.IGNORECASE)


def find_tasks(events: Events, host: Host) -> Columns:
    """Kernels and copies, each with its launch, its top-level operator and its innermost one."""
    launches = events.kinds.pop("launch")
    parts = [events.kinds.pop(kind) for kind in ("kernel", "collective", "copy")]
    kinds = np.array([KernelKind.COMPUTE, KernelKind.COMMUNICATION, KernelKind.COPY], np.uint8)
    kind = np.repeat(kinds, [len(part["name"]) for part in parts])
    kind[np.flatnonzero(host.named(_COMMUNICATION, parts[0]["name"]))] = KernelKind.COMMUNICATION
    tasks = {key: np.concatenate([part.pop(key) for part in parts]) for key in list(parts[0])}
    tasks["kind"] = kind
    keep(tasks, np.argsort(tasks["begin"], kind="stable"))

    launch = find(launches["correlation"], tasks["correlation"])
    thread, time = at_rows(launches["thread"], launch, -1), at_rows(launches["begin"], launch, -1)
    tasks["launch"] = time
    calls = host.calls
    call = calls.innermost(thread, time)
    # Failing that, the external id names the operator, unless it just repeats the correlation.
    usable = (call < 0) & (tasks["external"] != tasks["correlation"]) & (tasks["external"] > 0)
    named = find(calls.columns["external"], np.where(usable, tasks["external"], -1))
    thread = np.where(named >= 0, at_rows(calls.thread, named), thread)
    time = np.where(named >= 0, at_rows(calls.begin, named), time)
    tasks["call"] = at_rows(calls.columns["name"], np.maximum(call, named))
    tasks["op"] = host.operators.innermost(thread, time)

    # Without those arguments, the track says the same.
    tracks = [(pid, tid.removeprefix("stream ")) for pid, tid in events.threads]
    for position, key in enumerate(("device", "stream")):
        of_track = np.array([integer(track[position], -1) for track in tracks], np.int64)
        tasks[key] = np.where(tasks[key] >= 0, tasks[key], of_track[tasks["thread"]])
    return tasks


def task_devices(trace: Trace, index: Column, rocm: bool) -> Column:
    with_memory = [trace.strings[name] for name in np.flatnonzero(np.bincount(trace.blocks.device))]
    with_memory = [name for name in with_memory if name != "cpu"]
    vendor = with_memory[0].partition(":")[0] if with_memory else "cuda"
    if rocm and len(with_memory) == 1 and len(np.unique(index)) == 1:
        # ROCm numbers its kernels' devices among all agents, CPUs included.
        return np.full(len(index), trace.strings.add(with_memory[0]))
    return translate(index, lambda number: trace.strings.add(f"{vendor}:{max(number, 0)}"))
