"""What is worked out from one rank's trace, in the process that read it."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from opscope.analysis.divergence.replicas import Replica, replica_of
from opscope.analysis.host import usage
from opscope.analysis.options import Options
from opscope.analysis.peak import explain_peak
from opscope.analysis.ranks.curves import HOST, Curves
from opscope.analysis.ranks.deaths import Death, death_of
from opscope.analysis.ranks.positions import Position, position_of
from opscope.analysis.results import Device, Host, Report
from opscope.analysis.summary import summarise
from opscope.analysis.timeline import Timeline, accumulate, allocated, device_names, reserved
from opscope.log.notes.program import Detached
from opscope.trace.hosts import DeviceUser, device_user
from opscope.trace.model import BEFORE, Trace
from opscope.trace.notes import notes_of


@dataclass(frozen=True, eq=False)
class Attempt:
    """One run of one rank, with its workers. Or all the processes that have no rank."""

    rank: int | None
    number: int = 0  # how often the job had been started before
    host: str = ""
    world_size: int | None = None


@dataclass
class RankResult:
    packed_report: bytes  # compressed, since a job can have thousands of ranks
    totals: dict[str, Device]  # without their long divisions, which the report has
    host: Host | None
    user: DeviceUser
    world_size: int | None
    state: str
    steps: int
    span: tuple[int, int]
    folded: list[tuple[int, int]]  # the spans in which short-lived blocks were left out
    blocks: int
    is_idle: bool  # as a launcher is: it imports torch and never uses it
    death: Death | None
    position: Position
    replica: Replica | None

    def report(self) -> Report:
        """A new copy of the rank's own report."""
        return pickle.loads(zlib.decompress(self.packed_report))


Results = Mapping[Attempt, RankResult]  # in order of rank and attempt


def analyse_rank(trace: Trace, options: Options) -> tuple[RankResult, Curves]:
    """With the curves of the CPU and the host: ranks seldom share more, and curves are large."""
    report, death = summarise(trace, options), death_of(trace)
    result = RankResult(
        packed_report=zlib.compress(pickle.dumps(report)),
        totals={
            name: replace(each, by_category={}, by_module={}, by_scope={}, by_line=[], timeline=[])
            for name, each in report.devices.items()
        },
        host=report.host and replace(report.host, timeline=[]),
        user=device_user(trace),
        world_size=trace.processes[0].world_size,
        state="detached" if notes_of(trace, Detached, 0) else trace.processes[0].state,
        steps=report.counts.steps,
        span=trace.span(),
        folded=trace.folded_spans(),
        blocks=trace.block_count(),
        is_idle=not (report.devices or report.counts.ops or report.counts.kernels),
        death=death,
        position=position_of(trace, death),
        replica=replica_of(trace),
    )
    return result, curves_of(trace, ["cpu"]) | _host_curves(trace)


def job_span(results: Results) -> tuple[int, int]:
    begins, ends = zip(*(result.span for result in results.values()), strict=True)
    return min(begins), max(ends)


def curves_of(trace: Trace, devices: Collection[str]) -> Curves:
    curves = {}
    for device in set(devices) & set(device_names(trace)):
        # A profiler's totals are for a window of a process, which lives on outside it.
        windowed = not trace.is_recording and trace.strings.find(device) in trace.levels.device
        for total, curve_of in (("allocated", allocated), ("reserved", reserved)):
            if curve := curve_of(trace, device):
                curves[device, total] = curve if windowed else _while_alive(curve, trace)
    return curves


def _host_curves(trace: Trace) -> Curves:
    times, levels = usage.curve(trace)
    times, curves = np.minimum(times, trace.span()[1]), {}
    for kind, level in levels.items():
        changes = np.diff(level, prepend=0)
        if changes.any():
            curve = accumulate(times[changes != 0], changes[changes != 0])
            curves[HOST, kind] = _while_alive(curve, trace)
    return curves


def _while_alive(curve: Timeline, trace: Trace) -> Timeline:
    begin, end = trace.span()
    inside = (curve.times > begin) & (curve.times <= end)
    times = [np.array([BEFORE, begin]), curve.times[inside]]
    levels = [np.array([0, curve.at(begin)]), curve.levels[inside]]
    if trace.processes[0].state != "running":
        times.append(np.array([end + 1]))
        levels.append(np.array([0]))
    return Timeline(np.concatenate(times), np.concatenate(levels))


def explain_moments(trace: Trace, moments: Mapping[str, tuple[int, int]]) -> dict[str, Device]:
    """Divide what this rank held when shared devices peaked. Each moment is (time, level)."""
    explained = {}
    for device, (time_ns, level) in moments.items():
        if trace.folded_spans():  # the level was without the short-lived blocks, which are here now
            level = max(level, int(allocated(trace, device).at(time_ns)))
        moment = accumulate(np.array([time_ns]), np.array([level]))
        explained[device] = explain_peak(trace, device, moment)
    return explained
