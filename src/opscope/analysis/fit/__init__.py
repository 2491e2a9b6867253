"""Predict a program's peak at sizes that it has not run at, and the largest size that fits."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from opscope.analysis.fit.device import DeviceFit, measured_peak
from opscope.analysis.fit.results import FEWEST_RUNS, Fit, Question, Unpredictable
from opscope.analysis.timeline import device_names
from opscope.common.errors import OpscopeError
from opscope.trace.model import Trace

__all__ = ["FEWEST_RUNS", "Fit", "Question", "Unpredictable", "fit", "measured_peak"]


def fit(traces: Mapping[int, Trace], question: Question) -> Fit:
    """`traces` are by size. Of several devices, the answer is for the one that fills first."""
    if len(traces) < FEWEST_RUNS:
        raise OpscopeError(f"a fit needs runs at {FEWEST_RUNS} sizes or more: give more sizes")
    traces = dict(sorted(traces.items()))
    for trace in traces.values():
        if any(process.detail_from_ns for process in trace.processes):
            raise OpscopeError(f"{trace.path} has lost its first steps: record a shorter run")
    names = sorted(set.intersection(*(set(device_names(trace)) for trace in traces.values())))
    names = [name for name in names if not name.startswith("cpu")] or names
    if not names:
        raise OpscopeError("the runs have no device's memory in common: record the same program")
    answers = [_answer(traces, name, question) for name in names]
    return min(answers, key=lambda a: (a.largest or 0, -a.predictions[-1].needed_bytes))


def _answer(traces: Mapping[int, Trace], device: str, question: Question) -> Fit:
    try:
        return DeviceFit(traces, device, question).answer()
    except Unpredictable:
        with contextlib.suppress(Unpredictable):
            return DeviceFit(traces, device, question, longest=True).answer()
        raise
