"""Memory that is freed late, allocated early or left idle, where that raises the peak.

Only what is live and unused at the peak can lower it, so the search starts there (holders.py) and
widens to the same blocks in every step (lifetimes.py). Each fix (late_free.py, early_alloc.py and
idle.py) is checked against the user's source (edits/), and the timeline is replayed with it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from operator import add
from typing import Annotated

import numpy as np
from msgspec import Struct

from opscope.analysis.context import Context
from opscope.analysis.leaks import explained_blocks
from opscope.analysis.options import threshold
from opscope.analysis.results import Finding, one_per_cause
from opscope.analysis.timeline import live_blocks
from opscope.analysis.unobserved import opaque_ops
from opscope.analysis.waste.early_alloc import allocate_later
from opscope.analysis.waste.fixes import Fix
from opscope.analysis.waste.holders import find_candidates, members
from opscope.analysis.waste.idle import set_aside
from opscope.analysis.waste.late_free import free_sooner
from opscope.analysis.waste.lifetimes import Lifetimes, used_unobserved
from opscope.analysis.waste.program import Program
from opscope.analysis.waste.sites import Sites
from opscope.analysis.waste.source import Source
from opscope.analysis.waste.variables import Unproven
from opscope.analysis.waste.wording import describe
from opscope.log.notes.uses import SourceFile
from opscope.trace.notes import notes_of

KINDS = ("late_free", "early_alloc", "idle")  # from the least trouble to fix to the most
_IN_DOUBT = (Unproven, RecursionError)  # the latter for source that is too deep to follow
_MIN_BYTES = 16 * 1024
_WORTH_THE_TROUBLE = 2.5  # times the saving of an easier fix


class Thresholds(Struct, frozen=True):
    min_saving: Annotated[
        float, threshold("SHARE", "leave out advice that lowers the peak by less", ge=0, le=1)
    ] = 0.02
    idle_ops: Annotated[
        int,
        threshold("N", "operators between two uses that make a block idle, as do 3 steps", ge=1),
    ] = 3000


def blind_spots(context: Context) -> dict[str, str]:
    trace = context.trace
    if "accesses" not in trace.features:
        why = "the tensors that operators use were not recorded"
        if trace.is_recording:
            why = "needs run --level ops, without --steps"
    elif (sites := context.once(_sites)).graphed.any():
        why = "what a replayed device graph uses cannot be seen"
    elif _beside_own_streams(context):
        why = "a stream that the program chose may still be using what its lines are done with"
    elif sites.compiled.any():
        why = "what torch.compile's kernels use cannot be seen, so only the rest was examined"
    elif len(opaque_ops(trace)):
        why = "what sparse and wrapper tensors use cannot be seen, so only the rest was examined"
    else:
        return {}
    return dict.fromkeys(KINDS, why)


def find(context: Context) -> list[Finding]:
    trace = context.trace
    if "accesses" not in trace.features or not len(trace.accesses):
        return []
    if context.once(_sites).graphed.any():  # a replay uses its tensors with no event at all
        return []
    search = _Search(context)
    devices = sorted(set(context.timelines) - _beside_own_streams(context))
    found = [finding for device in devices for finding in search.findings(device)]
    found.sort(key=lambda finding: -finding.bytes)
    return one_per_cause(found, lambda finding: (finding.kind, finding.location or finding.message))


def _sites(context: Context) -> Sites:
    return Sites(context.trace)


def _beside_own_streams(context: Context) -> set[str]:
    """The accelerators, if the user's code makes streams: then a variable may be a guard."""
    makes_streams = any("Stream(" in note.data.text for note in notes_of(context.trace, SourceFile))
    return set(context.timelines) - {"cpu"} if makes_streams else set()


class _Search:
    def __init__(self, context: Context) -> None:
        self.context, self.trace = context, context.trace
        self.thresholds = context.options.of(Thresholds)
        self.sites, self.source = context.once(_sites), Source(context.trace)
        self.explained = explained_blocks(context)
        self.unobserved = used_unobserved(context.trace, self.sites)

    def findings(self, device: str) -> Iterator[Finding]:
        trace, timelines = self.trace, self.context.timelines
        timeline, min_saving = timelines[device], self.thresholds.min_saving
        # Beside an accelerator, the host's few tensors are not worth anyone's time.
        scale = max(each.peak for each in timelines.values()) if device == "cpu" else timeline.peak
        enough = max(min_saving * scale, _MIN_BYTES if min_saving else 1)
        processes = np.unique(trace.blocks.process[live_blocks(trace, device, timeline.peak_ns)])

        causes: dict[object, dict[str, list[Fix]]] = defaultdict(lambda: defaultdict(list))
        for process in processes.tolist():
            program = Program(trace, process, self.sites)
            for fix in self._fixes(program, device, enough / len(processes)):
                holder = fix.lifetimes.holder
                causes[holder.contents, holder.line, holder.nameless][fix.kind].append(fix)

        for by_kind in causes.values():
            best, most = [], 0
            for fixes in (by_kind[kind] for kind in KINDS if by_kind[kind]):
                lowered = reduce(add, (fix.savings for fix in fixes)).lowered_peak(timeline)
                saving = timeline.peak - max(lowered, *(fix.floor for fix in fixes))
                if saving >= enough and saving > _WORTH_THE_TROUBLE * most:
                    best, most = fixes, saving
            if best:
                yield self._finding(best, most, timeline.peak)

    def _finding(self, fixes: list[Fix], saving: int, peak: int) -> Finding:
        """There is a fix for each process that runs the line."""
        main = max(fixes, key=lambda fix: fix.lifetimes.size[fix.chosen].sum())
        blocks = np.unique(np.concatenate([fix.lifetimes.rows[fix.chosen] for fix in fixes]))
        finding = describe(main, self.source, blocks, saving, peak)
        processes = self.trace.processes
        ranks = {processes[fix.lifetimes.program.process].rank for fix in fixes}
        finding.ranks = sorted(rank for rank in ranks if rank is not None)
        finding.rank = processes[main.lifetimes.program.process].rank
        return finding

    def _fixes(self, program: Program, device: str, enough: float) -> list[Fix]:
        trace, source, timeline = self.trace, self.source, self.context.timelines[device]
        peak_ns = timeline.peak_ns
        live = live_blocks(trace, device, peak_ns)
        live = live[~self.explained[live]]
        candidates = find_candidates(program, source, live, peak_ns, enough) if len(program) else []
        groups = {c.holder: members(program, c, trace.strings.find(device)) for c in candidates}
        # Dropping a variable frees all that it holds, so one escaped pointer rules it out.
        groups = {h: rows for h, rows in groups.items() if not self.unobserved[rows].any()}
        if not groups:
            return []
        accesses = program.accesses(np.concatenate(list(groups.values())))
        taken = self.explained.copy()
        fixes = []
        for holder, rows in groups.items():
            rows = rows[~taken[rows]]  # so that no block is counted twice
            taken[rows] = True
            life = Lifetimes(program, holder, rows, accesses.take(np.isin(accesses.block, rows)))
            if not len(life.rows):
                continue
            late = None
            with suppress(*_IN_DOUBT):
                fixes.append(late := free_sooner(life, source, peak_ns))
            with suppress(*_IN_DOUBT):
                fixes.append(allocate_later(life, source, timeline, late))
            with suppress(*_IN_DOUBT):
                fixes.append(set_aside(life, source, peak_ns, self.thresholds.idle_ops))
        return [fix for fix in fixes if fix]
