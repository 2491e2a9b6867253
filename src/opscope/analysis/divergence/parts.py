"""Compare a whole batch with the micro-batches that the other run divides it into.

No part has a twin in the whole. But the parts' squared norms add up to the whole's, and so do their
gradients of a weight. The first value for which that fails is where the two differ.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from opscope.analysis.divergence.causes import End, describe
from opscope.analysis.divergence.flow import Flow
from opscope.analysis.divergence.pairs import Pairs
from opscope.analysis.divergence.results import Divergence
from opscope.analysis.divergence.run import RANDOM_STATE, Run, rounding
from opscope.trace.table import Column

_MARGIN = 10  # times the rounding of one operator, as a whole pass has built some up

Kind = tuple[str, str, str]  # the operator, its module and its autograd node


def divergence_of_parts(pairs: Pairs, flow: Flow, pair: int, tolerance: float) -> Divergence | None:
    """If a split begins at this pair. Where all its parts add up, `flow` is told so."""
    starts = [int(pairs.in_a[pair]), int(pairs.in_b[pair])]
    sizes = [run.elements[start] for run, start in zip(pairs.runs, starts, strict=True)]
    if sizes[0] == sizes[1] or not pairs.has_steps:
        return None
    side = int(sizes[1] < sizes[0])
    split, whole = pairs.runs[side], pairs.runs[1 - side]
    own, others = _rest_of_step(whole, starts[1 - side]), _rest_of_step(split, starts[side])
    kind = _kind(whole, starts[1 - side])
    count = len(others[kind]) // len(own[kind])
    candidates = sorted(
        (value, others[kind][nth :: len(values)])
        for kind, values in own.items()
        if len(others[kind]) == count * len(values)
        for nth, value in enumerate(values)
    )
    if count < 2 or not candidates or candidates[0][0] != starts[1 - side]:
        return None
    agreeing: list[tuple[Run, int]] = []
    for value, parts in candidates:
        limit = _MARGIN * max(tolerance, float(rounding(whole.spacing[value])))
        apart = _mismatch(whole, value, split, np.array(parts))
        if value == starts[1 - side] and not apart <= limit:
            return None
        # A loss may be summed in one run and averaged in the other, and scaled later.
        is_alike = _has_arguments_of(split, parts[0], whole, value)
        if apart > limit and is_alike and not whole.has_cancelled(value, nearly=True):
            ends = [End(whole, value), End(split, parts[0])][:: 1 if side else -1]
            is_drawn = RANDOM_STATE in whole.arguments(whole.values.op[value])
            detail = f"{'AB'[side]} works in {count} parts, which do not add up to {'BA'[side]}'s"
            cause = "random" if is_drawn else "operator"
            found = describe(cause, ends[0], ends[1], limit, f"{detail} whole")
            found.difference = float(f"{apart:.3g}")
            return found
        if apart <= limit:
            agreeing += [(whole, value), *((split, part) for part in parts)]
    flow.harmless.update(agreeing)
    return None


def _kind(run: Run, value: int) -> Kind:
    site = run.site(op := run.values.op[value])
    return run.name(op), site.module, site.node


def _rest_of_step(run: Run, start: int) -> dict[Kind, list[int]]:
    rows = run.results[(run.results >= start) & (run.step[run.results] == run.step[start])]
    values = defaultdict(list)
    for row in rows.tolist():
        values[_kind(run, row)].append(row)
    return values


def _has_arguments_of(split: Run, part: int, whole: Run, value: int) -> bool:
    """A slice's shape is often among its arguments, so only those of a term are compared."""
    own, other = split.values.op[part], whole.values.op[value]
    is_slice = split.elements[part] != whole.elements[value]
    return bool(is_slice or split.argument_hashes[own] == whole.argument_hashes[other])


def _mismatch(whole: Run, value: int, split: Run, parts: Column) -> float:
    """As a share of the larger norm. NaN if the parts are neither slices nor terms of the whole."""
    size, norm = whole.elements[value], float(whole.norm[value])
    norms, sizes = split.norm[parts].astype(float), split.elements[parts]
    if sizes.sum() == size:
        together = float(np.sqrt((norms**2).sum()))
        return abs(together - norm) / max(together, norm, 1e-30)
    if (sizes != size).any() or whole.is_integer[value]:
        return np.nan
    # A weight's gradients are summed, and a loss is averaged.
    terms = split.projections[parts].astype(float)
    totals = np.array([terms.sum(axis=0), terms.mean(axis=0)])
    distances = np.sqrt(np.mean((totals - whole.projections[value]) ** 2, axis=1))
    return float(distances.min() / max(norm, norms.max(), 1e-30))
