"""Find what holds each pile that the program has no use for, and gather those of one cause."""

from __future__ import annotations

import numpy as np

from opscope.analysis.leaks import graphs, views
from opscope.analysis.leaks.cause import Cause, best_store
from opscope.analysis.leaks.excuses import is_reportable, is_used
from opscope.analysis.leaks.notes import Holder, Sample
from opscope.analysis.leaks.piles import Pile, blocks_by_site, find_pile, find_swelling
from opscope.analysis.leaks.subject import Subject
from opscope.analysis.leaks.use import Uses, sample
from opscope.analysis.study import Study
from opscope.trace.lookup import at_rows
from opscope.trace.table import Column

_MAX_CAUSES = 12  # of one process: each costs some passes over all blocks


def find_causes(study: Study, process: int) -> list[Cause]:
    subject = Subject(study, process)
    by_holder, unheld = _gather(subject)
    for holder, growth in graphs.growing(subject):
        cause = by_holder.setdefault(("leak", holder.stem), Cause(process))
        cause.holders.append((-1, holder))  # below any holder of tensors
        if cause.piles or graphs.is_useless(subject, holder, growth):
            cause.growth = growth
    causes = _merge_by_line(subject, list(by_holder.values()))
    _adopt(subject, causes, unheld)
    causes = [cause for cause in causes if cause.piles or cause.growth]
    causes.sort(key=lambda cause: -cause.bytes)
    return _join_views([cause for cause in causes[:_MAX_CAUSES] if is_reportable(subject, cause)])


def _candidates(subject: Subject) -> tuple[list[Pile], list[Pile], list[Pile]]:
    """Blocks that grow in number, one that grows in size, and a few that a view may be pinning."""
    trace, samples, ends = subject.trace, subject.scans.samples, subject.step_ends
    piles, swellings, lasting = [], [], []
    for site, rows in blocks_by_site(trace, subject.process, subject.min_steps, samples):
        if pile := find_pile(trace, site, rows, ends, subject.min_steps):
            if pile.across_steps or site in samples:
                piles.append(pile)
        elif site in samples:
            pile = find_swelling(trace, site, rows, ends)
            if pile and pile.additions >= subject.min_steps:
                swellings.append(pile)
            lasting += views.lasting(trace, site, rows, samples[site], ends)
    return piles, swellings, lasting


def _gather(subject: Subject) -> tuple[dict[tuple[str, str], Cause], list[Pile]]:
    """The causes by their kind and holder, and the unused piles whose holder is unknown."""
    piles, swellings, lasting = _candidates(subject)
    watched = [pile.rows[sample(pile)] for pile in piles]
    uses = Uses(subject.trace, watched + [pile.rows for pile in swellings + lasting])
    by_holder: dict[tuple[str, str], Cause] = {}
    unheld, used = [], []

    def add(pile: Pile, holder: Holder, pin: views.Pin | None = None) -> None:
        kind = "pinned_view" if pin else "leak"
        cause = by_holder.setdefault((kind, holder.stem), Cause(subject.process, kind))
        cause.absorb(Cause(subject.process, kind, [pile], [(pile.bytes, holder)], pin=pin))

    for pile in sorted(piles + swellings + lasting, key=lambda pile: -pile.bytes):
        holder, seen = _holder_of(subject, pile)
        may_pin = holder and not holder.in_graph and pile not in swellings
        pin = views.pin(subject.study, uses, pile, seen) if may_pin and seen else None
        if not pin and pile in lasting:
            continue
        if not pin and is_used(subject, uses, pile, holder, pile in swellings):
            used.append(pile)
        elif holder:
            add(pile, holder, pin)
        else:
            unheld.append(pile)

    # One line may make both a result that is read and the tensors that its graph saves.
    for pile in used:
        if pile not in swellings and (rest := uses.unread_part(pile)):
            holder, _ = _holder_of(subject, rest)
            counts = holder and (holder.in_graph or ("leak", holder.stem) in by_holder)
            if holder and counts and not is_used(subject, uses, rest, holder):
                add(rest, holder)
    return by_holder, unheld


def _holder_of(subject: Subject, pile: Pile) -> tuple[Holder | None, Sample | None]:
    """From the latest scan that saw blocks of this pile, or else others like them."""
    sightings = subject.scans.samples.get(pile.site, [])
    serials = subject.trace.blocks.serial[pile.rows] if sightings else ()
    sightings = sorted(sightings, key=lambda pair: (pair[0].transient, -pair[0].time_ns))
    for holder, seen in sightings:
        if np.isin(seen.serials, serials).any():
            return holder, seen
    # A function's own list that piled up in an earlier call is the holder in this one too.
    likely = [
        (holder, seen)
        for holder, seen in sightings
        if not holder.transient or ("[*]" in holder.stem and len(seen.serials) >= subject.min_steps)
    ]
    alike = _serials_like(subject, pile) if likely else ()
    return next((pair for pair in likely if np.isin(pair[1].serials, alike).any()), (None, None))


def _serials_like(subject: Subject, pile: Pile) -> Column:
    """Those of the site's blocks from the pile's main operator: a line can run several."""
    blocks, names = subject.trace.blocks, subject.trace.ops.name
    rows = np.flatnonzero((blocks.site == pile.site) & (blocks.process == subject.process))
    main = np.bincount(at_rows(names, blocks.op[pile.rows]), blocks.size[pile.rows]).argmax()
    return blocks.serial[rows[at_rows(names, blocks.op[rows]) == main]]


def _merge_by_line(subject: Subject, causes: list[Cause]) -> list[Cause]:
    """Those that one line feeds are one, such as a hook on each of many layers."""
    by_line: dict[object, Cause] = {}
    for cause in causes:
        cause.store = best_store(subject.trace, cause)
        key = cause.kind, cause.store.frame if cause.store else id(cause)
        if (first := by_line.setdefault(key, cause)) is not cause:
            first.absorb(cause)
    return list(by_line.values())


def _adopt(subject: Subject, causes: list[Cause], unheld: list[Pile]) -> None:
    """A pile whose holder is unknown joins the cause that grew along with it, or is its own."""
    for pile in unheld:
        if cause := next((cause for cause in causes if _may_adopt(cause, pile)), None):
            cause.piles.append(pile)
        elif pile.across_steps:
            causes.append(Cause(subject.process, piles=[pile]))
    for cause in causes:
        cause.piles.sort(key=lambda pile: -pile.bytes)


def _may_adopt(cause: Cause, pile: Pile) -> bool:
    spans = [(other.began_ns, other.peak_ns) for other in cause.piles[:1]]
    if cause.growth:
        spans.append((cause.growth.began_ns, cause.growth.seen_ns))
    overlaps = any(begin < pile.peak_ns and pile.began_ns < end for begin, end in spans)
    return overlaps and cause.kind == "leak" and (cause.in_graph or not cause.holders)


def _join_views(causes: list[Cause]) -> list[Cause]:
    """A view that holds a graph is fixed along with that leak."""
    leaks = {c.store.frame: c for c in causes if c.kind == "leak" and c.store and c.piles}
    kept = []
    for cause in causes:
        leak = leaks.get(cause.store.frame) if cause.pin and cause.store else None
        if leak and (leak.in_graph or leak.bytes > cause.bytes):
            leak.piles += cause.piles
        else:
            kept.append(cause)
    return kept
