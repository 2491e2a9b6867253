"""Memory that is allocated long before its first use."""

from __future__ import annotations

import numpy as np

from opscope.analysis.timeline import Timeline
from opscope.analysis.waste.edits.moving import move
from opscope.analysis.waste.fixes import Fix, Savings, may_draw_random
from opscope.analysis.waste.holders import Contents
from opscope.analysis.waste.lifetimes import Lifetimes
from opscope.analysis.waste.sites import is_on
from opscope.analysis.waste.source import Source
from opscope.analysis.waste.variables import Unproven
from opscope.log.codes import Role
from opscope.trace.model import NEVER

_MOVED_STATEMENTS = 4


def allocate_later(
    life: Lifetimes, source: Source, timeline: Timeline, late: Fix | None
) -> Fix | None:
    """Make each block just before the statement that first uses it."""
    program, depth, peak_ns = life.program, life.holder.depth, timeline.peak_ns
    used = life.first_use != NEVER
    first = np.where(used, life.first_use, 0)
    start = program.statements(first, depth)[0]
    used &= ~program.in_backward(first) & (start > life.ready + 1)
    used &= program.begin_ns[first] < life.free_ns
    for block, time_ns, _ in life.saves:
        used[block] &= time_ns > program.begin_ns[start[block]]
    if life.holder.contents == Contents.GRADIENT or not used.any():
        return None
    if late and (late.cause == "graph" or (late.plan and not late.plan.after)):
        late = None

    waiting = used & (life.alloc_ns <= peak_ns) & (peak_ns < program.begin_ns[start])
    if not waiting.any() and late and len(late.chosen):  # it may be early at a peak as high
        longest = np.where(used, program.begin_ns[start] - life.alloc_ns, 0).argmax()
        waiting = used & (life.made_first == life.made_first[longest])
    if len(np.unique(life.made_first[waiting])) != 1:
        return None  # nothing waits, or a loop is gathering results
    one = int(np.where(waiting, life.size, 0).argmax())
    moved, ready = _movable_from(life, one, int(start[one])), int(life.ready[one])
    lines = [program.line(at, depth) for at in (moved, ready)]
    next_use, plan = program.line(int(first[one]), depth), None
    if depth >= 0 and source.has(life.holder.line):
        plan = move(source, lines[0], lines[1], next_use)
        assert plan.target
        target = {(plan.target.scope.file, line) for line in plan.target.span}
        reached = program.next_statement(life.ready, depth, lambda at: is_on(target, at[-1:]))
        start = np.minimum(start, reached)

    end = np.where(used, program.begin_ns[start], life.alloc_ns)
    early = Savings(life.alloc_ns, program.if_observed(life.alloc_ns, end), life.size)
    both = early + late.savings if late else early
    lowered = both.lowered_peak(timeline)
    if lowered == (late.savings.lowered_peak(timeline) if late else timeline.peak):
        return None
    chosen = np.flatnonzero(both.covers(peak_ns)) % len(end)
    fix = Fix("early_alloc", "unused", life, both, chosen, plan, next_use=next_use)
    fix.moved, fix.next_op = list(filter(None, lines)), int(first[one])
    fix.waited_ops = int(start[one]) - ready - 1
    # A block that goes when its line runs again would go later too, were that line moved.
    rebound = life.rebound[life.major(np.arange(len(end)))].any()
    if late and (rebound or lowered < early.lowered_peak(timeline)):
        fix.last_use = late.last_use
        if plan and late.plan:
            plan.edits, plan.after = plan.edits + late.plan.edits, late.plan.after
    elif rebound:
        return None

    # The temporaries of the statements move with them.
    began = min(program.begin_ns[moved], life.alloc_ns[waiting].min()) - 1
    highest = timeline.highest(np.array([began, program.end_ns(ready) + 1]))[0]
    there = end[one] - 1
    level = timeline.at(there) - both.size[both.covers(there)].sum()
    fix.floor = int(level + highest - timeline.at(began))
    return fix


def _movable_from(life: Lifetimes, one: int, target: int) -> int:
    """The first operator of the code that must move for a block to be made at `target`.

    That code may change nothing else, and must give the same values there.
    """
    program, trace = life.program, life.program.trace
    first, last = int(life.made_first[one]), int(life.ready[one])
    for _ in range(_MOVED_STATEMENTS):
        ops = program.rows(np.arange(first, last + 1))
        bounds = np.searchsorted(trace.accesses.op, np.array([ops.min(), ops.max() + 1], np.int32))
        part = trace.accesses.take(slice(*bounds))
        part = part.take(np.isin(part.op, ops) & (part.block >= 0) & (part.role < Role.VIEW))
        older = trace.blocks.alloc_ns[part.block] < program.begin_ns[first]
        older &= ~np.isin(part.block, life.rows)
        if (older & (part.role != Role.READ)).any():
            break
        inputs = np.unique(part.block[older])
        gone_ns = trace.blocks.free_ns[inputs]
        gone_ns = gone_ns[gone_ns < program.begin_ns[target]]
        if not len(gone_ns):
            later = program.accesses(inputs)
            changes = (later.role == Role.WRITE) | (later.role == Role.UPDATE)
            changed = (changes & (last < later.position) & (later.position < target)).any()
            if changed or (
                may_draw_random(program, first, last + 1)
                and may_draw_random(program, last + 1, target)
            ):
                break
            return first
        if not first or (gone_ns > program.begin_ns[last + 1]).any():
            break
        # It consumed what the statement before had made, as in `x = x.float()`.
        first = int(program.statements(first - 1, life.holder.depth)[0])
    raise Unproven
