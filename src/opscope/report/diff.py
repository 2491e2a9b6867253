"""A comparison on one screen, and its aligned rows as CSV."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from typing import TextIO, TypeVar

import numpy as np
from rich.console import Console, RenderableType
from rich.text import Text

from opscope.analysis.diff.results import (
    Alignment,
    Change,
    Diff,
    Entry,
    LineChange,
    MemoryChange,
    Pair,
    Side,
)
from opscope.analysis.diff.sequences import Aligned, Sequence
from opscope.analysis.overview.bands import short_module_names
from opscope.common.text import printable
from opscope.common.units import counted, format_bytes
from opscope.report.console import columns, cut, print_sections, text
from opscope.report.divergence import divergence_section
from opscope.report.source import short_place, source_line
from opscope.trace.table import Column

_ROWS = 5
_LEAST_ROW = 0.01  # of the largest change: the summary has no row for less
_SETTLED_STEP = 2  # the first two fill the optimizer's state and caches
_CSV_BATCH = 1 << 16
_Row = TypeVar("_Row", Change, LineChange)


def print_diff(diff: Diff, console: Console, full: bool = False, source: bool = True) -> None:
    source_ns = diff.b.begin_ns if source else None
    rows = None if full else _ROWS
    sides = [_side(name, side, diff.rank) for name, side in (("A", diff.a), ("B", diff.b))]
    caveats = [text(caveat, "yellow") for caveat in diff.caveats]
    parts: list[list[RenderableType]] = [[*sides, *caveats]]
    if diff.values:
        begins = diff.a.begin_ns if source else None, source_ns
        found = diff.divergence or None
        parts.append(list(divergence_section(found, diff.values, begins, console.encoding)))
    devices = sorted(diff.devices.items(), key=lambda item: -abs(item[1].peak.change))
    for number, (name, device) in enumerate(devices[: None if full else 8]):
        shown = rows if full or not number else 0
        parts.append(list(_memory(f"Peak on {name}", device.peak, shown, source_ns)))
        # Between two steps, what stays behind is the question.
        if device.end.change or full:
            shown = shown if full or diff.a.step is not None else 0
            parts.append(list(_memory(f"At the end on {name}", device.end, shown, source_ns)))
    if full or not diff.divergence:  # where the values part says more than where the operators do
        parts += _sequences(diff, rows)
    print_sections(console, parts)


def _sequences(diff: Diff, rows: int | None) -> list[list[RenderableType]]:
    lengths = {diff.a.steps, diff.b.steps} - {0}
    if rows is None or diff.a.step is not None or len(lengths) < 2:
        return [list(_operators(diff, rows)), list(_alignment(diff.alignment, rows))]
    # The totals would show little but the extra steps.
    step = min(min(lengths) - 1, _SETTLED_STEP)
    advice = f"The runs differ in length: --steps {step} compares the operators of one step."
    return [[*_alignment(diff.alignment, 0), text(advice, "dim")]]


def _side(name: str, side: Side, rank: int | None) -> Text:
    facts = [
        side.steps and counted(side.steps, "step") if side.step is None else f"step {side.step}",
        rank is not None and f"rank {rank}",
        side.ops and f"{side.ops:,} operators",
        side.allocations and f"{side.allocations:,} allocations",
    ]
    listed = ", ".join(fact for fact in facts if isinstance(fact, str))
    return Text.assemble(text(f"{name}: {side.path}", "bold"), f"  {listed}")


def _signed(change: int) -> Text:
    style = "red" if change > 0 else "green" if change else "dim"
    return text(f"{'+' * (change > 0)}{format_bytes(change)}", style)


def _from_to(a: int, b: int) -> str:
    return f"{format_bytes(a)} -> {format_bytes(b)}"


def _memory(
    title: str, memory: MemoryChange, rows: int | None, source_ns: int | None
) -> Iterator[RenderableType]:
    if memory.change:
        share = f" ({memory.change / memory.a:+.1%})" if memory.a else ""
        heading = text(f"{title}: {_from_to(memory.a, memory.b)}", "bold")
        yield Text.assemble(heading, "  ", _signed(memory.change), share)
    else:
        yield text(f"{title}: {format_bytes(memory.a)} in both", "bold")
    table = columns("lrrc")
    for number, line in enumerate(_notable(memory.by_line, rows)):
        a, b = line.a_location, line.b_location
        label = cut(short_place(b or a), "bold")
        if note := line_note(line):
            label.append(f" ({note})")
        label.append_text(text(f"  {source_line(b, source_ns)}" if b else "", "dim"))
        kind = text("" if number else "  line", "dim")
        table.add_row(kind, _signed(line.change), _from_to(line.a, line.b), label)
    modules = _rolled_up(memory) if rows else memory.by_module
    for what, changes in {"category": memory.by_category, "module": modules}.items():
        for number, part in enumerate(_notable(changes, rows)):
            kind = text("" if number else f"  {what}", "dim")
            table.add_row(kind, _signed(part.change), _from_to(part.a, part.b), cut(part.name))
    if table.row_count:
        yield table


def _notable(changes: list[_Row], rows: int | None) -> list[_Row]:
    largest = max((abs(each.change) for each in changes), default=0)
    least = 0 if rows is None else _LEAST_ROW * largest
    return [each for each in changes if abs(each.change) > least][:rows]


def _rolled_up(memory: MemoryChange) -> list[Change]:
    """With a model's repeated blocks in one row, and first what explains the total's change."""
    names = short_module_names({each.name: abs(each.change) for each in memory.by_module})
    totals = {name: Change(name, 0, 0, 0) for name in names.values()}
    for each in memory.by_module:
        total = totals[names[each.name]]
        total.a, total.b = total.a + each.a, total.b + each.b
        total.change = total.b - total.a
    return sorted(totals.values(), key=lambda t: (t.change * memory.change < 0, -abs(t.change)))


def line_note(change: LineChange) -> str:
    """How a line's place differs between the two sides, if it does."""
    a, b = change.a_location, change.b_location
    if a and b:
        return f"was {a.line}" if a.line != b.line else ""
    return "only in A" if a else "only in B" if b else ""


def _operators(diff: Diff, rows: int | None) -> Iterator[RenderableType]:
    table = columns("rrrc")
    for op in diff.operators:
        change = op.b_allocated_bytes - op.a_allocated_bytes
        if (change or op.a_calls != op.b_calls) and table.row_count != rows:
            sizes = _from_to(op.a_allocated_bytes, op.b_allocated_bytes)
            calls = f"{op.a_calls:,} -> {op.b_calls:,} calls"
            table.add_row(Text("  ") + _signed(change), sizes, calls, cut(op.name))
    if table.row_count:
        yield text("Operators, by memory allocated in all", "bold")
        yield table


def _alignment(alignment: Alignment | None, rows: int | None) -> Iterator[RenderableType]:
    if not alignment:
        yield text("Not aligned: the two have no operators, kernels or allocations in common.")
        return
    counts = f"{alignment.only_a:,} only in A, {alignment.only_b:,} only in B"
    yield Text.assemble(
        text(f"Aligned {alignment.of}: ", "bold"), f"{alignment.matched:,} in both, {counts}"
    )
    firsts = {
        "First difference in the sequence": alignment.first_difference,
        "First difference in memory": alignment.first_memory_difference,
    }
    for title, pair in firsts.items():
        if pair:
            yield text(title)
            yield _pair(pair)
    if not any(firsts.values()):
        yield text(f"The {alignment.of} and their memory are the same.")
    table = columns("rrlc")
    for each in alignment.differences[:rows]:
        entry = each.first.b or each.first.a
        change = _signed(each.b_allocated_bytes - each.a_allocated_bytes)
        how = f"only in {each.only_in.upper()}" if each.only_in else "resized"
        label = cut(
            f"{each.name}  {short_place(entry.location) if entry and entry.location else ''}"
        )
        table.add_row(Text("  ") + change, f"x{each.count:,}", how, label)
    if table.row_count:
        yield text("Largest differences")
        yield table


def _pair(pair: Pair) -> RenderableType:
    table = columns("lw")
    for name, entry in {"A": pair.a, "B": pair.b}.items():
        shown = _entry(entry) if entry else text("nothing", "dim")
        if name == "B" and pair.a and entry and entry.level_bytes != pair.a.level_bytes:
            # Rounding can make the two levels look alike.
            shown = Text.assemble(shown, " (", _signed(entry.level_bytes - pair.a.level_bytes), ")")
        table.add_row(text(f"  {name}", "dim"), shown)
    return table


def _entry(entry: Entry) -> Text:
    where = f" ({short_place(entry.location)})" if entry.location else ""
    step = "" if entry.step is None else f" in step {entry.step}"
    return text(
        f"#{entry.index} {entry.name}{where}{step}: allocates"
        f" {format_bytes(entry.allocated_bytes)}, level {format_bytes(entry.level_bytes)}"
    )


def write_csv(aligned: Aligned, stream: TextIO) -> None:
    """One row an item. The cells of a side that lacks it are empty, and count as 0."""
    writer = csv.writer(stream)
    fields = ("index", "location", "allocated_bytes", "level_bytes")
    writer.writerow(["name", *(f"{side}_{key}" for side in "ab" for key in fields), "change"])
    a, b = aligned.a, aligned.b
    names = np.array([_cell(name) for name in a.names], object)
    places_a, places_b = _places(a), _places(b)
    all_a, all_b = aligned.rows()
    for start in range(0, len(all_a), _CSV_BATCH):
        i, j = all_a[start : start + _CSV_BATCH], all_b[start : start + _CSV_BATCH]
        name = names[np.where(i < 0, b.name[j], a.name[i])]
        change = b.allocated[j] * (j >= 0) - a.allocated[i] * (i >= 0)
        cells = [name, *_cells(a, places_a, i), *_cells(b, places_b, j), change]
        writer.writerows(zip(*(column.tolist() for column in cells), strict=True))


def _places(side: Sequence) -> Column:
    frames = (site.location for site in side.window.trace.sites)
    return np.array([_cell(f"{at.file}:{at.line}") if at else "" for at in frames], object)


def _cells(side: Sequence, places: Column, rows: Column) -> list[Column]:
    values = (rows, places[side.site[rows]], side.allocated[rows], side.level[rows])
    return [np.where(rows < 0, "", column.astype(object)) for column in values]


def _cell(value: str) -> str:
    """A spreadsheet must not take it for a formula."""
    return "'" * value.startswith(("=", "+", "-", "@")) + printable(value)
