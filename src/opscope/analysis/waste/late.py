"""Free each block straight after the statement that last uses it."""

from __future__ import annotations

import numpy as np

from opscope.analysis.waste.fixes import Fact, Fix, Spans
from opscope.analysis.waste.holders import Sort
from opscope.analysis.waste.lives import Lives
from opscope.analysis.waste.uses import all_accesses
from opscope.trace.model import NEVER
from opscope.trace.table import Column


def free_sooner(lives: Lives, peak_ns: int) -> Fix | None:
    program, blocks = lives.program, lives.program.trace.blocks
    if lives.holder.sort == Sort.MODEL and lives.is_trained():
        return None
    last = program.statements(lives.last_use, lives.holder.depth)[1]
    graph = lives.in_unused_graph() and not lives.mostly_detached(peak_ns)
    if graph:  # without it, a call's inner results would go as soon as they had been used
        maker = blocks.op[lives.rows]
        inner = (last == lives.made_last) & (maker >= 0) & (program.rows(lives.last_use) != maker)
        last = np.where(inner, lives.last_use, last)
    if lives.holder.sort == Sort.TENSOR:
        superseded, turn_ends = lives.superseded()
        last[superseded] = np.minimum(last[superseded], turn_ends)
    begin = np.maximum(program.end_ns(last), lives.alloc_ns + 1)
    saved_at: dict[int, int] = {}
    for block, time_ns, site in lives.saves:
        if time_ns >= begin[block]:
            begin[block], saved_at[block] = time_ns, site
    end = lives.in_sight(begin, lives.free_ns)
    if program.cut_short:
        end = np.where(_might_be_needed_yet(lives), begin, end)
    if not (end > begin).any():
        return None

    spans = Spans(begin, end, lives.size)
    dead = spans.covers(peak_ns)
    fix = lives.fix("late_free", spans, dead)
    shown = lives.major(np.flatnonzero(dead if dead.any() else end > begin))
    one = int(shown[begin[shown].argmax()])
    position = min(int(lives.last_use[one]), int(last[one]))
    if dead[one] and one not in saved_at:
        position = max(position, _last_taken_out(lives, one, peak_ns))
        statement_end = program.statements(np.array([position]), lives.holder.depth)[1]
        if statement_end[0] > max(last[one], lives.made_last[one]):
            begin[dead] = program.end_ns(statement_end)[0]
    _describe_last_use(fix, lives, one, position, saved_at.get(one))
    if _was_loaded(lives, one):
        fix.facts |= Fact.LOADED if len(shown) > 1 else Fact.NONE
    elif len(np.unique(lives.maker[shown][lives.site[shown] == lives.site[one]])) > 2:
        fix.facts |= Fact.PILED_UP
    _describe_free(fix, lives, one)
    if graph:
        fix.facts |= Fact.UNUSED_GRAPH
    return fix


def _might_be_needed_yet(lives: Lives) -> Column:
    """In a run cut short, a live block is done with only if others ended after the same use."""
    way = lives.site.astype(np.int64) << 32 | lives.program.site(lives.last_use)
    live = lives.free_ns == NEVER
    return live & ~np.isin(way, way[~live])


def _was_loaded(lives: Lives, one: int) -> bool:
    return bool(lives.sight.loads[lives.site[one]])


def _last_taken_out(lives: Lives, one: int, peak_ns: int) -> int:
    """The last operator before the peak to take another tensor out of the same checkpoint.

    An optimizer adopts its part without a copy, so that part is not among the holding's blocks.
    """
    program, blocks = lives.program, lives.program.trace.blocks
    if not _was_loaded(lives, one):
        return -1
    live = (blocks.alloc_ns <= peak_ns) & (peak_ns < blocks.free_ns)
    parts = np.flatnonzero(
        live & (blocks.site == lives.site[one]) & (blocks.process == program.process)
    )
    accesses = all_accesses(program, parts)
    accesses = accesses.take(accesses.position > lives.made_last[one])
    firsts = accesses.position[np.unique(accesses.block, return_index=True)[1]]
    in_time = program.end_ns(program.statements(firsts, lives.holder.depth)[1]) <= peak_ns
    return int(firsts[in_time].max(initial=-1))


def _describe_last_use(
    fix: Fix, lives: Lives, one: int, position: int, save_site: int | None
) -> None:
    program, depth = lives.program, lives.holder.depth
    if save_site is not None and (stack := program.stacks.at(save_site)[: depth + 1]):
        fix.last_use = stack[-1]
        return
    fix.last_use, fix.last_op = program.line(position, depth), program.row(position)
    if position <= lives.made_last[one]:
        fix.facts |= Fact.ONLY_MADE
    elif lives.in_loop(one, position):
        fix.facts |= Fact.LAST_USE_IN_LOOP
    # A later line that only takes a view would fail after a `del`, so the advice must name it.
    last_touch = lives.accesses.position[lives.accesses.block == lives.rows[one]].max(initial=-1)
    if last_touch > program.statements(np.array([position]), depth)[1][0]:
        fix.next_use = program.line(int(last_touch), depth)


def _describe_free(fix: Fix, lives: Lives, one: int) -> None:
    program = lives.program
    if lives.free_ns[one] == NEVER:
        fix.facts |= Fact.LIVE_AT_END
        return
    stack = program.stacks.at(program.trace.blocks.free_site[lives.rows[one]])
    if len(stack) > lives.holder.depth or lives.holder.sort == Sort.GRADIENT:
        fix.freed = stack[-1] if stack else None
    elif lives.holder.line and lives.holder.line.function != "__init__":
        fix.facts |= Fact.FREED_ON_RETURN
