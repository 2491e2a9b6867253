"""Which of the user's lines holds the memory that is lying unused at the peak."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache

import numpy as np

from opscope.analysis.waste.program import Program
from opscope.analysis.waste.sites import Stack, shared_depth
from opscope.analysis.waste.source import Source
from opscope.common.paths import Owner, owner
from opscope.log.codes import Origin
from opscope.trace.columns import rows_by_group
from opscope.trace.lookup import at_rows
from opscope.trace.model import NEVER, Trace
from opscope.trace.sites import Frame
from opscope.trace.table import Column

IDLE_STEPS = 3
_MAX_CANDIDATES = 12
_MAX_PATTERNS = 3000


class Contents(IntEnum):
    TENSOR = 0
    GRADIENT = 1
    MODEL = 2  # parameters and buffers, which can only go all together
    INTERNAL = 3  # an optimizer's or a kernel's own


_CATEGORIES = {
    Contents.INTERNAL: {"optimizer_state", "workspace", "gathered_parameter", "communication"},
    Contents.GRADIENT: {"gradient"},
    Contents.MODEL: {"parameter", "buffer", "weight"},
}


@dataclass(frozen=True)
class Holder:
    contents: Contents
    line: Frame | None  # where the user's code took hold of the memory
    depth: int  # of the calls at which a fix can go; -1 without stacks
    nameless: tuple[int, int] = (0, 0)  # without a line: the allocating operator's name, and size


@dataclass(eq=False)
class Candidate:
    holder: Holder
    unused: list[Column] = field(default_factory=list)  # rows of its blocks at the peak
    size: int = 0
    free_lines: set[Frame | None] = field(default_factory=set)


def _contents(trace: Trace, rows: Column) -> Column:
    category = trace.blocks.category[rows]
    table = np.zeros(len(trace.strings), np.uint8)
    for number in np.flatnonzero(np.bincount(category)):
        labels = set(trace.strings[number].split("@"))
        table[number] = next((each for each, names in _CATEGORIES.items() if names & labels), 0)
    found = table[category]
    found[(found == 0) & (trace.blocks.module[rows] != 0)] = Contents.MODEL  # under a user's label
    return found


def _on_record(program: Program, rows: Column) -> Column:
    """Those of `rows` whose whole life is on record, and that autograd did not hold to the end."""
    trace, blocks = program.trace, program.trace.blocks
    rows = rows[blocks.process[rows] == program.process]
    since = trace.processes[program.process].detail_from_ns
    own = np.isin(blocks.origin[rows], (Origin.ALLOCATED, Origin.OBSERVED))
    own &= ~program.sites.backward[blocks.free_site[rows]]
    return rows[own & (blocks.alloc_ns[rows] >= since)]


def find_candidates(
    program: Program, source: Source, live: Column, peak_ns: int, enough: float
) -> list[Candidate]:
    """The largest holders of at least `enough` bytes that are unused at the peak."""
    trace, blocks, sites = program.trace, program.trace.blocks, program.sites
    rows = _on_record(program, live)
    rows = rows[_contents(trace, rows) != Contents.INTERNAL]
    if blocks.size[rows].sum() < enough:
        return []
    contents, now = _contents(trace, rows), int(program.before(peak_ns))
    previous, following = program.nearest_uses(rows, now)
    unused = ~_at_work(program, contents, previous, following) & (previous != now)

    # Blocks that were made, used and freed at the same sites have the same holder.
    used_at = program.site(previous) * (previous >= 0)
    keys = [contents, blocks.site[rows], blocks.free_site[rows], used_at]
    if not program.stack(now):
        keys += [blocks.size[rows], at_rows(trace.ops.name, blocks.op[rows])]
    chosen = np.flatnonzero(unused)
    groups = [chosen[group] for group in rows_by_group(*(key[chosen] for key in keys))]
    groups.sort(key=lambda group: -blocks.size[rows[group]].sum())

    search = _HolderSearch(program, source, peak_ns, rows, previous)
    candidates: dict[Holder, Candidate] = {}
    by_line: Counter[object] = Counter()
    for group in groups[:_MAX_PATTERNS]:
        one, size = group[0], int(blocks.size[rows[group]].sum())
        freed = sites.stack(search.free_site(rows[one]))
        holder = search.holder(Contents(contents[one]), rows[one], previous[one], following[one])
        if holder:
            candidate = candidates.setdefault(holder, Candidate(holder))
            candidate.unused.append(rows[group])
            candidate.size += size
            candidate.free_lines.add(freed[-1] if freed else None)
            by_line[holder.line or holder] += size

    working = np.unique(blocks.site[rows[~unused & (contents == Contents.MODEL)]])
    models_in_use = {frame for site in working for frame in sites.stack(site)}
    found = [
        candidate
        for holder, candidate in candidates.items()
        if by_line[holder.line or holder] >= enough
        and not (holder.contents == Contents.MODEL and holder.line in models_in_use)
    ]
    return sorted(found, key=lambda candidate: -candidate.size)[:_MAX_CANDIDATES]


def _at_work(program: Program, contents: Column, previous: Column, following: Column) -> Column:
    """A mask of what is saved for backward, or is part of a model in use."""
    again = following != NEVER
    next_use = np.where(again, following, 0)
    saved = again & program.in_backward(next_use) & (contents != Contents.GRADIENT)
    if not program.sites.backward.any():  # other tools do not mark it, but it has its own thread
        threads = [program.trace.ops.thread[program.rows(at)] for at in (previous, next_use)]
        saved = again & (threads[0] != threads[1])
    if not len(program.step_ends):
        return saved
    # A model that has only been initialised may yet be waiting for its first use.
    setting_up = program.sites.within("/nn/init.py", "/copy.py", "/modules/module.py")
    setting_up &= np.array([not site.module for site in program.trace.sites])
    steps = program.whole_steps(program.begin_ns[previous], program.begin_ns[next_use])
    in_use = again & (contents == Contents.MODEL) & (previous >= 0) & (steps < IDLE_STEPS)
    return saved | (in_use & ~setting_up[program.site(previous)])


def members(program: Program, candidate: Candidate, device: int) -> Column:
    """Every block that a fix would apply to, in every step, as sorted rows."""
    trace, sites, holder = program.trace, program.sites, candidate.holder
    blocks, unused = trace.blocks, np.concatenate(candidate.unused)
    if holder.contents == Contents.GRADIENT:
        rows = np.flatnonzero(np.isin(blocks.category, np.unique(blocks.category[unused])))
    elif holder.line:
        rows = np.flatnonzero(sites.where(lambda stack: holder.line in stack)[blocks.site])
    else:
        name, size = holder.nameless
        rows = np.flatnonzero(blocks.size == size)
        rows = rows[at_rows(trace.ops.name, blocks.op[rows]) == name]
    rows = _on_record(program, rows[blocks.device[rows] == device])
    rows = rows[_contents(trace, rows) == holder.contents]
    if holder.contents != Contents.TENSOR or holder.depth < 0:
        return rows

    # What one line makes can end up in several places. The line that frees it tells them apart.
    same_end = sites.where(
        lambda at: bool(at) and (at[-1] in candidate.free_lines or len(at) <= holder.depth)
    )
    freed = same_end[blocks.free_site[rows]]
    alike = np.zeros(len(trace.sites), bool)
    alike[blocks.site[rows[freed]]] = alike[blocks.site[unused]] = True
    kept = (blocks.free_ns[rows] == NEVER) | sites.collector[blocks.free_site[rows]]
    return rows[freed | (kept & alike[blocks.site[rows]])]


class _HolderSearch:
    """Tells from the stacks of a block's life which call has a variable for it."""

    def __init__(
        self, program: Program, source: Source, peak_ns: int, live: Column, previous: Column
    ) -> None:
        self.program, self.peak_ns = program, peak_ns
        self._statement = cache(source.statement)
        self.blocks, self.sites = blocks, sites = program.trace.blocks, program.sites
        pairs = np.unique(np.stack([blocks.site[live], program.site(previous)], axis=1), axis=0)
        # The statements with a result that the user's own code has used, and still holds.
        self._returning = {sites.stack(made) for made, used in pairs if not sites.in_library(used)}
        self._last_freed = np.full(len(program.trace.sites), -1)
        freed = np.flatnonzero((blocks.free_ns != NEVER) & (blocks.process == program.process))
        self._last_freed[blocks.site[freed]] = freed

    def _freed_like(self, row: int) -> int:
        """The block itself if it was freed, or else the last from its site that was, or -1."""
        return row if self.blocks.free_ns[row] != NEVER else self._last_freed[self.blocks.site[row]]

    def free_site(self, row: int) -> int:
        like = self._freed_like(row)
        return self.blocks.free_site[like] if like >= 0 else 0

    def holder(self, contents: Contents, row: int, previous: int, following: int) -> Holder | None:
        """Nothing, if the user's code cannot let go of it."""
        program, sites = self.program, self.sites
        if not program.stack(int(program.before(self.peak_ns))):
            return self._without_stacks(row) if contents == Contents.TENSOR else None
        made, used = sites.stack(self.blocks.site[row]), program.stack(previous)
        if contents == Contents.GRADIENT:
            return Holder(contents, None, len(used) - 1) if used else None
        if not made or sites.backward[self.free_site(row)]:
            return None

        if contents == Contents.MODEL:
            depth = program.running_depth(made, self.blocks.alloc_ns[row], self.peak_ns)
        elif sites.stack(self.free_site(row)):
            depth = self._freeing_depth(self._freed_like(row))
            inner = self._attribute_depth(made)
            if 0 <= depth < inner and used[:inner] == made[:inner]:
                depth = inner  # an attribute that only the method which set it needed
        else:
            return self._kept_for_good(row, previous, following)
        return Holder(contents, made[depth], depth) if depth >= 0 else None

    def _attribute_depth(self, made: Stack) -> int:
        """That of the innermost constructor, or statement that sets an attribute, or -1."""
        for depth, frame in reversed(list(enumerate(made))):
            statement = self._statement(frame)
            if frame.function == "__init__" or (statement and "." in "".join(statement.binds)):
                return depth
        return -1

    def _without_stacks(self, row: int) -> Holder | None:
        trace = self.program.trace
        op, site = self.blocks.op[row], self.blocks.site[row]
        if made := self.sites.stack(site):
            return Holder(Contents.TENSOR, made[-1], -1)
        if trace.sites[site].stack:
            return None
        name = trace.ops.name[op] if op >= 0 else 0
        return Holder(Contents.TENSOR, None, -1, (int(name), int(self.blocks.size[row])))

    def _freeing_depth(self, row: int) -> int:
        blocks = self.blocks
        made, freed = self.sites.stack(blocks.site[row]), self.sites.stack(blocks.free_site[row])
        running = self.program.running_depth(made, blocks.alloc_ns[row], blocks.free_ns[row])
        if running >= len(freed) and not self._made_again(row):
            return running  # a local, which went when its function returned
        frames = self.program.trace.sites[blocks.free_site[row]].stack
        innermost = next((f for f in frames if not f.function.endswith("attr__")), None)
        by_user = innermost and owner(innermost.file) == Owner.USER
        return shared_depth(made, freed) if by_user else -1

    def _made_again(self, row: int) -> bool:
        """Whether a successor outlived it: then the function had returned, and was called anew."""
        blocks, before = self.blocks, self.program.before
        near = slice(row + 1, row + 100_000)
        during = blocks.alloc_ns[near] < blocks.free_ns[row]
        again = np.flatnonzero(during & (blocks.site[near] == blocks.site[row])) + row + 1
        return bool((before(blocks.free_ns[again]) > before(blocks.free_ns[row])).any())

    def _kept_for_good(self, row: int, previous: int, following: int) -> Holder | None:
        program, site = self.program, self.blocks.site[row]
        made, used = self.sites.stack(site), program.stack(previous)
        # What a library both made and used may be its own cache, out of the user's reach.
        seen_at = [site, *(program.site(at) for at in (previous, following) if 0 <= at < NEVER)]
        returned = following == NEVER and used[: len(made)] == made and made in self._returning
        if not returned and all(self.sites.in_library(int(each)) for each in seen_at):
            return None
        if (own := self._attribute_depth(made)) >= 0:  # any method can drop it
            stack = program.stack(following) if following != NEVER else used
            unassigned = stack[: own + 1] == made[: own + 1]  # its statement was still running
            return Holder(Contents.TENSOR, made[own], own if unassigned else max(len(stack), 1) - 1)
        depth = program.running_depth(made, self.blocks.alloc_ns[row], self.peak_ns)
        return Holder(Contents.TENSOR, made[depth], depth) if depth >= 0 else None
