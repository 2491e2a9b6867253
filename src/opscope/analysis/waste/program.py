"""One process as its author sees it: statements that run operators, which use blocks.

A fix can only go between two statements, so advice is worked out in these terms. A *position* is
an operator's number in order of time, and a *depth* counts the user's calls from the outermost.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opscope.analysis.unobserved import opaque_ops
from opscope.analysis.waste.sites import Lines, Sites, Stack, lines_in, shared_depth
from opscope.log.codes import Role
from opscope.log.notes.program import Detached, Uncaught
from opscope.trace.lookup import SLICE, accesses_of, block_mask
from opscope.trace.model import NEVER, Trace
from opscope.trace.notes import notes_of
from opscope.trace.sites import Frame
from opscope.trace.table import Column, Pool

_SAMPLE = 100_000


@dataclass(eq=False)
class Uses:
    """Accesses, in order of time."""

    block: Column
    position: Column
    role: Column
    layout: Column

    def take(self, rows: Column) -> Uses:
        return Uses(self.block[rows], self.position[rows], self.role[rows], self.layout[rows])


class Program:
    def __init__(self, trace: Trace, process: int, sites: Sites) -> None:
        self.trace, self.process, self.sites = trace, process, sites
        ops = trace.ops
        rows: Column | slice = slice(None)
        self._position: Column | None = None  # needed unless the rows are in order of time
        if len(trace.processes) > 1 or (ops.begin_ns[1:] < ops.begin_ns[:-1]).any():
            rows = np.flatnonzero(ops.process == process)
            rows = rows[np.argsort(ops.begin_ns[rows], kind="stable")].astype(np.int32)
            self._position = np.full(len(ops), -1, np.int32)
            self._position[rows] = np.arange(len(rows), dtype=np.int32)
        self._rows = rows
        self.begin_ns = ops.begin_ns[rows]
        self.step_ends = trace.steps.of(process).end_ns
        self._edges: dict[int, Column] = {}

    def __len__(self) -> int:
        return len(self.begin_ns)

    def positions(self, op_rows: Column) -> Column:
        return op_rows if self._position is None else self._position[op_rows]

    def rows(self, positions: Column | int) -> Column:
        return np.asarray(positions) if isinstance(self._rows, slice) else self._rows[positions]

    def end_ns(self, positions: Column | int) -> Column:
        return self.trace.ops.end_ns[self.rows(positions)]

    def site(self, positions: Column | int) -> Column:
        return self.trace.ops.site[self.rows(positions)]

    def name(self, positions: Column | int) -> Column:
        return self.trace.ops.name[self.rows(positions)]

    def in_backward(self, positions: Column) -> Column:
        return self.sites.backward[self.site(positions)]

    def before(self, time_ns: Column | int) -> Column:
        """The last operator to begin by each time, or -1."""
        return np.searchsorted(self.begin_ns, time_ns, "right") - 1

    def whole_steps(self, begin_ns: Column, end_ns: Column) -> Column:
        ends = self.step_ends
        return np.maximum(np.searchsorted(ends, end_ns) - np.searchsorted(ends, begin_ns) - 1, 0)

    @cached_property
    def cut_short(self) -> bool:
        """Whether the process would have gone on, and perhaps used what was live."""
        trace = self.trace
        if any(notes_of(trace, end, self.process) for end in (Uncaught, Detached)):
            return True
        if len(trace.processes) == 1 and not trace.complete:
            return True
        process = trace.processes[self.process]
        return process.state != "finished" or bool(process.exit_status or process.dropped)

    # Statements

    @cached_property
    def _stack(self) -> Column:
        """Where the main thread was during each operator. It waits for a device's backward."""
        ops, sites = self.trace.ops, self.sites
        stack = sites.stack_of.astype(np.min_scalar_type(len(sites.stacks)))[ops.site[self._rows]]
        thread, stride = ops.thread[self._rows], len(self) // _SAMPLE + 1
        threads, counts = np.unique(thread[::stride][stack[::stride] > 0], return_counts=True)
        if not len(threads):
            return stack
        known = (stack > 0) & (thread == threads[counts.argmax()])
        if known.all():
            return stack
        return np.insert(stack[known], 0, 0)[np.cumsum(known, dtype=np.int32)]

    def stack(self, position: int) -> Stack:
        return self.sites.stacks[self._stack[position]] if position >= 0 else ()

    def line(self, position: int, depth: int) -> Frame | None:
        stack = self.stack(position)[: depth + 1]
        return stack[-1] if stack else None

    def running_depth(self, stack: Stack, begin_ns: int, end_ns: int) -> int:
        """The depth of the innermost call in `stack` that was under way for all of that time."""
        during = self._stack[self.before(begin_ns) + 1 : self.before(end_ns) + 1]
        seen = np.flatnonzero(np.bincount(during[:: len(during) // _SAMPLE + 1]))
        depths = (shared_depth(stack, self.sites.stacks[number]) for number in seen)
        return min(depths, default=len(stack) - 1)

    def _starts(self, depth: int) -> Column:
        """The first operator of each statement at that depth, and then the number of operators."""
        if depth not in self._edges:
            prefixes = Pool()
            numbers = [prefixes.add(stack[: depth + 1]) for stack in self.sites.stacks]
            line = np.array(numbers, self._stack.dtype)[self._stack]
            changes = np.concatenate([[True], line[1:] != line[:-1], [True]])
            self._edges[depth] = np.flatnonzero(changes).astype(np.int32)
        return self._edges[depth]

    def statements(self, positions: Column | int, depth: int) -> tuple[Column, Column]:
        """The first and last operator of the statement, at that depth, that ran each.

        At depth -1, which stands for a trace without stacks, an operator is its own statement.
        """
        positions = np.asarray(positions)
        if depth < 0:
            return positions, positions
        starts = self._starts(depth)
        after = np.searchsorted(starts, positions.astype(np.int32), "right")
        return starts[after - 1], starts[after] - 1

    def next_statement(self, after: Column, depth: int, test: Callable[[Stack], bool]) -> Column:
        """The start of the first later statement that passes the test, or else `len(self)`."""
        starts = self._starts(depth)[:-1]
        passes = np.array([test(stack[: depth + 1]) for stack in self.sites.stacks])
        starts = np.append(starts[passes[self._stack[starts]]], len(self))
        return starts[np.searchsorted(starts, after, "right")]

    # Uses

    def accesses(self, blocks: Column) -> Uses:
        found = accesses_of(self.trace, blocks)
        uses = Uses(found.block, self.positions(found.op), found.role, found.layout)
        if (uses.position[1:] < uses.position[:-1]).any():
            return uses.take(np.argsort(uses.position, kind="stable"))
        return uses

    def touches_data(self, role: Column, position: Column) -> Column:
        """A view is not a use, but one in backward shows that autograd had saved the tensor."""
        touches = role < Role.VIEW
        views = np.flatnonzero(~touches)
        touches[views] = self.in_backward(position[views])
        return touches

    def nearest_uses(self, blocks: Column, position: int) -> tuple[Column, Column]:
        """For each of these sorted rows: its last use by then or -1, and its next or NEVER."""
        trace, accesses = self.trace, self.trace.accesses
        previous, following = np.full(len(blocks), -1), np.full(len(blocks), NEVER)
        here = int(np.searchsorted(accesses.op, np.int32(self.rows(position)), "right"))
        # Scan outwards, and give up each block once it is settled: parameters have most accesses.
        later = range(here, len(accesses), SLICE)
        earlier = range(here - SLICE, -SLICE, -SLICE)
        for starts in (later, earlier):
            wanted = block_mask(trace, blocks)
            for start in starts:
                first = max(start, 0)
                found = np.flatnonzero(wanted[accesses.block[first : first + SLICE]])
                part = accesses.take(found + first)
                at = self.positions(part.op).astype(np.int64)
                used, which = self.touches_data(part.role, at), np.searchsorted(blocks, part.block)
                np.maximum.at(previous, which, np.where(used & (at <= position), at, -1))
                np.minimum.at(following, which, np.where(used & (at > position), at, NEVER))
                if self._position is not None:
                    continue
                if starts is later:
                    op = accesses.op[min(start + SLICE, len(accesses) - 1)]
                    freed = trace.blocks.free_ns[blocks] < trace.ops.begin_ns[op]
                    settled = (following != NEVER) | freed
                else:
                    settled = previous >= 0
                wanted[blocks[settled]] = False
                if settled.all():
                    break
        return previous, following

    # Uses that leave no record: by compiled kernels, and by operators on sparse or wrapper tensors

    @cached_property
    def opaque_ops(self) -> Column:
        rows = opaque_ops(self.trace)
        return rows[self.trace.ops.process[rows] == self.process]

    @cached_property
    def opaque_lines(self) -> Lines:
        site = self.trace.ops.site[self.opaque_ops]
        return self.sites.lines(site[~self.sites.backward[site]])

    @cached_property
    def compiled_lines(self) -> Lines:
        return self.sites.lines(np.flatnonzero(self.sites.compiled & ~self.sites.backward))

    @cached_property
    def lines_with_compiled_backward(self) -> Lines:
        """What they save is used, unseen, until that pass has run."""
        sites = np.flatnonzero(self.sites.compiled & self.sites.backward)
        return lines_in(self.trace.sites[site].forward for site in sites) | self.compiled_lines

    def _times(self, sites: Column) -> Column:
        """Those of the operators and the allocations at a mask of sites, in order."""
        if not sites.any():
            return np.zeros(0, np.int64)
        ops, blocks = self.trace.ops, self.trace.blocks
        operators = ops.begin_ns[sites[ops.site] & (ops.process == self.process)]
        allocations = blocks.alloc_ns[sites[blocks.site] & (blocks.process == self.process)]
        return np.sort(np.concatenate([operators, allocations]))

    def compiled_backward_end(self, time_ns: Column) -> Column:
        """The last sign of a compiled backward pass before each time, or 0."""
        times = np.append(0, self._times(self.sites.compiled & self.sites.backward))
        latest = times[np.searchsorted(times, time_ns) - 1]
        # Its last kernel runs later still, and the next operator marks that.
        following = np.minimum(self.before(latest) + 1, len(self) - 1)
        return np.where(latest > 0, np.maximum(latest, self.begin_ns[following]), 0)

    @cached_property
    def _unobserved_ns(self) -> Column:
        opaque = self.trace.ops.begin_ns[self.opaque_ops]
        return np.sort(np.concatenate([opaque, self._times(self.sites.compiled)]))

    def if_observed(self, begin_ns: Column, end_ns: Column) -> Column:
        """The ends of these spans, with those made empty during which a use could be missed."""
        times = self._unobserved_ns
        observed = np.searchsorted(times, begin_ns) == np.searchsorted(times, end_ns)
        return np.where(observed, end_ns, begin_ns)
