"""The life of each block that a line holds, in statements: made, first used, last used, freed."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from opscope.analysis.unobserved import escaped_blocks, saves
from opscope.analysis.waste.holders import Contents, Holder
from opscope.analysis.waste.program import Program, Uses
from opscope.analysis.waste.sites import Sites
from opscope.analysis.waste.variables import Usage
from opscope.log.codes import Origin, Role
from opscope.log.notes.uses import OftenSaved
from opscope.trace.model import NEVER, Trace
from opscope.trace.notes import notes_of
from opscope.trace.table import Column

_SETUP_STATEMENTS = 3
_MINOR = 16  # a block this many times smaller than others is ignored beside them


def used_unobserved(trace: Trace, sites: Sites) -> Column:
    """A mask of the blocks that may be used at any time, with no record of it."""
    blocks = trace.blocks
    mask = sites.within("/torch/ao/")  # quantised layers keep theirs packed
    mask[[note.site for note in notes_of(trace, OftenSaved)]] = True
    # A loader's forked worker may be asked for any sample, so all from the same sites count.
    inherited = np.flatnonzero(blocks.origin == Origin.INHERITED)
    if len(trace.processes) > 1 and len(inherited):
        inherited = inherited[np.isin(inherited, trace.accesses.block)]
        same = np.flatnonzero(np.isin(blocks.address, blocks.address[inherited]))
        same = same[blocks.origin[same] != Origin.INHERITED]
        for child in np.unique(blocks.process[inherited]).tolist():
            fork_ns = trace.processes[child].begin_ns
            rows = same[(blocks.alloc_ns[same] <= fork_ns) & (fork_ns < blocks.free_ns[same])]
            used = blocks.address[inherited[blocks.process[inherited] == child]]
            mask[blocks.site[rows[np.isin(blocks.address[rows], used)]]] = True
    return mask[blocks.site] | escaped_blocks(trace)


def _seem_exported(program: Program, blocks: Column, accesses: Uses) -> Column:
    """A mask of these sorted rows: those whose operators show that other code had their use."""
    trace = program.trace
    which = np.searchsorted(blocks, accesses.block)
    exported, lifted, left_empty, known = np.zeros((4, len(blocks)), bool)

    # Where escapes are not noted, `numpy()` still leaves the views that it takes on the way.
    views = np.flatnonzero(accesses.role == Role.VIEW)
    name = program.name(accesses.position[views])
    if trace.processes[program.process].engine == "python":
        detached = views[name == trace.strings.find("aten::detach")]
        exported[which[detached[trace.blocks.module[accesses.block[detached]] == 0]]] = True
    else:
        exported[which[views[name == trace.strings.find("aten::resolve_neg")]]] = True

    # Memory that no operator filled is a library's workspace, or belongs to a kernel of its own.
    first_role = np.full(len(blocks), Role.EMPTY, np.uint8)
    data = np.flatnonzero(accesses.role < Role.VIEW)[::-1]
    first_role[which[data]] = accesses.role[data]
    unfilled = (first_role != Role.WRITE) & (first_role != Role.OUTPUT)
    left_empty[which[accesses.role == Role.EMPTY]] = known[which] = True
    lifted[which[views[name == trace.strings.find("aten::lift_fresh")]]] = True  # `torch.tensor`
    filled_unseen = (program.sites.loading | program.sites.compiled)[trace.blocks.site[blocks]]
    return exported | (unfilled & (left_empty | ~known) & ~lifted & ~filled_unseen)


class Lifetimes:
    """Arrays have one item a block, unless they are named `use_*`: those have one a use."""

    def __init__(self, program: Program, holder: Holder, rows: Column, accesses: Uses) -> None:
        self.program, self.holder = program, holder
        blocks = program.trace.blocks
        if holder.contents == Contents.TENSOR:
            rows = rows[~_seem_exported(program, rows, accesses)]
            accesses = accesses.take(np.isin(accesses.block, rows))
        self.rows, self.accesses = rows, accesses
        self.size, self.site = blocks.size[rows], blocks.site[rows]
        self.alloc_ns, self.free_ns = blocks.alloc_ns[rows], blocks.free_ns[rows]
        self.free_site = blocks.free_site[rows]

        self.uses = accesses.take(program.touches_data(accesses.role, accesses.position))
        self.use_of = np.searchsorted(rows, self.uses.block)
        self.use_first, self.use_last = program.statements(self.uses.position, holder.depth)
        self.maker = self._makers()
        self.made_first, self.made_last = program.statements(self.maker, holder.depth)

    def _makers(self) -> Column:
        """The operator that made each block. `torch.load` makes them between operators."""
        program, holder = self.program, self.holder
        op = program.trace.blocks.op[self.rows]
        position = program.positions(np.maximum(op, 0)).astype(np.int64)
        between = np.flatnonzero(op < 0)
        before = np.maximum(program.before(self.alloc_ns[between]), 0)
        after = np.minimum(before + 1, len(program) - 1)
        on_line = program.sites.where(lambda stack: holder.line in stack[: holder.depth + 1])
        position[between] = np.where(on_line[program.site(after)], after, before)
        return position

    def live_at(self, time_ns: int) -> Column:
        return (self.alloc_ns <= time_ns) & (time_ns < self.free_ns)

    def ended_like(self, one: int) -> int:
        """For a tensor of the last step, the one before it, which shows how they are freed."""
        outlived_line = self.program.before(self.free_ns) > self.made_last
        earlier = np.flatnonzero(self.rebound & outlived_line & (self.size == self.size[one]))
        in_last_step = self.free_ns[one] == NEVER and self.holder.contents == Contents.TENSOR
        return int(earlier[-1]) if in_last_step and len(earlier) else one

    def major(self, chosen: Column) -> Column:
        return chosen[self.size[chosen] * _MINOR >= self.size[chosen].max()]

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
    def first_use(self) -> Column:
        """The first operator, once each block is ready, to use or view any of the blocks."""
        position = self.accesses.position
        later = position[position > self.ready[np.searchsorted(self.rows, self.accesses.block)]]
        return np.append(later.astype(np.int64), NEVER)[np.searchsorted(later, self.ready, "right")]

    @cached_property
    def own_last_use(self) -> Column:
        last = self.maker.copy()
        np.maximum.at(last, self.use_of, self.uses.position.astype(np.int64))
        return last

    @cached_property
    def last_use(self) -> Column:
        """The tensors of one model, or of one dict, can only be dropped together."""
        last, contents = self.own_last_use, self.holder.contents
        if contents == Contents.GRADIENT or not len(last):
            return last
        whole = self.made_first.astype(np.int64) * len(self.program.trace.sites)
        _, unit = np.unique(whole + self.site * (contents == Contents.TENSOR), return_inverse=True)
        major = (self.size * _MINOR >= self.size.mean()) | (contents == Contents.MODEL)
        latest = np.full(len(last), -1)
        np.maximum.at(latest, unit[major], last[major])
        if self._is_revisited():
            latest[:] = latest.max()
        return np.maximum(last, latest[unit])

    @cached_property
    def _successions(self) -> tuple[Column, Column]:
        """Pairs of a block and the next that the same operator of the same site made."""
        name = self.program.name(self.maker).astype(np.int64)
        way = name * (self.program.trace.blocks.op[self.rows] >= 0) << 32 | self.site
        order = np.lexsort((self.maker, way))
        same = way[order[1:]] == way[order[:-1]]
        return order[:-1][same], order[1:][same]

    def _is_revisited(self) -> bool:
        """Whether the program goes back to older blocks, as in a replay buffer or a data set.

        That one of those was never picked again is known only with hindsight.
        """
        older, newer = self._successions
        last = self.own_last_use[older]
        revisited = self.made_first[older] != self.made_first[newer]
        revisited &= (last > self.made_last[newer]) & ~self.program.in_backward(last)
        return bool((revisited & (self.size[older] * _MINOR >= self.size.mean())).any())

    @cached_property
    def rebound(self) -> Column:
        """Whether each block was freed by the line that made it, as it ran again."""
        on_line = self.program.sites.where(lambda stack: stack[-1:] == (self.holder.line,))
        return on_line[self.free_site]

    def superseded(self) -> tuple[Column, Column]:
        """Blocks done with in one turn of a loop, and the last operator of that turn.

        Where a single line of a loop runs operators, its turns look like one long statement.
        """
        program, sites = self.program, self.program.sites
        older, newer = self._successions
        in_one = self.made_first[older] == self.made_first[newer]
        older, newer = older[in_one], newer[in_one]
        opens = np.append(True, older[1:] != newer[:-1])[: len(older)]
        lead = (self.maker[older] - self.made_first[older])[opens][np.cumsum(opens) - 1]
        last, turn_end = self.own_last_use[older], self.maker[newer] - lead - 1
        done = (self.maker[older] < last) & (last < self.maker[newer])
        # A loop inside a call is not the caller's to change.
        direct = sites.where(lambda stack: stack[-1:] == (self.holder.line,))
        for site in np.flatnonzero(direct).tolist():
            direct[site] = not sites.in_library(site)
        in_turn = program.before(self.free_ns[older]) < program.before(self.free_ns[newer])
        in_turn |= self.free_ns[newer] == NEVER
        done &= direct[self.site[older]] | (self.rebound[older] & in_turn)
        # One that the next turn reads, as in `x = layer(x)`, keeps its name until that turn ends.
        next_turn_end = turn_end + self.maker[newer] - self.maker[older]
        return older[done], np.where(last > turn_end, next_turn_end, turn_end)[done]

    @cached_property
    def saves(self) -> list[tuple[int, int, int]]:
        """The block, time and site of each use by `torch.save` or pickle."""
        return saves(self.program.trace, self.program.process, self.rows)

    def usage(self, chosen: Column) -> Usage:
        """That of the larger of the chosen blocks, and of the same ones in other steps."""
        program, trace = self.program, self.program.trace
        major = self.major(chosen)
        used_at = program.sites.stack_of[program.site(self.own_last_use)]
        alike = np.isin(self.site, self.site[major]) & np.isin(used_at, used_at[major])
        rows = self.rows[self.major(np.flatnonzero(alike))]
        accesses = self.accesses.take(np.isin(self.accesses.block, rows))
        site, reads = program.site(accesses.position), accesses.role < Role.VIEW
        # A graph keeps its inputs until backward has run.
        run_backward = {each.forward for each in trace.sites}
        building = reads & trace.ops.builds_graph[program.rows(accesses.position)]
        sites, first = np.unique(site[building], return_index=True)
        lasting = [
            each
            for each, position in zip(sites, accesses.position[building][first], strict=True)
            if trace.sites[each].stack not in run_backward and self._leaves_a_block(position)
        ]
        lines = program.sites.lines
        unseen = lines([site for _, _, site in self.saves]) | program.compiled_lines
        return Usage(lines(site) | unseen, (lines(site[reads]) - lines(lasting)) | unseen)

    def _leaves_a_block(self, position: int) -> bool:
        """Whether anything that the statement makes from that operator on outlives it."""
        program, blocks = self.program, self.program.trace.blocks
        last = int(program.statements(position, self.holder.depth)[1])
        next_ns = program.begin_ns[last + 1] if last + 1 < len(program) else NEVER - 1
        made = (program.begin_ns[position] <= blocks.alloc_ns) & (blocks.alloc_ns < next_ns)
        return bool((made & (blocks.free_ns > next_ns)).any())

    def in_unused_graph(self, time_ns: int) -> bool:
        """Whether what is live then lies in an autograd graph that no backward pass ever runs."""
        program, trace, holder = self.program, self.program.trace, self.holder
        op = trace.blocks.op[self.rows]
        forward = [site.forward for site in trace.sites if site.forward]
        if holder.contents != Contents.TENSOR or holder.depth < 0:
            return False
        if not trace.ops.builds_graph[op[op >= 0]].any():
            return False
        if program.sites.backward.any() and not forward:  # backward is not linked to its lines
            return False
        detaching = program.name(self.accesses.position) == trace.strings.find("aten::detach")
        detached, live = np.isin(self.rows, self.accesses.block[detaching]), self.live_at(time_ns)
        if 2 * self.size[live & detached].sum() > self.size[live].sum():
            return False
        return not any(holder.line in stack for stack in forward)

    def is_trained_model(self) -> bool:
        if self.holder.contents != Contents.MODEL:
            return False
        training = self.program.sites.within("/optim/") | self.program.sites.backward
        return bool(training[self.program.site(self.uses.position)].any())
