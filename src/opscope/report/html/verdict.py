"""What a page opens on: the findings, with their source, and what could not be analysed."""

from __future__ import annotations

import os
import textwrap
from typing import Any

from msgspec import to_builtins

from opscope.analysis.ranks.outliers import main_peak
from opscope.analysis.ranks.wording import describe_ranks
from opscope.analysis.results import MAX_FINDING_BLOCKS, Finding, Report
from opscope.report.findings import evidence_rows, incompleteness, kinds_not_analysed
from opscope.report.source import short_place, source_line, source_lines

_CONTEXT = 2  # lines on each side of a finding's own


def source_name(path: str) -> str:
    """Without its folders, since a page is made to be passed on."""
    return os.path.basename(os.path.abspath(path)) if path else "trace"


def verdict_data(report: Report) -> dict[str, Any]:
    source = report.source
    return {
        "name": source_name(source.path),
        "format": source.format,
        "state": incompleteness(report),
        "duration": source.duration_ns,
        "counts": to_builtins(report.counts),
        "findings": [_finding(finding, source.begin_ns) for finding in report.findings],
        "suppressed": report.suppressed,
        "notAnalysed": [
            {"kinds": kinds, "reason": reason}
            for reason, kinds in kinds_not_analysed(report).items()
        ],
        "caveats": report.caveats,
        "ranks": [
            {
                "rank": rank.rank,
                "state": "died first" if rank.first_to_die else rank.state,
                "steps": rank.steps,
                "peak": main_peak(rank),
                "findings": rank.findings,
            }
            for rank in report.ranks
            if rank.state != "missing"  # a caveat names those
        ],
    }


def _finding(finding: Finding, begin_ns: int) -> dict[str, Any]:
    at = finding.location
    return {
        "kind": finding.kind,
        "severity": finding.severity,
        "message": finding.message,
        "ranks": finding.ranks,
        "where": describe_ranks(finding.ranks) if finding.ranks else "",
        "device": finding.device,
        "bytes": finding.bytes,
        "bytesPerStep": finding.bytes_per_step,
        "location": at and _excerpt(at.file, at.line, begin_ns),
        "related": [
            line_data(other.file, other.line, begin_ns) | {"role": other.role}
            for other in finding.related
        ],
        "holder": finding.holder,
        "remedy": finding.remedy,
        "evidence": evidence_rows(finding),
        "someBlocks": len(finding.blocks) >= MAX_FINDING_BLOCKS,
    }


def line_data(file: str, line: int, begin_ns: int) -> dict[str, Any]:
    return {"place": short_place(file, line), "code": source_line(file, line, begin_ns)}


def _excerpt(file: str, line: int, begin_ns: int) -> dict[str, Any]:
    first = max(line - _CONTEXT, 1)
    lines = source_lines(file, begin_ns)[first - 1 : max(line + _CONTEXT, 0)]
    while lines and first < line and not lines[0].strip():
        first, lines = first + 1, lines[1:]
    text = textwrap.dedent("".join(lines).expandtabs(4)).rstrip()
    return {
        "place": short_place(file, line),
        "line": line,
        "first": first,
        "lines": text.split("\n") if text else [],
    }
