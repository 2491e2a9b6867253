"""From a path to its report and its HTML page."""

from __future__ import annotations

from opscope.analysis.options import Options
from opscope.analysis.ranks.outliers import main_peak
from opscope.analysis.results import Report
from opscope.analysis.summary import summarise
from opscope.api.reporting import rank_traces, report_path, report_trace
from opscope.api.reporting.shares import open_path
from opscope.report.html import render_page, render_ranks_page
from opscope.trace.model import Trace

_MOST_RANKS = 8  # that have a timeline in the page


def report_with_page(path: str, options: Options, scheduler: str | None) -> tuple[Report, str]:
    opened = open_path(path)
    if isinstance(opened, Trace):
        report = report_trace(opened, options)
        return report, render_page(opened, report)
    del opened
    report = report_path(path, options, scheduler)
    ranks = _ranks_to_show(report)
    traces = rank_traces(path, ranks or None)
    studied = ((rank, trace, summarise(trace, options)) for rank, trace in traces)
    return report, render_ranks_page(report, studied, len(ranks) or _MOST_RANKS)


def _ranks_to_show(report: Report) -> set[int]:
    """The first to die, one for each finding, the fullest, and then the lowest."""
    ranks = [rank for rank in report.ranks if rank.state not in ("missing", "unreadable")]
    fullest = sorted(ranks, key=lambda rank: -main_peak(rank))
    wanted = [
        *(rank.rank for rank in ranks if rank.first_to_die),
        *(finding.ranks[0] for finding in report.findings if finding.ranks),
        *(rank.rank for rank in fullest[:1] + ranks),
    ]
    return set(list(dict.fromkeys(wanted))[:_MOST_RANKS])
