"""Compare the values of two runs, rank by rank, and long ones window by window."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opscope.analysis.categories import categorise
from opscope.analysis.diff.window import Window, window
from opscope.analysis.divergence.pairs import Pairs
from opscope.analysis.divergence.results import Divergence, ValueComparison
from opscope.analysis.divergence.resuming import loaded_hashes, step_that_reads
from opscope.analysis.divergence.run import Run, steps_at
from opscope.analysis.divergence.search import first_divergence, unrelated
from opscope.analysis.divergence.summary import Tally
from opscope.log.codes import Role
from opscope.log.notes.process import ValuesLeftOut
from opscope.trace.merge import select
from opscope.trace.model import NEVER, Process, Trace
from opscope.trace.notes import notes_of

# Starts to read a process's log. What it gives is called with later and later times, and gives the
# events from each on, and whether they reach the end.
OpenLog = Callable[[Process], Callable[[int], tuple[Trace, bool]]]

_JUDGED_SHARE = 0.9  # of a window. The rest shows what becomes of the values before it.


class Outcome(NamedTuple):
    divergence: Divergence | None
    values: ValueComparison  # of the rank that diverges first, or else the lowest
    caveats: list[str]


def compare_values(
    a: Trace, b: Trace, steps: tuple[int, int] | None, exact: bool, open_log: OpenLog
) -> Outcome | None:
    """None unless both have values. With `steps`, only those two steps are compared."""
    step_a, step_b = steps or (None, None)
    outcomes = []
    for first, second in _ranks(a, b):
        if len(first.values) and len(second.values):
            sides = _Side(window(first, step_a), open_log), _Side(window(second, step_b), open_log)
            offset = (
                steps[0] - steps[1] if steps else _resumed_at(*sides) - _resumed_at(*sides[::-1])
            )
            outcomes.append(_compare(*sides, offset, exact))
    if not outcomes:
        return None
    outcome = min(outcomes, key=_earliest)
    caveats = (
        [caveat for each in outcomes for caveat in each.caveats] if not outcome.divergence else []
    )
    for name, trace in {"A": a, "B": b}.items():
        for note in (note.data for note in notes_of(trace, ValuesLeftOut)):
            caveats.append(
                f"{name}: some values on {note.device} were not recorded: {note.reason}."
            )
    return outcome._replace(caveats=list(dict.fromkeys(caveats)))


def _ranks(a: Trace, b: Trace) -> list[tuple[Trace, Trace]]:
    ranks = [{process.rank for process in trace.processes} - {None} for trace in (a, b)]
    shared = sorted(rank for rank in ranks[0] & ranks[1] if rank is not None)
    if len(shared) < 2:
        return [(a, b)]

    def of_rank(trace: Trace, rank: int) -> Trace:
        return select(trace, [n for n, each in enumerate(trace.processes) if each.rank == rank])

    return [(of_rank(a, rank), of_rank(b, rank)) for rank in shared]


class _Side:
    """What is held of one run, from `begin_ns` on: all of it, unless it is long."""

    def __init__(self, whole: Window, open_log: OpenLog) -> None:
        self._whole, self._open_log = whole, open_log
        self.trace, self.process, self.is_last = whole.trace, whole.process, True
        process = self.trace.processes[self.process]
        self._read = open_log(process) if process.folded and whole.step is None else None
        self.move_to(max(whole.begin_ns, process.detail_from_ns))

    def from_the_start(self) -> _Side:
        return _Side(self._whole, self._open_log) if self._read else self

    def move_to(self, begin_ns: int, is_paired: bool = False) -> None:
        """`is_paired` says that the other run is moved to the same point."""
        self.begin_ns, self._is_paired = begin_ns, is_paired
        vars(self).pop("run", None)
        if self._read:
            steps = self._whole.trace.steps
            steps = steps.take(steps.process == self._whole.process)
            (self.trace, self.is_last), self.process = self._read(begin_ns), 0
            self.trace.steps = replace(steps, process=np.zeros(len(steps), np.int32))
        values, ops = self.trace.values, self.trace.ops
        rows = np.flatnonzero((values.process == self.process) & (values.op >= 0))
        times = ops.begin_ns[values.op[rows]]
        held = (values.role[rows] != Role.READ) & (begin_ns <= times) & (times < self._whole.end_ns)
        order = np.argsort(times[held], kind="stable")
        # Of the results, which is all that it takes to see that two windows are equal.
        self.hashes, self.times = values.hash[rows[held][order]], times[held][order]
        self.steps = steps_at(self.trace, self.process, self.times)

    @property
    def judged_ns(self) -> int:
        """Up to when enough is held of what follows."""
        if self.is_last or not len(self.times):
            return NEVER
        return int(self.times[int(len(self.times) * _JUDGED_SHARE)])

    def move_on(self) -> None:
        self.move_to(int(self.trace.ops.begin_ns.max(initial=self.begin_ns)) + 1)

    @cached_property
    def run(self) -> Run:
        if self._read:
            categorise(self.trace)
        times = self.begin_ns, self._whole.end_ns
        return Run(self.trace, self.process, *times, self._is_paired, self.is_last)


def _resumed_at(whole: _Side, resumed: _Side) -> int:
    """How many steps `whole` had taken when it had the weights that `resumed` starts by loading."""
    if not len(resumed.times):
        return 0
    wanted, step = loaded_hashes(resumed.run), 0
    for side in _windows(whole) if len(wanted) else ():
        found = np.isin(wanted, side.trace.values.hash)
        if found.any():
            step = max(step, step_that_reads(side.run, wanted))
        if not len(wanted := wanted[~found]):
            break
    return max(step - int(resumed.steps[0]), 0)


def _windows(side: _Side) -> Iterator[_Side]:
    yield side
    if not side.is_last:
        side = side.from_the_start()
    while not side.is_last:
        side.move_on()
        yield side


def _compare(a: _Side, b: _Side, offset: int, exact: bool) -> Outcome:
    tally, noise = Tally(offset), 0.0
    divergence, thorough, is_whole = None, True, a.is_last and b.is_last
    while True:
        if not is_whole and (count := _count_equal(a, b, offset)):
            tally.add_equal(b.steps[:count])
            if count in (len(a.times), len(b.times)):
                break
            a.move_to(int(a.times[count]), True)
            b.move_to(int(b.times[count]), True)
            continue
        pairs = Pairs(a.run, b.run, offset, noise)
        judged = _judged(pairs, a, b)
        divergence, looked_into_all = first_divergence(pairs, judged, exact)
        thorough &= looked_into_all and pairs.thorough
        tally.add(pairs, judged)
        if is_whole and not len(pairs):
            divergence = unrelated(pairs)
        if divergence:
            break
        if judged.stop < len(pairs):
            noise = float(pairs.noise.levels[judged.stop])
            time_a, time_b = (
                a.run.time_ns[pairs.in_a[judged.stop]],
                b.run.time_ns[pairs.in_b[judged.stop]],
            )
            del pairs  # so that two windows are not held at once
            a.move_to(int(time_a), True)
            b.move_to(int(time_b), True)
        elif behind := _behind(a, b, offset if pairs.has_steps or offset else None):
            thorough &= len(behind) == 1
            for side in behind:
                side.move_on()
        else:
            break
    caveat = "The two differ in too many operators for all their values to be compared."
    return Outcome(divergence, tally.comparison(), [] if thorough else [caveat])


def _count_equal(a: _Side, b: _Side, offset: int) -> int:
    """How many results can be passed over, if the windows are equal as far as both go."""
    count = min(len(a.hashes), len(b.hashes))
    if not count or a.steps[0] != b.steps[0] + offset:
        return 0
    if not np.array_equal(a.hashes[:count], b.hashes[:count]):
        return 0
    if any(side.is_last and len(side.hashes) == count for side in (a, b)):
        return count
    return int(b.times.searchsorted(b.times[count - 1]))  # an operator's results stay together


def _judged(pairs: Pairs, a: _Side, b: _Side) -> slice:
    """The pairs that this window decides. The next one begins with the first that is left."""
    time_a, time_b = a.run.time_ns[pairs.in_a], b.run.time_ns[pairs.in_b]
    first = int(time_b.searchsorted(b.begin_ns))
    is_early = (time_a < a.judged_ns) & (time_b < b.judged_ns)
    is_over = (a.is_last or b.is_last) and is_early.all()
    later = is_early & (time_a > a.begin_ns) & (time_b > b.begin_ns)
    if is_over or not later.any():
        return slice(first, len(pairs))
    sure = later & pairs.same_code
    last = np.flatnonzero(sure if sure.any() else later)[-1]
    return slice(first, int(time_b.searchsorted(time_b[last])))


def _behind(a: _Side, b: _Side, offset: int | None) -> list[_Side]:
    """Those that must move on before more can be paired. Without steps, there is no telling."""
    behind = [a, b]
    if empty := [side for side in behind if not len(side.times)]:
        behind = empty[:1]
    elif offset is not None:
        behind = [a] if (a.steps[-1], a.is_last) < (b.steps[-1] + offset, b.is_last) else [b]
    return [] if any(side.is_last for side in behind) else behind


def _earliest(outcome: Outcome) -> tuple[bool, float, bool, bool]:
    """A rank that only received the difference comes after the one that made it."""
    found = outcome.divergence
    if not found:
        return True, 0, False, False
    step = found.step if found.step is not None else NEVER
    return False, step, found.from_other_ranks, found.backward
