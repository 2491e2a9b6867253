"""Divide the memory that is live at one moment by line, module, scope and category."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from opscope.analysis.results import LineBytes, ShapeBytes
from opscope.analysis.timeline import live_blocks
from opscope.trace.lookup import accesses_of, first_layouts
from opscope.trace.model import Trace
from opscope.trace.sites import Frame
from opscope.trace.table import Column

UNKNOWN = "unknown"
NO_MODULE = "(no module)"
NO_SCOPE = "(no scope)"
_LIBRARY_LINES = 5
_SHAPES = 5


@dataclass
class Breakdown:
    """Each division adds up to the same total, largest part first."""

    by_category: dict[str, int]
    by_module: dict[str, int]
    by_scope: dict[str, int]
    by_phase: dict[str, int]
    by_line: list[LineBytes]


def breakdown_at(trace: Trace, device: str, time_ns: int, total: int) -> Breakdown:
    """Divide `total`, the device's level at that time, which blocks may explain only in part."""
    rows = live_blocks(trace, device, time_ns)
    # Some profilers lose frees, so blocks can exceed the level. The oldest are the least certain.
    rows = rows[np.argsort(-trace.blocks.alloc_ns[rows], kind="stable")]
    rows = rows[np.cumsum(trace.blocks.size[rows]) <= total]
    return breakdown(trace, rows, total - int(trace.blocks.size[rows].sum()))


def breakdown(trace: Trace, rows: Column, unexplained: int = 0) -> Breakdown:
    blocks = trace.blocks
    columns = blocks.site, blocks.category, blocks.module, blocks.phase
    keys = np.stack([*(values[rows] for values in columns), _layouts(trace, rows)], axis=1)
    groups, group_of_row, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    sizes = np.zeros(len(groups), np.int64)
    np.add.at(sizes, group_of_row.ravel(), blocks.size[rows])
    parts = list(zip(groups.tolist(), sizes.tolist(), counts.tolist(), strict=True))
    if unexplained:
        parts.append(([0, 0, 0, 0, 0], unexplained, 0))

    categories: Counter[str] = Counter()
    modules: Counter[str] = Counter()
    scopes: Counter[str] = Counter()
    phases: Counter[str] = Counter()
    lines = LineTotals()
    for (site_id, category, module, phase_id, layout_id), size, count in parts:
        site = trace.sites[site_id]
        categories[trace.strings[category] or UNKNOWN] += size
        modules[trace.strings[module] or site.module or NO_MODULE] += size
        scopes[site.scope or NO_SCOPE] += size
        phase = trace.strings[phase_id]
        phases[phase or UNKNOWN] += size
        file, line, _ = site.location or Frame("", 0)
        library = site.library_location
        inside = (
            [LineBytes(library.file, library.line, size, count, phase=phase)] if library else []
        )
        layout = trace.layouts[layout_id]
        shape = ShapeBytes(layout.describe(), count, size)
        lines.add([LineBytes(file, line, size, count, inside, [shape] if layout.dtype else [])])
    return Breakdown(
        dict(categories.most_common()),
        dict(modules.most_common()),
        dict(scopes.most_common()),
        dict(phases.most_common()),
        lines.largest_first(),
    )


def _layouts(trace: Trace, rows: Column) -> Column:
    """The layout in which each block was first used, or 0 if that was only a piece of it."""
    layouts = first_layouts(accesses_of(trace, rows), rows)
    distinct, inverse = np.unique(layouts, return_inverse=True)
    sizes = np.array([trace.layouts[layout].nbytes for layout in distinct], float)
    return layouts * (sizes[inverse] == trace.blocks.size[rows])


class LineTotals:
    """Adds up the bytes of each line, of its shapes, and of the library lines inside it."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, int, str], tuple[LineBytes, LineTotals]] = {}
        self._shapes: dict[tuple[str, int, str, str], ShapeBytes] = {}

    def add(self, lines: Iterable[LineBytes]) -> None:
        for line in lines:
            key = line.file, line.line, line.phase
            if key not in self._lines:
                self._lines[key] = LineBytes(*key[:2], 0, phase=line.phase), LineTotals()
            total, inside = self._lines[key]
            total.bytes += line.bytes
            total.blocks += line.blocks
            inside.add(line.inside)
            for each in line.shapes:
                shape_key = (*key, each.shape)
                if shape_key not in self._shapes:
                    total.shapes.append(ShapeBytes(each.shape, 0, 0))
                    self._shapes[shape_key] = total.shapes[-1]
                self._shapes[shape_key].blocks += each.blocks
                self._shapes[shape_key].bytes += each.bytes

    def largest_first(self) -> list[LineBytes]:
        for total, inside in self._lines.values():
            total.inside = inside.largest_first()[:_LIBRARY_LINES]
            total.shapes = sorted(total.shapes, key=lambda each: -each.bytes)[:_SHAPES]
        totals = (total for total, _ in self._lines.values())
        return sorted(totals, key=lambda line: (-line.bytes, line.file, line.line))
