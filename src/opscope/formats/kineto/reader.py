"""Fill a Trace from one process's file."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from opscope._errors import OpscopeError
from opscope.formats.chrome_trace import ChromeTrace
from opscope.formats.kineto.events import Columns, Events
from opscope.formats.kineto.host import Host
from opscope.formats.kineto.memory import ROCM, add_memory
from opscope.formats.kineto.nesting import keep, look_up, pick
from opscope.trace.model import Accesses, KernelKind, Kernels, Layout, Ops, Process, Trace
from opscope.trace.table import Column

_COMMUNICATION = re.compile(r"(?:.*[\W_])?(?:nccl|rccl|msccl)", re.IGNORECASE)
_MAX_NS = 2**62 - 2**32
_MAX_TOTAL = 2**62
_Extent = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
# The profiler writes C++ type names; arguments of any other type are not tensors.
_DTYPES = {
    "float": ("float32", 4),
    "double": ("float64", 8),
    "c10::Half": ("float16", 2),
    "c10::BFloat16": ("bfloat16", 2),
    "c10::Float8_e4m3fn": ("float8_e4m3fn", 1),
    "c10::Float8_e5m2": ("float8_e5m2", 1),
    "c10::complex<float>": ("complex64", 8),
    "c10::complex<double>": ("complex128", 16),
    **dict.fromkeys(["long", "long int", "long long", "__int64"], ("int64", 8)),
    "int": ("int32", 4),
    **dict.fromkeys(["short", "short int"], ("int16", 2)),
    "signed char": ("int8", 1),
    "unsigned char": ("uint8", 1),
    "bool": ("bool", 1),
}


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
    process.begin_ns, process.end_ns = _settle_times(events, file)
    trace.processes = [process]
    names = list(events.names)
    host = Host(events, trace.sites)

    def text(name: Column) -> Column:
        numbers = np.zeros(len(names), np.int32)
        for used in np.flatnonzero(np.bincount(name)):
            numbers[used] = trace.strings.add(names[used])
        return numbers[name]

    top = host.operators
    tids = np.array([_number(tid, -1 - n) for n, (_, tid) in enumerate(events.threads)], np.int64)
    sites = host.sites_at(top.thread, top.begin)
    trace.ops = Ops(top.begin, top.end, text(top.name), sites, tids[top.thread])
    trace.accesses = _inputs(trace, top.columns["shapes"], list(events.shapes))
    rocm = bool((events.kinds["memory"]["device_type"] == ROCM).any())
    add_memory(trace, host, events.kinds.pop("memory"), events.kinds.pop("oom"))
    tasks = _tasks(events, host)
    trace.kernels = Kernels(
        *(tasks["begin"], tasks["end"], text(tasks["name"]), tasks["kind"], text(tasks["call"])),
        device=_task_devices(trace, tasks["device"], rocm),
        stream=tasks["stream"],
        op=tasks["op"],
        launch_ns=tasks["launch"],
    )
    trace.steps, process.step_source = host.steps(process.begin_ns)
    _describe(trace, len(events.stacks) > 1)
    return trace


def _number(text: str, default: Any) -> Any:
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else default


def _process(events: Events, metadata: dict[str, Any]) -> Process:
    on_host = [events.kinds[kind]["thread"][:1] for kind in ("operator", "memory", "launch")]
    pids = [list(events.threads)[thread][0] for thread in np.concatenate(on_host)]
    job = metadata.get("distributedInfo")
    job = job if isinstance(job, dict) else {}
    rank, world_size = (_number(str(job.get(key)), -1) for key in ("rank", "world_size"))
    host = metadata.get("host_name")
    return Process(
        pid=_number(pids[0], None) if pids else None,
        rank=rank if 0 <= rank < 2**31 else None,
        world_size=world_size if 0 < world_size < 2**31 else None,
        host=host if isinstance(host, str) else "",
    )


def _settle_times(events: Events, file: ChromeTrace) -> tuple[int, int]:
    """Move all times to the epoch, so that ranks share a clock. Gives the first and the last."""
    times = [c[key] for c in events.kinds.values() for key in ("begin", "end") if key in c]
    edges = [int(edge) for values in times if len(values) for edge in (values.min(), values.max())]
    first, last = min(edges, default=0), max(edges, default=0)
    base = file.metadata.get("baseTimeNanoseconds", 0)
    if isinstance(base, str | float):  # a tool that rewrote the file may have changed its type
        base = _whole(base)
    sums = [np.abs(events.kinds["memory"]["size"]).sum(dtype=float)]
    sums += [(c["end"] - c["begin"]).sum(dtype=float) for c in events.kinds.values() if "end" in c]
    if not isinstance(base, int) or first + base < 0 or last + base > _MAX_NS or base < 0:
        raise OpscopeError(f"{file.path} is damaged (its times are impossible): export it again")
    if max(sums) > _MAX_TOTAL:
        raise OpscopeError(f"{file.path} is damaged (its totals are impossible): export it again")
    for values in times:
        values += base
    return first + base, last + base


def _whole(value: str | float) -> int | None:
    try:
        return int(value)
    except ValueError:
        return None


def _inputs(trace: Trace, shapes: Column, texts: list[tuple[bytes, bytes]]) -> Accesses:
    """The tensors that `record_shapes` saw going in. It does not say which blocks they were."""
    layouts: list[int] = []
    start, count = np.zeros(len(texts), np.int64), np.zeros(len(texts), np.int64)
    for number in np.flatnonzero(np.bincount(shapes)):
        start[number] = len(layouts)
        layouts += map(trace.layouts.add, _layouts(*texts[number]))
        count[number] = len(layouts) - start[number]
    ops = np.flatnonzero((count > 0)[shapes]).astype(np.int32)
    shapes = shapes[ops]
    counts = count[shapes]
    position = np.repeat(start[shapes] + counts - counts.cumsum(), counts)
    position += np.arange(len(position))
    return Accesses(op=np.repeat(ops, counts), layout=np.array(layouts, np.int32)[position])


def _layouts(dims: bytes, types: bytes) -> list[Layout]:
    try:
        names, shapes = msgspec.json.decode(types, type=list[str]), msgspec.json.decode(dims)
        return [
            Layout(dtype[0], msgspec.convert(shape, tuple[_Extent, ...]), None, dtype[1])
            for name, shape in zip(names, shapes, strict=True)
            if (dtype := _DTYPES.get(name))
        ]
    except (msgspec.MsgspecError, ValueError, TypeError, RecursionError):
        return []  # shapes are a detail, which no total depends on


def _tasks(events: Events, host: Host) -> Columns:
    """Kernels and copies, each with its launch, its top-level operator and its innermost one."""
    launches = events.kinds.pop("launch")
    parts = [events.kinds.pop(kind) for kind in ("kernel", "collective", "copy")]
    kinds = np.array([KernelKind.COMPUTE, KernelKind.COMMUNICATION, KernelKind.COPY], np.uint8)
    kind = np.repeat(kinds, [len(part["name"]) for part in parts])
    kind[np.flatnonzero(host.named(_COMMUNICATION, parts[0]["name"]))] = KernelKind.COMMUNICATION
    tasks = {key: np.concatenate([part.pop(key) for part in parts]) for key in list(parts[0])}
    tasks["kind"] = kind
    keep(tasks, np.argsort(tasks["begin"], kind="stable"))

    launch = look_up(launches["correlation"], tasks["correlation"])
    thread, time = pick(launches["thread"], launch), pick(launches["begin"], launch)
    tasks["launch"] = time
    calls = host.calls
    call = calls.innermost(thread, time)
    # Failing that, the external id names the operator, unless it just repeats the correlation.
    usable = (call < 0) & (tasks["external"] != tasks["correlation"]) & (tasks["external"] > 0)
    named = look_up(calls.columns["external"], np.where(usable, tasks["external"], -1))
    thread = np.where(named >= 0, pick(calls.thread, named), thread)
    time = np.where(named >= 0, pick(calls.begin, named), time)
    tasks["call"] = pick(calls.name, np.maximum(call, named), 0)
    tasks["op"] = host.operators.innermost(thread, time)

    # Without those arguments, the track says the same.
    tracks = [(pid, tid.removeprefix("stream ")) for pid, tid in events.threads]
    for position, key in enumerate(("device", "stream")):
        of_track = np.array([_number(track[position], -1) for track in tracks], np.int64)
        tasks[key] = np.where(tasks[key] >= 0, tasks[key], of_track[tasks["thread"]])
    return tasks


def _task_devices(trace: Trace, index: Column, rocm: bool) -> Column:
    indices, group = np.unique(index, return_inverse=True)
    with_memory = [trace.strings[name] for name in np.flatnonzero(np.bincount(trace.blocks.device))]
    with_memory = [name for name in with_memory if name != "cpu"]
    vendor = with_memory[0].partition(":")[0] if with_memory else "cuda"
    names = [f"{vendor}:{max(number, 0)}" for number in indices.tolist()]
    if len(names) == len(with_memory) == 1 and rocm:
        names = with_memory  # ROCm numbers its kernels' devices among all agents, CPUs included
    return np.array([trace.strings.add(name) for name in names], np.int32)[group]


def _describe(trace: Trace, stacks_of_calls: bool) -> None:
    has_stacks = any(site.stack for site in trace.sites)
    held = {"operators": trace.ops, "kernels": trace.kernels, "allocations": trace.blocks}
    trace.features = {name for name, table in held.items() if len(table)}
    if has_stacks:
        trace.features.add("stacks")
    if not trace.complete:
        trace.caveats.append("The trace is cut short, so its totals cover only what could be read.")
    if len(trace.blocks) and not has_stacks:
        trace.caveats.append("The trace has no stacks: profile with with_stack=True to see lines.")
    elif has_stacks and not stacks_of_calls:
        trace.caveats.append(
            "torch.profiler records functions, not statements, so each line is where its function"
            " begins, or where it stood when profiling began."
        )
