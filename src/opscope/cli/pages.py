"""Write the HTML pages of `report` and `diff`."""

from __future__ import annotations

import os
from pathlib import Path

from opscope._errors import OpscopeError
from opscope._reporting import rank_traces, report_path
from opscope._reporting.shares import open_path
from opscope.analysis.diff.results import Diff
from opscope.analysis.options import Options
from opscope.analysis.results import Report
from opscope.analysis.summary import summarise
from opscope.report.html import render_page, render_ranks_page
from opscope.report.html.diff import render_diff_page
from opscope.trace.model import Trace

_MOST_RANKS = 8  # that have a timeline in the page


def write_report_page(path: str, options: Options, file: str, scheduler: str | None) -> Report:
    _check_output(file, path)
    opened = open_path(path)
    if isinstance(opened, Trace):
        report = summarise(opened, options)
        page = render_page(opened, report)
    else:
        del opened
        report = report_path(path, options, scheduler)
        ranks = _ranks_to_show(report)
        traces = rank_traces(path, ranks or None)
        studied = ((rank, trace, summarise(trace, options)) for rank, trace in traces)
        page = render_ranks_page(report, studied, len(ranks) or _MOST_RANKS)
    _write(page, file)
    return report


def write_diff_page(diff: Diff, a: Trace, b: Trace, file: str) -> None:
    _check_output(file, a.path, b.path)
    _write(render_diff_page(diff, a, b), file)


def _ranks_to_show(report: Report) -> set[int]:
    """The first to die, one for each finding, the fullest, and then the lowest."""
    ranks = [rank for rank in report.ranks if rank.state not in ("missing", "unreadable")]
    fullest = sorted(ranks, key=lambda rank: -max(rank.peak_allocated_bytes.values(), default=0))
    wanted = [
        *(rank.rank for rank in ranks if rank.first_to_die),
        *(finding.ranks[0] for finding in report.findings if finding.ranks),
        *(rank.rank for rank in fullest[:1] + ranks),
    ]
    return set(list(dict.fromkeys(wanted))[:_MOST_RANKS])


def _check_output(file: str, *inputs: str) -> None:
    """Refuse early what would fail after the analysis, or would destroy an input."""
    target = Path(file)
    if target.is_dir() or file.endswith(os.sep):
        raise OpscopeError(f"{file} is a folder: give --html a file, such as report.html")
    if not target.parent.is_dir():
        raise OpscopeError(f"{target.parent} is not a folder: create it, or give --html another")
    if not target.is_file():
        return
    real = target.resolve()
    for source in filter(Path.exists, map(Path, inputs)):
        inside = source.resolve() in real.parents and real.suffix not in (".html", ".htm")
        if inside or target.samefile(source):
            what = "part of the input" if inside else "the input"
            raise OpscopeError(f"{file} is {what}: give --html another name, such as report.html")


def _write(page: str, file: str) -> None:
    try:
        Path(file).write_bytes(page.encode())
    except OSError as error:
        raise OpscopeError(f"cannot write {file} ({error.strerror}): give --html another") from None
