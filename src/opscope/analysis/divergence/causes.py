"""Say why a pair of values differs, and which line of each run to look at."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opscope.analysis.divergence.distances import (
    ALIKE,
    differences,
    ordered_differences,
    unordered_differences,
)
from opscope.analysis.divergence.flow import Flow
from opscope.analysis.divergence.pairs import Pairs, sums_gradients
from opscope.analysis.divergence.results import Divergence
from opscope.analysis.divergence.run import RANDOM_STATE, Run
from opscope.analysis.divergence.views import describe_view, first_own_view, views_before
from opscope.analysis.results import place
from opscope.trace.sites import Site

_MOVES = ("aten::copy_", "aten::to", "aten::_to_copy", "aten::clone", "aten::contiguous")
_RESHAPES = ("aten::reshape", "aten::flatten", "aten::contiguous", "aten::clone")
_NEAR = 4096  # values before a reader, among which a line is sought
_WEIGHTS = {"parameter", "buffer", "optimizer_state"}


@dataclass
class End:
    """The value that one run is blamed at."""

    run: Run
    value: int
    op: int = -1
    site: Site | None = None

    def __post_init__(self) -> None:
        self.op = int(self.run.values.op[self.value]) if self.op < 0 else self.op
        self.site = self.site or self.run.site(self.op)


def describe(cause: str, a: End, b: End, tolerance: float, detail: str = "") -> Divergence:
    assert a.site and b.site
    difference = float(differences(a.run, a.value, b.run, b.value))
    return Divergence(
        cause=cause,
        location=place(b.site.location),
        base_location=place(a.site.location),
        inside=place(b.site.optimizer_location or b.site.library_location),
        op=b.run.name(b.op),
        base_op=a.run.name(a.op),
        step=b.run.step_of(b.op),
        base_step=a.run.step_of(a.op),
        module=b.run.site(b.op).module,
        backward=bool(b.run.site(b.op).node),
        rank=b.run.trace.processes[b.run.process].rank,
        detail=detail,
        statistics=b.run.statistics(b.value),
        base_statistics=a.run.statistics(a.value),
        difference=float(f"{difference:.3g}") if math.isfinite(difference) else None,
        tolerance=float(f"{tolerance:.3g}"),
    )


class Explanation:
    """Of one pair. A tuple has A's item and then B's."""

    def __init__(self, pairs: Pairs, flow: Flow, pair: int, tolerance: float) -> None:
        self._pairs, self._flow, self._pair, self._tolerance = pairs, flow, pair, tolerance
        self._ends = End(pairs.a, int(pairs.in_a[pair])), End(pairs.b, int(pairs.in_b[pair]))
        self._is_same_op = len({end.run.name(end.op) for end in self._ends}) == 1

    def divergence(self) -> Divergence:
        return self._by_input() or self._by_view() or self._by_order() or self._by_operator()

    def _found(self, cause: str, detail: str = "", ends: list[End] | None = None) -> Divergence:
        a, b = ends or self._ends
        return describe(cause, a, b, self._tolerance, detail)

    def _by_operator(self) -> Divergence:
        pairs, pair, ends = self._pairs, self._pair, self._ends
        if not self._is_same_op:
            return self._found("operator")
        in_a, in_b = (end.run.arguments(end.op) for end in ends)
        changed = pairs.changed_arguments(pair)
        if not pairs.inherits[pair]:
            changed = changed or [name for name in in_b if in_b[name] != in_a.get(name)]
        if name := next((name for name in changed if name != RANDOM_STATE), None):
            first, second = _shown(in_a.get(name)), _shown(in_b.get(name))
            return self._found("scalar", f"{name} is {first} in A and {second} in B")
        a, b = (end.run.layout(end.value) for end in ends)
        moved = a.device.partition(":")[0] != b.device.partition(":")[0]
        where = f"it runs on {a.device} in A and on {b.device} in B" if moved else ""
        if changed:
            return self._found("random", where and f"{where}, whose generators differ")
        if pairs.turns_nonfinite[pair]:
            side, layout = ("A", a) if pairs.a.values.nonfinite[ends[0].value] else ("B", b)
            return self._found(
                "operator", f"only {side}'s result, in {layout.dtype}, is not finite"
            )
        if pairs.reads_scaled[pair]:
            return self._found("operator", "it reads gradients before GradScaler has unscaled them")
        if math.prod(a.shape) != math.prod(b.shape):
            shapes = f"its result has the shape {list(a.shape)} in A and {list(b.shape)} in B"
            return self._found("operator", shapes)
        if a.dtype != b.dtype:
            return self._found("operator", f"it gives {a.dtype} in A and {b.dtype} in B")
        if pairs.has_foreign_input[pair] or moved or any(_is_compiled(end.site) for end in ends):
            return self._found("operator", where)
        if any(
            end.run.is_written_in_parts(read) for end in ends for read in end.run.reads_of(end.op)
        ):
            return self._found("operator", "it reads a tensor that was written in parts")
        if any(end.run.reads_escaped(end.op) for end in ends):
            return self._found("input", "it reads memory that NumPy or other code can write")
        return self._found("nondeterminism")

    def _inputs(self) -> list[tuple[float, int, int]]:
        """How far apart those that are new to the comparison are, with their reads."""
        a, b = self._pairs.runs
        reads = self._pairs.foreign_reads(self._pair)
        if not self._is_same_op:  # each takes its inputs in its own order, and may transpose them
            in_a, in_b = (
                [read for read in own.run.reads_of(own.op) if not self._is_shared(own, read, other)]
                for own, other in (self._ends, self._ends[::-1])
            )
            sizes = a.elements[a.read_value], b.elements[b.read_value]
            reads = [(x, y) for x in in_a for y in in_b if sizes[0][x] == sizes[1][y]]
        return [
            (float(differences(a, a.read_value[x], b, b.read_value[y])), x, y)
            for x, y in reads
            if min(a.read_value[x], b.read_value[y]) >= 0
        ]

    def _is_shared(self, own: End, read: int, other: End) -> bool:
        """Whether the other operator reads the same numbers, in any order."""
        value, others = own.run.read_value[read], other.run.read_value[other.run.reads_of(other.op)]
        apart = unordered_differences(own.run, value, other.run, others[others >= 0])
        return value < 0 or bool((apart <= self._tolerance / 4).any())

    def _by_input(self) -> Divergence | None:
        """Blame the input that differs most, where it was made."""
        difference, *reads = max(self._inputs(), default=(0, -1, -1))
        if difference <= self._tolerance or self._has_same_entry(reads):
            return None
        sides = list(zip(self._pairs.runs, map(int, reads), strict=True))
        ends = [End(run, _source(run, int(run.read_value[read]))) for run, read in sides]
        is_entry = [end.run.is_entry[end.value] for end in ends]
        # If the other run has the value too, the operator that this run lacks comes after it.
        has_twin = [self._has_twin(end.run, end.value) for end in ends]
        shapes = {run.trace.layouts[run.reads.layout[read]].shape for run, read in sides}
        dtypes = {end.run.layout(end.value).dtype for end in ends}
        sizes = [end.run.elements[end.value] for end in ends]
        is_whole = not any(is_entry) and not any(run.is_written_in_parts(x) for run, x in sides)
        if is_whole and len(shapes) == len(dtypes) == 1 and sizes[0] != sizes[1]:
            # One run takes a part of a fused result, of which only the whole has a fingerprint.
            larger = int(sizes[1] > sizes[0])
            ends[larger] = self._own_views(reads)[larger]
            return self._found("operator", ends=ends)
        if not any(is_entry + has_twin):
            return self._found("operator", ends=self._earliest_alike(ends))
        if not all(is_entry) and all(has_twin[n] for n in (0, 1) if is_entry[n]):
            return self._found("operator", ends=self._at_extra_operator(ends, has_twin))
        made = [end.run.made_at(end.value) for end in ends]
        if any(entry and _is_compiled(site) for entry, site in zip(is_entry, made, strict=True)):
            return self._by_kernel(ends)
        return self._by_entry(ends, [read for _, read in sides])

    def _at_extra_operator(self, ends: list[End], has_twin: list[bool]) -> list[End]:
        """The run that lacks it is shown on the same line if it ran that, or else at the reader."""
        extra = [self._first_of_branch(end) for end in ends]
        shown = []
        for n, (end, reader) in enumerate(zip(ends, self._ends, strict=True)):
            op = reader.op if has_twin[1 - n] else _last_on_line(end, reader.op, extra[1 - n].site)
            shown.append(End(end.run, end.value, op) if has_twin[n] else extra[n])
        return shown

    def _first_of_branch(self, end: End) -> End:
        """A sum of gradients is not to blame, but whatever sends it one more."""
        if not sums_gradients(end.run, np.array([end.op]))[0]:
            return end
        in_backward = (
            value
            for value in self._sources_without_twins(end)
            if end.run.site(end.run.values.op[value]).node
        )
        return End(end.run, next(in_backward, end.value))

    def _earliest_alike(self, ends: list[End]) -> list[End]:
        """The first that correspond, of the values that led to them since the runs agreed."""
        a, b = self._pairs.runs
        in_a, in_b = (np.array(self._sources_without_twins(end)) for end in ends)
        apart = differences(a, in_a[:, None], b, in_b[None, :])
        apart[a.elements[in_a] == 1] = np.inf  # single numbers are close by chance
        for row, column in enumerate(apart.argmin(axis=1).tolist()):
            if apart[row, column] < ALIKE and apart[:, column].argmin() == row:
                return [End(a, int(in_a[row])), End(b, int(in_b[column]))]
        return [End(end.run, _source(end.run, end.value, _RESHAPES)) for end in ends]

    def _sources_without_twins(self, end: End) -> list[int]:
        def is_agreed(value: int) -> bool:
            return bool(end.run.is_entry[value]) or self._has_twin(end.run, value)

        return sorted(x for x in end.run.sources(end.value, is_agreed) if not is_agreed(x))

    def _has_twin(self, run: Run, value: int) -> bool:
        return bool(len(self._flow.twins(self._pair, run, value, self._tolerance)))

    def _has_same_entry(self, reads: list[int]) -> bool:
        """Whether they are different views of data that were the same when they entered."""
        a, b = self._pairs.runs
        entries = [
            run.first_value(run.reads.block[x]) for run, x in zip((a, b), reads, strict=True)
        ]
        is_same = a.values.hash[entries[0]] == b.values.hash[entries[1]]
        are_entries = a.is_entry[a.read_value[reads[0]]] and b.is_entry[b.read_value[reads[1]]]
        return bool(
            are_entries and is_same and describe_view(a, reads[0]) != describe_view(b, reads[1])
        )

    def _by_kernel(self, ends: list[End]) -> Divergence:
        """A compiled kernel is no operator, so an eager run knows the line better."""
        eager = next((end for end in ends if not end.run.is_entry[end.value]), None)
        for end in (end for end in ends if end is not eager):
            made, known = end.run.made_at(end.value), eager and eager.site and eager.site.location
            is_same_file = known and made.location and known.file == made.location.file
            end.site = eager.site if eager and is_same_file else made
        if eager and RANDOM_STATE in eager.run.arguments(eager.op):
            return self._found("random", "compiled code draws other random numbers", ends)
        return self._found("operator", ends=ends)

    def _by_entry(self, ends: list[End], reads: list[int]) -> Divergence:
        kinds, collectives = set(), {}
        for side, end, read in zip("AB", ends, reads, strict=True):
            run = end.run
            blocks = [run.values.block[x] for x in (end.value, *_copies(run, run.reads.op[read]))]
            kinds |= {run.category(block) for block in (*blocks, run.reads.block[read])}
            if run.is_entry[end.value]:
                site = run.made_at(end.value)
                if (collective := run.collective_before(end.value)) is not None:
                    site, collectives[side] = run.site(collective), run.name(collective)
                end.site = site if site.location else end.site
        found = self._found("weights" if kinds & _WEIGHTS else "input", ends=ends)
        for side, name in collectives.items():
            found.from_other_ranks, found.detail = True, f"{name} brought it from the other ranks"
            if len(collectives) == 1:
                found.cause, found.detail = "operator", f"{found.detail} in {side} alone"
        return found

    def _by_view(self) -> Divergence | None:
        pairs, pair = self._pairs, self._pair
        if pairs.difference[pair] <= self._tolerance or pairs.changed_arguments(pair):
            return None
        for _, *reads in self._inputs():
            views = [describe_view(run, read) for run, read in zip(pairs.runs, reads, strict=True)]
            if views[0] != views[1]:
                detail = "it is given another view of the same data: {} in A and {} in B"
                return self._found("scalar", detail.format(*views), self._own_views(reads))
        return None

    def _by_order(self) -> Divergence | None:
        """An input has the same numbers in another order, as when a transpose is left out."""
        pairs, (a, b) = self._pairs, self._pairs.runs
        if pairs.difference[self._pair] <= self._tolerance or pairs.changed_arguments(self._pair):
            return None
        for _, read_a, read_b in self._inputs() if self._is_same_op else ():
            in_a, in_b = int(a.read_value[read_a]), int(b.read_value[read_b])
            is_same = unordered_differences(a, in_a, b, in_b) <= self._tolerance
            if is_same and ordered_differences(a, in_a, b, in_b) > ALIKE:
                ends = [self._at_reordering(0, read_a), self._at_reordering(1, read_b)]
                return self._found("operator", "the same numbers are put in another order", ends)
        return None

    def _at_reordering(self, side: int, read: int) -> End:
        """At the copy that only this run makes, or else at the view that it reads."""
        reader = self._ends[side]
        run, value = reader.run, int(reader.run.read_value[read])
        if not run.is_entry[value] and self._pairs.pair_of[side][value] < 0:
            return End(run, value)
        _, view = views_before(run, read, reader.value)[0]
        return End(run, value, view if view >= 0 else reader.op)

    def _own_views(self, reads: list[int]) -> list[End]:
        """In each run, at the operator after the last view that both have of these inputs."""
        chains = [views_before(e.run, x, e.value) for e, x in zip(self._ends, reads, strict=True)]
        return [
            End(end.run, end.value, first_own_view(own, other))
            for end, own, other in zip(self._ends, chains, chains[::-1], strict=True)
        ]


def _last_on_line(end: End, reader: int, site: Site | None) -> int:
    """Of the operators from a value's own to `reader`, which is the default."""
    run = end.run
    first, last = run.time_ns.searchsorted(run.trace.ops.begin_ns[[end.op, reader]])
    wanted = site and place(site.location)
    for op in run.values.op[max(first + 1, last - _NEAR) : last][::-1].tolist():
        if wanted and place(run.site(op).location) == wanted:
            return int(op)
    return reader


def _shown(argument: tuple[int, float, str] | None) -> str:
    if argument is None:
        return "not given"
    return repr(argument[2]) if argument[2] else f"{argument[1]:.7g}"


def _is_compiled(site: Site | None) -> bool:
    return bool(site and (site.compiled or any("inductor" in frame.file for frame in site.stack)))


def _source(run: Run, value: int, copies: tuple[str, ...] = _MOVES) -> int:
    """Go back through copies and conversions."""
    while not run.is_entry[value] and run.name(op := run.values.op[value]).startswith(copies):
        inputs = run.read_value[run.reads_of(op)]
        if len(inputs) != 1 or inputs[0] < 0 or run.elements[inputs[0]] != run.elements[value]:
            break
        if copies is _MOVES and differences(run, int(inputs[0]), run, value) > run.spacing[value]:
            break
        value = int(inputs[0])
    return value


def _copies(run: Run, op: int) -> Iterator[int]:
    """What it writes, if it only copies or converts, and the copies that are made of that."""
    for value in run.results_of(op) if run.name(op).startswith(_MOVES) else ():
        yield value
        for reader in run.readers(value)[0][:1]:
            yield from run.results_of(reader) if run.name(reader).startswith(_MOVES) else ()
