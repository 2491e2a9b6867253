"""From two paths to their comparison."""

from __future__ import annotations

from collections.abc import Sequence

from opscope.analysis.diff.compare import Comparison, compare
from opscope.analysis.diff.window import window
from opscope.analysis.divergence.compare import compare_values
from opscope.api.jobs import Spans, load_rank
from opscope.api.loading import load_trace
from opscope.log.reader.windows import MovingWindow
from opscope.trace.model import Trace


def compare_paths(
    a: str, b: str, steps: tuple[int, int] | None, rank: int | None, exact: bool = False
) -> Comparison:
    if a == b:
        first = second = _load_side(a, steps or (), rank)
    else:
        first = _load_side(a, (steps or ())[:1], rank)
        second = _load_side(b, (steps or ())[1:], rank)
    comparison = compare(first, second, steps)
    diff = comparison.diff
    diff.rank = rank
    if outcome := compare_values(first, second, steps, exact, lambda each: MovingWindow(each).read):
        diff.divergence, diff.values, caveats = outcome
        diff.caveats += caveats
    return comparison


def _load_side(path: str, steps: Sequence[int], rank: int | None) -> Trace:
    """A long recording is read again if one of `steps` was folded, now that its times are known."""

    def load(detail: Spans = ()) -> Trace:
        return load_trace(path, True, detail) if rank is None else load_rank(path, rank, detail)

    trace = load()
    windows = [window(trace, step) for step in steps]
    if not any(each.folded for each in windows):
        return trace
    detail = [(each.begin_ns, each.end_ns) for each in windows]
    del trace, windows
    return load(detail)
