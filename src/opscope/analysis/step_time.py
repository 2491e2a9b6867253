"""Divide the time of a typical step by phase, by line and by what the host was doing."""

# ruff: noqa: RUF009 (`column` makes a dataclass field)
from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from opscope.analysis.detail import steps_in_detail
from opscope.analysis.results import LineTime, Place, StepTime, place
from opscope.analysis.steps import main_steps
from opscope.log.codes import Role
from opscope.log.notes.program import LoaderWait, Pause
from opscope.trace.lookup import is_one_of
from opscope.trace.model import NEVER, Steps, Trace
from opscope.trace.notes import Logged, notes_of
from opscope.trace.sites import Frame
from opscope.trace.table import Column, Table, column

_MOST_STEPS = 200
_ONE_OFF = 10  # times the next slowest step, as when a function is compiled again
_OCCASIONAL = ("eval", "generate", "save", "load")
_LINES = 10
_ACTIVITIES = ("operators", "python", "data", "collectives", "device_waits")
_OPERATORS, _PYTHON, _DATA, _COLLECTIVES, _DEVICE_WAITS = range(len(_ACTIVITIES))
_COLLECTIVE = re.compile(r"_?c10d(_functional)?::")
_SYNTHETIC = re.compile(r"aten::(rand|normal|ones|zeros|full|arange)")
# These return only once the device has computed their input. So does a copy to the host.
_NEEDS_VALUES = re.compile(
    r"aten::(item|_local_scalar_dense|is_nonzero|nonzero|masked_select|equal|allclose|_?unique\w*)\b"
)


@dataclass(eq=False)
class _Spans(Table):
    """Stretches of the host's time."""

    begin_ns: Column = column(np.int64)
    end_ns: Column = column(np.int64)
    site: Column = column(np.int32)
    phase: Column = column(np.int32)
    activity: Column = column(np.int8, _DATA)
    is_synthetic: Column = column(np.bool_, 0)  # it makes random or constant data
    after: Column = column(np.int32, 0)  # the site before a gap, where the time may belong too


def step_time(trace: Trace) -> StepTime | None:
    """The mean of the ordinary steps: with several workers, only some steps wait for data."""
    steps = main_steps(trace)
    if not trace.timed or not len(steps):
        return None
    process = int(steps.process[0])
    rows = _main_operators(trace, process)
    waits = notes_of(trace, LoaderWait, process)
    steps = _ordinary_steps(trace, steps, rows, waits)
    if not len(steps):
        return None
    begins = trace.ops.begin_ns[rows]
    first, last = begins.searchsorted([steps.begin_ns[0], steps.end_ns[-1]])
    spans = _spans(trace, rows[max(first - 1, 0) : last + 1], waits)
    spans, shares = _with_gaps(trace, spans, steps, loaders_timed=bool(waits))

    phases: Counter[str] = Counter()
    activities: Counter[str] = Counter()
    lines: Counter[tuple[Place, str, Place | None]] = Counter()
    columns = [spans.site, spans.phase, spans.activity, spans.after]
    keys, groups = np.unique(columns, axis=1, return_inverse=True)
    means = np.bincount(groups.ravel(), shares) / len(steps)
    for key, mean in zip(keys.T.tolist(), means.round().tolist(), strict=True):
        site, phase, activity, earlier = key
        at = place(trace.sites[site].location) or Place("", 0)
        after = place(trace.sites[earlier].location)
        phases[trace.strings[phase] or "other"] += int(mean)
        activities[_ACTIVITIES[activity]] += int(mean)
        lines[at, _ACTIVITIES[activity], after if after != at else None] += int(mean)
    devices = {trace.strings[device] for device in np.unique(trace.blocks.device).tolist()}
    return StepTime(
        typical_ns=phases.total(),
        steps=len(steps),
        by_phase=dict((+phases).most_common()),
        by_activity=dict((+activities).most_common()),
        by_line=[
            LineTime(at.file, at.line, activity, time_ns, after)
            for (at, activity, after), time_ns in (+lines).most_common(_LINES)
        ],
        host_only=any(not device.startswith("cpu") for device in devices),
        rank=trace.processes[process].rank,
    )


def own_time(time: StepTime) -> int:
    """Ranks keep pace with each other, so the slowest is the one that waits least for the rest."""
    return time.typical_ns - time.by_activity.get("collectives", 0)


def _main_operators(trace: Trace, process: int) -> Column:
    """The rows, in order of time, of the thread that runs most, and of backward's own threads."""
    ops = trace.ops
    own = (ops.process == process) & (ops.end_ns != NEVER)
    backward = ops.phase == trace.strings.find("backward")
    working = own & ~backward & (ops.phase != trace.strings.find("data"))
    threads, counts = np.unique(ops.thread[working][-100_000:], return_counts=True)
    if not len(threads):
        return np.zeros(0, np.int64)
    rows = np.flatnonzero(own & (backward | (ops.thread == threads[counts.argmax()])))
    return rows[np.argsort(ops.begin_ns[rows], kind="stable")]


def _ordinary_steps(
    trace: Trace, steps: Steps, rows: Column, waits: list[Logged[LoaderWait]]
) -> Steps:
    """The latest that were recorded whole, without warm-up, occasional work and one-offs."""
    process, begins = trace.processes[steps.process[0]], trace.ops.begin_ns[rows]

    def have(times: Column) -> Column:
        return times.searchsorted(steps.end_ns) > times.searchsorted(steps.begin_ns)

    kept = have(begins) & steps_in_detail(steps, [process])
    occasional = is_one_of(trace, trace.ops.phase[rows], *_OCCASIONAL)
    unusual = have(begins[occasional])
    if 2 * unusual[kept].sum() <= kept.sum():
        kept &= ~unusual
    kept[0] = False
    if waits and waits[-1].data.last and (timed := kept & (steps.end_ns < waits[-1].time_ns)).any():
        kept = timed
    steps = steps.take(np.flatnonzero(kept)[-_MOST_STEPS:])
    durations = steps.end_ns - steps.begin_ns
    if len(steps) > 2:
        return steps.take(durations <= _ONE_OFF * np.sort(durations)[-2])
    return steps


def _spans(trace: Trace, rows: Column, waits: list[Logged[LoaderWait]]) -> _Spans:
    """The operators and the waits for a loader, in order of their beginning."""
    ops, data = trace.ops.take(rows), trace.strings.add("data")
    names = np.unique(ops.name).tolist()

    def named(pattern: re.Pattern[str]) -> Column:
        return np.isin(ops.name, [name for name in names if pattern.match(trace.strings[name])])

    reads_device, writes_host = _transfers(trace, rows)
    activity = np.where(ops.phase == data, _DATA, _OPERATORS)
    activity[reads_device & (writes_host | named(_NEEDS_VALUES))] = _DEVICE_WAITS
    activity[named(_COLLECTIVE)] = _COLLECTIVES
    threads = set(np.unique(ops.thread).tolist())  # a prefetching thread's wait holds nobody up
    own = [(w.time_ns, w.data.duration_ns, w.site) for w in waits if w.data.thread in threads]
    ends, durations, sites = np.array(own, np.int64).reshape(-1, 3).T
    waiting = _Spans(ends - durations, ends, sites, np.full(len(ends), data))
    running = _Spans(ops.begin_ns, ops.end_ns, ops.site, ops.phase, activity, named(_SYNTHETIC))
    spans = _Spans.concatenate([running, waiting])
    return spans.take(np.argsort(spans.begin_ns, kind="stable"))


def _transfers(trace: Trace, rows: Column) -> tuple[Column, Column]:
    """Whether each operator reads an accelerator's tensor, and whether it writes one on the CPU."""
    accesses = trace.accesses
    on_device = np.array([layout.device not in ("", "cpu", "meta") for layout in trace.layouts])
    if not on_device.any():
        return np.zeros(len(rows), bool), np.zeros(len(rows), bool)
    on_device = on_device[accesses.layout]
    reads = on_device & (accesses.role == Role.READ)
    writes = ~on_device & np.isin(accesses.role, (Role.WRITE, Role.OUTPUT))
    copies = [n for n, name in enumerate(trace.strings) if re.match(r"aten::(_?to|copy_)", name)]
    is_copy = np.isin(trace.ops.name[rows], copies)
    return np.isin(rows, accesses.op[reads]), np.isin(rows, accesses.op[writes]) & is_copy


def _with_gaps(
    trace: Trace, spans: _Spans, steps: Steps, loaders_timed: bool
) -> tuple[_Spans, Column]:
    """Add the time before each span. Gives them all, with the program's own time in `steps`."""
    covered = np.maximum.accumulate(spans.end_ns)
    before = np.append(0, covered[:-1])
    begins = np.maximum(spans.begin_ns, before)  # a loader's operators are inside its wait
    own = _Spans(begins, covered, spans.site, spans.phase, spans.activity)

    # A gap leads up to the operator after it, but for one between two passes of the loop.
    last = np.maximum.accumulate(np.where(spans.end_ns == covered, np.arange(len(spans)), 0))
    previous = spans.take(np.append(0, last[:-1]))
    ends_pass = is_one_of(trace, previous.phase, "backward", "optimizer")
    ends_pass &= is_one_of(trace, spans.phase, "forward", "eval")
    fetches = spans.phase == trace.strings.find("data")
    if loaders_timed:  # the wait is known, and so the time before it is not the loader's
        ends_pass |= fetches & (previous.phase != spans.phase)
    # Synthetic data, made in the loop's own body, was not being read meanwhile.
    for row in np.flatnonzero(
        spans.is_synthetic & fetches & (previous.phase != spans.phase)
    ).tolist():
        ends_pass[row] |= _in_same_function(trace, spans.site[row], previous.site[row])
    phase = np.where(ends_pass, 0, spans.phase)
    activity = np.where(fetches & ~ends_pass, _DATA, _PYTHON)
    # A collective's operator only starts it, and the wait follows.
    awaits = (previous.activity == _COLLECTIVES) & (activity != _DATA)
    # Between two lines that both prepare data, the time is the data's wherever it lies.
    is_placed = awaits | ((activity == _DATA) & (previous.phase == spans.phase))
    gaps = _Spans(
        before,
        begins,
        np.where(awaits, previous.site, spans.site),
        np.where(awaits, previous.phase, phase),
        np.where(awaits, _COLLECTIVES, activity),
        after=np.where(is_placed, 0, previous.site),
    )
    rest = _Spans(
        covered[-1:], np.array([NEVER]), spans.site[-1:], spans.phase[-1:], np.array([_PYTHON])
    )
    spans = _Spans.concatenate([own, gaps, rest])
    shares = _time_in(steps, spans.end_ns) - _time_in(steps, spans.begin_ns)
    for pause in notes_of(trace, Pause, int(steps.process[0])):
        begin, end = pause.time_ns - pause.data.duration_ns, pause.time_ns
        if begin < steps.end_ns[-1] and steps.begin_ns[0] < end:
            rows = np.flatnonzero((spans.begin_ns < end) & (begin < spans.end_ns))
            shares[rows] -= _time_in(steps, np.minimum(spans.end_ns[rows], end))
            shares[rows] += _time_in(steps, np.maximum(spans.begin_ns[rows], begin))
    return spans, np.maximum(shares, 0)


def _in_same_function(trace: Trace, site: int, earlier: int) -> bool:
    file, _, function = trace.sites[site].location or Frame("", 0)
    return any((f.file, f.function) == (file, function) for f in trace.sites[earlier].stack)


def _time_in(steps: Steps, times: Column) -> Column:
    """How much of the steps has passed by each time."""
    durations = steps.end_ns - steps.begin_ns
    step = np.maximum(steps.begin_ns.searchsorted(times, "right") - 1, 0)
    earlier = durations.cumsum() - durations
    return earlier[step] + np.clip(times - steps.begin_ns[step], 0, durations[step])
