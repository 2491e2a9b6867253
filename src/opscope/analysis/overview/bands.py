"""Divide a device's memory into the few bands of a stacked chart."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opscope.analysis.overview.moments import Moments
from opscope.analysis.overview.selection import Spans
from opscope.trace.lookup import at_rows
from opscope.trace.model import Trace
from opscope.trace.table import Column, Pool

BANDS = 7  # as many as can be told apart by colour
_COVERED = 0.85  # of the memory in modules: their paths are cut until the bands hold this much
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass(eq=False)
class Bands:
    """In order of stacking: band 0 for which the grouping has no answer, then one for each of
    `keys`, steadiest first, and last all the smaller ones together."""

    keys: list[Any]  # names, or a (file, line) for each line
    of_span: Column


def groupings(trace: Trace, moments: Moments, spans: Spans) -> dict[str, Bands]:
    """Each way of dividing the memory for which the trace has an answer."""
    blocks, rows, strings = trace.blocks, spans.block, trace.strings
    life = (np.append(moments.order, moments.order[-1] + 1)[[spans.first, spans.last]]).astype(
        float
    )
    share = (life[1] - life[0]) / (moments.order[-1] + 1)
    peak = moments.allocated.argmax()
    weight = spans.size * (share + ((spans.first <= peak) & (peak < spans.last)))

    def module(key: int) -> str:
        return strings[-key] if key < 0 else trace.sites[key].module

    def line(site: int) -> tuple[str, int] | None:
        frame = trace.sites[site].location
        return frame and (frame.file, frame.line)

    owners = blocks.module[rows]
    paths, path_of_span = _keys(np.where(owners > 0, -owners, blocks.site[rows]), module)
    short = _shorten(paths, np.bincount(path_of_span, weight, len(paths)))
    found = {
        "category": _keys(blocks.category[rows], strings.__getitem__),
        "module": _keys(path_of_span, short.__getitem__),
        "line": _keys(blocks.site[rows], line),
        "operator": _keys(at_rows(trace.ops.name, blocks.op[rows]), strings.__getitem__),
    }
    bands = {name: _largest(*keyed, weight, share) for name, keyed in found.items()}
    return {name: each for name, each in bands.items() if each.keys}


def _keys(values: Column, key: Callable[[int], Any]) -> tuple[list[Any], Column]:
    """The distinct keys, with the empty one first, and each value's position among them."""
    distinct, inverse = np.unique(values, return_inverse=True)
    keys = Pool("")
    positions = [keys.add(key(value) or "") for value in distinct.tolist()]
    return keys, np.array(positions, np.int64)[inverse]


def _shorten(paths: Sequence[str], weights: Column) -> list[str]:
    """The longest form of the modules' paths in which a few names cover most of the memory."""
    forms = [list(paths)]
    for depth in range(max(path.count(".") for path in paths) + 1, 0, -1):
        cut = [".".join(path.split(".")[:depth]) for path in paths]
        starred = [_INDEX.sub("*", path) for path in cut]
        forms += [cut, starred] if len(set(starred)) > 2 else [cut]
    for form in forms:
        totals: Counter[str] = Counter()
        for name, weight in zip(form[1:], weights[1:].tolist(), strict=True):
            totals[name] += weight
        if sum(weight for _, weight in totals.most_common(BANDS)) >= _COVERED * totals.total():
            return form
    return forms[-1]


def _largest(keys: list[Any], key_of_span: Column, weight: Column, share: Column) -> Bands:
    totals = np.bincount(key_of_span, weight, len(keys))
    top = 1 + np.argsort(-totals[1:], kind="stable")[:BANDS]
    top = top[totals[top] > 0]
    steadiness = np.bincount(key_of_span, weight * share, len(keys))[top] / totals[top]
    top = top[np.argsort(-steadiness, kind="stable")]
    band = np.full(len(keys), len(top) + 1)
    band[top], band[0] = 1 + np.arange(len(top)), 0
    return Bands([keys[key] for key in top], band[key_of_span])
