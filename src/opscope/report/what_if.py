"""The changes that would lower the peak, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from opscope.analysis.results import Report
from opscope.common.units import format_bytes
from opscope.report.console import columns, text

_SHOWN = 3


def render_what_if(report: Report, asked: bool, full: bool) -> Iterator[RenderableType]:
    """Unasked, they are shown to a job that ran out of memory, or is over a budget they meet."""
    ran_out = any(f.kind == "oom" and f.severity == "error" for f in report.findings)
    if not (asked or ran_out or any(each.cheapest_that_fits for each in report.what_if)):
        return
    if not report.what_if:
        if asked:
            yield text("What if: no change that opscope can replay lowers this peak by 5%.", "dim")
        return
    yield text(f"What if: the peak on {report.what_if[0].device} after each change", "bold")
    table = columns("rrw")
    for each in report.what_if[: None if asked or full else _SHOWN]:
        share = each.saved_bytes / (each.saved_bytes + each.peak_allocated_bytes)
        name = each.change + " (the cheapest that fits)" * each.cheapest_that_fits
        cells = format_bytes(each.peak_allocated_bytes), f"-{share:.0%}"
        table.add_row(*map(text, cells), text(name, "bold"))
        table.add_row("", "", text(each.how))
        table.add_row("", "", text(f"Cost: {each.cost}.", "dim"))
    yield table
