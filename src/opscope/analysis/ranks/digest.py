"""What is worked out from one rank's trace, where that trace is."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from opscope.analysis.options import Options
from opscope.analysis.peak import explain_peak
from opscope.analysis.ranks.deaths import Death, death_of
from opscope.analysis.results import Device, Report
from opscope.analysis.summary import summarise
from opscope.analysis.timeline import Timeline, accumulate, allocated, device_names, reserved
from opscope.trace.hosts import DeviceUser, device_user
from opscope.trace.model import BEFORE, Trace

Curves = dict[tuple[str, str], Timeline]  # by device, and "allocated" or "reserved"


@dataclass
class Digest:
    report: Report
    user: DeviceUser
    world_size: int | None
    span: tuple[int, int]
    blocks: int
    death: Death | None
    curves: Curves


def digest(trace: Trace, options: Options) -> Digest:
    return Digest(
        summarise(trace, options),
        device_user(trace),
        trace.processes[0].world_size,
        trace.span(),
        len(trace.blocks),
        death_of(trace),
        curves_of(trace, ["cpu"]),  # ranks seldom share another device, and curves are large
    )


def curves_of(trace: Trace, devices: Collection[str]) -> Curves:
    curves = {}
    for device in set(devices) & set(device_names(trace)):
        # A profiler's totals are for a window of a process, which lives on outside it.
        windowed = (
            "endings" not in trace.features and trace.strings.find(device) in trace.levels.device
        )
        for total, curve_of in (("allocated", allocated), ("reserved", reserved)):
            if curve := curve_of(trace, device):
                curves[device, total] = curve if windowed else _while_alive(curve, trace)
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
    """Divide this rank's part in the peaks of shared devices. Each moment is (time, level)."""
    return {
        device: explain_peak(trace, device, accumulate(np.array([time_ns]), np.array([level])))
        for device, (time_ns, level) in moments.items()
    }
