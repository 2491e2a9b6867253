"""Share a process's growth among the holders and lines that were found, and judge each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Annotated

from msgspec import Struct

from opscope.analysis.host.trend import Trend, find_trend
from opscope.analysis.options import threshold
from opscope.analysis.results import Place, place
from opscope.log.notes.holders import Holder
from opscope.log.notes.host import Census, HostHolder, Line, LineGrowth, Lines, Use
from opscope.trace.model import Trace
from opscope.trace.notes import Logged, notes_of
from opscope.trace.sites import Frame

_EXPLAINED = 0.7  # holders that weigh this share of the growth are taken to be all of it
_LEAST_PART_OF_RUN = 0.25  # that growth must have gone on for, unless it is plainly large
_PLAINLY_LARGE = 16  # times the least that counts
_STEADY = 0.7  # a rate that has fallen below this share of what it was is slowing down
_LIKE_IN_SIZE = 0.3
_LEAST_LINE_BYTES = 2**19  # while lines were followed
_MANY_NODES = 1000


class Thresholds(Struct, frozen=True):
    host_leak_min_bytes: Annotated[
        int, threshold("SIZE", "the least growth of host memory, in all, that is a leak", ge=1)
    ] = 8 * 2**20


class Verdict(Enum):
    """Each is the reason, as `--full` gives it."""

    LEAK = "nothing reads it"
    READ = "the program reads it"
    IN_OPERATORS = "torch's operators keep it, as they do a plan for each new shape"
    UNKNOWN = "its holder was not found"
    BOUNDED = "it has a bound"
    LEVELLED = "it levelled off"
    SLOWING = "it is slowing down"
    BRIEF = "it grew only briefly"


@dataclass
class Cause:
    process: int
    trend: Trend
    bytes: int
    rate: float  # for each unit of the trend
    kind: str  # "numpy", "python" or "native"
    item_bytes: int = 0
    holder: HostHolder | None = None
    added: Line | None = None  # where it grows
    name: str = ""  # without a holder: what that line adds to
    reads: list[Use] = field(default_factory=list)
    is_cache: bool = False  # it is only ever looked up, by the code that fills it
    allocated: list[Frame] = field(default_factory=list)
    ran_operators: bool = False
    accumulates: bool = False
    verdict: Verdict = Verdict.LEAK


def find_causes(
    trace: Trace, censuses: list[Logged[Census]], thresholds: Thresholds
) -> Iterator[Cause]:
    """The censuses are those of one process."""
    process, least = censuses[0].process, thresholds.host_leak_min_bytes
    traced = [note.data for note in notes_of(trace, Lines, process)]
    census = censuses[-1]
    for holder in census.data.holders:
        seen = [c for c in censuses if any(h.path == holder.path for h in c.data.holders)]
        trend = find_trend(trace, process, seen[0].data.since_ns, census.time_ns)
        if trend and holder.path:
            cause = _weigh_holder(
                trend, census, holder, _sizes(trend, census, censuses)[holder.path]
            )
            _describe_holder(cause, holder, traced)
            if cause.bytes >= least:
                cause.verdict = _judge(cause, least)
                yield cause

    trend = find_trend(trace, process, census.data.since_ns, census.time_ns)
    if trend:
        share = 1 - sum(_sizes(trend, census, censuses).values()) / _grown(trend, census)
        trend.begin = min(trend.begin, max(trend.at_time(censuses[0].data.since_ns), trend.end / 4))
        cause = _weigh_rest(process, trend, share)
        _describe_lines(cause, traced)
        is_tensors = (cause.ran_operators or not cause.added) and _keeps_tensors(trace, process)
        if cause.bytes >= least * (2 if cause.added else _PLAINLY_LARGE) and not is_tensors:
            cause.verdict = _judge(cause, least)
            yield cause


def _keeps_tensors(trace: Trace, process: int) -> bool:
    """A tensor's own object and its autograd graph are host memory, but `leak` reports them."""
    holders = [note.data for note in notes_of(trace, Holder, process) if not note.data.transient]
    return any(h.graph.nodes > _MANY_NODES if h.graph else h.piles for h in holders)


def _span(trend: Trend, census: Logged[Census]) -> tuple[float, float]:
    return trend.at_time(census.data.since_ns), trend.at_time(census.time_ns)


def _grown(trend: Trend, census: Logged[Census]) -> float:
    return max(trend.rise(*_span(trend, census)), 1)


def _sizes(
    trend: Trend, census: Logged[Census], censuses: list[Logged[Census]]
) -> dict[str, float]:
    """Each holder's part of the process's growth since the census before."""
    grown, holders = _grown(trend, census), census.data.holders
    sizes = {holder.path: holder.numpy + holder.python + 1.0 for holder in holders}
    weighed = sum(sizes.values())
    if weighed > _EXPLAINED * grown:
        # A little is missed in weighing. Much more than the growth is objects that were not new.
        scale = min(grown / weighed, 1.1) if len(holders) == 1 or weighed > grown else 1
        return {path: size * scale for path, size in sizes.items()}
    # The rest is in extensions' objects, if some keep coming and it cannot be in tensors' graphs.
    seen = Counter(holder.path for each in censuses for holder in each.data.holders)
    opaque = [h.path for h in holders if h.opaque and h.path and not h.tensors]
    opaque = [path for path in opaque if seen[path] >= min(len(censuses), 2)]
    scale = 1 + (grown - weighed) / max(sum(sizes[path] for path in opaque), 1)
    return sizes | {path: sizes[path] * scale for path in opaque}


def _weigh_holder(trend: Trend, census: Logged[Census], holder: HostHolder, added: float) -> Cause:
    begin, end = _span(trend, census)
    rate = added / max(end - begin, 1)
    if added > _EXPLAINED * _grown(trend, census):  # the process's rate is known over more steps
        rate = trend.rate((2 * trend.begin + trend.end) / 3) * min(added / _grown(trend, census), 1)
    item_bytes = int(added / max(holder.added, 1))
    size = item_bytes * holder.items + rate * (trend.end - end)
    size = min(size, trend.rise(trend.progress[0], trend.end))
    return Cause(census.process, trend, int(size), rate, "python", item_bytes)


def _weigh_rest(process: int, trend: Trend, share: float) -> Cause:
    """The growth that no holder accounts for."""
    touched = trend.resident_rise() / max(trend.rise(trend.begin, trend.end), 1)
    if touched < _EXPLAINED:  # address space that is never touched fills nothing
        share *= touched
    rate = trend.rate((trend.begin + trend.end) / 2) * (share if share > 1 - _EXPLAINED else 0)
    size = min(rate * (trend.end - trend.progress[0]), trend.rise(trend.progress[0], trend.end))
    return Cause(process, trend, int(size), rate, "native")


def _describe_holder(cause: Cause, holder: HostHolder, traced: list[Lines]) -> None:
    cause.holder = holder
    cause.kind = "numpy" if holder.numpy > holder.python and not holder.opaque else "python"
    watched = [note for note in traced if note.measure == "items" and note.path == holder.path]
    rose = _risen(watched[-1]) if watched else []
    seen = [Line(line.file, line.line) for line in rose]
    adds = [Line(use.file, use.line) for use in holder.uses if use.how == "add"]
    # Another thread's additions show up at whatever line the followed thread was on.
    certain = [line for line in seen if line in adds]
    likely = [line for line in holder.stores if line in adds]
    cause.added = next(iter(certain or likely or adds or seen or holder.stores), None)
    if holder.via in ("iterator", "cache", "hook", "cycle"):
        cause.added = next(iter(seen or holder.stores), None)
    else:
        cause.reads = _reads(holder.uses, cause.added)
        cause.is_cache = holder.keyed and _only_looks_up(cause.reads, holder.uses, cause.added)
    cause.is_cache |= holder.via == "cache"
    if watched and holder.numpy > holder.python:
        kept = [arrays.site.location for arrays in watched[-1].arrays if arrays.count > 2]
        cause.allocated = [frame for frame in kept if frame][:1]


def _describe_lines(cause: Cause, traced: list[Lines]) -> None:
    notes = [note for note in traced if note.measure != "items"]
    notes = [note for note in notes if sum(x.growth for x in _risen(note)) >= _LEAST_LINE_BYTES]
    if not notes:
        return
    note, rose = notes[-1], _risen(notes[-1])
    sites = [place(arrays.site.location) for arrays in note.arrays[:1] if note.measure == "numpy"]
    line = next((one for one in note.lines if Place(one.file, one.line) in sites), rose[0])
    cause.kind, cause.added = note.measure, Line(line.file, line.line)
    cause.accumulates = line.accumulates
    cause.ran_operators = line.ran_operators and cause.kind == "native"
    cause.allocated = [Frame(o.file, o.line) for o in rose[1:3] if 4 * o.growth > line.growth]
    # An object that is worked on elsewhere, such as a database, may well be what holds the growth.
    here = _use_at(line.uses, cause.added)
    elsewhere = [use for use in line.uses if here and not _is_near(use, here)]
    later = [u for u in elsewhere if here and (u.function != here.function or u.line > here.line)]
    cause.reads = [u for u in later if u.how not in ("assign", "add") and u.function != "__init__"]
    if line.accumulates:
        cause.reads = _reads(line.uses, cause.added)
    cause.name = line.name if cause.reads or cause.kind != "native" else ""


def _risen(note: Lines) -> list[LineGrowth]:
    """The lines that kept what they added, largest first. A line that frees cancels its like."""
    rose = sorted((line for line in note.lines if line.growth > 0), key=lambda line: -line.growth)
    for freed in sorted(line.growth for line in note.lines if line.growth < 0):
        like = min(rose, key=lambda line: abs(line.growth + freed), default=None)
        if like and len(rose) > 1 and abs(like.growth + freed) < _LIKE_IN_SIZE * like.growth:
            rose.remove(like)
    return [line for line in rose if line.rises > 1]


def _use_at(uses: list[Use], line: Line | None) -> Use | None:
    return next((use for use in uses if Line(use.file, use.line) == line), None)


def _is_near(use: Use, other: Use) -> bool:
    same_function = (use.file, use.function) == (other.file, other.function)
    return same_function and other.loop in (0, use.loop)


def _reads(uses: list[Use], added: Line | None) -> list[Use]:
    """The line that adds is no read, and nor is another call of the method that it calls."""
    here = _use_at(uses, added)
    return [
        use
        for use in uses
        if use.how in ("call", "key", "whole")
        and (use.how == "key" or Line(use.file, use.line) != added)
        and not (use.how == "call" and here and use.method == here.method)
    ]


def _only_looks_up(reads: list[Use], uses: list[Use], added: Line | None) -> bool:
    here = _use_at(uses, added)
    return bool(reads and here and all(use.how == "key" and _is_near(use, here) for use in reads))


def _judge(cause: Cause, least: int) -> Verdict:
    trend, holder = cause.trend, cause.holder
    if holder and holder.bounded:
        return Verdict.BOUNDED
    if not trend.goes_on():
        return Verdict.LEVELLED
    large = cause.bytes >= _PLAINLY_LARGE * least
    if trend.unit and trend.end - trend.begin < _LEAST_PART_OF_RUN * trend.end and not large:
        return Verdict.BRIEF
    # The user's own container that nothing reads is a leak at any rate. Others may be caches.
    is_users = holder is not None and any(use.how == "add" for use in holder.uses)
    first, middle, last = trend.thirds()
    is_slowing = last < _STEADY * (max(first, middle) if cause.is_cache else middle)
    if is_slowing and (cause.is_cache or cause.reads or not is_users):
        return Verdict.SLOWING
    if cause.ran_operators and not large:
        return Verdict.IN_OPERATORS
    # Something must hold an array or an object, and it may have a good reason.
    if not (holder or cause.kind == "native" or cause.accumulates or cause.reads or large):
        return Verdict.UNKNOWN
    # A worker lives for an epoch or more, and a cache has no hits in its first.
    if cause.is_cache:
        return Verdict.READ if trend.unit == "batch" else Verdict.LEAK
    return Verdict.READ if cause.reads else Verdict.LEAK
