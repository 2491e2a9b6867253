"""Which of the user's lines holds the memory that is lying unused at the peak."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from opscope._codes import Origin
from opscope._paths import Owner, owner
from opscope.analysis.waste.program import Program, Stack, shared_depth
from opscope.analysis.waste.uses import Sight, nearest_uses
from opscope.trace.lookup import at_rows
from opscope.trace.model import NEVER, Trace
from opscope.trace.sites import Frame
from opscope.trace.table import Column

IDLE_STEPS = 3
_MAX_HOLDINGS = 12
_MAX_PATTERNS = 3000


class Sort(Enum):
    TENSOR = 0
    GRADIENT = 1
    MODEL = 2  # parameters and buffers, which can only go all together
    OPTIMIZER = 3


_WORDS = {
    Sort.OPTIMIZER: ("optimizer_state",),
    Sort.GRADIENT: ("gradient",),
    Sort.MODEL: ("parameter", "buffer", "weight"),
}


@dataclass(frozen=True)
class Holder:
    sort: Sort
    line: Frame | None  # where the user's code took hold of the memory
    depth: int  # of the calls at which a fix can go; -1 without stacks
    nameless: tuple[int, int] = (0, 0)  # without a line: the allocating operator's name, and size


@dataclass(eq=False)
class Holding:
    holder: Holder
    suspects: list[Column] = field(default_factory=list)  # unused at the peak
    size: int = 0
    free_lines: set[Frame | None] = field(default_factory=set)


def sorts(trace: Trace, rows: Column) -> Column:
    def sort_of(category: str) -> int:
        labels = category.split("@")
        return next((s.value for s, words in _WORDS.items() if set(words) & set(labels)), 0)

    category = trace.blocks.category[rows]
    table = np.zeros(len(trace.strings), np.uint8)
    for number in np.flatnonzero(np.bincount(category)):
        table[number] = sort_of(trace.strings[number])
    sort = table[category]
    sort[(sort == 0) & (trace.blocks.module[rows] != 0)] = Sort.MODEL.value  # under a user's label
    return sort


def eligible(program: Program, sight: Sight, rows: Column) -> Column:
    """Those of `rows` whose whole life is on record, and that autograd did not hold to the end."""
    trace, blocks = program.trace, program.trace.blocks
    rows = rows[~sight.backward[blocks.free_site[rows]] & (blocks.process[rows] == program.process)]
    since = trace.processes[program.process].detail_from_ns if trace.processes else 0
    origin = blocks.origin[rows]
    own = (origin == Origin.ALLOCATED) | (origin == Origin.OBSERVED)
    return rows[own & (blocks.alloc_ns[rows] >= since)]


def find_holdings(
    program: Program, sight: Sight, live: Column, peak_ns: int, enough: float
) -> list[Holding]:
    """The largest holdings of which at least `enough` bytes are unused at the peak."""
    trace, blocks = program.trace, program.trace.blocks
    rows = eligible(program, sight, live)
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

    judge = _Judge(program, sight, peak_ns, _returning(program, rows, previous))
    holdings: dict[Holder, Holding] = {}
    for group in groups[: _MAX_PATTERNS if len(chosen) else 0]:
        one = group[0]
        holder, free_line = judge.holder(Sort(sort[one]), rows[one], previous[one], following[one])
        if holder:
            holding = holdings.setdefault(holder, Holding(holder))
            holding.suspects.append(rows[group])
            holding.size += int(blocks.size[rows[group]].sum())
            holding.free_lines.add(free_line)

    working = np.unique(program.stacks.of_site[blocks.site[rows[~suspect & (sort == 2)]]])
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


def _returning(program: Program, rows: Column, previous: Column) -> set[Stack]:
    """The statements with a result that the user's own code has used, and still holds."""
    trace = program.trace
    pairs = np.unique(np.stack([trace.blocks.site[rows], program.site(previous)], axis=1), axis=0)
    return {program.stacks.at(made) for made, used in pairs if not inside_library(trace, used)}


class _Judge:
    """Works out whose variable or attribute keeps a block, from the stacks of its life."""

    def __init__(self, program: Program, sight: Sight, peak_ns: int, returning: set[Stack]) -> None:
        self.program, self.sight, self.peak_ns = program, sight, peak_ns
        self._returning = returning
        blocks = program.trace.blocks
        self._last_freed = np.full(len(program.trace.sites), -1)
        freed = (blocks.free_ns != NEVER) & (blocks.process == program.process)
        for start in range(0, len(blocks), 1 << 20):
            rows = np.flatnonzero(freed[start : start + (1 << 20)]) + start
            self._last_freed[blocks.site[rows]] = rows

    def holder(
        self, sort: Sort, row: int, previous: int, following: int
    ) -> tuple[Holder | None, Frame | None]:
        """Nothing, if the user's code cannot let go of it. Also the line that frees its like."""
        program, trace = self.program, self.program.trace
        blocks, stacks = trace.blocks, program.stacks
        made = stacks.at(blocks.site[row])
        if not program.stack(int(program.before(self.peak_ns))):
            return self._without_stacks(sort, row), None
        like = row if blocks.free_ns[row] != NEVER else self._last_freed[blocks.site[row]]
        freed = stacks.at(blocks.free_site[like]) if like >= 0 else ()
        free_line = freed[-1] if freed else None
        used = program.stack(previous)
        if sort == Sort.GRADIENT:
            return Holder(sort, None, len(used) - 1) if used else None, free_line
        if not made or (like >= 0 and self.sight.backward[blocks.free_site[like]]):
            return None, None

        if sort == Sort.MODEL:
            depth = program.running_depth(made, blocks.alloc_ns[row], self.peak_ns)
        elif freed:
            depth = self._freeing_depth(like)
            inner = [n for n in range(depth + 1, len(made)) if made[n].function == "__init__"]
            if depth >= 0 and inner and used[: inner[-1]] == made[: inner[-1]]:
                depth = inner[-1]  # an attribute that only the constructor needed
        else:
            return self._kept_for_good(row, previous, following), None
        return Holder(sort, made[depth], depth) if depth >= 0 else None, free_line

    def _without_stacks(self, sort: Sort, row: int) -> Holder | None:
        trace = self.program.trace
        op, site = trace.blocks.op[row], trace.blocks.site[row]
        made = self.program.stacks.at(site)
        if sort != Sort.TENSOR or (trace.sites[site].stack and not made):
            return None
        if made:
            return Holder(sort, made[-1], -1)
        name = trace.ops.name[op] if op >= 0 else 0
        return Holder(sort, None, -1, (int(name), int(trace.blocks.size[row])))

    def _freeing_depth(self, row: int) -> int:
        program, trace = self.program, self.program.trace
        blocks = trace.blocks
        made, freed = (program.stacks.at(s[row]) for s in (blocks.site, blocks.free_site))
        running = program.running_depth(made, blocks.alloc_ns[row], blocks.free_ns[row])
        if running >= len(freed) and not self._made_again(row):
            return running  # a local, which went when its function returned
        if not freed_by_user(trace, blocks.free_site[row]):
            return -1
        return shared_depth(made, freed)

    def _made_again(self, row: int) -> bool:
        """Whether a successor outlived it: then the function had returned, and was called anew."""
        blocks = self.program.trace.blocks
        near = slice(row + 1, row + 100_000)
        during = blocks.alloc_ns[near] < blocks.free_ns[row]
        again = np.flatnonzero(during & (blocks.site[near] == blocks.site[row])) + row + 1
        before = self.program.before
        return bool((before(blocks.free_ns[again]) > before(blocks.free_ns[row])).any())

    def _kept_for_good(self, row: int, previous: int, following: int) -> Holder | None:
        program, trace = self.program, self.program.trace
        site = trace.blocks.site[row]
        made, used = program.stacks.at(site), program.stack(previous)
        # What a library both made and used may be its own cache, out of the user's reach.
        touches = [at for at in (previous, following) if 0 <= at < NEVER]
        sites = [site, *(int(program.site(np.array(at))) for at in touches)]
        returned = following == NEVER and used[: len(made)] == made and made in self._returning
        if not returned and all(inside_library(trace, each) for each in sites):
            return None
        constructors = [n for n, frame in enumerate(made) if frame.function == "__init__"]
        if constructors:  # an attribute, which any method can drop
            stack = program.stack(following) if following != NEVER else used
            return Holder(Sort.TENSOR, made[constructors[-1]], max(len(stack), 1) - 1)
        depth = program.running_depth(made, trace.blocks.alloc_ns[row], self.peak_ns)
        return Holder(Sort.TENSOR, made[depth], depth) if depth >= 0 else None


def freed_by_user(trace: Trace, site: int) -> bool:
    frames = (f for f in trace.sites[site].stack if not f.function.endswith("attr__"))
    innermost = next(frames, None)
    return innermost is not None and owner(innermost.file) == Owner.USER


def inside_library(trace: Trace, site: int) -> bool:
    owners = (owner(frame.file) for frame in trace.sites[site].stack)
    return next((each for each in owners if each != Owner.RUNTIME), None) != Owner.USER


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
    rows = eligible(program, sight, rows[blocks.device[rows] == device])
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
