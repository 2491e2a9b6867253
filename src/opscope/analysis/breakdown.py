"""Divide the memory that is live at one moment by line, module, scope and category."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from opscope.analysis.results import LineBytes
from opscope.analysis.timeline import live_blocks
from opscope.trace.model import Trace
from opscope.trace.sites import Frame
from opscope.trace.table import Column

UNKNOWN = "unknown"
NO_MODULE = "(no module)"
NO_SCOPE = "(no scope)"
_LIBRARY_LINES = 5


@dataclass
class Breakdown:
    """Each division adds up to the same total, largest part first."""

    by_category: dict[str, int]
    by_module: dict[str, int]
    by_scope: dict[str, int]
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
    keys = np.stack([blocks.site[rows], blocks.category[rows], blocks.module[rows]], axis=1)
    groups, group_of_row, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    sizes = np.zeros(len(groups), np.int64)
    np.add.at(sizes, group_of_row.ravel(), blocks.size[rows])
    parts = list(zip(groups.tolist(), sizes.tolist(), counts.tolist(), strict=True))
    if unexplained:
        parts.append(([0, 0, 0], unexplained, 0))

    categories: Counter[str] = Counter()
    modules: Counter[str] = Counter()
    scopes: Counter[str] = Counter()
    lines = LineTotals()
    for (site_id, category, module), size, count in parts:
        site = trace.sites[site_id]
        categories[trace.strings[category] or UNKNOWN] += size
        modules[trace.strings[module] or site.module or NO_MODULE] += size
        scopes[site.scope or NO_SCOPE] += size
        file, line, _ = site.location or Frame("", 0)
        library = site.library_location
        inside = [LineBytes(library.file, library.line, size, count)] if library else []
        lines.add([LineBytes(file, line, size, count, inside)])
    return Breakdown(
        dict(categories.most_common()),
        dict(modules.most_common()),
        dict(scopes.most_common()),
        lines.largest_first(),
    )


class LineTotals:
    """Adds up the bytes of each line, and of the library lines inside it."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, int], tuple[LineBytes, LineTotals]] = {}

    def add(self, lines: Iterable[LineBytes]) -> None:
        for line in lines:
            key = line.file, line.line
            if key not in self._lines:
                self._lines[key] = LineBytes(*key, 0), LineTotals()
            total, inside = self._lines[key]
            total.bytes += line.bytes
            total.blocks += line.blocks
            inside.add(line.inside)

    def largest_first(self) -> list[LineBytes]:
        for total, inside in self._lines.values():
            total.inside = inside.largest_first()[:_LIBRARY_LINES]
        totals = (total for total, _ in self._lines.values())
        return sorted(totals, key=lambda line: (-line.bytes, line.file, line.line))
