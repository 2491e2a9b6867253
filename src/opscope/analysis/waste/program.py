"""One process as its author sees it: a series of statements, each running some operators.

A fix can only go between two statements, so advice is worked out in these terms.
"""

from __future__ import annotations

from functools import cached_property
from itertools import takewhile

import numpy as np

from opscope.common.paths import Owner, owner
from opscope.trace.model import Trace
from opscope.trace.sites import Frame
from opscope.trace.table import Column, Pool

Stack = tuple[Frame, ...]  # only the user's frames, outermost first

_SAMPLE = 100_000


class Stacks:
    """The user's part of each site's stack. There are far fewer of these than sites."""

    def __init__(self, trace: Trace) -> None:
        self.all = Pool(())
        files = {frame.file for site in trace.sites for frame in site.stack}
        own = {file for file in files if owner(file) == Owner.USER}
        stacks = (tuple(f for f in reversed(site.stack) if f.file in own) for site in trace.sites)
        self.of_site = np.array([self.all.add(stack) for stack in stacks], np.int32)

    def at(self, site: int) -> Stack:
        return self.all[self.of_site[site]]


def shared_depth(a: Stack, b: Stack) -> int:
    """The depth of the innermost call that both stacks can be in, or -1."""
    same = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))))
    if same == min(len(a), len(b)):
        return same - 1
    one_function = (a[same].file, a[same].function) == (b[same].file, b[same].function)
    return same if one_function else same - 1


class Program:
    """A position is an operator's number in order of time."""

    def __init__(self, trace: Trace, process: int, stacks: Stacks) -> None:
        self.trace, self.process, self.stacks = trace, process, stacks
        ops = trace.ops
        rows: Column | slice = slice(None)
        self._position: Column | None = None
        if len(trace.processes) > 1 or (ops.begin_ns[1:] < ops.begin_ns[:-1]).any():
            rows = np.flatnonzero(ops.process == process)
            rows = rows[np.argsort(ops.begin_ns[rows], kind="stable")].astype(np.int32)
            self._position = np.full(len(ops), -1, np.int32)
            self._position[rows] = np.arange(len(rows), dtype=np.int32)
        self._rows = rows
        self.begin_ns = ops.begin_ns[rows]
        self._edges: dict[int, Column] = {}

    def __len__(self) -> int:
        return len(self.begin_ns)

    @property
    def in_order(self) -> bool:
        """Whether the trace's own order of operators is that of time."""
        return self._position is None

    def positions(self, op_rows: Column) -> Column:
        return op_rows if self._position is None else self._position[op_rows]

    def rows(self, positions: Column) -> Column:
        return positions if isinstance(self._rows, slice) else self._rows[positions]

    def row(self, position: int) -> int:
        return int(self.rows(np.array(position)))

    def end_ns(self, positions: Column) -> Column:
        return self.trace.ops.end_ns[self.rows(positions)]

    def site(self, positions: Column) -> Column:
        return self.trace.ops.site[self.rows(positions)]

    def before(self, time_ns: Column | int) -> Column:
        """The last operator to begin by each time, or -1."""
        return np.searchsorted(self.begin_ns, time_ns, "right") - 1

    @cached_property
    def _stack(self) -> Column:
        """Where the main thread was during each operator. It waits for a device's backward."""
        ops, of_site = self.trace.ops, self.stacks.of_site
        stack = of_site.astype(np.min_scalar_type(len(self.stacks.all)))[ops.site[self._rows]]
        thread, stride = ops.thread[self._rows], len(self) // _SAMPLE + 1
        threads, counts = np.unique(thread[::stride][stack[::stride] > 0], return_counts=True)
        if not len(threads):
            return stack
        known = (stack > 0) & (thread == threads[counts.argmax()])
        if known.all():
            return stack
        return np.insert(stack[known], 0, 0)[np.cumsum(known, dtype=np.int32)]

    def stack(self, position: int) -> Stack:
        return self.stacks.all[self._stack[position]] if position >= 0 else ()

    def running_depth(self, stack: Stack, begin_ns: int, end_ns: int) -> int:
        """The depth of the innermost call in `stack` that was under way for all of that time."""
        first, last = self.before(begin_ns) + 1, self.before(end_ns) + 1
        during = self._stack[first:last]
        seen = np.flatnonzero(np.bincount(during[:: len(during) // _SAMPLE + 1]))
        return min((shared_depth(stack, self.stacks.all[n]) for n in seen), default=len(stack) - 1)

    def statements(self, positions: Column, depth: int) -> tuple[Column, Column]:
        """The first and last operator of the statement, at that depth of calls, that ran each.

        At depth -1, which stands for a trace without stacks, an operator is its own statement.
        """
        if depth < 0:
            return positions, positions
        if depth not in self._edges:
            prefixes = Pool()
            numbers = [prefixes.add(stack[: depth + 1]) for stack in self.stacks.all]
            line = np.array(numbers, self._stack.dtype)[self._stack]
            changes = np.concatenate([[True], line[1:] != line[:-1], [True]])
            self._edges[depth] = np.flatnonzero(changes).astype(np.int32)
        edges = self._edges[depth]
        after = np.searchsorted(edges, positions.astype(np.int32), "right")
        return edges[after - 1], edges[after] - 1

    def line(self, position: int, depth: int) -> Frame | None:
        stack = self.stack(position)[: depth + 1]
        return stack[-1] if stack else None

    @cached_property
    def cut_short(self) -> bool:
        """Whether the process would have gone on, and perhaps used what was live."""
        trace = self.trace
        if any(note.kind == "exception" and note.process == self.process for note in trace.notes):
            return True
        if not trace.processes or (len(trace.processes) == 1 and not trace.complete):
            return not trace.complete
        process = trace.processes[self.process]
        return process.state != "finished" or bool(process.exit_status or process.dropped)

    @cached_property
    def _step_ends(self) -> Column:
        return self.trace.steps.end_ns[self.trace.steps.process == self.process]

    @property
    def has_steps(self) -> bool:
        return bool(len(self._step_ends))

    def whole_steps(self, begin_ns: Column, end_ns: Column) -> Column:
        ends = self._step_ends
        return np.maximum(np.searchsorted(ends, end_ns) - np.searchsorted(ends, begin_ns) - 1, 0)
