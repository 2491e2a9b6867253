"""Which of the user's lines holds the memory that is lying unused at the peak."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from opscope.analysis.waste.holders import Holder, Judge, Sort, returning_statements, sorts
from opscope.analysis.waste.program import Program
from opscope.analysis.waste.uses import Sight, nearest_uses
from opscope.log.codes import Origin
from opscope.trace.lookup import at_rows
from opscope.trace.model import NEVER
from opscope.trace.sites import Frame
from opscope.trace.table import Column

IDLE_STEPS = 3
_MAX_HOLDINGS = 12
_MAX_PATTERNS = 3000


@dataclass(eq=False)
class Holding:
    holder: Holder
    suspects: list[Column] = field(default_factory=list)  # unused at the peak
    size: int = 0
    free_lines: set[Frame | None] = field(default_factory=set)


def _eligible(program: Program, sight: Sight, rows: Column) -> Column:
    """Those of `rows` whose whole life is on record, and that autograd did not hold to the end."""
    trace, blocks = program.trace, program.trace.blocks
    rows = rows[~sight.backward[blocks.free_site[rows]] & (blocks.process[rows] == program.process)]
    since = trace.processes[program.process].detail_from_ns if trace.processes else 0
    origin = blocks.origin[rows]
    own = (origin == Origin.ALLOCATED) | (origin == Origin.OBSERVED)
    return rows[own & (blocks.alloc_ns[rows] >= since) & ~sight.out_of_reach[blocks.site[rows]]]


def find_holdings(
    program: Program, sight: Sight, live: Column, peak_ns: int, enough: float
) -> list[Holding]:
    """The largest holdings of which at least `enough` bytes are unused at the peak."""
    trace, blocks = program.trace, program.trace.blocks
    rows = _eligible(program, sight, live)
    rows = rows[sorts(trace, rows) != Sort.OPTIMIZER.value]
    if blocks.size[rows].sum() < enough:
        return []
    sort, now = sorts(trace, rows), int(program.before(peak_ns))
    previous, following = nearest_uses(program, sight, rows, now)
    suspect = _unused(program, sight, sort, previous, following, peak_ns) & (previous != now)

    keys = [
        sort,
        blocks.site[rows],
        blocks.free_site[rows],
        program.site(previous) * (previous >= 0),
    ]
    if not program.stack(now):
        keys += [blocks.size[rows], at_rows(trace.ops.name, blocks.op[rows])]
    chosen = np.flatnonzero(suspect)
    _, pattern = np.unique(np.stack(keys, axis=1)[chosen], axis=0, return_inverse=True)
    order = np.argsort(pattern.ravel(), kind="stable")
    groups = np.split(chosen[order], np.flatnonzero(np.diff(pattern.ravel()[order])) + 1)
    groups.sort(key=lambda group: -blocks.size[rows[group]].sum())

    judge = Judge(program, sight, peak_ns, returning_statements(program, rows, previous))
    holdings: dict[Holder, Holding] = {}
    for group in groups[: _MAX_PATTERNS if len(chosen) else 0]:
        one = group[0]
        holder, free_line = judge.holder(Sort(sort[one]), rows[one], previous[one], following[one])
        if holder:
            holding = holdings.setdefault(holder, Holding(holder))
            holding.suspects.append(rows[group])
            holding.size += int(blocks.size[rows[group]].sum())
            holding.free_lines.add(free_line)

    working = np.unique(
        program.stacks.of_site[blocks.site[rows[~suspect & (sort == Sort.MODEL.value)]]]
    )
    in_use = {frame for number in working for frame in program.stacks.all[number]}
    by_line: dict[object, int] = defaultdict(int)
    for holder, holding in holdings.items():
        by_line[holder.line or holder] += holding.size
    found = [
        holding
        for holder, holding in holdings.items()
        if by_line[holder.line or holder] >= enough
        and not (holder.sort == Sort.MODEL and holder.line in in_use)
    ]
    return sorted(found, key=lambda holding: -holding.size)[:_MAX_HOLDINGS]


def _unused(
    program: Program, sight: Sight, sort: Column, previous: Column, following: Column, peak_ns: int
) -> Column:
    """Leave out what is plainly at work: saved for backward, or part of a model in use."""
    again = following != NEVER
    next_use = np.where(again, following, 0)
    saved = again & sight.backward[program.site(next_use)] & (sort != Sort.GRADIENT.value)
    if not sight.backward.any():  # other tools do not mark backward, but it has its own thread
        threads = [program.trace.ops.thread[program.rows(at)] for at in (previous, next_use)]
        saved = again & (threads[0] != threads[1])
    busy = again & (sort == Sort.MODEL.value) & (previous >= 0)
    if program.has_steps:
        # A model that has only been initialised may yet be waiting for its first use.
        fresh = sight.within("/nn/init.py", "/copy.py", "/modules/module.py")
        calls = np.array([bool(site.module) for site in program.trace.sites])
        waiting = (fresh & ~calls)[program.site(previous)]
        steps = program.whole_steps(program.begin_ns[previous], program.begin_ns[next_use])
        busy &= (steps < IDLE_STEPS) & ~waiting
    else:
        busy &= False
    return ~saved & ~busy


def members(program: Program, sight: Sight, holding: Holding, device: int) -> Column:
    """Every block that a fix would apply to, in every step, as sorted rows."""
    trace, stacks, holder = program.trace, program.stacks, holding.holder
    blocks, suspects = trace.blocks, np.concatenate(holding.suspects)
    if holder.sort == Sort.GRADIENT:
        rows = np.flatnonzero(np.isin(blocks.category, np.unique(blocks.category[suspects])))
    elif holder.line:
        under = np.array([holder.line in stack for stack in stacks.all])[stacks.of_site]
        rows = np.flatnonzero(under[blocks.site])
    else:
        name, size = holder.nameless
        rows = np.flatnonzero(blocks.size == size)
        rows = rows[at_rows(trace.ops.name, blocks.op[rows]) == name]
    rows = _eligible(program, sight, rows[blocks.device[rows] == device])
    rows = rows[sorts(trace, rows) == holder.sort.value]
    if holder.sort == Sort.MODEL or holder.depth < 0:
        return rows

    # What one line makes can end up in several places. The line that frees it tells them apart.
    same_end = [
        bool(stack) and (stack[-1] in holding.free_lines or len(stack) <= holder.depth)
        for stack in stacks.all
    ]
    freed = np.array(same_end)[stacks.of_site][blocks.free_site[rows]]
    alike = np.full(len(trace.sites), holder.sort == Sort.GRADIENT)
    alike[blocks.site[rows[freed]]] = alike[blocks.site[suspects]] = True
    return rows[freed | ((blocks.free_ns[rows] == NEVER) & alike[blocks.site[rows]])]
