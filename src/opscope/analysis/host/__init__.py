"""Host memory other than tensors that grows without end, or that forked workers copy."""

from __future__ import annotations

from collections import defaultdict

from opscope.analysis.host.causes import Cause, find_causes
from opscope.analysis.host.copies import find_copies
from opscope.analysis.host.findings import to_explained, to_finding
from opscope.analysis.host.verdicts import Thresholds, Verdict, judge
from opscope.analysis.results import ExplainedGrowth, Finding, fold
from opscope.analysis.study import Study
from opscope.log.notes.host import Census
from opscope.trace.notes import notes_of

__all__ = ["KINDS", "Thresholds", "blind_spots", "explained_growth", "find"]

KINDS = ("host_leak",)  # what is read gets the advice `growth`, as tensors do

# Growth that is no leak gets advice from so many times the least leak, and this share of the peak.
_ADVISED_TIMES, _ADVISED_SHARE = 3, 0.05


def find(study: Study) -> list[Finding]:
    least = study.options.of(Thresholds).host_leak_min_bytes
    findings = [
        to_finding(study.trace, *each) for each in _judged(study) if _is_reported(study, *each)
    ]
    findings += find_copies(study.trace, 2 * least)
    findings.sort(key=lambda finding: -finding.bytes)
    return fold(findings, lambda finding: (finding.kind, finding.location))


def explained_growth(study: Study) -> list[ExplainedGrowth]:
    unreported = [each for each in _judged(study) if not _is_reported(study, *each)]
    explained = [to_explained(study.trace, *each) for each in unreported]
    return list({(each.location, each.holder): each for each in explained}.values())


def blind_spots(study: Study) -> dict[str, str]:
    return {} if len(study.trace.host_memory) else {"host_leak": "host memory was not sampled"}


def _judged(study: Study) -> list[tuple[Cause, Verdict]]:
    trace, least = study.trace, study.options.of(Thresholds).host_leak_min_bytes
    by_process = defaultdict(list)
    for census in notes_of(trace, Census):
        by_process[census.process].append(census)
    return [
        (cause, verdict)
        for process, censuses in by_process.items()
        for cause in find_causes(trace, censuses)
        if (verdict := judge(cause, least, trace.processes[process].state == "finished"))
    ]


def _is_reported(study: Study, cause: Cause, verdict: Verdict) -> bool:
    if verdict not in (Verdict.READ, Verdict.IN_OPERATORS, Verdict.UNKNOWN):
        return verdict is Verdict.LEAK
    least = _ADVISED_TIMES * study.options.of(Thresholds).host_leak_min_bytes
    return bool(cause.bytes >= max(least, _ADVISED_SHARE * cause.trend.samples.anonymous.max()))
