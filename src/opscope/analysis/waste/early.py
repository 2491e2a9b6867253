"""Make each block just before the statement that first uses it."""

from __future__ import annotations

import numpy as np

from opscope.analysis.timeline import Timeline
from opscope.analysis.waste.fixes import Fact, Fix, Spans
from opscope.analysis.waste.holders import Sort
from opscope.analysis.waste.lives import Lives
from opscope.analysis.waste.uses import all_accesses
from opscope.log.codes import Role
from opscope.trace.model import NEVER

_MOVED_STATEMENTS = 4


def allocate_later(lives: Lives, timeline: Timeline, peak_ns: int, late: Fix | None) -> Fix | None:
    if lives.holder.sort == Sort.GRADIENT:
        return None
    program, depth = lives.program, lives.holder.depth
    used = lives.first_use != NEVER
    first = np.where(used, lives.first_use, 0)
    start = program.statements(first, depth)[0]
    used &= ~lives.sight.backward[program.site(first)] & (start > lives.ready + 1)
    used &= program.begin_ns[first] < lives.free_ns
    for block, time_ns, _ in lives.saves:
        used[block] &= time_ns > program.begin_ns[start[block]]
    end = lives.in_sight(lives.alloc_ns, np.where(used, program.begin_ns[start], lives.alloc_ns))
    early = Spans(lives.alloc_ns, end, lives.size)
    both = early + late.spans if late else early

    waiting = early.covers(peak_ns)
    if not waiting.any() and late and len(late.blocks):  # it may be early at a peak as high
        waiting = lives.made_first == lives.made_first[(end - lives.alloc_ns).argmax()]
        waiting &= end > lives.alloc_ns
    if len(np.unique(lives.made_first[waiting])) != 1:
        return None  # nothing waits, or a loop is gathering results
    one = int(np.where(waiting, lives.size, 0).argmax())
    lowered = both.lowered_peak(timeline)
    if lowered == (late.spans.lowered_peak(timeline) if late else timeline.peak):
        return None
    moved = _movable_from(lives, one, int(start[one]))
    if moved is None:
        return None

    fix = lives.fix("early_alloc", both, np.flatnonzero(both.covers(peak_ns)) % len(end))
    ready = int(lives.ready[one])
    fix.moved = [line for at in (moved, ready) if (line := program.line(at, depth))]
    fix.next_use, fix.next_op = program.line(int(first[one]), depth), program.row(first[one])
    fix.waited_ops = int(start[one]) - ready - 1
    if lives.in_loop(one, int(first[one])):
        fix.facts |= Fact.NEXT_USE_IN_LOOP
    # A block that goes when its line runs again would go later too, were that line moved.
    if late and (lives.rebound.any() or lowered < early.lowered_peak(timeline)):
        fix.last_use = late.last_use
        fix.facts |= late.facts & Fact.LAST_USE_IN_LOOP

    # The temporaries of the statements move with them.
    began = min(program.begin_ns[moved], lives.alloc_ns[waiting].min()) - 1
    highest = timeline.highest(np.array([began, program.end_ns(np.array(ready)) + 1]))[0]
    there = end[one] - 1
    level = timeline.at(there) - both.size[both.covers(there)].sum()
    fix.floor = int(level + highest - timeline.at(began))
    return fix


def _movable_from(lives: Lives, one: int, target: int) -> int | None:
    """The first operator of the code that must move for a block to be made at `target`.

    None if what that code reads is changed or gone by then, or if it does anything else.
    """
    program, trace = lives.program, lives.program.trace
    first, last = int(lives.made_first[one]), int(lives.ready[one])
    for _ in range(_MOVED_STATEMENTS):
        ops = program.rows(np.arange(first, last + 1))
        bounds = np.searchsorted(trace.accesses.op, np.array([ops.min(), ops.max() + 1], np.int32))
        part = trace.accesses.take(slice(*bounds))
        part = part.take(np.isin(part.op, ops) & (part.block >= 0) & (part.role < Role.VIEW))
        older = trace.blocks.alloc_ns[part.block] < program.begin_ns[first]
        older &= ~np.isin(part.block, lives.rows)
        if (older & (part.role != Role.READ)).any():
            return None
        inputs = np.unique(part.block[older])
        gone_ns = trace.blocks.free_ns[inputs]
        gone_ns = gone_ns[gone_ns < program.begin_ns[target]]
        if not len(gone_ns):
            later = all_accesses(program, inputs)
            changes = (later.role == Role.WRITE) | (later.role == Role.UPDATE)
            changed = (changes & (last < later.position) & (later.position < target)).any()
            return None if changed else first
        if not first or (gone_ns > program.begin_ns[last + 1]).any():
            return None
        # It consumed what the statement before had made, as in `x = x.float()`.
        first = int(program.statements(np.array([first - 1]), lives.holder.depth)[0][0])
    return None
