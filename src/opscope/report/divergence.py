"""Where two runs' values part, and how the difference grows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate

from rich.console import RenderableType
from rich.text import Text

from opscope.analysis.divergence.results import (
    CAUSES,
    Divergence,
    Level,
    Statistics,
    ValueComparison,
)
from opscope.report.console import columns, cut, sparkline, text
from opscope.report.source import place_and_code

_BARS = 32  # which leaves room for a module's path
_DECADES = 8  # that a plot spans, up to a difference of 1


def headline(found: Divergence | None, values: ValueComparison) -> str:
    if found:
        where = [
            f" in step {found.step}" if found.step is not None else "",
            f" on rank {found.rank}" if found.rank is not None else "",
            f" in module {found.module}" if found.module else "",
            " (backward)" if found.backward else "",
        ]
        return f"The values diverge{''.join(where)}: {CAUSES[found.cause]}."
    if not values.compared:
        return "No values could be compared: the two runs have no step in common."
    if not values.differing:
        return f"The values are the same: all {values.compared:,} that were compared, bit for bit."
    if values.other_sizes:
        return (
            f"The results agree, to within rounding. On the way, {values.other_sizes:,} of"
            f" {values.compared:,} values have other sizes in A and B, and could not be compared."
        )
    return (
        f"The values differ only by rounding, in {values.differing:,} of {values.compared:,}."
        " --exact names the first."
    )


def statistics(of: Statistics) -> str:
    figures = [f"{of.dtype}{of.shape}", f"norm {of.norm}", f"mean {of.mean}"]
    return ", ".join(figures + [f"{of.nonfinite:,} not finite"] * bool(of.nonfinite))


def remarks(found: Divergence | None, values: ValueComparison) -> Iterator[str]:
    if found and found.detail:
        yield f"Here {found.detail}."
    if found and found.difference:
        limit = f", where rounding explains {found.tolerance:.1e}" if found.tolerance else ""
        beyond = limit if found.difference > found.tolerance else ""
        yield f"They differ by about {found.difference:.1e} of their norm{beyond}."
    if found and found.cause == "random":
        yield "If both runs should draw the same, call torch.manual_seed() before this line."
    if offset := values.step_offset:
        late, other = ("B", "A") if offset > 0 else ("A", "B")
        yield f"{late}'s steps are compared with those of {other} that are {abs(offset):,} later."


def divergence_section(
    found: Divergence | None,
    values: ValueComparison,
    source_ns: tuple[int | None, int | None],
    encoding: str,
) -> Iterator[RenderableType]:
    yield text(headline(found, values), "bold red" if found else "bold")
    if found:
        table = columns("lc")
        sides = (
            ("A", found.base_location, found.base_op, found.base_statistics),
            ("B", found.location, found.op, found.statistics),
        )
        for (name, at, op, figures), begin_ns in zip(sides, source_ns, strict=True):
            table.add_row(text(name), place_and_code(at, begin_ns))
            table.add_row(text(""), cut(f"{op}: {statistics(figures)}"))
        if found.inside:
            table.add_row(text(""), cut("in ") + place_and_code(found.inside, source_ns[1], ""))
        yield table
    yield from map(text, remarks(found, values))
    if len(values.by_step) > 1:
        first, last = values.by_step[0], values.by_step[-1]
        ends = f"  {_size(first)} in step {first.name}, {_size(last)} in step {last.name}"
        yield Text.assemble("By step    ", text(_plot(values.by_step, encoding), "cyan"), ends)
    if len(values.by_module) > 1:
        modules = values.by_module
        shown = modules[:: -(-len(modules) // _BARS)]
        heights = [height(level) for level in modules]
        before = accumulate([0.0, *heights], max)
        rises_by = [own - highest for own, highest in zip(heights, before, strict=False)]
        rises = modules[rises_by.index(max(rises_by))]
        note = text(f"  rises most at {rises.name}, to {_size(rises)}")
        yield Text.assemble("By module  ", text(_plot(shown, encoding), "cyan"), note)


def _size(level: Level) -> str:
    return f"{level.difference:.0e}" if level.difference else "0"


def height(level: Level) -> float:
    """From 0 to 1, on a logarithmic scale whose top is a difference of 1."""
    return max(math.log10(level.difference) / _DECADES + 1, 0) if level.difference else 0


def _plot(levels: list[Level], encoding: str) -> str:
    return sparkline([round(100 * height(x)) for x in levels] + [100], encoding)[:-1]
