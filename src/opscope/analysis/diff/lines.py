"""Which line of one run is which line of the other, when files have moved or been edited.

The earlier version of an edited file is seldom still there, so lines are known by what they did.
"""

from __future__ import annotations

from collections import defaultdict
from difflib import SequenceMatcher
from itertools import pairwise, takewhile

import numpy as np

from opscope.analysis.results import Place
from opscope.trace.model import Trace

LineWork = dict[int, frozenset[str]]  # for each line of a file: its function, and what it ran


def match_lines(a: Trace, b: Trace) -> dict[Place, Place]:
    """The place in `b` of each line of `a` that has one."""
    by_operators = bool(len(a.ops) and len(b.ops))
    in_a = _work_of_lines(a, by_operators)
    in_b = in_a if a is b else _work_of_lines(b, by_operators)
    return {
        Place(file_a, line_a): Place(file_b, line_b)
        for file_a, file_b in _match_files(in_a, in_b).items()
        for line_a, line_b in _match_within(in_a[file_a], in_b[file_b]).items()
    }


def _work_of_lines(trace: Trace, by_operators: bool) -> dict[str, LineWork]:
    work: dict[int, set[str]] = defaultdict(set)
    if by_operators:
        ops, names = trace.ops, len(trace.strings)
        for key in np.unique(ops.site.astype(np.int64) * names + ops.name).tolist():
            work[key // names].add(trace.strings[key % names])
    for number in np.flatnonzero(np.bincount(trace.blocks.site)).tolist():
        if number not in work:
            work[number] = {frame.function for frame in trace.sites[number].stack[:1]}
    files: dict[str, LineWork] = defaultdict(dict)
    for number, done in work.items():
        site = trace.sites[number]
        if frame := site.location:
            lines = files[frame.file]
            own = {f"in {frame.function}", *(() if site.node else done)}
            lines[frame.line] = lines.get(frame.line, frozenset()) | own
    return files


def _match_files(a: dict[str, LineWork], b: dict[str, LineWork]) -> dict[str, str]:
    """By the longest common end of their paths, and then renamed ones by what they did."""
    work_a, work_b = ({f: set(lines.values()) for f, lines in side.items()} for side in (a, b))
    scored = []
    for x in a:
        for y in b:
            alike = len(work_a[x] & work_b[y]) / min(len(work_a[x]), len(work_b[y]))
            if (shared := _common_ending(x, y)) or alike >= 0.5 or len(a) == len(b) == 1:
                scored.append((shared, alike, x, y))
    matched: dict[str, str] = {}
    for _, _, x, y in sorted(scored, reverse=True):
        if x not in matched and y not in matched.values():
            matched[x] = y
    return matched


def _common_ending(a: str, b: str) -> int:
    parts = (reversed(path.replace("\\", "/").split("/")) for path in (a, b))
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(*parts, strict=False))))


def _match_within(a: LineWork, b: LineWork) -> dict[int, int]:
    lines_a, lines_b = sorted(a), sorted(b)
    matcher = SequenceMatcher(None, [a[n] for n in lines_a], [b[n] for n in lines_b], False)
    anchors = [(i + k, j + k) for i, j, size in matcher.get_matching_blocks() for k in range(size)]
    if sum(b.get(line) == work for line, work in a.items()) >= len(anchors):
        return {line: line for line in a if line in b}  # nothing suggests that any line moved

    matched = {lines_a[i]: lines_b[j] for i, j in anchors}
    # Between anchors lie the lines that now do something else, and those added or removed.
    for (i, j), (next_i, next_j) in pairwise([(-1, -1), *anchors, (len(a), len(b))]):
        left, free = lines_a[i + 1 : next_i], lines_b[j + 1 : next_j]
        if len(left) == len(free):
            matched.update(zip(left, free, strict=True))
            continue
        for line in left:
            best = max(free, key=lambda other: _likeness(a[line], b[other]), default=None)
            if best is not None and _likeness(a[line], b[best]) >= 0.5:
                matched[line], free = best, free[free.index(best) + 1 :]
    return matched


def _likeness(a: frozenset[str], b: frozenset[str]) -> float:
    return len(a & b) / len(a | b)
