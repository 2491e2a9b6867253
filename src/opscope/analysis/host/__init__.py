"""Host memory other than tensors that grows without end, or that forked workers copy."""

from __future__ import annotations

from collections import defaultdict

from opscope.analysis.context import Context
from opscope.analysis.host.causes import Cause, find_causes
from opscope.analysis.host.copies import find_copies
from opscope.analysis.host.findings import to_explained, to_finding
from opscope.analysis.host.verdicts import Thresholds, Verdict, verdict_on
from opscope.analysis.results import ExplainedGrowth, Finding, one_per_cause
from opscope.log.notes.host import Census
from opscope.trace.notes import notes_of

__all__ = ["Thresholds"]

KINDS = ("host_leak",)  # what is read gets the advice `growth`, as tensors do

# Growth that is no leak gets advice from so many times the least leak, and this share of the peak.
_ADVISED_TIMES, _ADVISED_SHARE = 3, 0.05


def find(context: Context) -> list[Finding]:
    least = context.options.of(Thresholds).host_leak_min_bytes
    findings = [
        to_finding(context.trace, *each)
        for each in context.once(_verdicts)
        if _is_reported(context, *each)
    ]
    findings += find_copies(context.trace, 2 * least)
    findings.sort(key=lambda finding: -finding.bytes)
    return one_per_cause(findings, lambda finding: (finding.kind, finding.location))


def explained_growth(context: Context) -> list[ExplainedGrowth]:
    unreported = [each for each in context.once(_verdicts) if not _is_reported(context, *each)]
    explained = [to_explained(context.trace, *each) for each in unreported]
    return list({(each.location, each.holder): each for each in explained}.values())


def blind_spots(context: Context) -> dict[str, str]:
    return {} if len(context.trace.host_memory) else {"host_leak": "host memory was not sampled"}


def _verdicts(context: Context) -> list[tuple[Cause, Verdict]]:
    trace, least = context.trace, context.options.of(Thresholds).host_leak_min_bytes
    by_process = defaultdict(list)
    for census in notes_of(trace, Census):
        by_process[census.process].append(census)
    return [
        (cause, verdict)
        for process, censuses in by_process.items()
        for cause in find_causes(trace, censuses)
        if (verdict := verdict_on(cause, least, trace.processes[process].state == "finished"))
    ]


def _is_reported(context: Context, cause: Cause, verdict: Verdict) -> bool:
    if verdict not in (Verdict.READ, Verdict.IN_OPERATORS, Verdict.UNKNOWN):
        return verdict is Verdict.LEAK
    least = _ADVISED_TIMES * context.options.of(Thresholds).host_leak_min_bytes
    return bool(cause.bytes >= max(least, _ADVISED_SHARE * cause.trend.samples.anonymous.max()))
