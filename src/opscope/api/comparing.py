"""From two paths to their comparison."""

from __future__ import annotations

from collections.abc import Sequence

from opscope.analysis.diff.compare import Comparison, compare
from opscope.analysis.diff.window import window
from opscope.analysis.divergence.compare import compare_values
from opscope.api.jobs import Spans, load_rank
from opscope.api.loading import load_trace
from opscope.trace.model import Trace

_COMPARED_OPS = 1_500_000  # of a long run, whose values need every operator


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
    if outcome := compare_values(first, second, steps, exact):
        diff.divergence, diff.values, caveats = outcome
        diff.caveats += caveats
    return comparison


def _load_side(path: str, steps: Sequence[int], rank: int | None) -> Trace:
    """A long recording is read again if one of `steps` was folded, now that its times are known."""

    def load(detail: Spans = ()) -> Trace:
        return load_trace(path, True, detail) if rank is None else load_rank(path, rank, detail)

    trace = load()
    if not steps and "values" in trace.features and trace.folded_spans():
        begin_ns, end_ns = trace.folded_spans()[0][0], trace.span()[1]
        share = _COMPARED_OPS / max(int(trace.omitted_ops.calls.sum()), _COMPARED_OPS)
        del trace
        return load([(begin_ns, begin_ns + int((end_ns - begin_ns) * share))])
    windows = [window(trace, step) for step in steps]
    if not any(each.folded for each in windows):
        return trace
    detail = [(each.begin_ns, each.end_ns) for each in windows]
    del trace, windows
    return load(detail)
