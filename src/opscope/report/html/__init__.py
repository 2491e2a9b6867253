"""The report as one interactive page that needs no network. Its front end is built from web/."""

from __future__ import annotations

from collections.abc import Iterable

from opscope.analysis.results import Finding, Report
from opscope.report.html.contents import MOST_BLOCKS, pack_trace
from opscope.report.html.document import document
from opscope.report.html.verdict import verdict_data
from opscope.trace.model import Trace


def render_page(trace: Trace, report: Report, limit: int = MOST_BLOCKS) -> str:
    """A whole HTML document, which lists at most `limit` blocks one by one."""
    # In a report that was merged from several ranks, block rows are not those of `trace`.
    highlights = [[] if report.ranks else finding.blocks for finding in report.findings]
    return _page(report, {None: pack_trace(trace, report, highlights, limit)})


def render_ranks_page(
    report: Report, ranks: Iterable[tuple[int, Trace, Report]], count: int
) -> str:
    """The merged `report`, with the traces of `count` ranks, of which one is held at a time."""
    packs: dict[int | None, str] = {}
    for rank, trace, own in ranks:
        highlights = [_own_blocks(finding, own) for finding in report.findings]
        packs[rank] = pack_trace(trace, own, highlights, MOST_BLOCKS // count)
    return _page(report, packs)


def _own_blocks(merged: Finding, own: Report) -> list[int]:
    alike = [f for f in own.findings if (f.kind, f.location) == (merged.kind, merged.location)]
    best = max(alike, key=lambda f: (f.holder == merged.holder, f.op == merged.op), default=None)
    return best.blocks if best else []


def _page(report: Report, packs: dict[int | None, str]) -> str:
    verdict = verdict_data(report)
    page = {"kind": "report", "traces": list(packs), **verdict}
    return document(verdict["name"], page, list(packs.values()))
