"""What a test's markers ask of its recording, and whether the recording meets it."""

from __future__ import annotations

import fnmatch
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from rich.console import RenderableType

from opscope.analysis.context import Context
from opscope.analysis.leaks import too_few_steps
from opscope.analysis.options import Options
from opscope.analysis.peak import explain_peak
from opscope.analysis.results import Device
from opscope.analysis.summary import summarise
from opscope.analysis.timeline import allocated, device_names
from opscope.common.errors import OpscopeError
from opscope.common.text import printable
from opscope.common.units import format_bytes, parse_bytes
from opscope.log.codes import Origin
from opscope.log.settings import CHECK_RULES
from opscope.report.console import open_console, text
from opscope.report.findings import line_table, render_finding
from opscope.trace.model import BEFORE, WORKSPACE, Levels, Trace

_LEAKS = ("leak", "pinned_view")
_LINES = 5


@dataclass
class Expectations:
    """Each method is a marker."""

    budgets: dict[str | None, int] = field(default_factory=dict)  # None: every device
    leaks: bool = False
    repeat: int = 1
    rules: list[str] = field(default_factory=list)
    ops: list[str] = field(default_factory=list)

    def budget(self, size: int | str, device: object = None) -> None:
        self.budgets[None if device is None else str(device)] = parse_bytes(size)

    def no_leaks(self, repeat: int = 1) -> None:
        if not isinstance(repeat, int) or repeat < 1:
            raise OpscopeError(f"repeat={repeat!r} is not a number of runs: give one such as 8")
        self.leaks, self.repeat = True, repeat

    def check(self, *rules: str, ops: Sequence[str] = ()) -> None:
        self.rules = list(rules or CHECK_RULES)
        self.ops = [ops] if isinstance(ops, str) else list(ops)

    @property
    def level(self) -> str:
        return "ops" if self.leaks or self.rules else "memory"


@dataclass
class Verdict:
    peak: int  # of the test's own memory, on the fullest device
    problems: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


def evaluate(trace: Trace, expected: Expectations, options: Options) -> Verdict:
    peaks, begin_ns = _own_peaks(trace), trace.span()[0]
    verdict = Verdict(max((peak.peak_allocated_bytes for peak in peaks.values()), default=0))
    verdict.problems += [_plain(part) for part in _overruns(peaks, expected.budgets, begin_ns)]
    reasons = dict(_budget_blind_spots(trace, expected))
    if kinds := [*_LEAKS * expected.leaks, *expected.rules]:
        report = summarise(trace, options)
        found = [finding for finding in report.findings if finding.kind in kinds]
        verdict.problems += [_plain(render_finding(finding, begin_ns)) for finding in found]
        reasons |= {kind: why for kind, why in report.not_analysed.items() if kind in kinds}
        leaked = any(finding.kind in _LEAKS for finding in found)
        if expected.leaks and not leaked and (why := too_few_steps(Context(trace, options))):
            reasons["leak"] = f"{why}. Loop in the test, or give opscope_no_leaks a larger repeat=N"
        reasons |= _unmatched(trace, expected.ops)
    if any(process.dropped for process in trace.processes):
        reasons["the whole test"] = "its log could not be written; is the disk full?"
    for why in dict.fromkeys(reasons.values()):
        what = ", ".join(kind for kind in reasons if reasons[kind] == why)
        verdict.unchecked.append(printable(f"opscope could not check {what}: {why}"))
    return verdict


def _own_peaks(trace: Trace) -> dict[str, Device]:
    """Memory from before the test is not its own, nor does freeing that earn it any room.

    Nor is a library's workspace, which the first test to need it would pay for.
    """
    blocks = trace.blocks
    new = np.isin(blocks.origin, (Origin.ALLOCATED, Origin.OBSERVED)) & (blocks.alloc_ns != BEFORE)
    new &= blocks.category != trace.strings.find(WORKSPACE)
    origin = np.where(new, blocks.origin, Origin.INHERITED)  # which no peak counts
    own = replace(trace, blocks=replace(blocks, origin=origin), levels=Levels())
    return {name: explain_peak(own, name, allocated(own, name)) for name in device_names(own)}


def _names(device: str) -> tuple[str | None, ...]:
    """What a budget may call it, the most exact first."""
    return device, device.partition(":")[0], None


def _overruns(
    peaks: dict[str, Device], budgets: dict[str | None, int], begin_ns: int
) -> Iterator[RenderableType]:
    for device, peak in peaks.items():
        used = peak.peak_allocated_bytes
        budget = next((budgets[name] for name in _names(device) if name in budgets), used)
        if used <= budget:
            continue
        yield text(
            f"over budget by {format_bytes(used - budget)}: a peak of {format_bytes(used)} on"
            f" {device}, where {format_bytes(budget)} is allowed"
        )
        yield line_table(peak.by_line[:_LINES], begin_ns)


def _budget_blind_spots(trace: Trace, expected: Expectations) -> Iterator[tuple[str, str]]:
    if expected.budgets and any(process.detail_from_ns for process in trace.processes):
        yield "the budget", "the log reached its size limit and lost its start; shorten the test"
    devices = device_names(trace)
    known = {"cpu", None, *(name for device in devices for name in _names(device))}
    for name in sorted(map(str, expected.budgets.keys() - known)):
        used = ", ".join(devices) or "none"
        yield f"the budget for {name}", f"no memory was seen on that device (seen: {used})"


def _unmatched(trace: Trace, globs: list[str]) -> dict[str, str]:
    """A glob may leave out an operator's namespace and its overload."""
    names = {trace.strings[name] for name in np.unique(trace.ops.name)}
    names |= {name.partition(".")[0] for name in names}
    names |= {name.partition("::")[2] for name in names}
    return {glob: "no such operator ran" for glob in globs if not fnmatch.filter(names, glob)}


def _plain(part: RenderableType) -> str:
    stream = io.StringIO()
    open_console(stream).print(part)
    return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())
