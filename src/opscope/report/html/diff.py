"""A comparison as a page."""

from __future__ import annotations

from typing import Any

from opscope.analysis.diff.results import Alignment, Diff, Entry, LineChange, MemoryChange
from opscope.analysis.divergence.results import Divergence, ValueComparison
from opscope.analysis.overview.payload import first_rows
from opscope.report import divergence
from opscope.report.diff import line_note
from opscope.report.html.document import document, line_data, pack, source_name
from opscope.report.source import short_path, short_place
from opscope.trace.table import Column

SourceTimes = tuple[int | None, int | None]  # of A and of B


def render_diff_page(
    diff: Diff, curves: dict[str, tuple[Column, Column]], source: bool = True
) -> str:
    begins = (diff.a.begin_ns, diff.b.begin_ns) if source else (None, None)
    names = [source_name(side.path) for side in (diff.a, diff.b)]
    if names[0] == names[1] and diff.a.path != diff.b.path:
        names = [short_path(side.path) for side in (diff.a, diff.b)]
    devices = sorted(diff.devices.items(), key=lambda item: -abs(item[1].peak.change))
    page = {
        "kind": "diff",
        "sides": [
            {
                "name": name if diff.rank is None else f"{name}, rank {diff.rank}",
                "step": side.step,
                "ops": side.ops,
                "allocations": side.allocations,
            }
            for name, side in zip(names, (diff.a, diff.b), strict=True)
        ],
        "devices": [
            {
                "name": name,  # "x / y" where the two ran on different devices
                "peak": _memory(device.peak, begins),
                "end": _memory(device.end, begins),
                "curves": dict(zip("ab", curves[name], strict=True)),
            }
            for name, device in devices
        ],
        "values": _values(diff.divergence or None, diff.values, begins) if diff.values else None,
        "operators": first_rows(diff.operators),
        "alignment": diff.alignment and _alignment(diff.alignment, begins),
        "caveats": diff.caveats,
    }
    return document(" and ".join(names), pack(page))


def _values(
    found: Divergence | None, values: ValueComparison, begins: SourceTimes
) -> dict[str, Any]:
    sides = []
    if found:
        ends = (
            (found.base_location, found.base_op, found.base_statistics),
            (found.location, found.op, found.statistics),
        )
        for (at, op, figures), source_ns in zip(ends, begins, strict=True):
            line = line_data(at, source_ns) if at else None
            sides.append({"line": line, "text": f"{op}: {divergence.statistics(figures)}"})
    plots = {"By step": values.by_step, "By module": values.by_module}
    return {
        "headline": divergence.headline(found, values),
        "sides": sides,
        "remarks": list(divergence.remarks(found, values)),
        "plots": [
            {
                "title": title,
                "bars": [
                    {"name": x.name, "difference": x.difference, "height": divergence.height(x)}
                    for x in levels
                ],
            }
            for title, levels in plots.items()
            if len(levels) > 1
        ],
    }


def _memory(memory: MemoryChange, begins: SourceTimes) -> dict[str, Any]:
    by = {"line": first_rows([_line(line, begins) for line in memory.by_line])}
    for kind, parts in {"module": memory.by_module, "category": memory.by_category}.items():
        rows = [{"name": p.name, "note": "", "code": "", "a": p.a, "b": p.b} for p in parts]
        by[kind] = first_rows(rows)
    return {"a": memory.a, "b": memory.b, "by": by}


def _line(change: LineChange, begins: SourceTimes) -> dict[str, Any]:
    at = change.b_location or change.a_location
    code = line_data(at, begins[bool(change.b_location)])["code"]
    return {
        "name": short_place(at),
        "note": line_note(change),
        "code": code,
        "a": change.a,
        "b": change.b,
    }


def _alignment(alignment: Alignment, begins: SourceTimes) -> dict[str, Any]:
    partings = {
        "The sequences part at": alignment.first_difference,
        "Their memory parts at": alignment.first_memory_difference,
    }
    return {
        "of": alignment.of,
        "matched": alignment.matched,
        "onlyA": alignment.only_a,
        "onlyB": alignment.only_b,
        "partings": [
            {"title": title, "a": _entry(pair.a, begins[0]), "b": _entry(pair.b, begins[1])}
            for title, pair in partings.items()
            if pair
        ],
        "differences": [
            {
                **(_entry(each.first.b, begins[1]) or _entry(each.first.a, begins[0]) or {}),
                "note": f"only in {each.only_in.upper()}" if each.only_in else "resized",
                "count": each.count,
                "a": each.a_allocated_bytes,
                "b": each.b_allocated_bytes,
            }
            for each in alignment.differences
        ],
    }


def _entry(entry: Entry | None, source_ns: int | None) -> dict[str, Any] | None:
    if not entry:
        return None
    return {
        "index": entry.index,
        "name": entry.name,
        "step": entry.step,
        "allocated": entry.allocated_bytes,
        "level": entry.level_bytes,
        **line_data(entry.location, source_ns),
    }
