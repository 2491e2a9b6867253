"""Memory that lies unused between two uses."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from opscope.analysis.detail import in_detail
from opscope.analysis.timeline import replay
from opscope.analysis.waste.edits.autograd import clear_gradients
from opscope.analysis.waste.edits.moving import allocate_when_needed, check_all_uses_ran
from opscope.analysis.waste.edits.plans import Plan
from opscope.analysis.waste.fixes import Fix, Savings, may_draw_random
from opscope.analysis.waste.holders import IDLE_STEPS, Contents
from opscope.analysis.waste.lifetimes import Lifetimes
from opscope.analysis.waste.program import Program
from opscope.analysis.waste.source import Source
from opscope.analysis.waste.variables import Unproven
from opscope.log.codes import Role
from opscope.trace.model import NEVER
from opscope.trace.table import Column


def set_aside(life: Lifetimes, source: Source, peak_ns: int, idle_ops: int) -> Fix | None:
    """Memory is idle only as a whole: a data set is not, though each of its batches is."""
    program, holder = life.program, life.holder
    if holder.contents == Contents.GRADIENT:
        return _zeroed_gradients(life, source, peak_ns)
    if not len(life.use_first) or life.is_trained_model():
        return None
    # Gap i follows the i-th statement that makes or uses any of the blocks.
    starts, which = np.unique(np.concatenate([life.made_first, life.use_first]), return_index=True)
    ends = np.concatenate([life.made_last, life.use_last])[which]
    made = which < len(life.made_first)
    begin_ns, end_ns = program.end_ns(ends), np.append(program.begin_ns[starts[1:]], NEVER)
    use = np.maximum(which[1:] - len(life.made_first), 0)  # the one that ends each gap

    waited = starts[1:] - ends[:-1] - 1
    long = program.whole_steps(begin_ns[:-1], end_ns[:-1]) >= IDLE_STEPS
    if holder.contents == Contents.TENSOR or not len(program.step_ends):
        long |= waited >= idle_ops  # no one moves a model within each step
    held = replay(life.alloc_ns, life.free_ns, life.size)
    overwritten = (waited > 0) & _overwrites(life, use, held.at(begin_ns[:-1]))
    for_backward = program.in_backward(life.uses.position[use])
    real = _reach_detail(program, begin_ns[:-1], end_ns[:-1])
    idle = ~made[1:] & ~for_backward & (long | overwritten) & real
    if not idle.any():
        return None
    # The waits before the first use and after the last go with the same fix.
    also = made[1:] | (made[:-1] & ~for_backward) | ~real
    chosen = np.append(idle | also, not program.cut_short)
    end_ns = program.if_observed(begin_ns, np.where(chosen, end_ns, begin_ns))
    for _, time_ns, _ in life.saves:
        if (cut := np.searchsorted(begin_ns, time_ns) - 1) >= 0:
            end_ns[cut] = min(end_ns[cut], time_ns)

    edges = np.union1d(held.times, np.concatenate([begin_ns, end_ns]))
    gap = np.searchsorted(begin_ns, edges[:-1], "right") - 1
    inside = (gap >= 0) & (edges[:-1] < end_ns[gap])
    savings = Savings(edges[:-1][inside], edges[1:][inside], held.at(edges[:-1][inside]))
    live = np.flatnonzero(life.live_at(peak_ns))
    if not savings.covers(peak_ns).any() or not len(live):
        return None
    between_uses = idle & ~made[:-1]
    gaps = np.flatnonzero(between_uses if between_uses.any() else idle)
    shown = gaps[abs(gaps - np.searchsorted(begin_ns, peak_ns) + 1).argmin()]
    fix = Fix("idle", "overwritten" if overwritten[shown] else "unused", life, savings, live)
    fix.last_op, fix.next_op = int(ends[shown]), int(life.uses.position[use[shown]])
    fix.last_use = program.line(fix.last_op, holder.depth)
    fix.next_use = program.line(fix.next_op, holder.depth)
    fix.waited_ops = int(waited[shown])
    if holder.depth >= 0 and source.has(holder.line):
        usage = life.usage(live)
        check_all_uses_ran(source, usage, holder.line)
        fix.plan = Plan()
        if overwritten[shown]:
            fix.cause = "unused"
            first, last = life.made_first[live[0]], life.made_last[live[0]]
            with suppress(Unproven):
                if not may_draw_random(program, first, last + 1):
                    fix.plan = allocate_when_needed(source, usage, holder.line, fix.next_use)
                    fix.cause = "overwritten"
    return fix if long[shown] or fix.cause == "overwritten" else None


def _reach_detail(program: Program, begin_ns: Column, end_ns: Column) -> Column:
    """Within one folded stretch of a long log, a block's uses are missing but for a few."""
    trace, process = program.trace, program.process
    edges = np.array(trace.processes[process].folded, np.int64).ravel()
    crosses = np.searchsorted(edges, begin_ns, "right") != np.searchsorted(edges, end_ns, "right")
    return crosses | in_detail(trace, process, begin_ns)


def _overwrites(life: Lifetimes, use: Column, size: Column) -> Column:
    """Whether each of these uses replaces `size` bytes without reading them."""
    layouts, layout = life.program.trace.layouts, life.uses.layout[use]
    covered = np.zeros(len(layouts), np.int64)
    for number in np.flatnonzero(np.bincount(layout)):
        covered[number] = layouts[number].nbytes
    return (life.uses.role[use] == Role.WRITE) & (covered[layout] >= size)


def _zeroed_gradients(life: Lifetimes, source: Source, peak_ns: int) -> Fix | None:
    """Gradients that are kept as zeros until backward adds to them."""
    program = life.program
    zeroing = np.array([name.endswith("zero_") for name in program.trace.strings])
    zeroing = zeroing[program.name(life.uses.position)]
    zeroed = zeroing & _in_zero_grad(program)[program.site(life.uses.position)]
    if not zeroed.any():
        return None
    order = np.argsort(life.use_of, kind="stable")
    block, position = life.use_of[order], life.uses.position[order]
    rows = np.flatnonzero(zeroed[order])
    following = np.minimum(rows + 1, len(block) - 1)
    again = (block[following] == block[rows]) & (following > rows)
    if (again & ~program.in_backward(position[following])).any():
        return None  # an optimizer that is given zeros moves the weights, and given None does not
    begin = program.end_ns(position[rows])
    end = np.where(again, program.end_ns(position[following]), life.free_ns[block[rows]])
    savings = Savings(begin, program.if_observed(begin, end), life.size[block[rows]])
    if not len(now := rows[savings.covers(peak_ns)]):
        return None
    fix = Fix("idle", "zeros", life, savings, block[now], last_op=int(position[now[0]]))
    fix.last_use = next(reversed(program.stack(fix.last_op)), None)
    if source.has(fix.last_use):
        clear_gradients(source, fix.last_use, None)  # only to check that none is read
    return fix


def _in_zero_grad(program: Program) -> Column:
    stacks = (site.stack for site in program.trace.sites)
    return np.array([not at or any(f.function == "zero_grad" for f in at) for at in stacks])
