"""The names, stacks and shapes that a page refers to, each stored once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from opscope.common.paths import owner
from opscope.report.html.packing import Steps
from opscope.report.source import short_path, source_lines
from opscope.trace.model import Trace
from opscope.trace.sites import Frame
from opscope.trace.table import Column, Pool

_CODE_WIDTH = 200


class Catalogue:
    """Renumbers references into a trace, so that only what is used reaches the page."""

    def __init__(self, trace: Trace, begin_ns: int) -> None:
        self._trace = trace
        self._source = cache(lambda file: source_lines(file, begin_ns))
        self._strings, self._sites, self._layouts = Pool(""), Pool(0), Pool(0)

    def strings(self, column: Column) -> Column:
        return _renumber(column, lambda row: self._strings.add(self._trace.strings[row]))

    def sites(self, column: Column) -> Column:
        return _renumber(column, self._sites.add)

    def layouts(self, column: Column) -> Column:
        return _renumber(column, self._layouts.add)

    def data(self) -> dict[str, Any]:
        text = self._strings.add
        frames, files, calls = Pool(None), Pool(""), Pool((0, 0))

        def stack(frames_innermost_first: Sequence[Frame]) -> int:
            """Stacks share their outer calls, so each is a leaf of one tree."""
            call = 0
            for frame in reversed(frames_innermost_first):
                call = calls.add((call, frames.add(frame)))
            return call

        sites = [
            (
                *(stack(site.stack), stack(site.forward), frames.add(site.location)),
                *(text(site.module), text(site.scope), text(site.node)),
            )
            for site in map(self._trace.sites.__getitem__, self._sites)
        ]
        places = [(0, 0, 0, 0)] + [
            (files.add(frame.file), frame.line, text(frame.function), text(self._code(frame)))
            for frame in frames[1:]
        ]
        parents, called = np.array(calls).T
        layouts = map(self._trace.layouts.__getitem__, self._layouts)
        return {
            "sites": _columns(sites, "stack", "forward", "location", "module", "scope", "node"),
            "calls": {"parent": Steps(parents), "frame": called},
            "frames": _columns(places, "file", "line", "name", "code"),
            "files": [{"path": file and short_path(file), "owner": owner(file)} for file in files],
            "layouts": [{"dtype": each.dtype, "shape": str(list(each.shape))} for each in layouts],
            "strings": self._strings,
        }

    def _code(self, frame: Frame) -> str:
        lines = self._source(frame.file)
        return lines[frame.line - 1].strip()[:_CODE_WIDTH] if 0 < frame.line <= len(lines) else ""


def _renumber(column: Column, number: Callable[[int], int]) -> Column:
    distinct, inverse = np.unique(column, return_inverse=True)
    return np.array([number(row) for row in distinct.tolist()], np.int64)[inverse]


def _columns(rows: Sequence[tuple[int, ...]], *names: str) -> dict[str, Column]:
    return dict(zip(names, np.array(rows).T, strict=True))
