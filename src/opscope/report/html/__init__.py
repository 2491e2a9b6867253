"""The report as one interactive page that needs no network. Its front end is built from web/."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import Any

from opscope.analysis.overview.payload import Overview
from opscope.analysis.ranks import describe_ranks
from opscope.analysis.ranks.table import main_peak
from opscope.analysis.results import Finding, RankSummary, Report
from opscope.common.units import format_bytes
from opscope.report.findings import (
    evidence_rows,
    growth_details,
    incompleteness,
    kinds_not_analysed,
)
from opscope.report.html.document import document, pack, source_name
from opscope.report.ranks import outcome
from opscope.report.terminal import report_text

# Each output of a notebook is saved in its file.
NOTEBOOK_BLOCKS = 20_000
NOTEBOOK_BYTES = 2**22
_FRAME_STYLE = "width:100%;height:720px;border:1px solid #8884;resize:vertical"


def render_page(
    report: Report, overviews: Iterable[tuple[int | None, Overview]], source: bool = True
) -> str:
    """A whole HTML document. Each overview comes with its rank, if `report` is that of a job."""
    source_ns = report.source.begin_ns if source else None
    traces = {rank: pack(overview, source_ns) for rank, overview in overviews}
    name = source_name(report.source.path)
    page = {
        "kind": "report",
        "name": name,
        "format": report.source.format,
        "state": incompleteness(report),
        "duration": report.source.duration_ns,
        "counts": report.counts,
        "findings": [_finding(finding) for finding in report.findings],
        "explainedGrowth": [
            {"location": each.location, "bytes": each.bytes, "details": growth_details(each)}
            for each in report.explained_growth
        ],
        "suppressed": report.suppressed,
        "notAnalysed": [
            {"kinds": kinds, "reason": reason}
            for reason, kinds in kinds_not_analysed(report).items()
        ],
        "caveats": report.caveats,
        # A caveat names the missing ones.
        "ranks": [_rank(row) for row in report.ranks if row.state != "missing"],
        "peaks": [
            {"device": name, "bytes": device.peak_allocated_bytes}
            for name, device in report.devices.items()
        ],
        "hostPeak": report.host and report.host.peak_resident_bytes,
        "traces": list(traces),
    }
    return document(name, pack(page, source_ns), list(traces.values()))


def notebook_output(report: Report, overviews: Iterable[tuple[int | None, Overview]]) -> str:
    summary = f"<pre>{html.escape(report_text(report))}</pre>"
    page = render_page(report, overviews)
    if len(page) > NOTEBOOK_BYTES:
        return f"{summary}<p>The page ({format_bytes(len(page))}) is too large to embed.</p>"
    # Without `allow-same-origin`, the page can reach neither the notebook nor its server.
    # Viewers that strip frames, as they do from a notebook that is not trusted, keep the text.
    return (
        f'<iframe sandbox="allow-scripts" title="opscope report" style="{_FRAME_STYLE}"'
        f' srcdoc="{html.escape(page)}"></iframe>'
        f"<details><summary>As text</summary>{summary}</details>"
    )


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "kind": finding.kind,
        "severity": finding.severity,
        "message": finding.message,
        "ranks": finding.ranks,
        "where": describe_ranks(finding.ranks) if finding.ranks else "",
        "device": finding.device,
        "bytes": finding.bytes,
        "bytesPerStep": finding.bytes_per_step,
        "location": finding.location,
        "related": finding.related,
        "holder": finding.holder,
        "remedy": finding.remedy,
        "evidence": evidence_rows(finding),
    }


def _rank(row: RankSummary) -> dict[str, Any]:
    return {
        "rank": row.rank,
        "outcome": outcome(row),
        "firstToDie": row.first_to_die,
        "failedAt": row.failure_location,
        "steps": row.steps,
        "peak": main_peak(row),
        "findings": row.findings,
        "outlierBytes": row.outlier_bytes,
        "outlierLines": row.outlier_lines,
    }
