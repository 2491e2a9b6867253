"""Whose variable or attribute keeps a block, as far as the stacks of its life can tell."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

import numpy as np

from opscope.analysis.waste.program import Program, Stack, shared_depth
from opscope.analysis.waste.uses import Sight
from opscope.common.paths import Owner, owner
from opscope.trace.model import NEVER, Trace
from opscope.trace.sites import Frame
from opscope.trace.table import Column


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


def returning_statements(program: Program, rows: Column, previous: Column) -> set[Stack]:
    """The statements with a result that the user's own code has used, and still holds."""
    trace = program.trace
    pairs = np.unique(np.stack([trace.blocks.site[rows], program.site(previous)], axis=1), axis=0)
    return {program.stacks.at(made) for made, used in pairs if not inside_library(trace, used)}


class Judge:
    """Finds the holders of one process's blocks. `returning` is from `returning_statements`."""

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
        if not _freed_by_user(trace, blocks.free_site[row]):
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
            own = constructors[-1]
            unassigned = stack[: own + 1] == made[: own + 1]  # its statement was still running
            return Holder(Sort.TENSOR, made[own], own if unassigned else max(len(stack), 1) - 1)
        depth = program.running_depth(made, trace.blocks.alloc_ns[row], self.peak_ns)
        return Holder(Sort.TENSOR, made[depth], depth) if depth >= 0 else None


def _freed_by_user(trace: Trace, site: int) -> bool:
    frames = (f for f in trace.sites[site].stack if not f.function.endswith("attr__"))
    innermost = next(frames, None)
    return innermost is not None and owner(innermost.file) == Owner.USER


def inside_library(trace: Trace, site: int) -> bool:
    owners = (owner(frame.file) for frame in trace.sites[site].stack)
    return next((each for each in owners if each != Owner.RUNTIME), None) != Owner.USER
