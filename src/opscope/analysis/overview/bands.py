"""Divide a device's memory into a few named amounts: the rows of a peak, the bands of a chart."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opscope.analysis.breakdown import NO_MODULE, NO_SCOPE
from opscope.analysis.overview.payload import Amount, Grouping
from opscope.analysis.overview.selection import Moments, Spans
from opscope.analysis.results import Device, Place, place
from opscope.common.units import counted
from opscope.trace.lookup import at_rows
from opscope.trace.model import Trace
from opscope.trace.table import Column, Pool

BANDS = 7  # as many as can be told apart by colour
_COVERED = 0.85  # of the memory in modules: their paths are cut until the bands hold this much
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def peak_divisions(device: Device, rows: int | None) -> dict[str, list[Amount]]:
    """Each adds up to the peak: beyond `rows`, modules are rolled up and the rest is one row."""
    divisions: dict[str, Mapping[Any, int]] = {
        "line": {Place(line.file, line.line): line.bytes for line in device.by_line},
        "category": device.by_category,
        "module": _rolled_up(device.by_module) if rows else device.by_module,
    }
    if set(device.by_scope) - {NO_SCOPE}:
        divisions["scope"] = device.by_scope
    return {name: _first_rows(sizes, rows) for name, sizes in divisions.items()}


def _rolled_up(by_module: Mapping[str, int]) -> dict[str, int]:
    sizes = {path: size for path, size in by_module.items() if path != NO_MODULE}
    short = dict(zip(sizes, _shorten(list(sizes), list(sizes.values())), strict=True))
    totals: Counter[str] = Counter()
    for path, size in by_module.items():
        totals[short.get(path, path)] += size
    return dict(totals.most_common())


def _first_rows(sizes: Mapping[Any, int], rows: int | None) -> list[Amount]:
    amounts = [Amount(label, size) for label, size in sizes.items()]
    if not rows or len(amounts) <= rows:
        return amounts
    rest = amounts[rows - 1 :]
    others = Amount(counted(len(rest), "other"), sum(amount.bytes for amount in rest))
    return [*amounts[: rows - 1], others]


def groupings(trace: Trace, moments: Moments, spans: Spans, examples: Column) -> list[Grouping]:
    """Each for which the trace has an answer. `examples` has a row of `spans` for each origin."""
    blocks, rows, strings = trace.blocks, spans.block, trace.strings
    order = np.append(moments.order, moments.order[-1] + 1)
    share = (order[spans.last] - order[spans.first]) / order[-1]  # of all moments
    peak = moments.allocated.argmax()
    weight = spans.size * (share + ((spans.first <= peak) & (peak < spans.last)))

    def module(key: int) -> str:
        return strings[-key] if key < 0 else trace.sites[key].module

    owners = blocks.module[rows]
    paths, path_of_span = _keys(np.where(owners > 0, -owners, blocks.site[rows]), module)
    path_weights = np.bincount(path_of_span, weight, len(paths)).tolist()
    short = ["", *_shorten(paths[1:], path_weights[1:])]
    keyed = {
        "category": _keys(blocks.category[rows], strings.__getitem__),
        "module": _keys(path_of_span, short.__getitem__),
        "line": _keys(blocks.site[rows], lambda site: place(trace.sites[site].location)),
        "operator": _keys(at_rows(trace.ops.name, blocks.op[rows]), strings.__getitem__),
    }
    found = []
    for name, (keys, key_of_span) in keyed.items():
        totals = np.bincount(key_of_span, weight, len(keys))
        top = 1 + np.argsort(-totals[1:], kind="stable")[:BANDS]
        top = top[totals[top] > 0]
        steadiness = np.bincount(key_of_span, weight * share, len(keys))[top] / totals[top]
        top = top[np.argsort(-steadiness, kind="stable")]
        band = np.full(len(keys), len(top) + 1)
        band[top], band[0] = 1 + np.arange(len(top)), 0
        if len(top):
            found.append(Grouping(name, [keys[key] for key in top], band[key_of_span[examples]]))
    return found


def _keys(values: Column, key: Callable[[int], Any]) -> tuple[list[Any], Column]:
    """The distinct keys, with the empty one first, and each value's position among them."""
    distinct, inverse = np.unique(values, return_inverse=True)
    keys = Pool("")
    positions = [keys.add(key(value) or "") for value in distinct.tolist()]
    return keys, np.array(positions, np.int64)[inverse]


def _shorten(paths: Sequence[str], weights: Sequence[float]) -> list[str]:
    """The longest form of the modules' paths in which a few names cover most of the memory."""
    forms = [list(paths)]
    for depth in range(max((path.count(".") for path in paths), default=0) + 1, 0, -1):
        cut = [".".join(path.split(".")[:depth]) for path in paths]
        starred = [_INDEX.sub("*", path) for path in cut]
        forms += [cut, starred] if len(set(starred)) > 1 else [cut]
    for form in forms:
        totals: dict[str, float] = defaultdict(float)
        for name, weight in zip(form, weights, strict=True):
            totals[name] += weight
        if sum(sorted(totals.values())[-BANDS:]) >= _COVERED * sum(weights):
            return form
    return forms[-1]
