"""The table of ranks. It stays short however many there are: the ordinary ones share a row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from opscope.analysis.ranks import describe_ranks
from opscope.analysis.ranks.table import main_peak
from opscope.analysis.results import RankSummary, Report
from opscope.common.units import format_bytes
from opscope.report.console import columns, cut, text
from opscope.report.findings import line_table
from opscope.report.source import short_place

_ROWS = 8
_OUTLIERS = 2
_LINES = 3


def render_ranks(report: Report, full: bool, source_ns: int | None) -> RenderableType:
    ranks = report.ranks
    hosts = {rank.host for rank in ranks} - {""}
    heading = f"{len(ranks):,} ranks" + (f" on {len(hosts):,} hosts" if len(hosts) > 1 else "")
    title = Text.assemble(text(heading, "bold"), *_first_death(ranks))
    return Group(title, _table(ranks, full), *_outliers(report, full, source_ns))


def _first_death(ranks: Sequence[RankSummary]) -> Iterator[Text]:
    for rank in ranks:
        if rank.first_to_die:
            at = rank.failure_location
            where = f" at {short_place(at)}" if at else ""
            yield text(f"  Rank {rank.rank} died first: it {rank.failure}{where}.", "bold red")


def outcome(rank: RankSummary) -> str:
    if not rank.failure:
        return rank.state
    failure = rank.failure.removeprefix("was ")
    return f"followed: {failure}" if rank.followed else failure


def _rows(ranks: Sequence[RankSummary], full: bool) -> list[list[RankSummary]]:
    """The ranks of each row."""
    apart = full or sum(rank.state != "missing" for rank in ranks) <= _ROWS
    groups = defaultdict(list)
    for rank in ranks:
        alone = rank.first_to_die or (apart and rank.state != "missing")
        groups[rank.rank if alone else (outcome(rank), bool(rank.outlier_bytes))].append(rank)
    rows = list(groups.values())
    if full or apart or len(rows) <= _ROWS:
        return rows
    rows.sort(key=lambda row: (not row[0].first_to_die, row[0].followed, len(row)))
    return [*rows[: _ROWS - 1], [rank for row in rows[_ROWS - 1 :] for rank in row]]


def _table(ranks: Sequence[RankSummary], full: bool) -> RenderableType:
    table = columns("ccrrrw")
    titles = ("rank", "host", "steps", "peak", "findings", "")
    table.add_row(*(text(title, "dim") for title in titles))
    for row in _rows(ranks, full):
        read = [rank for rank in row if rank.state not in ("missing", "unreadable")]
        hosts, outcomes = {rank.host for rank in row}, set(map(outcome, row))
        notes = [outcomes.pop() if len(outcomes) == 1 else "various ends"]
        notes += ["outlier"] * all(rank.outlier_bytes for rank in row)
        numbers = describe_ranks([rank.rank for rank in row], full).partition(" ")[2]
        table.add_row(
            cut(numbers if full or len(numbers) < 32 else f"{len(row):,} ranks"),
            cut(hosts.pop() if len(hosts) == 1 else f"{len(hosts):,} hosts"),
            _range([rank.steps for rank in read], "{:,}".format),
            _range([peak for rank in read if (peak := main_peak(rank))], format_bytes),
            _range([rank.findings for rank in read], str),
            text(", ".join(notes), "red" if row[0].failure and not row[0].followed else ""),
        )
    return table


def _range(values: list[int], show: Callable[[int], str]) -> str:
    return " to ".join(dict.fromkeys(map(show, (min(values), max(values))))) if values else ""


def _outliers(report: Report, full: bool, source_ns: int | None) -> Iterator[RenderableType]:
    """Outliers whose largest line is the same are shown once, by the worst of them."""
    alike = defaultdict(list)
    for rank in sorted(report.ranks, key=lambda rank: -rank.outlier_bytes):
        if rank.outlier_bytes:
            alike[tuple((line.file, line.line) for line in rank.outlier_lines[:1])].append(rank)
    groups = list(alike.values())
    for worst, *others in groups[: None if full else _OUTLIERS]:
        also = describe_ranks([rank.rank for rank in others], full)
        yield text(
            f"Rank {worst.rank} peaks {format_bytes(worst.outlier_bytes)} above the typical rank"
            + (f" (alike: {also})" if others else "")
        )
        lines = worst.outlier_lines[: None if full else _LINES]
        yield line_table(lines, source_ns, sign="+")
    if not full and (rest := sum(map(len, groups[_OUTLIERS:]))):
        yield text(f"and {rest:,} more outliers: add --full", "dim")
