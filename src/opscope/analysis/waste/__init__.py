"""Memory that is freed late, allocated early or left idle, where that raises the peak.

Only what is live and unused at the peak can lower it, so the search starts there (holdings.py),
widens to the like blocks of every step (lives.py), and replays the timeline with each fix.

A *holder* is the user's line that keeps some memory, and its *holding* is that memory. A *position*
is an operator's number in order of time. *Sight* is what the trace does and does not show of uses.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import Annotated

import numpy as np
from msgspec import Struct

from opscope.analysis.leaks import explained_blocks
from opscope.analysis.options import threshold
from opscope.analysis.results import Finding, fold
from opscope.analysis.study import Study
from opscope.analysis.timeline import live_blocks
from opscope.analysis.waste.advice import advise
from opscope.analysis.waste.early import allocate_later
from opscope.analysis.waste.fixes import Fix
from opscope.analysis.waste.holdings import find_holdings, members
from opscope.analysis.waste.idle import set_aside
from opscope.analysis.waste.late import free_sooner
from opscope.analysis.waste.lives import Lives
from opscope.analysis.waste.program import Program, Stacks
from opscope.analysis.waste.uses import Sight, all_accesses
from opscope.trace.table import Column

KINDS = ("late_free", "early_alloc", "idle")  # from the least trouble to fix to the most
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


def blind_spots(study: Study) -> dict[str, str]:
    trace = study.trace
    if "accesses" not in trace.features:
        why = "the tensors that operators use were not recorded"
        if trace.format == "opscope":
            why = "needs run --level ops, without --steps"
    elif (sight := Sight(trace)).replays_graphs:
        why = "what a replayed device graph uses cannot be seen"
    elif sight.fuses.any():
        why = "what torch.compile's kernels use cannot be seen, so only the rest was examined"
    elif len(sight.opaque_ops):
        why = "what sparse and wrapper tensors use cannot be seen, so only the rest was examined"
    else:
        return {}
    return dict.fromkeys(KINDS, why)


def find(study: Study) -> list[Finding]:
    trace = study.trace
    if "accesses" not in trace.features or not len(trace.accesses):
        return []
    sight = Sight(trace)
    if sight.replays_graphs:
        return []
    stacks, explained = Stacks(trace), explained_blocks(study)
    found = [
        finding
        for device in study.timelines
        for finding in _advise_on(study, device, sight, stacks, explained)
    ]
    found.sort(key=lambda finding: -finding.bytes)
    return fold(found, lambda finding: (finding.kind, finding.location or finding.message))


def _advise_on(
    study: Study, device: str, sight: Sight, stacks: Stacks, explained: Column
) -> Iterator[Finding]:
    trace, timeline = study.trace, study.timelines[device]
    peak = timeline.peak
    # Beside an accelerator, the host's few tensors are not worth anyone's time.
    scale = max(each.peak for each in study.timelines.values()) if device == "cpu" else peak
    min_saving = study.options.of(Thresholds).min_saving
    enough = max(min_saving * scale, _MIN_BYTES if min_saving else 1)
    live = live_blocks(trace, device, timeline.peak_ns)
    live = live[~explained[live]]
    processes = np.unique(trace.blocks.process[live]).tolist()

    causes: dict[object, dict[str, list[Fix]]] = defaultdict(lambda: defaultdict(list))
    for process in processes:
        program = Program(trace, process, stacks)
        share = enough / len(processes)
        for fix in _fixes(study, device, program, sight, live, explained, share):
            holder = fix.holder
            causes[holder.sort, holder.line, holder.nameless][fix.kind].append(fix)

    for by_kind in causes.values():
        best, most = None, 0
        for fixes in (by_kind[kind] for kind in KINDS if by_kind[kind]):
            spans = reduce(add, (fix.spans for fix in fixes))
            saving = peak - max(spans.lowered_peak(timeline), *(fix.floor for fix in fixes))
            if saving >= enough and saving > _WORTH_THE_TROUBLE * most:
                best, most = fixes, saving
        if best:
            main = max(best, key=lambda fix: trace.blocks.size[fix.blocks].sum())
            blocks = np.unique(np.concatenate([fix.blocks for fix in best]))
            finding = advise(trace, main, blocks, most, device, peak)
            ranks = {trace.processes[fix.process].rank for fix in best if trace.processes}
            finding.ranks = sorted(rank for rank in ranks if rank is not None)
            finding.rank = trace.processes[main.process].rank if trace.processes else None
            yield finding


def _fixes(
    study: Study,
    device: str,
    program: Program,
    sight: Sight,
    live: Column,
    explained: Column,
    enough: float,
) -> Iterator[Fix]:
    trace, timeline = study.trace, study.timelines[device]
    if not len(program):
        return
    peak_ns = timeline.peak_ns
    holdings = find_holdings(program, sight, live, peak_ns, enough)
    if not holdings:
        return
    number = trace.strings.find(device)
    groups = [members(program, sight, holding, number) for holding in holdings]
    groups = [rows[~explained[rows]] for rows in groups]
    accesses = all_accesses(program, np.concatenate(groups))
    taken = np.zeros(len(trace.blocks), bool)
    for holding, rows in zip(holdings, groups, strict=True):
        rows = rows[~taken[rows]]  # so that no block is counted twice
        taken[rows] = True
        own = accesses.take(np.isin(accesses.block, rows))
        lives = Lives(program, sight, holding.holder, rows, own)
        if len(lives.rows):
            late = free_sooner(lives, peak_ns)
            early = allocate_later(lives, timeline, peak_ns, late)
            idle = set_aside(lives, peak_ns, study.options.of(Thresholds).idle_ops)
            yield from filter(None, (late, early, idle))
