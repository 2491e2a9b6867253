"""A report as a notebook's output."""

from __future__ import annotations

import html

from opscope.analysis.results import Report
from opscope.common.units import format_bytes
from opscope.report.html import render_page
from opscope.report.terminal import report_text
from opscope.trace.model import Trace

MAX_PAGE_BYTES = 2**22  # each output is saved in the notebook's file
_MOST_BLOCKS = 20_000
_FRAME_STYLE = "width:100%;height:720px;border:1px solid #8884;resize:vertical"


def report_html(trace: Trace, report: Report) -> str:
    summary = f"<pre>{html.escape(report_text(report))}</pre>"
    page = render_page(trace, report, _MOST_BLOCKS)
    if len(page) > MAX_PAGE_BYTES:
        return f"{summary}<p>The page ({format_bytes(len(page))}) is too large to embed.</p>"
    # Without `allow-same-origin`, the page can reach neither the notebook nor its server.
    # Viewers that strip frames, as they do from a notebook that is not trusted, keep the text.
    return (
        f'<iframe sandbox="allow-scripts" title="opscope report" style="{_FRAME_STYLE}"'
        f' srcdoc="{html.escape(page)}"></iframe>'
        f"<details><summary>As text</summary>{summary}</details>"
    )
