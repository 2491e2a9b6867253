"""Share a process's growth among the holders and lines that were found."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from opscope.analysis.host.trend import Trend, find_trend
from opscope.analysis.results import Place, place
from opscope.log.notes.holders import Holder
from opscope.log.notes.host import Census, HostHolder, Line, LineGrowth, Lines, Use
from opscope.trace.model import Trace
from opscope.trace.notes import Logged, notes_of
from opscope.trace.sites import Frame

_EXPLAINED = 0.7  # holders that weigh this share of the growth are taken to be all of it
_LIKE_IN_SIZE = 0.3
_LEAST_LINE_BYTES = 2**19  # while lines were followed
_MANY_NODES = 1000
_OVERWEIGHT = 4
_GARBAGE_BYTES = 2048  # that one object in a cycle of garbage may well hold, on average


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
    may_be_garbage: bool = False


def find_causes(trace: Trace, censuses: list[Logged[Census]]) -> list[Cause]:
    """The censuses are those of one process."""
    process = censuses[0].process
    traced = notes_of(trace, Lines, process)
    # What grows after the loop, or between two loops, must not hide what grew in one.
    phases: dict[tuple[str, bool], list[Logged[Census]]] = defaultdict(list)
    for census in censuses:
        if trend := find_trend(trace, process, census.data.since_ns, census.time_ns):
            phases[trend.unit, trend.is_timed].append(census)
    causes: dict[object, Cause] = {}
    for phase in phases.values():
        for cause in _causes_in_phase(trace, phase, traced):
            causes.setdefault(cause.holder.path if cause.holder else cause.added, cause)
    return list(causes.values())


def _causes_in_phase(
    trace: Trace, censuses: list[Logged[Census]], traced: list[Logged[Lines]]
) -> Iterator[Cause]:
    census, process = censuses[-1], censuses[-1].process
    yield from _held_causes(trace, censuses, traced)
    if not census.data.holders and len(censuses) > 1:
        # The last one may have come just after the program read its results and let them go.
        earlier = _held_causes(trace, censuses[:-1], traced)
        yield from (cause for cause in earlier if cause.reads and not cause.is_cache)

    if trend := find_trend(trace, process, census.data.since_ns, census.time_ns):
        grown, since_ns = _grown(trend, census), censuses[0].data.since_ns
        share = 1 - sum(_sizes(trend, censuses).values()) / grown
        trend.begin = min(trend.begin, max(trend.at_time(since_ns), trend.end / 4))
        cause = _weigh_rest(process, trend, share)
        # The objects that the holders gained are accounted for, at a few for each item.
        loose = census.data.new_objects - 4 * sum(each.added for each in census.data.holders)
        cause.may_be_garbage = loose * _GARBAGE_BYTES > grown
        _describe_lines(cause, [note.data for note in traced if note.time_ns > since_ns])
        if not ((cause.ran_operators or not cause.added) and _keeps_tensors(trace, process)):
            yield cause


def _held_causes(
    trace: Trace, censuses: list[Logged[Census]], traced: list[Logged[Lines]]
) -> Iterator[Cause]:
    census, process = censuses[-1], censuses[-1].process
    for holder in census.data.holders:
        seen = [c for c in censuses if any(h.path == holder.path for h in c.data.holders)]
        trend = find_trend(trace, process, seen[0].data.since_ns, census.time_ns)
        if trend and holder.path and (size := _sizes(trend, censuses).get(holder.path)):
            cause = _weigh_holder(trend, census, holder, size)
            _describe_holder(cause, holder, [note.data for note in traced])
            yield cause


def _keeps_tensors(trace: Trace, process: int) -> bool:
    """A tensor's own object and its autograd graph are host memory, but `leak` reports them."""
    holders = [note.data for note in notes_of(trace, Holder, process) if not note.data.transient]
    return any(h.graph.nodes > _MANY_NODES if h.graph else h.piles for h in holders)


def _span(trend: Trend, census: Logged[Census]) -> tuple[float, float]:
    return trend.at_time(census.data.since_ns), trend.at_time(census.time_ns)


def _grown(trend: Trend, census: Logged[Census]) -> float:
    return max(trend.rise(*_span(trend, census)), 1)


def _sizes(trend: Trend, censuses: list[Logged[Census]]) -> dict[str, float]:
    """Each holder's part of the process's growth between the last two censuses."""
    grown = _grown(trend, censuses[-1])
    # What weighs far more than the growth is objects that were there before.
    holders = [h for h in censuses[-1].data.holders if h.numpy + h.python < _OVERWEIGHT * grown]
    sizes = {holder.path: holder.numpy + holder.python + 1.0 for holder in holders}
    weighed = sum(sizes.values())
    if weighed > _EXPLAINED * grown:
        # A little is missed in weighing.
        scale = min(grown / weighed, 1.1) if len(holders) == 1 or weighed > grown else 1
        return {path: size * scale for path, size in sizes.items()}
    # The rest is in extensions' objects, if some keep coming and it cannot be in tensors' graphs.
    seen = Counter(holder.path for each in censuses for holder in each.data.holders)
    opaque = [h.path for h in holders if h.opaque and h.path and not (h.tensors or h.weak)]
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
    found = [(note, _growing_line(note)) for note in traced if note.measure != "items"]
    note, line = next(((note, line) for note, line in reversed(found) if line), (None, None))
    if not (note and line):
        return
    rose = _risen(note)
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


def _growing_line(note: Lines) -> LineGrowth | None:
    if adding := [x for x in note.lines if x.accumulates and x.growth >= _LEAST_LINE_BYTES]:
        return adding[0]
    if note.measure == "numpy" and note.arrays and note.arrays[0].bytes >= _LEAST_LINE_BYTES:
        made = place(note.arrays[0].site.location)
        if line := next((x for x in note.lines if Place(x.file, x.line) == made), None):
            return line
    rose = _risen(note)
    return rose[0] if sum(line.growth for line in rose) >= _LEAST_LINE_BYTES else None


def _risen(note: Lines) -> list[LineGrowth]:
    """The lines that kept what they added, largest first. A free cancels an equal rise."""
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
