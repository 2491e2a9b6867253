"""Divide a device's memory into a few named amounts: the rows of a peak, the bands of a chart."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opscope.analysis.breakdown import NO_MODULE, NO_SCOPE
from opscope.analysis.host.usage import KIND_NAMES
from opscope.analysis.overview.payload import Amount, Grouping
from opscope.analysis.overview.selection import Moments, Spans
from opscope.analysis.results import Device, Host, LineBytes, Place, place
from opscope.common.units import counted
from opscope.trace.columns import translate
from opscope.trace.lookup import at_rows
from opscope.trace.model import Trace
from opscope.trace.table import Column, Pool

BANDS = 7  # as many as can be told apart by colour
_COVERED = 0.85  # of the memory in modules: their paths are cut until the bands hold this much
_LEAST_ROW = 0.001  # of the peak: smaller amounts go with the others
_LEAST_SHAPE = 0.1  # of its line
_LEAST_REPEATS = 3
_TELLING_PHASES = {"eval", "generate", "save"}  # in a plain training loop, the lines say as much
_STANDS_OUT = 0.4  # of the memory in modules


def peak_divisions(device: Device, rows: int | None) -> dict[str, list[Amount]]:
    """Each adds up to the peak: beyond `rows`, modules are rolled up and the rest is one row."""
    divisions: dict[str, Mapping[Any, int]] = {
        "line": {Place(line.file, line.line): line.bytes for line in device.by_line},
        "category": device.by_category,
        "module": _rolled_up(device.by_module) if rows else device.by_module,
    }
    if any(line.inside for line in device.by_line) or set(device.by_phase) & _TELLING_PHASES:
        divisions["phase"] = device.by_phase
    if set(device.by_scope) - {NO_SCOPE}:
        divisions["scope"] = device.by_scope
    amounts = {name: largest_amounts(sizes, rows) for name, sizes in divisions.items()}
    for amount, line in zip(amounts["line"], device.by_line, strict=False):
        if isinstance(amount.label, Place):
            amount.shapes = describe_shapes(line)
    return amounts


def host_division(host: Host, rows: int | None) -> list[Amount]:
    sizes = {KIND_NAMES[kind]: size for kind, size in host.by_kind.items() if size}
    return largest_amounts(sizes, rows)


def short_module_names(by_module: Mapping[str, int]) -> dict[str, str]:
    """For each module's path, one of a few names that cover most of these bytes."""
    sizes = {path: size for path, size in by_module.items() if path != NO_MODULE}
    names = _shorten(list(sizes), list(sizes.values()))
    return dict(zip(sizes, names, strict=True)) | {NO_MODULE: NO_MODULE}


def _rolled_up(by_module: Mapping[str, int]) -> dict[str, int]:
    short = short_module_names(by_module)
    totals: Counter[str] = Counter()
    for path, size in by_module.items():
        totals[short[path]] += size
    return dict(totals.most_common())


def largest_amounts(sizes: Mapping[Any, int], rows: int | None) -> list[Amount]:
    amounts = [Amount(label, size) for label, size in sizes.items()]
    count = _rows_to_show(list(sizes.values()), rows)
    if rest := amounts[count:]:
        amounts[count:] = [Amount(counted(len(rest), "other"), sum(each.bytes for each in rest))]
    return amounts


def _rows_to_show(largest_first: Sequence[int], rows: int | None) -> int:
    """How many amounts to list, so that with one row for the others there are at most `rows`."""
    if rows is None:
        return len(largest_first)
    least = _LEAST_ROW * sum(largest_first)
    count = sum(size >= least for size in largest_first[: rows - 1]) or rows - 1
    return count if count + 1 < len(largest_first) else len(largest_first)


def describe_shapes(line: LineBytes) -> str:
    """As in `3 x float32[256, 4000], float32[256]`: those that make up most of the line."""
    shown = line.shapes[:1] + [s for s in line.shapes[1:3] if s.bytes >= _LEAST_SHAPE * line.bytes]
    names = [f"{s.blocks:,} x {s.shape}" if s.blocks > 1 else s.shape for s in shown]
    covered = sum(each.bytes for each in shown)
    if not shown or covered < _LEAST_SHAPE * line.bytes:
        return ""
    if covered > (1 - _LEAST_SHAPE) * line.bytes:
        return ", ".join(names)
    rest = line.blocks - sum(each.blocks for each in shown)
    return f"{', '.join(names)} and {counted(rest, 'other tensor')}"


def groupings(trace: Trace, moments: Moments, spans: Spans, examples: Column) -> list[Grouping]:
    """Each for which the trace has an answer. `examples` has a row of `spans` for each origin."""
    blocks, rows, strings = trace.blocks, spans.block, trace.strings
    order = np.append(moments.order, moments.order[-1] + 1)
    share = (order[spans.last] - order[spans.first]) / order[-1]  # of all moments
    peak = moments.peak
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
        "scope": _keys(blocks.site[rows], lambda site: trace.sites[site].scope),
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
    keys = Pool("")
    return keys, translate(values, lambda value: keys.add(key(value) or ""))


def _shorten(paths: Sequence[str], weights: Sequence[float]) -> list[str]:
    """The longest form of the modules' paths in which a few names cover most of the memory."""
    form, whole = list(paths), sum(weights)
    if len(paths) <= BANDS:
        return form
    for depth in range(max(path.count(".") for path in paths) + 1, 0, -1):
        cut = [tuple(path.split(".")[:depth]) for path in paths]
        names = _star_repeats(_totals(cut, weights), _STANDS_OUT * whole)
        form = [names[path] for path in cut]
        if sum(sorted(_totals(form, weights).values())[-BANDS:]) >= _COVERED * whole:
            break
    return form


def _star_repeats(sizes: Mapping[tuple[str, ...], float], apart: float) -> dict[Any, str]:
    """Name alike modules as in `layers.*.mlp`, but for one that is larger than `apart`."""

    def patterns(path: tuple[str, ...]) -> dict[int, tuple[str, ...]]:
        indices = (at for at in range(1, len(path)) if path[at].isdecimal())
        return {at: (*path[:at], "*", *path[at + 1 :]) for at in indices}

    repeats = Counter(pattern for path in sizes for pattern in patterns(path).values())
    names = {}
    for path, size in sizes.items():
        name = list(path)
        for at, pattern in patterns(path).items():
            if repeats[pattern] >= _LEAST_REPEATS and size <= apart:
                name[at] = "*"
        names[path] = ".".join(name)
    return names


def _totals(keys: Sequence[Any], weights: Sequence[float]) -> dict[Any, float]:
    totals: dict[Any, float] = defaultdict(float)
    for key, weight in zip(keys, weights, strict=True):
        totals[key] += weight
    return totals
