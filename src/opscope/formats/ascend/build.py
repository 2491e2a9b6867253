"""Put the files of each profile together, counting every event once, and then the profiles."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.formats.ascend import sheets
from opscope.formats.ascend.database import read_database
from opscope.formats.ascend.file_data import Allocations, FileData, Readings
from opscope.formats.ascend.host import find_ops, linked_kernels
from opscope.formats.ascend.memory import find_blocks, find_levels, framework_blocks
from opscope.formats.ascend.profiles import FileKind, Profile
from opscope.formats.ascend.timeline import read_timelines
from opscope.formats.features import features_of
from opscope.formats.files import left_out
from opscope.formats.torch_names import annotated_steps
from opscope.trace.columns import groups
from opscope.trace.hosts import separate_hosts
from opscope.trace.merge import merge
from opscope.trace.model import BEFORE, NEVER, Process, Steps, Trace
from opscope.trace.table import Column, Table

T = TypeVar("T", bound=Table)
_FOLDER = re.compile(r"(.+)_(\d{1,9})_\d{14,}_ascend_(?:pt|ms)")  # host, pid and time


def read_profiles(profiles: Sequence[Profile]) -> Trace:
    traces = [_read_profile(profile) for profile in profiles]
    filled = [trace for trace in traces if trace.counts or any(map(len, trace.tables().values()))]
    if not filled:
        reason = "".join(f" ({caveat.rstrip('.')})" for caveat in traces[0].caveats[:1])
        raise OpscopeError(
            f"{profiles[0].root} has no kernels, operators or memory events that can be read"
            f"{reason}: give a profile that was exported to its end"
        )
    latest = _latest_of_each_rank(filled)
    separate_hosts(latest, exclusive=True)  # two ranks cannot share an NPU
    trace = merge(latest)
    if len(filled) < len(traces):
        trace.complete = False
        trace.caveats.append(f"{len(traces) - len(filled)} of {len(traces)} profiles are empty.")
    if len(latest) < len(filled):
        trace.caveats.append(
            f"{len(filled) - len(latest)} earlier profiles of the same ranks are left out:"
            " give one of their folders to read it."
        )
    return trace


def _read_profile(profile: Profile) -> Trace:
    trace, files = Trace("ascend", processes=[Process(rank=profile.rank)]), profile.files
    if match := _FOLDER.fullmatch(profile.root.name):
        trace.processes[0].host, trace.processes[0].pid = match[1], int(match[2])

    def read(kind: FileKind, reader: Callable[[Path, Trace], FileData]) -> FileData:
        return _joined([reader(path, trace) for path in files[kind]])

    databases = FileKind.TORCH_DATABASE
    if not files[databases]:
        databases = FileKind.MSPROF_DATABASE
    host = database = read(databases, read_database)
    if (timelines := files[FileKind.TIMELINE]) and not _replaces(database, timelines):
        timeline = read_timelines(_last_export(timelines), trace)
        host = timeline if len(timeline.spans) or not len(database.kernels) else database
    listed = _best("kernels", read(FileKind.KERNELS, sheets.read_kernels), database, host)
    if not len(listed.kernels):
        listed = _best("kernels", listed, read(FileKind.TASKS, sheets.read_kernels))
    if not len(listed.kernels) and files[FileKind.KERNEL_TOTALS]:
        listed = sheets.read_kernel_totals(files[FileKind.KERNEL_TOTALS][-1], trace)
    levels = _best("readings", read(FileKind.LEVELS, sheets.read_levels), database)
    blocks = _best("allocations", read(FileKind.BLOCKS, sheets.read_blocks), database)

    used = (host, listed, levels, blocks)
    trace.complete = all(each.complete for each in used) and not profile.unreadable
    trace.caveats += [left_out(path.name) for path in profile.unreadable]
    trace.caveats += [caveat for each in used for caveat in each.caveats]
    if rounded := next((each.rounded for each in used if each.rounded), ""):
        trace.timed = False
        trace.caveats.append(
            f"A spreadsheet rounded the times ({rounded}). Totals hold, but idle time, steps and"
            " what filled memory are unknown: the files as exported have them."
        )
    _fill(trace, host, listed, levels, blocks)
    return trace


def _replaces(database: FileData, timelines: Sequence[Path]) -> bool:
    """Whether the slow JSON can add nothing. That of msprof has kernels but no operators."""
    only_kernels = timelines[0].name.startswith("msprof")
    return database.complete and bool(
        len(database.spans) or (only_kernels and len(database.kernels))
    )


def _fill(
    trace: Trace, host: FileData, listed: FileData, levels: FileData, blocks: FileData
) -> None:
    trace.ops = find_ops(host, trace)
    kernels = linked_kernels(listed.kernels, host, trace.ops)
    trace.kernels = kernels.take(np.argsort(kernels.begin_ns, kind="stable"))
    trace.steps, trace.processes[0].step_source = _steps(trace, host, listed)

    readings = levels.readings
    allocations = framework_blocks(blocks.allocations, readings, trace)
    _fill_devices(trace, readings, allocations)
    if len(allocations) and (blocks.rounded or levels.rounded):
        trace.counts["allocations"] = int((allocations.alloc_ns != BEFORE).sum())
        trace.counts["frees"] = int((allocations.free_ns != NEVER).sum())
        in_order = replace(
            allocations,
            alloc_ns=np.arange(1, len(allocations) + 1),
            free_ns=np.full(len(allocations), NEVER),
        )
        trace.levels = find_levels(readings, Allocations() if len(readings) else in_order, trace)
    else:
        trace.levels = find_levels(readings, allocations, trace)
        trace.blocks = find_blocks(allocations, host.spans, trace)
    trace.features = features_of(trace)


def _steps(trace: Trace, host: FileData, listed: FileData) -> tuple[Steps, str]:
    """From the database's table, the host's annotations, or the kernels' step numbers."""
    if len(host.steps):
        return host.steps, "profiler"
    spans = host.spans
    start_ns = int(spans.begin_ns.min(initial=NEVER))
    steps, source = annotated_steps(
        trace.strings, spans.name, spans.begin_ns, spans.end_ns, start_ns
    )
    if len(listed.steps) and source != "profiler":
        return listed.steps, "profiler"
    return steps, source


def _best(table: str, *sources: FileData) -> FileData:
    """The first source that has the table intact, or else the one with most of it."""
    intact = (s for s in sources if len(getattr(s, table)) and s.complete and not s.rounded)
    return next(intact, None) or max(
        sources, key=lambda s: (len(getattr(s, table)), not s.complete)
    )


def _joined(files: Sequence[FileData]) -> FileData:
    """Slices of one export, or the same export made again."""
    if len(files) < 2:
        return files[0] if files else FileData()
    kernels, kept = _distinct([each.kernels for each in files], "begin_ns", "end_ns", "name")
    threads = np.concatenate([each.launch_threads for each in files])
    allocations, _ = _distinct([each.allocations for each in files], "alloc_ns", "free_ns", "size")
    return FileData(
        kernels=kernels,
        launch_threads=threads[kept] if len(threads) else threads,
        steps=_distinct([each.steps for each in files], "number")[0],
        readings=_distinct([each.readings for each in files], "time_ns", "component", "device")[0],
        allocations=allocations,
        complete=all(each.complete for each in files),
        caveats=[caveat for each in files for caveat in each.caveats],
        rounded=max(each.rounded for each in files),
    )


def _distinct(tables: Sequence[T], *keys: str) -> tuple[T, Column]:
    """The rows that no earlier file has too, and which those are."""
    joined = type(tables[0]).concatenate(tables)
    source = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    first, group = groups(*(getattr(joined, key) for key in keys))
    kept = source == source[first][group]
    return joined.take(kept), kept


def _last_export(timelines: Sequence[Path]) -> list[Path]:
    """msprof stamps each export's files, and leaves the earlier ones in place."""
    last = {re.sub(r"_\d{14,}", "", str(path)): path for path in sorted(timelines)}
    return list(last.values())


def _fill_devices(trace: Trace, readings: Readings, allocations: Allocations) -> None:
    """Most kernel lists name no device. A process nearly always has one, which other files name."""
    named: Counter[int] = Counter()
    tables = (trace.kernels, readings, allocations)
    for table in tables:
        devices, counts = np.unique(table.device, return_counts=True)
        named.update(dict(zip(devices.tolist(), counts.tolist(), strict=True)))
    npus = [device for device, _ in named.most_common() if trace.strings[device].startswith("npu")]
    usual = npus[0] if npus else trace.strings.add("npu:0")
    for table in tables:
        table.device = np.where(table.device == 0, usual, table.device).astype(np.int32)


def _latest_of_each_rank(traces: Sequence[Trace]) -> list[Trace]:
    """Profiles of one rank follow each other. Merged, they would add up as if side by side."""
    kept: list[Trace] = []
    for trace in sorted(traces, key=lambda trace: -trace.span()[0]):
        if not any(_same_worker(trace, later) for later in kept):
            kept.append(trace)
    return sorted(kept, key=lambda trace: (trace.processes[0].rank or 0, trace.span()))


def _same_worker(earlier: Trace, later: Trace) -> bool:
    ranks = earlier.processes[0].rank, later.processes[0].rank
    if None not in ranks:
        return ranks[0] == ranks[1]
    return bool(_devices(earlier) & _devices(later)) and earlier.span()[1] < later.span()[0]


def _devices(trace: Trace) -> set[str]:
    used = np.union1d(trace.kernels.device, trace.levels.device)
    return {trace.strings[device] for device in used}
