"""Memory that is kept after its last use."""

from __future__ import annotations

import numpy as np

from opscope.analysis.waste.edits.autograd import clear_gradients, without_graph
from opscope.analysis.waste.edits.ownership import check_not_cached
from opscope.analysis.waste.edits.releasing import release
from opscope.analysis.waste.fixes import Fix, Savings
from opscope.analysis.waste.holders import Contents
from opscope.analysis.waste.lifetimes import Lifetimes
from opscope.analysis.waste.sites import is_on, lines_in
from opscope.analysis.waste.source import Source
from opscope.trace.model import NEVER
from opscope.trace.table import Column


def free_sooner(life: Lifetimes, source: Source, peak_ns: int) -> Fix | None:
    """Free each block straight after the statement that last uses it."""
    program, holder = life.program, life.holder
    if life.is_trained_model():
        return None
    if holder.contents == Contents.GRADIENT:
        return _free_gradients(life, source, peak_ns)
    if life.in_unused_graph(peak_ns) and (fix := _drop_graph(life, source, peak_ns)):
        return fix
    last = program.statements(life.last_use, holder.depth)[1].copy()
    superseded = np.zeros(0, int)
    if holder.contents == Contents.TENSOR:
        superseded, turn_ends = life.superseded()
        last[superseded] = np.minimum(last[superseded], turn_ends)
    checked = holder.depth >= 0 and source.has(holder.line)
    fix = _free_after(life, last, peak_ns, trust_source=checked)
    if not fix or not checked:
        return fix

    one = _latest(life, fix.savings, peak_ns)
    usage = life.usage(fix.chosen if len(fix.chosen) else np.array([one]))
    made = program.sites.stack(life.site[one])[holder.depth :]
    if fix.ending == "never":
        check_not_cached(source, usage, made[1:])
    freeing = program.sites.stack(life.free_site[life.ended_like(one)])[holder.depth :]
    freed = freeing[0] if freeing else None
    collected = fix.ending == "collector"
    fix.plan = plan = release(source, usage, holder.line, fix.last_use, freed, collected)
    savings = fix.savings
    if plan.after:  # the memory goes once the program is past the lines that hold it
        past = program.next_statement(
            last, holder.depth, lambda at: not is_on(plan.holding, at[-1:])
        )
        if not is_on(plan.holding, made[:1]):
            past[superseded] = last[superseded] + 1
        savings.begin_ns = np.maximum(savings.begin_ns, program.end_ns(past - 1))
        if program.cut_short:
            savings.begin_ns[past == len(program)] = NEVER
    if not plan.after or plan.reading & program.opaque_lines:
        savings.end_ns = _without_doubt(life, savings.begin_ns)
    elif (plan.reading | lines_in([made])) & program.lines_with_compiled_backward:
        savings.begin_ns = np.maximum(savings.begin_ns, program.compiled_backward_end(life.free_ns))

    # A block that some other line uses has a reference that the source does not show.
    known = lines_in([(holder.line,)] if holder.line else []) | plan.reading
    elsewhere = ~program.sites.where(lambda stack: is_on(known, stack)) & ~program.sites.backward
    reached = ~np.isin(program.rows(life.maker), program.opaque_ops)  # not a wrapper's part
    reached[life.use_of[elsewhere[program.site(life.uses.position)]]] = False
    return _only(fix, reached, peak_ns)


def _free_gradients(life: Lifetimes, source: Source, peak_ns: int) -> Fix | None:
    program, sites = life.program, life.program.sites
    last = program.statements(life.last_use, life.holder.depth)[1]
    if not (fix := _free_after(life, last, peak_ns)):
        return None
    on_line = sites.where(lambda stack: fix.last_use in stack)
    cleared = sites.where(lambda stack: not fix.freed or fix.freed in stack)[life.free_site]
    goes_on = on_line[program.site(life.uses.position)] & (life.use_last < last[life.use_of])
    if (goes_on & cleared[life.use_of]).any():
        return None  # they accumulate across that line
    if source.has(fix.last_use):
        fix.plan = clear_gradients(source, fix.last_use, fix.freed)
    cleared |= life.free_ns == NEVER
    return _only(fix, cleared & on_line[program.site(life.last_use)], peak_ns)


def _without_doubt(life: Lifetimes, begin_ns: Column) -> Column:
    """When each block was freed, or else `begin_ns` if it may have had a use that is not seen."""
    program = life.program
    end_ns = program.if_observed(begin_ns, life.free_ns)
    if not program.cut_short:
        return end_ns
    # A live block is done with only if others ended after the same use.
    way = life.site.astype(np.int64) << 32 | program.site(life.last_use)
    live = life.free_ns == NEVER
    return np.where(live & ~np.isin(way, way[~live]), begin_ns, end_ns)


def _only(fix: Fix, kept: Column, peak_ns: int) -> Fix:
    fix.savings.end_ns = np.where(kept, fix.savings.end_ns, fix.savings.begin_ns)
    fix.chosen = np.flatnonzero(fix.savings.covers(peak_ns))
    return fix


def _latest(life: Lifetimes, savings: Savings, peak_ns: int) -> int:
    """The block to report: the last of the larger ones to fall out of use before the peak."""
    dead = savings.covers(peak_ns)
    shown = life.major(np.flatnonzero(dead if dead.any() else savings.end_ns > savings.begin_ns))
    return int(shown[savings.begin_ns[shown].argmax()])


def _free_after(
    life: Lifetimes, last: Column, peak_ns: int, trust_source: bool = False
) -> Fix | None:
    """With `trust_source`, the caller rules out the uses that the recording could have missed."""
    program, sites, holder = life.program, life.program.sites, life.holder
    begin = np.maximum(program.end_ns(last), life.alloc_ns + 1)
    saved_at: dict[int, int] = {}
    for block, time_ns, site in life.saves:
        if time_ns >= begin[block]:
            begin[block], saved_at[block] = time_ns, site
    end = life.free_ns if trust_source else _without_doubt(life, begin)
    if not (end > begin).any():
        return None

    savings = Savings(begin, end, life.size)
    fix = Fix("late_free", "unused", life, savings, np.flatnonzero(savings.covers(peak_ns)))
    one = _latest(life, savings, peak_ns)
    if saving := sites.stack(saved_at.get(one, 0))[: holder.depth + 1]:
        fix.last_use = saving[-1]
    else:
        fix.last_op = min(int(life.last_use[one]), int(last[one]))
        fix.last_use = program.line(fix.last_op, holder.depth)
        if fix.last_op <= life.made_last[one]:
            fix.cause = "never used"
    one = life.ended_like(one)
    freeing = sites.stack(life.free_site[one])
    if life.free_ns[one] == NEVER:
        fix.ending = "never"
    elif sites.collector[life.free_site[one]]:
        fix.ending = "collector"
    elif len(freeing) > holder.depth or holder.contents == Contents.GRADIENT:
        fix.freed = freeing[-1] if freeing else None
    elif holder.line and holder.line.function != "__init__":
        fix.ending = "return"
    return fix


def _drop_graph(life: Lifetimes, source: Source, peak_ns: int) -> Fix | None:
    """Without the graph, a call's inner results would go as soon as they had been used."""
    program, holder = life.program, life.holder
    maker = program.trace.blocks.op[life.rows]
    touched = np.zeros(len(life.rows), np.int64)
    np.maximum.at(touched, np.searchsorted(life.rows, life.accesses.block), life.accesses.position)
    inner = (maker >= 0) & (life.maker < life.own_last_use) & (touched <= life.made_last)
    fix = _free_after(life, np.where(inner, life.own_last_use, len(program) - 1), peak_ns)
    if not fix or not len(_only(fix, inner, peak_ns).chosen):
        return None
    fix.cause, fix.last_use, fix.freed = "graph", None, None
    if source.has(holder.line):
        calls = program.sites.stack(life.site[fix.chosen[0]])[: holder.depth + 1]
        fix.plan = without_graph(source, calls)
    return fix
