"""Find what holds each site's growth and whether it is read, and gather what has one cause."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opscope.analysis.leaks.growth import (
    Growth,
    blocks_by_site,
    from_main_operator,
    growth_in_number,
    growth_in_size,
    lasting_blocks,
)
from opscope.analysis.leaks.history import History
from opscope.analysis.leaks.holders import (
    GraphGrowth,
    Scanned,
    best_store,
    container,
    is_fed_by_user,
    store_frame,
)
from opscope.analysis.leaks.uses import PinnedView, Reader, Uses
from opscope.log.notes.holders import Holder, Store
from opscope.trace.sites import Frame, Site
from opscope.trace.table import Column

OPTIMIZER = "torch.optim.optimizer.Optimizer"
BOUNDED = "it has a bound, which it has not reached"
# How far back a later line must read, to show that the blocks were gathered for that line.
_REACH = 0.45
_REACH_IF_NOT_A_TAIL = 0.1  # where the source says `samples[burn_in:]`, and not `history[-5:]`


class Purpose(NamedTuple):
    """Why the program keeps memory."""

    reason: str
    reader: Reader = Reader(None, "unknown")


@dataclass(eq=False)
class Cause:
    process: int
    growths: list[Growth] = field(
        default_factory=list
    )  # the largest first, once all have been gathered
    holders: list[tuple[int, Holder]] = field(default_factory=list)  # each with its bytes
    purpose: Purpose | None = None
    pinned: PinnedView | None = None
    graph: GraphGrowth | None = None
    store: Store | None = None

    def absorb(self, other: Cause) -> None:
        self.growths += other.growths
        self.holders += other.holders
        self.graph = self.graph or other.graph
        if self.pinned and other.pinned:
            self.pinned = self.pinned._replace(wasted=self.pinned.wasted + other.pinned.wasted)

    @property
    def kind(self) -> str:
        """Of the finding that it may become."""
        return "pinned_view" if self.pinned else "growth" if self.purpose else "leak"

    @property
    def holder(self) -> Holder | None:
        return max(self.holders, key=lambda pair: pair[0], default=(0, None))[1]

    @property
    def in_graph(self) -> bool:
        return any(holder.in_graph for _, holder in self.holders)

    @property
    def bytes(self) -> int:
        return self.pinned.wasted if self.pinned else sum(g.bytes for g in self._coexisting)

    @property
    def _coexisting(self) -> list[Growth]:
        """A function that is called from two lines grows twice, one after the other."""
        if not self.growths:
            return []
        top = max(self.growths, key=lambda growth: growth.bytes)
        return [
            growth
            for growth in self.growths
            if growth.began_ns <= top.released_ns and top.began_ns <= growth.released_ns
        ]

    @property
    def rows(self) -> Column:
        return np.concatenate([np.zeros(0, np.int32), *(growth.rows for growth in self.growths)])

    @property
    def rate(self) -> int:
        """Bytes a step, or else an iteration of the outermost loop that all its sites are in."""
        growths = self._coexisting
        if growths and growths[0].across_steps:
            return round(sum(growth.rate for growth in growths if growth.across_steps))
        fewest = min((growth.additions for growth in growths), default=1)
        return round(sum(growth.rate * round(growth.additions / fewest) for growth in growths))


def find_causes(history: History) -> list[Cause]:
    """The largest first."""
    by_holder, unheld = _gather(history)
    for graph in history.scans.growing_graphs(history.step_ends, history.min_steps):
        cause = by_holder.setdefault(("leak", container(graph.holder)), Cause(history.process))
        cause.holders.append((-1, graph.holder))  # below any holder of tensors
        cause.graph = graph
    causes = _merge_by_line(history, list(by_holder.values()))
    for growth in unheld:
        if joined := next((cause for cause in causes if _belongs_to(cause, growth)), None):
            joined.growths.append(growth)
        elif growth.across_steps:
            causes.append(Cause(history.process, [growth]))
    for cause in causes:
        cause.growths.sort(key=lambda growth: -growth.bytes)
    return sorted(causes, key=lambda cause: -cause.bytes)


def is_useless(history: History, graph: GraphGrowth) -> bool:
    """A graph that keeps its saved tensors is judged by what becomes of those."""
    first, last = graph.first, graph.last
    if graph.holder.bounded:
        return False
    if first.spent:  # backward has been through it, and cannot go again
        return last.spent - first.spent >= graph.steps / 2 and graph.nodes_per_step > 0
    if last.saving or last.spent or history.steps_are_guessed:
        return False
    stack = last.site.stack if isinstance(last.site, Site) else ()
    return not (stack and any(site.forward == stack for site in history.trace.sites))


def _candidates(history: History) -> tuple[list[Growth], list[Growth]]:
    """Blocks that grow in number or in size, and a few that a view may be pinning."""
    trace, by_site = history.trace, history.scans.by_site
    ends, least = history.step_ends, history.min_steps
    growing: list[Growth] = []
    lasting: list[Growth] = []
    for site, rows in blocks_by_site(trace, history.process, least, by_site):
        if site not in by_site:
            growth = growth_in_number(trace, site, rows, ends, least)
            growing += [growth] if growth and growth.across_steps else []
            continue
        growth = growth_in_size(trace, site, rows, ends, least)
        if growth := growth or growth_in_number(trace, site, rows, ends, least):
            growing.append(growth)
        else:
            serials = [serial for seen in by_site[site] for serial in seen.sample.serials]
            seen_rows = rows[np.isin(trace.blocks.serial[rows], serials)]
            lasting += filter(None, [lasting_blocks(trace, site, seen_rows, ends)])
    return growing, lasting


def _gather(history: History) -> tuple[dict[tuple[str, object], Cause], list[Growth]]:
    """The causes by their kind and holder, and the unused growth whose holder is unknown."""
    growing, lasting = _candidates(history)
    uses = Uses(history.trace, history.process, growing + lasting)
    by_holder: dict[tuple[str, object], Cause] = {}
    unheld, used = [], []

    def add(growth: Growth, holder: Holder | None, cause: Cause) -> None:
        cause.growths, cause.holders = [growth], [(growth.bytes, holder)] if holder else []
        place = container(holder) if holder else history.trace.sites[growth.site].location
        if (first := by_holder.setdefault((cause.kind, place), cause)) is not cause:
            first.absorb(cause)

    for growth in sorted(growing + lasting, key=lambda growth: -growth.bytes):
        scanned = _find_holder(history, growth)
        holder, pinned = scanned.holder if scanned else None, None
        if scanned and not scanned.holder.in_graph and not growth.resized:
            pinned = uses.pinned_view(growth, scanned.sample, history.thresholds.pinned_view_ratio)
        if pinned:
            add(growth, holder, Cause(history.process, pinned=pinned))
        elif growth in lasting or (growth.resized and not _extends(history, uses, growth, holder)):
            continue
        elif purpose := _purpose(history, uses, growth, holder):
            used.append((growth, holder, purpose))
        elif holder:
            add(growth, holder, Cause(history.process))
        else:
            unheld.append(growth)

    # One line may make both a result that is read and the tensors that its graph saves.
    for growth, holder, purpose in used:
        rest = None if growth.resized else uses.unread_part(growth)
        if rest and (scanned := _find_holder(history, rest)):
            other = scanned.holder
            counts = other.in_graph or ("leak", container(other)) in by_holder
            if counts and not _purpose(history, uses, rest, other):
                add(rest, other, Cause(history.process))
                continue
        add(growth, holder, Cause(history.process, purpose=purpose))
    return by_holder, unheld


def _extends(history: History, uses: Uses, growth: Growth, holder: Holder | None) -> bool:
    """Whether ever larger blocks carry on the ones before them."""
    if history.sees_uses:
        return uses.are_copied_on(growth)
    return bool(holder and not holder.transient)


def _purpose(history: History, uses: Uses, growth: Growth, holder: Holder | None) -> Purpose | None:
    """Recorded uses come first. The source speaks only for what no recording could show."""
    if holder and holder.via in ("hook", "cycle", "pack_hook") and not growth.resized:
        return None
    if holder and holder.via == "uncoalesced" and OPTIMIZER in holder.library_classes:
        return None  # it reads the same rows many times over
    if growth.resized:
        reads = uses.elsewhere(growth)
    elif not len(reads := uses.of_old_blocks(growth)):
        reads = uses.afterwards(growth, _REACH_IF_NOT_A_TAIL if holder and holder.read else _REACH)
    reader = uses.reader(growth, reads) if len(reads) else None
    if holder and holder.bounded and not holder.in_graph:
        return Purpose(BOUNDED, reader or Reader(None, "always"))
    if reader:
        return Purpose("it is read later", reader)
    if holder and holder.in_graph:
        return None
    if frame := uses.pointer_taken(growth):
        return Purpose("its pointer was handed out", Reader(frame, "afterwards"))
    if not holder:
        hidden = uses.escapes(growth) or (history.steps_are_guessed and uses.are_wrapped(growth))
        return Purpose("no operator shows its use") if hidden else None
    frames = (Frame(read.file, read.line) for read in holder.reads)
    reader = Reader(next(frames, None), "unknown")
    if holder.exported:
        return Purpose("the source saves it, samples it or waits for it to fill", reader)
    # No operator shows what NumPy or a sparse kernel reads, or what a program has yet to do.
    uses_unknown = holder.in_array or history.is_running or not history.sees_uses
    dropped = growth.began_ns < history.trace.processes[history.process].detail_from_ns
    uses_unknown = uses_unknown or dropped or uses.are_wrapped(growth)
    uses_unknown = uses_unknown or (history.is_detached and holder.read)
    if uses_unknown and holder.via in ("reference", "uncoalesced"):
        if holder.read:
            return Purpose("the source reads it", reader)
        if not is_fed_by_user(holder):
            return Purpose("a library keeps it, and may read it")
    return None


def _find_holder(history: History, growth: Growth) -> Scanned | None:
    """From the latest scan that saw these blocks, or else others like them.

    A holder that lasts has blocks of several additions. A running function has only its own.
    """
    blocks, of_site = history.trace.blocks, history.scans.by_site.get(growth.site, [])
    serials = blocks.serial[growth.rows] if of_site else ()

    def additions(seen: Scanned) -> int:
        return len(np.unique(growth.rounds[np.isin(serials, seen.sample.serials)]))

    def precedence(seen: Scanned) -> tuple[bool, bool, bool, int]:
        count = additions(seen)
        return count > 0, not seen.holder.transient, count > 1, seen.time_ns

    ranked = sorted(of_site, key=precedence, reverse=True)
    if ranked and (growth.resized or additions(ranked[0])):
        return ranked[0]
    # A function's own list that grew in an earlier call is the holder in this one too.
    likely = [
        seen
        for seen in ranked
        if not seen.holder.transient
        or ("[*]" in container(seen.holder) and len(seen.sample.serials) >= history.min_steps)
    ]
    if not likely:
        return None
    rows = np.flatnonzero((blocks.site == growth.site) & (blocks.process == history.process))
    alike = blocks.serial[from_main_operator(history.trace, rows, growth.rows)]
    return next((seen for seen in likely if np.isin(seen.sample.serials, alike).any()), None)


def _merge_by_line(history: History, causes: list[Cause]) -> list[Cause]:
    """Those that one line feeds are one, such as a hook on each of many layers."""
    by_line: dict[object, Cause] = {}
    for cause in causes:
        if cause.graph and not cause.growths and not is_useless(history, cause.graph):
            cause.graph = None
        holders = [holder for _, holder in cause.holders]
        sites = [history.trace.sites[growth.site] for growth in cause.growths[:8]]
        sites += [holder.graph.site for holder in holders if holder.graph]
        frames = (frame for site in sites if isinstance(site, Site) for frame in site.stack)
        cause.store = best_store(holders, frames)
        key = cause.kind, store_frame(cause.store) or id(cause)
        if (first := by_line.setdefault(key, cause)) is not cause:
            first.absorb(cause)
    return [cause for cause in by_line.values() if cause.growths or cause.graph]


def _belongs_to(cause: Cause, growth: Growth) -> bool:
    """Growth whose holder is unknown joins a graph that grew with it, or other such growth."""
    spans = [(other.began_ns, other.peak_ns) for other in cause.growths[:1]]
    if cause.graph:
        spans.append((cause.graph.began_ns, cause.graph.seen_ns))
    overlaps = any(begin < growth.peak_ns and growth.began_ns < end for begin, end in spans)
    return overlaps and cause.kind == "leak" and (cause.in_graph or not cause.holders)
