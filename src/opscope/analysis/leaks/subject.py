"""The process that is being examined for leaks."""

from __future__ import annotations

from opscope.analysis.leaks.notes import Scans
from opscope.analysis.leaks.thresholds import Thresholds
from opscope.analysis.study import Study


class Subject:
    def __init__(self, study: Study, process: int) -> None:
        trace = study.trace
        self.study, self.trace, self.process = study, trace, process
        self.thresholds = study.options.of(Thresholds)
        self.min_steps = self.thresholds.leak_min_steps
        self.scans = Scans(trace, process)
        self.step_ends = trace.steps.end_ns[trace.steps.process == process]
        self.steps_are_guessed = trace.processes[process].step_source == "loop"
        self.is_running = trace.processes[process].state == "running"
        self.sees_uses = "accesses" in trace.features
