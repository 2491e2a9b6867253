"""Places the entries of an allocator's history, which may have no times, among operators.

The engine notes when an operator first meets each storage. That is an upper bound on the time of
its allocation, and of every entry before it. Entries go as late as those bounds allow, so a block
never seems to be freed before its last use. Their order, and so the peak, is the history's own
whatever is matched. An entry's own time, where it has one, is a closer bound.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from opscope.capture.engine import Engine
from opscope.common.paths import CAPTURE_FOLDER
from opscope.log.notes.devices import pool_number

if TYPE_CHECKING:
    from opscope.capture.devices.ledger import Ledger

_CLOCK_SLACK_NS = 5000
_NATIVE_SOURCES = (".c", ".cc", ".cpp", ".cu", ".h")
_ACTIONS = {"alloc", "free_completed", "oom"}
_ACTIONS |= {"segment_alloc", "segment_free", "segment_map", "segment_unmap"}


@dataclass(slots=True)
class Entry:
    action: str
    address: int
    size: int
    stream: int
    site: int
    time: int = 0
    pool: int = 0
    own_ns: int | None = None  # by the allocator's clock, rounded up


class Sighting(NamedTuple):
    address: int
    size: int
    time: int
    site: int
    allocated_after: int  # when its operator began, if it was an output; otherwise 0


class Stacks:
    """Turns a history's items into entries, and their frames into sites."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._sites: dict[tuple[tuple[str, int, str], ...], int] = {(): 0}

    def entries(self, trace: list[dict[str, Any]], with_free_sites: bool) -> list[Entry]:
        """A free that took no stack of its own repeats that of its allocation."""
        entries = []
        known: dict[tuple[int, ...], int] = {}  # within a snapshot, equal frames are one object
        requested: dict[int, int] = {}

        def site_of(item: dict[str, Any]) -> int:
            frames = item.get("frames", ())
            site = known.get(key := tuple(map(id, frames)))
            return known.setdefault(key, self._site(frames)) if site is None else site

        for item in trace:
            action = item["action"]
            if action in _ACTIONS:
                address, pool = item.get("addr", 0), 0
                if action == "free_completed":  # it may come in the middle of another allocation
                    site = requested.pop(address, 0)
                else:
                    site = site_of(item)
                    if action != "alloc":
                        pool = pool_number(item.get("pool_id", (0, 0)))
                own_ns = 1000 * (item["time_us"] + 1) if "time_us" in item else None
                size, stream = item["size"], item["stream"]
                entries.append(Entry(action, address, size, stream, site, 0, pool, own_ns))
            elif with_free_sites and action == "free_requested":
                requested[item["addr"]] = site_of(item)
        return entries

    def _site(self, frames: list[dict[str, Any]]) -> int:
        kept: list[tuple[str, int, str]] = []
        for frame in frames:
            if frame["filename"].startswith(CAPTURE_FOLDER):
                kept.clear()  # the Python engine ran the operator: these frames are its doing
            elif frame["line"] > 0 and not frame["filename"].endswith(_NATIVE_SOURCES):
                kept.append((frame["filename"], frame["line"], frame["name"]))
        stack = tuple(kept)
        if stack not in self._sites:
            self._sites[stack] = self._engine.site_of(stack)
        return self._sites[stack]


def place(
    entries: list[Entry], sightings: list[Sighting], ledger: Ledger, until: int
) -> list[Entry]:
    """Set the entries' times, which end by `until`, and the sites of operators' outputs."""
    matches = _match(entries, _of_new_blocks(sightings, ledger))
    bounds = [until] * len(entries)
    for position, seen in matches.items():
        bounds[position] = seen.time
    outputs = sorted(position for position, seen in matches.items() if seen.allocated_after)
    for position, following in pairwise([*outputs, len(entries)]):
        if position + 1 < following:
            last = _end_of_operator(entries, position, following, matches)
            bounds[last] = min(bounds[last], matches[position].time)
        entries[position].site = matches[position].site
    # The allocator's clock is only close to ours. If it puts an output before its operator began,
    # or an entry before the last reading, it is behind by at least that.
    earliest = {0: ledger.read_ns} | {at: matches[at].allocated_after + 1 for at in outputs}
    own = ((entries[at].own_ns, time) for at, time in earliest.items() if entries)
    behind = max([0, *(time - own_ns for own_ns, time in own if own_ns is not None)])
    time, shift = until + 1, behind + _CLOCK_SLACK_NS
    for entry, bound in zip(reversed(entries), reversed(bounds), strict=True):
        if entry.own_ns is not None and entry.own_ns + shift < bound:
            bound = entry.own_ns + shift
        entry.time = time = bound if bound < time else time - 1
    return entries


def _of_new_blocks(sightings: list[Sighting], ledger: Ledger) -> list[Sighting]:
    """In order of time, without the first sight of a block that an earlier reading gave."""
    new, addresses = [], set()
    for seen in sorted(sightings, key=attrgetter("time")):
        old = seen.allocated_after <= ledger.read_ns and seen.address not in addresses
        if not (old and ledger.size_at(seen.address) == seen.size):
            new.append(seen)
        addresses.add(seen.address)
    return new


def _match(entries: list[Entry], sightings: list[Sighting]) -> dict[int, Sighting]:
    """Sightings by the position of their allocation. Addresses recur, so work back from the end."""
    allocations = [position for position, entry in enumerate(entries) if entry.action == "alloc"]
    by_address = defaultdict(list)
    for position in allocations:
        by_address[entries[position].address].append(position)
    matches: dict[int, Sighting] = {}
    limit = len(entries)  # what is seen before an operator begins was allocated before its outputs
    later_outputs: list[tuple[int, int]] = []
    earlier_outputs = sum(seen.allocated_after > 0 for seen in sightings)
    for seen in reversed(sightings):
        earlier_outputs -= seen.allocated_after > 0
        while later_outputs and -later_outputs[0][0] > seen.time:
            limit = min(limit, heapq.heappop(later_outputs)[1])
        candidates = by_address[seen.address]
        del candidates[bisect_left(candidates, limit) :]
        if (found := _best(entries, candidates, seen.size)) is None:
            continue
        position = candidates[found]
        del candidates[found:]
        matches[position] = seen
        # An output that was not really new must not crowd out those before it.
        if seen.allocated_after and 2 * bisect_left(allocations, position) + 8 >= earlier_outputs:
            heapq.heappush(later_outputs, (-seen.allocated_after, position))
    return matches


def _best(entries: list[Entry], candidates: list[int], size: int) -> int | None:
    """The latest of just that size, or else with room for it: some formats are padded."""
    if candidates and entries[candidates[-1]].size == size:
        return len(candidates) - 1
    recent = range(len(candidates))[:-9:-1]
    fitting = [index for index in recent if entries[candidates[index]].size >= size]
    exact = (index for index in fitting if entries[candidates[index]].size == size)
    return next(exact, fitting[0] if fitting else None)


def _end_of_operator(
    entries: list[Entry], output: int, next_output: int, matches: dict[int, Sighting]
) -> int:
    """The last entry of the operator that allocated `output`, whose workspaces often follow it."""
    site = entries[output].site
    next_site = entries[next_output].site if next_output < len(entries) else None
    last = output
    for position in range(output + 1, next_output):
        entry = entries[position]
        if entry.action == "free_completed":
            if not _frees_workspace(entries, position, matches):
                break
            last = position
        elif entry.site == next_site != site:
            break
        elif entry.site == site != next_site and site:
            last = position
    return last


def _frees_workspace(entries: list[Entry], free: int, matches: dict[int, Sighting]) -> bool:
    """Whether the block is a recent one that no operator was seen to touch."""
    for position in range(free - 1, max(free - 64, -1), -1):
        entry = entries[position]
        if entry.action == "alloc" and entry.address == entries[free].address:
            return position not in matches
    return False
