"""Parameters that the ranks of a job should share, and that stop agreeing."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from opscope.analysis.detail import in_detail
from opscope.analysis.divergence.run import steps_at
from opscope.analysis.ranks import describe_ranks
from opscope.analysis.results import Finding, Place, Related, place
from opscope.log.codes import Role
from opscope.log.notes.process import ValuesLeftOut
from opscope.trace.lookup import at_rows
from opscope.trace.model import Trace
from opscope.trace.notes import notes_of
from opscope.trace.table import Column

KINDS = ("replica_drift",)

_LEAST_SHARED_STEPS = 2  # of agreeing updates, for a parameter that nothing broadcast


class Key(NamedTuple):
    """What a parameter is known by on every rank."""

    module: str
    size: int
    nth: int  # among those of that module and size


@dataclass
class Writes:
    """Those to one parameter on one rank, in order of time."""

    step: Column
    hash: Column
    site: Column
    op: Column  # the operator's name
    was_broadcast: bool

    def after(self, steps: Column) -> Column:
        """Its hash at the end of each step, or 0 before its first."""
        return at_rows(self.hash, np.searchsorted(self.step, steps, "right") - 1)


@dataclass
class Replica:
    parameters: dict[Key, Writes]
    steps: Column  # those that were completed, and are held in full
    places: dict[int, Place | None]  # by site
    names: dict[int, str]
    left_out: str  # why some values on a device were not recorded


def replica_of(trace: Trace) -> Replica | None:
    """Of the trace's first process, if it recorded values."""
    if "values" not in trace.features:
        return None
    values, blocks, ops, strings = trace.values, trace.blocks, trace.ops, trace.strings
    steps = trace.steps.take(trace.steps.process == 0)
    is_parameter = (blocks.category == strings.find("parameter")) & (blocks.process == 0)
    rows = np.flatnonzero(at_rows(is_parameter, values.block) & (values.op >= 0))
    # A fingerprint of a part would not stand for the whole.
    sizes = np.array([np.prod(x.shape) * x.itemsize for x in trace.layouts], float)
    rows = rows[sizes[values.layout[rows]] >= blocks.size[values.block[rows]]]
    rows = rows[np.lexsort((values.time_ns[rows], values.block[rows]))]
    step = steps_at(trace, 0, values.time_ns[rows])
    site, name = ops.site[values.op[rows]], ops.name[values.op[rows]]
    broadcast = _broadcast_blocks(trace)
    parameters: dict[Key, Writes] = {}
    seen: Counter[tuple[str, int]] = Counter()
    owners, starts = np.unique(values.block[rows], return_index=True)
    for block, own in zip(owners, np.split(np.arange(len(rows)), starts[1:]), strict=False):
        alike = strings[blocks.module[block]], int(blocks.size[block])
        hashes = values.hash[rows[own]]
        key = Key(*alike, seen[alike])
        parameters[key] = Writes(step[own], hashes, site[own], name[own], bool(broadcast[block]))
        seen[alike] += 1
    whole = in_detail(trace, 0, steps.begin_ns) & in_detail(trace, 0, steps.end_ns)
    on_device = blocks.device[values.block[rows]] != strings.find("cpu")
    if on_device.any() and trace.processes[0].state != "finished":  # its last values may be lost
        whole &= steps.number < step.max()
    return Replica(
        parameters,
        steps.number[whole],
        {each: place(trace.sites[each].location) for each in np.unique(site).tolist()},
        {each: strings[each] for each in np.unique(name).tolist()},
        next((note.data.reason for note in notes_of(trace, ValuesLeftOut)), ""),
    )


def _broadcast_blocks(trace: Trace) -> Column:
    """A mask of those that a broadcast wrote, or that torch's own code copied into from one."""
    accesses = trace.accesses
    syncs = np.array(
        [any(f.function == "_sync_module_states" for f in s.stack) for s in trace.sites]
    )
    sends = syncs[trace.ops.site] | (trace.ops.name == trace.strings.find("c10d::broadcast_"))
    written = np.isin(accesses.role, (Role.WRITE, Role.UPDATE))
    mask = np.zeros(len(trace.blocks) + 1, bool)
    mask[accesses.block[sends[accesses.op] & written]] = True
    return mask


def blind_spots(replicas: Mapping[int, Replica | None]) -> dict[str, str]:
    """Nothing is said of a job that was recorded without values, as most are."""
    reasons = [each.left_out for each in replicas.values() if each and each.left_out]
    if len(replicas) > 1 and reasons:
        return dict.fromkeys(KINDS, f"some values on a device were not recorded: {reasons[0]}")
    return {}


def find_drift(replicas: Mapping[int, Replica | None]) -> Finding | None:
    """The earliest, with a count of all the parameters that drifted."""
    ranks = {rank: each for rank, each in replicas.items() if each and not each.left_out}
    drifts = list(_drifts(ranks)) if len(ranks) > 1 else []
    if not drifts:
        return None
    step, key, is_exact = min(drifts, key=lambda drift: drift[0])
    odd, writer, row = _first_odd_write(ranks, key, step)
    writes, replica = ranks[writer].parameters[key], ranks[writer]
    others = sorted(ranks.keys() - set(odd))
    what = f"the parameter of {key.module}" if key.module else "a parameter"
    more = f", and {len(drifts) - 1:,} more followed" if len(drifts) > 1 else ""
    finding = Finding(
        kind=KINDS[0],
        severity="error",
        message=f"{'In' if is_exact else 'By'} step {step}, {what} on {describe_ranks(odd)} stopped"
        f" agreeing with {describe_ranks(others)}{more}.",
        rank=odd[0],
        ranks=odd,
        location=replica.places[int(writes.site[row])],
        op=replica.names[int(writes.op[row])],
        remedy="Make every rank apply the same update: average the gradients before the step, and"
        " run any code that changes weights or gradients on all ranks alike.",
        evidence={"step": step, "parameters": len(drifts)},
    )
    before = ranks[others[0]].parameters[key]
    if len(own := np.flatnonzero(before.step == step)):
        at = ranks[others[0]].places[int(before.site[own[-1]])]
        if at and at != finding.location:
            finding.related = [Related(f"rank {others[0]} writes it", at.file, at.line)]
    return finding


def _drifts(ranks: Mapping[int, Replica]) -> Iterator[tuple[int, Key, bool]]:
    """The step in which each shared parameter began to differ, and whether the one before is held.

    Replicas that agree again later, as with local steps between averages, are left alone.
    """
    first, *others = ranks.values()
    steps = first.steps
    for other in others:
        steps = np.intersect1d(steps, other.steps)
    for key in (key for key in first.parameters if all(key in o.parameters for o in others)):
        writes = [each.parameters[key] for each in ranks.values()]
        hashes = np.stack([own.after(steps) for own in writes])
        known = (hashes != 0).all(axis=0)
        agrees, own_steps = (hashes == hashes[0]).all(axis=0)[known], steps[known]
        if agrees.all():
            continue
        at = int(agrees.argmin())
        later = [own.hash[own.step > own_steps[at]] for own in writes]
        if agrees[at:].any() or len(reduce(np.intersect1d, later)):
            continue
        updates = len(np.unique(hashes[0][known][:at]))
        # Every rank may make its own parameter from the same seed, and then go its own way.
        if updates >= _LEAST_SHARED_STEPS or any(own.was_broadcast for own in writes):
            step = int(own_steps[at])
            yield step, key, step == 0 or step - 1 in own_steps


def _first_odd_write(
    ranks: Mapping[int, Replica], key: Key, step: int
) -> tuple[list[int], int, int]:
    """The ranks that went another way, one rank whose write shows it, and that write's row."""
    writes = {rank: each.parameters[key] for rank, each in ranks.items()}
    by_result: dict[int, list[int]] = defaultdict(list)
    for rank, own in writes.items():
        by_result[int(own.after(np.array(step)))].append(rank)
    usual = max(by_result.values(), key=len)
    odd = [rank for rank in ranks if rank not in usual]
    firsts = []
    for rank, peer in ((odd[0], usual[0]), (usual[0], odd[0])):
        own, other = writes[rank], writes[peer]
        during = np.flatnonzero(own.step == step)
        # What comes before the last value that both had is no cause: it includes a broadcast.
        shared = np.flatnonzero(np.isin(own.hash[during], other.hash[other.step <= step]))
        for row in during[shared.max(initial=-1) + 1 :][:1].tolist():
            is_own_line = ranks[rank].places[int(own.site[row])] not in ranks[peer].places.values()
            firsts.append((is_own_line, rank, row))
    # A line that only one rank ran is the cause, rather than the update that all ran.
    is_own_line, rank, row = max(firsts, key=lambda first: first[0], default=(False, odd[0], -1))
    is_a_tie = is_own_line and rank in usual and len(usual) == len(odd)
    return usual if is_a_tie else odd, rank, row
