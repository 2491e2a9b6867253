"""The life of each block of a holding, in statements: made, first used, last used, freed."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from opscope.analysis.waste.fixes import Fix, Spans
from opscope.analysis.waste.holders import Holder, Sort, inside_library
from opscope.analysis.waste.program import Program
from opscope.analysis.waste.uses import Sight, Uses, touches_data, unseen
from opscope.log.codes import Role
from opscope.trace.model import NEVER
from opscope.trace.table import Column

_SETUP_STATEMENTS = 3
_MINOR = 16  # a block this many times smaller than the mean does not speak for the rest


class Lives:
    """Arrays have one item a block, unless they are named `use_*`: those have one a use."""

    def __init__(
        self, program: Program, sight: Sight, holder: Holder, rows: Column, accesses: Uses
    ) -> None:
        self.program, self.sight, self.holder = program, sight, holder
        blocks = program.trace.blocks
        if holder.sort == Sort.TENSOR:
            rows = rows[~unseen(program, sight, rows, accesses)]
            accesses = accesses.take(np.isin(accesses.block, rows))
        self.rows, self.accesses = rows, accesses
        self.size, self.site = blocks.size[rows], blocks.site[rows]
        self.alloc_ns, self.free_ns = blocks.alloc_ns[rows], blocks.free_ns[rows]

        self.uses = accesses.take(touches_data(program, sight, accesses.role, accesses.position))
        self.use_of = np.searchsorted(rows, self.uses.block)
        self.use_first, self.use_last = program.statements(self.uses.position, holder.depth)
        self.maker = self._makers()
        self.made_first, self.made_last = program.statements(self.maker, holder.depth)

    def _makers(self) -> Column:
        """The operator that made each block. `torch.load` makes them between operators."""
        program = self.program
        op = program.trace.blocks.op[self.rows]
        position = program.positions(np.maximum(op, 0)).astype(np.int64)
        between = np.flatnonzero(op < 0)
        before = np.maximum(program.before(self.alloc_ns[between]), 0)
        after = np.minimum(before + 1, len(program) - 1)
        of_site = program.stacks.of_site
        depth = self.holder.depth + 1
        on_line = np.array([self.holder.line in stack[:depth] for stack in program.stacks.all])
        position[between] = np.where(on_line[of_site[program.site(after)]], after, before)
        return position

    @cached_property
    def ready(self) -> Column:
        """The last operator of the statements that make each block and, straight after, fill it."""
        ready = self.made_last.copy()
        writes = np.flatnonzero((self.uses.role == Role.WRITE) | (self.uses.role == Role.UPDATE))
        block, first, last = self.use_of[writes], self.use_first[writes], self.use_last[writes]
        for _ in range(_SETUP_STATEMENTS):
            follows = first == ready[block] + 1
            ready[block[follows]] = last[follows]
        return ready

    @cached_property
    def last_use(self) -> Column:
        """The operator after which each block is not needed."""
        last = self._own_last_use.copy()
        if self.holder.sort == Sort.GRADIENT or not len(last):
            return last
        # The tensors of one model, or of one dict, can only be dropped together.
        whole = self.made_first.astype(np.int64) * len(self.program.trace.sites)
        _, unit = np.unique(
            whole + self.site * (self.holder.sort == Sort.TENSOR), return_inverse=True
        )
        major = (self.size * _MINOR >= self.size.mean()) | (self.holder.sort == Sort.MODEL)
        latest = np.full(len(last), -1)
        np.maximum.at(latest, unit[major], last[major])
        if self.is_store:
            latest[:] = latest.max()
        return np.maximum(last, latest[unit])

    @cached_property
    def _own_last_use(self) -> Column:
        last = self.maker.copy()
        np.maximum.at(last, self.use_of, self.uses.position.astype(np.int64))
        return last

    @cached_property
    def _successions(self) -> tuple[Column, Column]:
        """Pairs of a block and the next that the same operator of the same site made."""
        program = self.program
        name = program.trace.ops.name[program.rows(self.maker)].astype(np.int64)
        way = name * (program.trace.blocks.op[self.rows] >= 0) << 32 | self.site
        order = np.lexsort((self.maker, way))
        same = way[order[1:]] == way[order[:-1]]
        return order[:-1][same], order[1:][same]

    @cached_property
    def is_store(self) -> bool:
        """Whether the program goes back to older blocks, as in a replay buffer or a data set.

        That one of those was never picked again is known only with hindsight.
        """
        older, newer = self._successions
        last = self._own_last_use[older]
        revisited = (self.made_first[older] != self.made_first[newer]) & (
            last > self.made_last[newer]
        )
        revisited &= ~self.sight.backward[self.program.site(last)]
        return bool((revisited & (self.size[older] * _MINOR >= self.size.mean())).any())

    @cached_property
    def rebound(self) -> Column:
        """Whether each block was freed by the line that made it, as it ran again."""
        stacks = self.program.stacks
        on_line = np.array([stack[-1:] == (self.holder.line,) for stack in stacks.all])
        return on_line[stacks.of_site][self.program.trace.blocks.free_site[self.rows]]

    def superseded(self) -> tuple[Column, Column]:
        """Blocks done with in one turn of a loop, and the last operator of that turn.

        Where a single line of a loop runs operators, its turns look like one long statement.
        """
        older, newer = self._successions
        in_one = self.made_first[older] == self.made_first[newer]
        older, newer = older[in_one], newer[in_one]
        opens = np.append(True, older[1:] != newer[:-1])[: len(older)]
        lead = (self.maker[older] - self.made_first[older])[opens][np.cumsum(opens) - 1]
        last, turn_end = self._own_last_use[older], self.maker[newer] - lead - 1
        done = (self.maker[older] < last) & (last < self.maker[newer])
        # A loop inside a call is not the caller's to change.
        trace, stacks = self.program.trace, self.program.stacks
        direct = np.zeros(len(trace.sites), bool)
        for site in np.flatnonzero(np.bincount(self.site[older])).tolist():
            direct[site] = stacks.at(site)[-1:] == (self.holder.line,)
            direct[site] &= not inside_library(trace, site)
        turn_over = self.free_ns[newer] == NEVER
        turn_over |= self.program.before(self.free_ns[older]) < self.program.before(
            self.free_ns[newer]
        )
        done &= direct[self.site[older]] | (self.rebound[older] & turn_over)
        # One that the next turn reads, as in `x = layer(x)`, keeps its name until that turn ends.
        next_turn_end = turn_end + self.maker[newer] - self.maker[older]
        return older[done], np.where(last > turn_end, next_turn_end, turn_end)[done]

    @cached_property
    def first_use(self) -> Column:
        """The first operator, once each block is ready, to use any block of the holding."""
        real = self.uses.position[self.uses.position > self.ready[self.use_of]]
        return np.append(real.astype(np.int64), NEVER)[np.searchsorted(real, self.ready, "right")]

    def in_loop(self, one: int, position: int) -> bool:
        """Whether the statement of that operator used the holding again and again in one's life."""
        program, depth = self.program, self.holder.depth
        during = self.use_first > self.made_last[one]
        during &= program.begin_ns[self.use_first] < self.free_ns[one]
        during &= (self.made_first[self.use_of] <= self.made_first[one]) | self.is_store
        starts = np.unique(self.use_first[during])
        lines = [program.line(at, depth) for at in (*starts[:50], *starts[50:][-50:])]
        line = program.line(position, depth)
        site, own = (
            program.site(np.array(position)),
            np.unique(self.uses.position[self.use_of == one]),
        )
        names = program.trace.ops.name[program.rows(own[program.site(own) == site])]
        repeats = (
            program.trace.sites[site].stack[:1] == (line,) and np.bincount(names).max(initial=0) > 2
        )
        return depth >= 0 and (repeats or lines.count(line) > 1)

    def major(self, chosen: Column) -> Column:
        return chosen[self.size[chosen] * _MINOR >= self.size[chosen].max()]

    @cached_property
    def saves(self) -> list[tuple[int, int, int]]:
        """The block, time and site of each use by `torch.save`."""
        serials = self.program.trace.blocks.serial[self.rows]
        saves = {s: at for (p, s), at in self.sight.saves.items() if p == self.program.process}
        saved = np.flatnonzero(np.isin(serials, list(saves)))
        return [(int(block), *save) for block in saved for save in saves[serials[block]]]

    def in_sight(self, begin_ns: Column, end_ns: Column) -> Column:
        """The ends of these spans, with those made empty during which uses could not be seen."""
        blind = self.sight.blind_times(self.program.process)
        quiet = np.searchsorted(blind, begin_ns) == np.searchsorted(blind, end_ns)
        return np.where(quiet, end_ns, begin_ns)

    def fix(self, kind: str, spans: Spans, chosen: Column) -> Fix:
        fix = Fix(kind, self.holder, self.program.process, spans, self.rows[chosen])
        if len(fix.blocks):
            largest = fix.blocks[self.size[chosen].argmax()]
            fix.layout = int(self.accesses.layout[self.accesses.block == largest][:1].sum())
        return fix

    def in_unused_graph(self) -> bool:
        """Whether the line builds an autograd graph that no backward pass ever runs."""
        trace = self.program.trace
        op = trace.blocks.op[self.rows]
        op = op[op >= 0]
        building = np.flatnonzero(np.bincount(trace.ops.site[op[trace.ops.builds_graph[op]]]))
        used = [site.forward for site in trace.sites if site.forward]
        linked = self.holder.depth >= 0 and (used or not self.sight.backward.any())
        if not len(building) or self.holder.sort != Sort.TENSOR or not linked:
            return False
        return not any(self.holder.line in stack for stack in used)

    def mostly_detached(self, time_ns: int) -> bool:
        """Whether what is live then was taken out of its graph, and so has another holder."""
        trace, accesses = self.program.trace, self.accesses
        name = trace.ops.name[self.program.rows(accesses.position)]
        detached = np.isin(self.rows, accesses.block[name == trace.strings.find("aten::detach")])
        live = (self.alloc_ns <= time_ns) & (time_ns < self.free_ns)
        return bool(2 * self.size[live & detached].sum() > self.size[live].sum())

    def is_trained(self) -> bool:
        sites = self.program.site(self.uses.position)
        return bool((self.sight.within("/optim/") | self.sight.backward)[sites].any())
