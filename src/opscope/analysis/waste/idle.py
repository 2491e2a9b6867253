"""Hold memory only while it is in use, where its uses are far apart."""

from __future__ import annotations

import numpy as np

from opscope.analysis.timeline import Timeline, replay
from opscope.analysis.waste.fixes import Fact, Fix, Spans
from opscope.analysis.waste.holders import Sort
from opscope.analysis.waste.holdings import IDLE_STEPS
from opscope.analysis.waste.lives import Lives
from opscope.log.codes import Role
from opscope.trace.model import NEVER
from opscope.trace.table import Column


def set_aside(lives: Lives, peak_ns: int, idle_ops: int) -> Fix | None:
    """A holding is idle only as a whole: a data set is not, though each of its batches is."""
    program, sort = lives.program, lives.holder.sort
    if sort == Sort.GRADIENT:
        return _zeroed_gradients(lives, peak_ns)
    if not len(lives.use_first) or (sort == Sort.MODEL and lives.is_trained()):
        return None
    # Gap i follows the i-th statement that makes or uses any of its blocks.
    starts = np.concatenate([lives.made_first, lives.use_first])
    starts, which = np.unique(starts, return_index=True)
    ends = np.concatenate([lives.made_last, lives.use_last])[which]
    made = which < len(lives.made_first)
    begin_ns, end_ns = program.end_ns(ends), np.append(program.begin_ns[starts[1:]], NEVER)
    use = np.maximum(which[1:] - len(lives.made_first), 0)  # the one that ends each gap

    waited = starts[1:] - ends[:-1] - 1
    long = program.whole_steps(begin_ns[:-1], end_ns[:-1]) >= IDLE_STEPS
    if sort == Sort.TENSOR or not program.has_steps:  # no one moves a model within each step
        long |= waited >= idle_ops
    held = replay(lives.alloc_ns, lives.free_ns, lives.size)
    overwritten = (waited > 0) & _overwrites(lives, use, held.at(begin_ns[:-1]))
    for_backward = lives.sight.backward[program.site(lives.uses.position[use])]
    idle = ~made[1:] & ~for_backward & (long | overwritten)
    if not idle.any():
        return None
    # The waits before the first use and after the last go with the same fix.
    chosen = np.append(idle | made[1:] | (made[:-1] & ~for_backward), not program.cut_short)
    end_ns = lives.in_sight(begin_ns, np.where(chosen, end_ns, begin_ns))
    for _, time_ns, _ in lives.saves:
        if (gap := np.searchsorted(begin_ns, time_ns) - 1) >= 0:
            end_ns[gap] = min(end_ns[gap], time_ns)

    spans = _held_during(held, begin_ns, end_ns)
    if not spans.covers(peak_ns).any():
        return None
    fix = lives.fix("idle", spans, (lives.alloc_ns <= peak_ns) & (peak_ns < lives.free_ns))
    between_uses = idle & ~made[:-1]
    gaps = np.flatnonzero(between_uses if between_uses.any() else idle)
    shown = gaps[abs(gaps - np.searchsorted(begin_ns, peak_ns) + 1).argmin()]
    before, after = int(ends[shown]), int(lives.uses.position[use[shown]])
    fix.last_use, fix.last_op = program.line(before, lives.holder.depth), program.row(before)
    fix.next_use, fix.next_op = program.line(after, lives.holder.depth), program.row(after)
    fix.waited_ops = int(waited[shown])
    if overwritten[shown]:
        fix.facts |= Fact.OVERWRITTEN
    return fix


def _held_during(held: Timeline, begin_ns: Column, end_ns: Column) -> Spans:
    edges = np.union1d(held.times, np.concatenate([begin_ns, end_ns]))
    gap = np.searchsorted(begin_ns, edges[:-1], "right") - 1
    inside = (gap >= 0) & (edges[:-1] < end_ns[gap])
    return Spans(edges[:-1][inside], edges[1:][inside], held.at(edges[:-1][inside]))


def _overwrites(lives: Lives, use: Column, size: Column) -> Column:
    """Whether each of these uses replaces `size` bytes without reading them."""
    layouts, layout = lives.program.trace.layouts, lives.uses.layout[use]
    covered = np.zeros(len(layouts), np.int64)
    for number in np.flatnonzero(np.bincount(layout)):
        covered[number] = np.prod(layouts[number].shape) * layouts[number].itemsize
    return (lives.uses.role[use] == Role.WRITE) & (covered[layout] >= size)


def _zeroed_gradients(lives: Lives, peak_ns: int) -> Fix | None:
    """Gradients that are kept as zeros until backward adds to them."""
    program, trace = lives.program, lives.program.trace
    zeroing = np.array([name.endswith("zero_") for name in trace.strings])
    zeroed = zeroing[trace.ops.name[program.rows(lives.uses.position)]]
    if not zeroed.any():
        return None
    order = np.argsort(lives.use_of, kind="stable")
    block, position = lives.use_of[order], lives.uses.position[order]
    rows = np.flatnonzero(zeroed[order])
    following = np.minimum(rows + 1, len(block) - 1)
    again = (block[following] == block[rows]) & (following > rows)
    keep = ~again | lives.sight.backward[program.site(position[following])]
    rows, following, again = rows[keep], following[keep], again[keep]
    begin = program.end_ns(position[rows])
    end = np.where(again, program.end_ns(position[following]), lives.free_ns[block[rows]])
    spans = Spans(begin, lives.in_sight(begin, end), lives.size[block[rows]])
    if not len(now := rows[spans.covers(peak_ns)]):
        return None
    fix = lives.fix("idle", spans, block[now])
    stack = program.stack(int(position[now[0]]))
    fix.last_use, fix.last_op = stack[-1] if stack else None, program.row(position[now[0]])
    return fix
