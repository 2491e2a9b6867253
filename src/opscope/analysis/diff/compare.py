"""What changed from one run, or one step, to another."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opscope.analysis.breakdown import Breakdown, breakdown_at
from opscope.analysis.diff.lines import match_lines
from opscope.analysis.diff.results import (
    Change,
    DeviceChange,
    Diff,
    LineChange,
    MemoryChange,
    OpChange,
    Side,
)
from opscope.analysis.diff.sequences import Aligned, align_windows, describe
from opscope.analysis.diff.window import Window, window
from opscope.analysis.operators import operator_costs
from opscope.analysis.results import OpCost, Place
from opscope.analysis.summary import step_count
from opscope.log.codes import Origin
from opscope.trace.model import OmittedOps, Trace
from opscope.trace.table import Column


class Comparison(NamedTuple):
    diff: Diff
    aligned: Aligned | None  # every row of the alignment that `diff` sums up
    curves: dict[str, tuple[Column, Column]]  # of A and of B, for each of its devices


def compare(a: Trace, b: Trace, steps: tuple[int, int] | None = None) -> Comparison:
    """With `steps`, compare the first of them in `a` with the second in `b`, which may be `a`."""
    step_a, step_b = steps or (None, None)
    first, second = window(a, step_a), window(b, step_b)
    lines = match_lines(a, b)
    aligned = align_windows(first, second, lines)
    diff = Diff(a=_side(first), b=_side(second), alignment=describe(aligned) if aligned else None)
    curves = {}
    for in_a, in_b in _device_pairs(list(first.timelines), list(second.timelines)):
        name = in_a if in_a == in_b else f"{in_a} / {in_b}"
        diff.devices[name] = _device(first, in_a, second, in_b, lines)
        curves[name] = first.curve(in_a), second.curve(in_b)
    if any(len({process.rank for process in trace.processes} - {None}) > 1 for trace in (a, b)):
        diff.caveats.append(
            "Memory and operators are summed over all ranks, and the lowest rank's sequence is"
            " aligned: add --rank N to compare one rank alone."
        )
    if diff.a.ops and diff.b.ops:
        diff.operators = _operators(_costs(first), _costs(second))
    elif diff.a.ops or diff.b.ops:
        diff.caveats.append(f"{'B' if diff.a.ops else 'A'} has no operators to compare.")
    for name, trace in {"A": a, "B": b}.items() if a is not b else [("The run", a)]:
        diff.caveats += [f"{name}: {caveat}" for caveat in trace.caveats]
        if not trace.complete:
            diff.caveats.append(f"{name} is incomplete.")
    if aligned and (first.folded or second.folded):
        diff.caveats.append(
            f"Of a run this long, the sequence and its memory are compared over the first"
            f" {len(aligned.b):,} {aligned.of}: use --steps for later ones."
        )
    if aligned and not aligned.thorough:
        diff.caveats.append(
            f"The {aligned.of} differ in too many ways to align them all: some that count as on"
            " one side only may be on both."
        )
    return Comparison(diff, aligned, curves)


def _side(window: Window) -> Side:
    trace, blocks = window.trace, window.trace.blocks
    ops = int(window.holds(trace.ops.begin_ns).sum())
    allocations = int((window.holds(blocks.alloc_ns) & (blocks.origin != Origin.INHERITED)).sum())
    if window.step is None:
        ops += int(trace.omitted_ops.calls.sum())
        allocations += int(trace.omitted_blocks.count.sum())
    return Side(
        path=trace.path,
        format=trace.format,
        complete=trace.complete,
        begin_ns=trace.span()[0],
        step=window.step,
        rank=trace.processes[window.process].rank if trace.processes else None,
        steps=step_count(trace),
        ops=ops,
        allocations=allocations,
    )


def _device_pairs(a: list[str], b: list[str]) -> list[tuple[str, str]]:
    only_a, only_b = sorted(set(a) - set(b)), sorted(set(b) - set(a))
    if len(only_a) == len(only_b) == 1:  # the same program on another device
        return [(only_a[0], only_b[0]), *((name, name) for name in a if name in b)]
    return [(name, name) for name in sorted({*a, *b})]


def _device(a: Window, in_a: str, b: Window, in_b: str, lines: dict[Place, Place]) -> DeviceChange:
    peak, end = (
        _memory(_divide(a, in_a, at_peak), _divide(b, in_b, at_peak), lines)
        for at_peak in (True, False)
    )
    return DeviceChange(peak=peak, end=end)


def _divide(window: Window, device: str, at_peak: bool) -> Breakdown:
    if not (timeline := window.timelines.get(device)):
        return Breakdown({}, {}, {}, {}, [])
    row = timeline.levels.argmax() if at_peak else -1
    return breakdown_at(window.trace, device, int(timeline.times[row]), int(timeline.levels[row]))


def _memory(a: Breakdown, b: Breakdown, lines: dict[Place, Place]) -> MemoryChange:
    before, after = sum(a.by_category.values()), sum(b.by_category.values())

    def order(row: Change | LineChange) -> tuple[bool, bool, int, int]:
        """What explains the change of the total comes before what offsets it."""
        return not row.change, row.change * (after - before) < 0, -abs(row.change), -row.b

    return MemoryChange(
        a=before,
        b=after,
        change=after - before,
        by_line=sorted(_lines(a, b, lines), key=order),
        by_module=sorted(_changes(a.by_module, b.by_module), key=order),
        by_category=sorted(_changes(a.by_category, b.by_category), key=order),
    )


def _changes(a: dict[str, int], b: dict[str, int]) -> list[Change]:
    sizes = ((name, a.get(name, 0), b.get(name, 0)) for name in sorted(a | b))
    return [Change(name, before, after, after - before) for name, before, after in sizes]


def _lines(a: Breakdown, b: Breakdown, lines: dict[Place, Place]) -> list[LineChange]:
    in_a = {after: before for before, after in lines.items()}
    rows: dict[tuple[Place | None, Place | None], LineChange] = {}
    for side in (a, b):
        for line in side.by_line:
            at = Place(line.file, line.line) if line.file else None
            key = (at, at and lines.get(at)) if side is a else (at and in_a.get(at), at)
            row = rows.setdefault(key, LineChange(*key, 0, 0, 0))
            row.a, row.b = (line.bytes, row.b) if side is a else (row.a, line.bytes)
            row.change = row.b - row.a
    return list(rows.values())


def _costs(window: Window) -> dict[str, OpCost]:
    trace = window.trace
    if window.step is not None:
        chosen = window.holds(trace.ops.begin_ns)
        blocks = trace.blocks.take(np.append(chosen, False)[trace.blocks.op])
        blocks = replace(blocks, op=(np.cumsum(chosen) - 1)[blocks.op])
        trace = replace(trace, ops=trace.ops.take(chosen), blocks=blocks, omitted_ops=OmittedOps())
    return {cost.name: cost for cost in operator_costs(trace)}


def _operators(a: dict[str, OpCost], b: dict[str, OpCost]) -> list[OpChange]:
    none = OpCost("", 0, 0, 0)
    changes = [
        OpChange(
            name=name,
            a_calls=before.calls,
            b_calls=after.calls,
            a_allocated_bytes=before.allocated_bytes,
            b_allocated_bytes=after.allocated_bytes,
            a_time_ns=before.time_ns,
            b_time_ns=after.time_ns,
        )
        for name, before, after in ((name, a.get(name, none), b.get(name, none)) for name in a | b)
    ]
    return sorted(
        changes,
        key=lambda op: (
            -abs(op.b_allocated_bytes - op.a_allocated_bytes),
            -abs(op.b_calls - op.a_calls),
            op.name,
        ),
    )
