"""Decide which value of one run stands for which of the other."""

from __future__ import annotations

import re

import numpy as np

from opscope.analysis.diff.align import align
from opscope.analysis.divergence.run import Run
from opscope.trace.lookup import at_rows, backward_sites
from opscope.trace.sites import Site
from opscope.trace.table import Column, Pool

# A compiler or a port calls these by other names, but seldom leaves one out.
_LANDMARKS = (
    r"aten::(linear|matmul|einsum|addmm|mm|bmm|baddbmm)\b",
    r"aten::(conv\dd|_?convolution)\b",
    r"aten::_?scaled_dot_product\w*attention(_for_cpu)?$",
)


class Alignment:
    """By module and size; what is left by line, then by size, and at last between landmarks.

    A list has A's item and then B's.
    """

    def __init__(self, a: Run, b: Run, step_offset: int) -> None:
        self._runs, self._steps, self._numbers = [a, b], [a.step, b.step + step_offset], Pool()
        self.has_steps, self.thorough = _steps_correspond(a, b), True
        # For each value, a number for its operator and the innermost line that called it.
        self.codes = [self._keys(run, "line") for run in (a, b)]
        self._rest = [a.results, b.results]
        self._found: list[list[Column]] = []
        self._continues = a.continues and b.continues
        if (self.has_steps or step_offset) and all(map(len, self._rest)) and not self._continues:
            first = max(self._steps[n][self._rest[n][0]] for n in (0, 1))
            self._rest = [rest[self._steps[n][rest] >= first] for n, rest in enumerate(self._rest)]
        shared = np.intersect1d(self._steps[0][self._rest[0]], self._steps[1][self._rest[1]])
        self._shared_steps = shared if self.has_steps else shared[:0]

        self._pair_work_of_threads()
        self._pair([self._keys(run, "module") for run in (a, b)], self._rest)
        self._pair(self.codes, self._rest)
        sizes = [self._keys(run, "size") for run in (a, b)]
        self._pair(sizes, self._rest)
        keys = [self._keys(run, "landmark") for run in (a, b)]
        self._pair(keys, [rest[keys[n][rest] >= 0] for n, rest in enumerate(self._rest)])
        if len(self._found[-1][0]):
            self._pair(sizes, self._rest, between=self._found[-1])
        self._pair_the_last()
        in_a, in_b = (np.concatenate(rows) for rows in zip(*self._found, strict=True))
        order = np.argsort(in_b)
        self.in_a, self.in_b = in_a[order], in_b[order]

    def _keys(self, run: Run, by: str) -> Column:
        """One for each value. By landmark, other values get -1."""

        def describe(site: Site) -> object:
            if by == "line":
                file, line, _ = site.call_path[0] if site.call_path else ("", 0, "")
                return file.replace("\\", "/").rpartition("/")[2], line, site.node
            return (site.module, site.node) if by == "module" else bool(site.node)

        trace, op = run.trace, run.values.op
        number = _landmark if by == "landmark" else self._numbers.add
        sites = np.array([self._numbers.add(describe(site)) for site in trace.sites], np.int64)
        names = np.array([number(name) for name in trace.strings], np.int64)[trace.ops.name[op]]
        keys = sites[trace.ops.site[op]] << 24 | names
        if by != "line":
            keys = keys * 1_000_003 + run.elements.astype(np.int64)
        return np.where(names < 0, -1, keys)

    def _pair(
        self, keys: list[Column], rows: list[Column], between: list[Column] | None = None
    ) -> None:
        """Pair those of `rows` that have equal keys in the same order."""
        sequences, cuts = [], []
        for n, (run, own) in enumerate(zip(self._runs, rows, strict=True)):
            ends = np.searchsorted(self._steps[n][own], self._shared_steps, "right")
            sequences.append(keys[n][own[: ends[-1] if len(ends) else None]])  # one may go on
            carried = np.searchsorted(run.time_ns[own], [run.begin_ns] * self._continues)
            landmarks = np.searchsorted(own, between[n] if between else [])
            cuts.append(np.sort(np.concatenate([ends, carried, landmarks])))
        in_a, in_b, looked_into_all = align(sequences[0], sequences[1], cuts[0], cuts[1])
        self.thorough &= looked_into_all
        self._add([rows[0][in_a], rows[1][in_b]])

    def _pair_work_of_threads(self) -> None:
        """By what it reads, since threads that load weights or data finish in any order."""
        rows, keys = [], []
        for run, rest, codes in zip(self._runs, self._rest, self.codes, strict=True):
            rows.append(own := rest[_on_other_threads(run, rest)])
            keys.append(_numbered(codes[own] * 1_000_003 + _first_input(run, own)))
        _, in_a, in_b = np.intersect1d(keys[0], keys[1], return_indices=True)
        self._add([rows[0][in_a], rows[1][in_b]])

    def _add(self, found: list[Column]) -> None:
        self._found.append(found)
        self._rest = [rest[~np.isin(rest, found[n])] for n, rest in enumerate(self._rest)]

    def _pair_the_last(self) -> None:
        """Whatever operators lead to it, each run's last value is taken for its result."""
        (a, b), lasts = self._runs, [rest[-1:] for rest in self._rest]
        for run, last in zip(self._runs, lasts, strict=True):
            if not (run.is_last and len(last) and last == run.results[-1]):
                return
        same_step = self._steps[0][lasts[0]] == self._steps[1][lasts[1]] or not self.has_steps
        if same_step and a.elements[lasts[0]] == b.elements[lasts[1]]:
            self._found.append(lasts)


def _on_other_threads(run: Run, rows: Column) -> Column:
    """A mask: not in backward, nor on the main thread or, if that only waits, the last to work."""
    trace, ops = run.trace, run.values.op[rows]
    is_forward, threads = ~backward_sites(trace)[trace.ops.site[ops]], trace.ops.thread[ops]
    pid = trace.processes[run.process].pid
    main = pid if pid and pid in threads else threads[is_forward][-1:]
    return is_forward & ~np.isin(threads, main)


def _first_input(run: Run, rows: Column) -> Column:
    """The hash of the first value that each one's operator reads, or else its own."""
    ops = run.values.op[rows]
    reads = np.searchsorted(run.reads.op, ops)
    reads = np.where(np.append(run.reads.op, -1)[reads] == ops, reads, -1)
    values = at_rows(run.read_value, reads, -1)
    return run.values.hash[np.where(values >= 0, values, rows)]


def _numbered(keys: Column) -> Column:
    """Makes equal keys distinct, by how many came before each."""
    order = np.argsort(keys, kind="stable")
    nth = np.empty(len(keys), np.int64)
    nth[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return keys * 1_000_003 + nth


def _landmark(name: str) -> int:
    return next((n for n, pattern in enumerate(_LANDMARKS) if re.match(pattern, name)), -1)


def _steps_correspond(a: Run, b: Run) -> bool:
    """Steps that were inferred may be of different loops, unless there are as many of each."""
    sources = {run.trace.processes[run.process].step_source for run in (a, b)}
    counts = {int((run.trace.steps.process == run.process).sum()) for run in (a, b)}
    return "" not in sources and ("loop" not in sources or len(counts) == 1)
