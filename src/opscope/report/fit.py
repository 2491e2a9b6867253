"""The answer of `opscope fit`, for a terminal."""

from __future__ import annotations

from rich.console import Console
from rich.table import Table

from opscope.analysis.fit import Fit
from opscope.analysis.overview.bands import largest_amounts
from opscope.common.units import format_bytes
from opscope.report.breakdown import render_division, render_lines
from opscope.report.console import columns, print_sections, text

_ROWS = 4
_ALIKE = 1.005  # times: a column that says no more is left out


def print_fit(fit: Fit, console: Console) -> None:
    console.print(text(_verdict(fit), "bold"), soft_wrap=True)
    filled = [
        text(f"At size {fit.explained_size}, the peak is filled by", "bold"),
        render_lines(fit.by_line, _ROWS, fit.begin_ns, more=""),
        *render_division("By category: ", largest_amounts(fit.by_category, _ROWS), console.width),
    ]
    console.print()
    print_sections(console, [[_table(fit)], filled])
    console.print()
    check = fit.check
    notes = [
        f"Without the run at size {check.size}, its peak was predicted to within"
        f" {abs(check.error):.2%}.",
        *fit.caveats,
    ]
    for note in notes:
        console.print(text(note, "dim"), soft_wrap=True)


def _verdict(fit: Fit) -> str:
    if fit.largest is None or fit.budget_bytes is None:
        return f"Peaks on {fit.device}. Give --budget for the largest size that fits."
    where = f"{format_bytes(fit.budget_bytes)} on {fit.device}"
    if not fit.largest:
        return (
            f"No size fits in {where}. Record a run with `opscope run`, and"
            " `opscope report --what-if` says what would help."
        )
    verified = {None: "", True: " A run at that size did fit.", False: " But its run did not fit."}
    return f"The largest size that fits in {where} is {fit.largest}.{verified[fit.verified]}"


def _table(fit: Fit) -> Table:
    titles = {
        "peak_allocated_bytes": "allocated",
        "measured_bytes": "measured",
        "peak_reserved_bytes": "reserved",
        "peak_reserved_expandable_bytes": "if expandable",
        "needed_bytes": "needed in all",
    }
    if all(row.needed_bytes <= _ALIKE * row.peak_allocated_bytes for row in fit.predictions):
        del titles["needed_bytes"]
    keys = [key for key in titles if any(getattr(row, key) for row in fit.predictions)]
    table = columns("r" * (1 + len(keys)))
    table.add_row(text("  size", "dim"), *(text(titles[key], "dim") for key in keys))
    for row in fit.predictions:
        cells = (format_bytes(value) if (value := getattr(row, key)) else "" for key in keys)
        table.add_row(*map(text, (row.size, *cells)), style="bold" * (row.size == fit.largest))
    return table
