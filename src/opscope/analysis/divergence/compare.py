"""Compare the values of two runs, rank by rank."""

from __future__ import annotations

from typing import NamedTuple

from opscope.analysis.diff.window import Window, window
from opscope.analysis.divergence.pairs import Pairs
from opscope.analysis.divergence.results import Divergence, ValueComparison
from opscope.analysis.divergence.run import Run
from opscope.analysis.divergence.search import first_divergence, summary
from opscope.trace.merge import select
from opscope.trace.model import NEVER, Trace


class Outcome(NamedTuple):
    divergence: Divergence | None
    values: ValueComparison  # of the rank that diverges first, or else the lowest
    caveats: list[str]


def compare_values(
    a: Trace, b: Trace, steps: tuple[int, int] | None, exact: bool
) -> Outcome | None:
    """None unless both have values. With `steps`, only those two steps are compared."""
    step_a, step_b = steps or (None, None)
    outcomes = []
    for first, second in _ranks(a, b):
        if len(first.values) and len(second.values):
            runs = _run(window(first, step_a)), _run(window(second, step_b))
            pairs = Pairs(*runs, steps[0] - steps[1] if steps else None)
            outcomes.append(_compare(pairs, exact))
    return min(outcomes, key=_earliest, default=None)


def _ranks(a: Trace, b: Trace) -> list[tuple[Trace, Trace]]:
    ranks = [{process.rank for process in trace.processes} - {None} for trace in (a, b)]
    shared = sorted(rank for rank in ranks[0] & ranks[1] if rank is not None)
    if len(shared) < 2:
        return [(a, b)]

    def of_rank(trace: Trace, rank: int) -> Trace:
        return select(trace, [n for n, each in enumerate(trace.processes) if each.rank == rank])

    return [(of_rank(a, rank), of_rank(b, rank)) for rank in shared]


def _run(side: Window) -> Run:
    """Of a long log, what comes before the first span that was folded."""
    process = side.trace.processes[side.process]
    begin_ns = max(side.begin_ns, process.detail_from_ns)
    whole_until = next((begin for begin, end in process.folded if end > begin_ns), NEVER)
    return Run(side.trace, side.process, begin_ns, min(side.end_ns, whole_until))


def _compare(pairs: Pairs, exact: bool) -> Outcome:
    divergence, looked_into_all = first_divergence(pairs, exact)
    caveats = []
    if not divergence and not (looked_into_all and pairs.thorough):
        caveats.append("The two differ in too many operators for all their values to be compared.")
    for name, run in {"A": pairs.a, "B": pairs.b}.items():
        trace = run.trace
        if devices := sorted({x.device for x in trace.layouts} - {"", "cpu", "meta"}):
            caveats.append(
                f"{name}: values on {', '.join(devices)} were not analysed, but only what came back"
                " to the CPU."
            )
        if trace.processes[run.process].folded and not divergence and len(run.step):
            caveats.append(
                f"{name}: of a run this long, values are compared up to step {run.step[-1]}: use"
                " --steps for a later one."
            )
    return Outcome(divergence, summary(pairs), caveats)


def _earliest(outcome: Outcome) -> tuple[bool, float, bool, bool]:
    """A rank that only received the difference comes after the one that made it."""
    found = outcome.divergence
    if not found:
        return True, 0, False, False
    step = found.step if found.step is not None else NEVER
    return False, step, found.from_other_ranks, found.backward
