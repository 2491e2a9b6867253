"""Decide which piles are leaks, and gather those that have one cause."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from opscope.analysis.leaks import graphs, views
from opscope.analysis.leaks.notes import Holder, Sample, Scans, Store
from opscope.analysis.leaks.piles import Pile, blocks_by_site, find_pile, find_swelling
from opscope.analysis.leaks.use import Uses, allocations_between, has_levelled_off, sample
from opscope.analysis.study import Study
from opscope.trace.lookup import at_rows
from opscope.trace.model import Trace
from opscope.trace.sites import Frame, Site
from opscope.trace.table import Column

_MAX_CAUSES = 12  # of one process: each costs some passes over all blocks
_NOTABLE_SHARE = 0.05  # of the peak, for a pile that does not last or that an inner loop makes
_SCANNED_BY = 25  # live blocks, at which even a loop of one line has had its holder sought
_SETUP = {"__init__", "__deepcopy__", "load_state_dict", "from_pretrained", "_load"}


@dataclass(eq=False)
class Cause:
    process: int
    kind: str = "leak"
    piles: list[Pile] = field(default_factory=list)  # the largest first, once it is settled
    holders: list[tuple[int, Holder]] = field(default_factory=list)  # each with its bytes
    growth: graphs.Growth | None = None
    pin: views.Pin | None = None
    store: Store | None = None

    @property
    def holder(self) -> Holder | None:
        return max(self.holders, key=lambda pair: pair[0], default=(0, None))[1]

    @property
    def in_graph(self) -> bool:
        return any(holder.in_graph for _, holder in self.holders)

    @property
    def bytes(self) -> int:
        return self.pin.wasted if self.pin else sum(pile.bytes for pile in self._coexisting)

    @property
    def _coexisting(self) -> list[Pile]:
        """A function that is called from two lines makes two piles, one after the other."""
        if not self.piles:
            return []
        top = max(self.piles, key=lambda pile: pile.bytes)
        return [
            pile
            for pile in self.piles
            if pile.began_ns <= top.released_ns and top.began_ns <= pile.released_ns
        ]

    @property
    def rows(self) -> Column:
        return np.concatenate([np.zeros(0, np.int32), *(pile.rows for pile in self.piles)])

    @property
    def rate(self) -> int:
        """Bytes a step, or else an iteration of the outermost loop that all its sites are in."""
        piles = self._coexisting
        if piles and piles[0].across_steps:
            return round(sum(pile.rate for pile in piles if pile.across_steps))
        fewest = min((pile.additions for pile in piles), default=1)
        return round(sum(pile.rate * round(pile.additions / fewest) for pile in piles))


def find_causes(study: Study, process: int) -> list[Cause]:
    return _Judge(study, process).causes()


class _Judge:
    def __init__(self, study: Study, process: int) -> None:
        self._study, self._trace, self._process = study, study.trace, process
        self._least = study.options.leak_min_steps
        self._scans = Scans(study.trace, process)
        self._step_ends = study.trace.steps.end_ns[study.trace.steps.process == process]
        self._sees_uses = "accesses" in study.trace.features

    def causes(self) -> list[Cause]:
        trace, samples = self._trace, self._scans.samples
        piles, swellings, singles = [], [], []
        for site, rows in blocks_by_site(trace, self._process, self._least, samples):
            if pile := find_pile(trace, site, rows, self._step_ends, self._least):
                piles += [pile] if pile.across_steps or site in samples else []
            elif site in samples:
                pile = find_swelling(trace, site, rows, self._step_ends)
                swellings += [pile] if pile and pile.additions >= self._least else []
                singles += views.lasting(trace, site, rows, samples[site], self._step_ends)
        watched = [pile.rows[sample(pile)] for pile in piles]
        self._uses = Uses(trace, watched + [pile.rows for pile in swellings + singles])

        by_stem: dict[tuple[str, str], Cause] = {}
        unheld = []
        for pile in sorted(piles + swellings + singles, key=lambda pile: -pile.bytes):
            holder, seen = self._holder_of(pile)
            pin = None
            if holder and seen and not holder.in_graph and pile not in swellings:
                pin = views.pin(self._study, self._uses, pile, seen)
            if not pin and (pile in singles or self._is_used(pile, holder, pile in swellings)):
                continue
            if not holder:
                unheld.append(pile)
                continue
            kind = "pinned_view" if pin else "leak"
            cause = by_stem.setdefault((kind, holder.stem), Cause(self._process, kind))
            cause.piles.append(pile)
            cause.holders.append((pile.bytes, holder))
            cause.pin = views.together(cause.pin, pin)
        for holder, growth in graphs.growing(trace, self._scans, self._step_ends, self._least):
            cause = by_stem.setdefault(("leak", holder.stem), Cause(self._process))
            cause.holders.append((-1, holder))
            if graphs.is_useless(trace, self._process, holder, growth) or cause.piles:
                cause.growth = growth
        causes = self._merged(list(by_stem.values()))
        self._adopt(causes, unheld)
        causes = [cause for cause in causes if cause.piles or cause.growth]
        causes.sort(key=lambda cause: -cause.bytes)
        return self._distinct([c for c in causes[:_MAX_CAUSES] if self._stands(c)])

    def _holder_of(self, pile: Pile) -> tuple[Holder | None, Sample | None]:
        """The latest scan that saw blocks of this pile, or else of the same site."""
        sightings = self._scans.samples.get(pile.site, [])
        serials = self._trace.blocks.serial[pile.rows] if sightings else ()
        for holder, seen in sorted(sightings, key=lambda s: (s[0].transient, -s[0].time_ns)):
            if np.isin(seen.serials, serials).any():
                return holder, seen
        lasting = [pair for pair in sightings if not pair[0].transient]
        alike = self._serials_like(pile) if lasting else ()
        found = (pair for pair in reversed(lasting) if np.isin(pair[1].serials, alike).any())
        return next(found, (None, None))

    def _serials_like(self, pile: Pile) -> Column:
        """Those of the site's blocks from the pile's main operator: a line can run several."""
        blocks, names = self._trace.blocks, self._trace.ops.name
        rows = np.flatnonzero((blocks.site == pile.site) & (blocks.process == self._process))
        main = np.bincount(at_rows(names, blocks.op[pile.rows]), blocks.size[pile.rows]).argmax()
        return blocks.serial[rows[at_rows(names, blocks.op[rows]) == main]]

    def _is_used(self, pile: Pile, holder: Holder | None, swelling: bool) -> bool:
        if holder and holder.via in ("hook", "cycle") and not swelling:
            return False
        if holder and not holder.in_graph:
            if holder.bounded or holder.exported:
                return True
            # No operator shows what NumPy reads, or what a running program has yet to do.
            running = self._trace.processes[self._process].state == "running"
            blind = holder.in_array or running or not self._sees_uses
            if blind and holder.via == "reference" and (holder.read or not holder.is_fed_by_user):
                return True
        if not holder and not self._has_real_steps() and self._uses.are_wrapped(pile):
            return True  # no operator shows their use, and no holder speaks against it
        if swelling:
            return self._uses.used_elsewhere(pile.rows, pile.site)
        return self._uses.needed(pile)

    def _merged(self, causes: list[Cause]) -> list[Cause]:
        """Those that one line feeds are one, such as a hook on each of many layers."""
        by_line: dict[object, Cause] = {}
        for cause in causes:
            cause.store = _best_store(self._trace, cause)
            key = cause.kind, cause.store.frame if cause.store else id(cause)
            if (first := by_line.setdefault(key, cause)) is not cause:
                first.piles += cause.piles
                first.holders += cause.holders
                first.growth = first.growth or cause.growth
                first.pin = views.together(first.pin, cause.pin)
        return list(by_line.values())

    def _adopt(self, causes: list[Cause], unheld: list[Pile]) -> None:
        """A pile whose holder is unknown joins the cause that grew along with it."""
        for pile in unheld:
            for cause in causes:
                spans = [(other.began_ns, other.peak_ns) for other in cause.piles[:1]]
                if cause.growth:
                    spans.append((cause.growth.began_ns, cause.growth.seen_ns))
                overlaps = any(a < pile.peak_ns and pile.began_ns < b for a, b in spans)
                if overlaps and cause.kind == "leak" and (cause.in_graph or not cause.holders):
                    cause.piles.append(pile)
                    break
            else:
                causes += [Cause(self._process, piles=[pile])] if pile.across_steps else []
        for cause in causes:
            cause.piles.sort(key=lambda pile: -pile.bytes)

    def _stands(self, cause: Cause) -> bool:
        trace, options, ends = self._trace, self._study.options, self._step_ends
        if cause.growth and graphs.is_useless(trace, self._process, cause.holder, cause.growth):
            return True
        pile, holder = cause.piles[0], cause.holder
        lasts = not len(ends) or pile.released_ns >= ends[-1] or pile.remade
        peak = self._study.timelines[trace.strings[trace.blocks.device[pile.rows[0]]]].peak
        # A graph that is carried past one update after another is never meant.
        carried = cause.in_graph and pile.across_steps and self._has_real_steps()
        if cause.bytes < _NOTABLE_SHARE * peak and not (carried or (lasts and pile.across_steps)):
            return False
        if cause.pin:
            return cause.bytes >= options.pinned_view_min_bytes
        if cause.rate < options.leak_min_bytes and not carried:
            return False
        if (not holder and not lasts) or self._serves_models_in_use(cause):
            return False
        guessed = trace.format == "opscope" and not (self._sees_uses or self._has_real_steps())
        if guessed and not holder and pile.additions < _SCANNED_BY:
            return False  # no holder, no uses and no steps but a guess: too little to go on
        if holder and holder.function == "forward" and holder.via == "reference":
            return False  # a model's own variable, within one call
        if cause.in_graph and self._awaits_backward(cause):
            return False
        if not pile.across_steps and not cause.in_graph and not self._is_a_working_loop(cause):
            return False
        if self._is_one_calls_result(cause):
            return False
        return not has_levelled_off(trace, self._process, pile)

    def _serves_models_in_use(self, cause: Cause) -> bool:
        """Gradients and optimizer state belong to parameters, which here do not pile up."""
        blocks, strings = self._trace.blocks, self._trace.strings
        kinds = {strings[blocks.category[pile.rows[0]]] for pile in cause.piles}
        grads = all(holder.path.endswith(".grad") for _, holder in cause.holders)
        return kinds == {"optimizer_state"} or (bool(cause.holders) and grads)

    def _is_one_calls_result(self, cause: Cause) -> bool:
        """What a library's loop gathers, such as the scores of `generate`, was asked for."""
        trace, pile, holder = self._trace, cause.piles[0], cause.holder
        if not holder or holder.is_fed_by_user or holder.via != "reference" or cause.in_graph:
            return False
        if pile.across_steps and self._has_real_steps():
            return False
        site = trace.sites[pile.site]
        if not site.library_location:
            return not pile.across_steps
        made = allocations_between(trace, self._process, pile.began_ns, pile.peak_ns)
        return all(site.location in trace.sites[other].stack for other in np.flatnonzero(made))

    def _has_real_steps(self) -> bool:
        return self._trace.processes[self._process].step_source != "loop"

    def _awaits_backward(self, cause: Cause) -> bool:
        """A graph that backward goes through may hold more than it reads."""
        trace, pile = self._trace, cause.piles[0]
        survived = np.searchsorted(self._step_ends, [pile.peak_ns, pile.released_ns])
        if self._has_real_steps() and survived[1] - survived[0] >= 2:
            return False
        stacks = {trace.sites[one.site].stack for one in cause.piles}
        through = np.array([bool(site.node) and site.forward in stacks for site in trace.sites])
        if not through.any():
            return False
        spans = (pile.began_ns, pile.peak_ns), (pile.peak_ns, pile.released_ns)
        during, after = (allocations_between(trace, self._process, *s)[through] for s in spans)
        return bool(after.any() and not (pile.across_steps and during.any()))

    def _is_a_working_loop(self, cause: Cause) -> bool:
        """As opposed to one that copies, loads or builds something of a fixed size."""
        trace, pile = self._trace, cause.piles[0]
        if cause.holder and cause.holder.via == "cycle":
            return True
        if pile.additions < 2 * self._least or (cause.store and cause.store.how == "gather"):
            return False
        if any(frame.function in _SETUP for frame in trace.sites[pile.site].stack):
            return False
        if self._has_real_steps() and 2 * pile.repeats >= max(len(self._step_ends), self._least):
            return False  # it is part of every step
        made = allocations_between(trace, self._process, pile.began_ns, pile.peak_ns)
        made[[one.site for one in cause.piles]] = 0
        return int(made.sum()) >= pile.additions - 1

    def _distinct(self, causes: list[Cause]) -> list[Cause]:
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


def _best_store(trace: Trace, cause: Cause) -> Store | None:
    """Of the statements that name the holder, the one nearest to where the memory comes from."""
    sites = [trace.sites[pile.site] for pile in cause.piles[:8]]
    heads = [holder.graph.site for _, holder in cause.holders if holder.graph]
    frames: set[Frame] = set()
    for site in (*sites, *heads):
        frames.update(site.stack if isinstance(site, Site) else ())

    def rank(store: Store) -> tuple[int, int]:
        near = [frame for frame in frames if frame.file == store.file]
        runs = any(store.line <= frame.line <= store.last_line for frame in near)
        loops = store.loop and any(store.loop[0] <= f.line <= store.loop[1] for f in near)
        beside = any(frame.function == (store.function or "<module>") for frame in near)
        distance = min((abs(store.line - frame.line) for frame in near), default=0)
        return store.score + 2 * runs + 2 * bool(loops) + beside, -distance

    stores = [s for _, holder in cause.holders for s in holder.stores if s.how != "retain_graph"]
    return max(stores, key=rank, default=None)
