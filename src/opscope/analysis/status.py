"""Where a job stands now, from the live blocks and the latest events of each process."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from opscope.analysis.host import usage
from opscope.analysis.ranks.deaths import death_of
from opscope.analysis.ranks.hangs import find_hang
from opscope.analysis.ranks.positions import Position, position_of
from opscope.analysis.results import Finding, Place, place
from opscope.analysis.shared_memory import mark_inherited
from opscope.analysis.steps import infer_steps
from opscope.analysis.timeline import (
    Timeline,
    allocated,
    counted_blocks,
    device_names,
    equal_spans,
    reserved,
    sampled,
)
from opscope.log.codes import Origin
from opscope.trace.hosts import DeviceUser, job_device_names
from opscope.trace.lookup import on_device
from opscope.trace.model import BEFORE, NEVER, Process, Trace
from opscope.trace.table import Column

_GROWTH_STEPS = 32
_FEWEST_STEPS = 3
_HISTORY_POINTS = 24
_RATE_NS = (10**9, 60 * 10**9)  # the shortest and the longest time that a rate is taken over


@dataclass
class Memory:
    allocated: int
    reserved: int | None
    recent_peak: int
    growth: int | None  # bytes a step; None with too few steps to tell
    rate: int | None  # bytes a second, for a process in which no steps can be found
    history: list[int]  # the level at the ends of the latest steps, or else over time


@dataclass
class Line:
    device: str
    place: Place | None
    bytes: int
    growth: int


@dataclass
class Activity:
    """An operator, or with no name an allocation."""

    name: str
    place: Place | None
    begin_ns: int
    in_flight: bool
    backward: bool


@dataclass
class ProcessStatus:
    process: Process
    step: int | None  # how many are done; None if those of a loop were not all seen
    devices: dict[str, Memory]
    host: Memory | None  # all that the process has resident
    lines: list[Line]
    activities: list[Activity]
    caveats: list[str]
    position: Position


@dataclass
class JobStatus:
    processes: list[ProcessStatus] = field(default_factory=list)  # the most telling first
    ended: int = 0  # those left out, which finished while the job went on
    allocated: dict[str, int] = field(default_factory=dict)
    lines: list[Line] = field(default_factory=list)  # by type of device, largest first
    caveats: list[str] = field(default_factory=list)
    hang: Finding | None = None


def process_status(trace: Trace) -> ProcessStatus:
    infer_steps(trace)
    mark_inherited(trace)
    process, steps = trace.processes[0], trace.steps
    inferred = process.step_source == "loop"
    # The last pass of a loop may be under way, so its level is taken before each pass.
    moments = steps.begin_ns - 1 if inferred else steps.end_ns
    rows = np.flatnonzero(moments >= process.detail_from_ns)[int(inferred) :][-_GROWTH_STEPS:]
    numbers, moments = steps.number[rows], moments[rows]
    step = int(steps.number[-1]) + 1 if len(steps) else None
    devices = device_names(trace)
    return ProcessStatus(
        process,
        None if inferred and process.detail_from_ns else step,
        {device: _memory(trace, device, numbers, moments) for device in devices},
        _host_memory(trace),
        [line for device in devices for line in _lines(trace, device, numbers, moments)],
        _activities(trace),
        trace.caveats,
        position_of(trace, death_of(trace)),
    )


def _memory(trace: Trace, device: str, numbers: Column, moments: Column) -> Memory:
    process, timeline = trace.processes[0], allocated(trace, device)
    since = process.detail_from_ns or BEFORE
    peak = int(timeline.highest(np.array([since, NEVER]))[0])
    levels = timeline.at(moments)
    summary = on_device(trace, trace.step_memory, device)
    if len(summary) and len(moments) < min(len(summary), _GROWTH_STEPS):  # it reaches further back
        summary = summary.take(slice(-_GROWTH_STEPS, None))
        numbers, levels, peak = summary.step, summary.allocated, max(peak, int(summary.peak.max()))
    growth = int(_slopes(numbers, levels)) if len(numbers) >= _FEWEST_STEPS else None
    rate = None
    if growth is None:
        levels, rate = _over_time(timeline, max(since, process.begin_ns), process.end_ns)
        rate = None if process.step_source else rate
    held = reserved(trace, device)
    return Memory(
        int(timeline.levels[-1]),
        int(held.levels[-1]) if held else None,
        peak,
        growth,
        rate,
        levels[-_HISTORY_POINTS:].tolist(),
    )


def _host_memory(trace: Trace) -> Memory | None:
    """It is sampled too seldom for a growth a step, so it gets a rate."""
    times, by_kind = usage.curve(trace)
    if not len(times):
        return None
    resident = usage.resident(by_kind)
    levels, rate = _over_time(sampled(times, resident), int(times[0]), int(times[-1]))
    return Memory(int(resident[-1]), None, int(levels.max()), None, rate, levels.tolist())


def _over_time(timeline: Timeline, begin_ns: int, end_ns: int) -> tuple[Column, int | None]:
    """The levels in the latest part of that time, and their bytes a second if it is long enough."""
    begin_ns = max(begin_ns, end_ns - _RATE_NS[1])
    edges = equal_spans(begin_ns, end_ns, _HISTORY_POINTS)
    levels, span = timeline.highest(edges), edges - begin_ns
    return levels, int(_slopes(span[1:], levels * 1e9)) if span[-1] >= _RATE_NS[0] else None


def _slopes(numbers: Column, levels: Column) -> Column:
    """The median over all pairs of steps, which warm-up and an odd large batch do not move."""
    early, late = np.triu_indices(len(numbers), 1)
    distance = np.maximum(numbers[late] - numbers[early], 1)
    return np.median((levels[..., late] - levels[..., early]) / distance, axis=-1).round()


def _lines(trace: Trace, device: str, numbers: Column, moments: Column) -> list[Line]:
    blocks = trace.blocks
    # Each block counts from one of the moments until another, the last of which is now.
    times = np.append(moments, NEVER - 1)
    first, past = np.searchsorted(times, blocks.alloc_ns), np.searchsorted(times, blocks.free_ns)
    rows = np.flatnonzero(counted_blocks(trace, device) & (first < past))
    sites, site_of_row = np.unique(blocks.site[rows], return_inverse=True)
    places: dict[Place | None, int] = {}
    line_of_site = [places.setdefault(place(trace.sites[s].location), len(places)) for s in sites]
    line = np.array(line_of_site, np.int64)[site_of_row]
    changes = np.zeros((len(places), len(times) + 1), np.int64)
    np.add.at(changes, (line, first[rows]), blocks.size[rows])
    np.add.at(changes, (line, past[rows]), -blocks.size[rows])
    levels = changes.cumsum(axis=1)
    growth = np.zeros(len(places))
    if len(numbers) >= _FEWEST_STEPS:
        growth = _slopes(numbers, levels[:, :-2])
    return [
        Line(device, at, int(size), int(slope))
        for at, size, slope in zip(places, levels[:, -2], growth, strict=True)
        if size
    ]


def _activities(trace: Trace) -> list[Activity]:
    """The operator in flight on each thread, or else the last thing that the process did."""
    ops, blocks = trace.ops, trace.blocks
    in_flight = np.flatnonzero(ops.end_ns == NEVER)

    def activity(name: str, site: int, begin_ns: int) -> Activity:
        at = trace.sites[site]
        return Activity(name, place(at.location), int(begin_ns), len(in_flight) > 0, bool(at.node))

    rows = in_flight if len(in_flight) else range(len(ops))[-1:]
    found = [activity(trace.strings[ops.name[r]], ops.site[r], ops.begin_ns[r]) for r in rows]
    # An allocation stands in where operators are not, or no longer, recorded.
    new = np.flatnonzero((blocks.origin == Origin.ALLOCATED) & (blocks.site != 0))
    if len(new) and not len(in_flight):
        row = new[blocks.alloc_ns[new].argmax()]
        last = activity("", blocks.site[row], blocks.alloc_ns[row])
        if not found or (last.begin_ns > ops.end_ns[-1] and last.place != found[0].place):
            return [last]
    return found


def job_status(statuses: Iterable[ProcessStatus]) -> JobStatus:
    """As in a report, a process's memory counts while it runs, or if it was the last to end."""
    statuses = list(statuses)
    # Launchers, compile workers and the like import torch and never use it.
    active = [status for status in statuses if status.devices or status.activities]
    active = active or statuses[:1]
    last_ns = max((status.process.end_ns for status in active), default=0)
    job = JobStatus(caveats=list(dict.fromkeys(c for status in statuses for c in status.caveats)))
    totals: Counter[str] = Counter()
    lines: dict[tuple[str, Place | None], Line] = {}
    users = [
        DeviceUser(s.process.host, s.process.rank, s.devices, s.process.hardware) for s in active
    ]
    for status, names in zip(active, job_device_names(users), strict=True):
        process = status.process
        counts = process.state == "running" or process.end_ns == last_ns
        if counts or process.rank is not None or process.state == "died":
            job.processes.append(status)
        else:
            job.ended += 1
        if counts:
            totals.update({names[name]: m.allocated for name, m in status.devices.items()})
            for own in status.lines:
                kind = own.device.partition(":")[0]
                line = lines.setdefault((kind, own.place), Line(kind, own.place, 0, 0))
                line.bytes += own.bytes
                line.growth += own.growth
    by_age = sorted(statuses, key=lambda status: status.process.begin_ns)
    positions = {s.process.rank: s.position for s in by_age if s.process.rank is not None}
    job.hang, caveats = find_hang(positions)
    job.caveats += caveats
    job.processes.sort(key=_precedence)
    job.allocated = dict(totals.most_common())
    job.lines = sorted(lines.values(), key=lambda line: -line.bytes)
    return job


def _precedence(status: ProcessStatus) -> tuple[bool, bool, bool, int, int]:
    """Those that run, then those that died. Ranks come before their workers."""
    process = status.process
    ranked = process.rank is not None
    return (
        not ranked and process.state != "running",
        process.state != "died",
        not ranked,
        process.rank or 0,
        process.begin_ns,
    )
