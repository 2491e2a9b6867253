"""Divide the memory that is live at one moment by line, module, scope and category."""

from __future__ import annotations

from collections import Counter, defaultdict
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
_NO_LINE = ("", 0)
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
    lines: dict[tuple[str, int], LineBytes] = {}
    inside: dict[tuple[str, int], dict[tuple[str, int], LineBytes]] = defaultdict(dict)
    for (site_id, category, module), size, count in parts:
        site = trace.sites[site_id]
        categories[trace.strings[category] or UNKNOWN] += size
        modules[trace.strings[module] or site.module or NO_MODULE] += size
        scopes[site.scope or NO_SCOPE] += size
        key = _add_line(lines, site.location, size, count)
        if library := site.library_location:
            _add_line(inside[key], library, size, count)
    for key, called in inside.items():
        lines[key].inside = _largest_first(called)[:_LIBRARY_LINES]
    return Breakdown(
        dict(categories.most_common()),
        dict(modules.most_common()),
        dict(scopes.most_common()),
        _largest_first(lines),
    )


def _add_line(
    lines: dict[tuple[str, int], LineBytes], frame: Frame | None, size: int, count: int
) -> tuple[str, int]:
    key = (frame.file, frame.line) if frame else _NO_LINE
    line = lines.setdefault(key, LineBytes(*key, 0))
    line.bytes += size
    line.blocks += count
    return key


def _largest_first(lines: dict[tuple[str, int], LineBytes]) -> list[LineBytes]:
    return sorted(lines.values(), key=lambda line: (-line.bytes, line.file, line.line))
