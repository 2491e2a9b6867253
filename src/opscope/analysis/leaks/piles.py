"""Find the sites whose live blocks grow in number, whatever the reason."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from opscope.analysis.backward import backward_sites
from opscope.log.codes import Origin
from opscope.trace.model import BEFORE, Trace
from opscope.trace.table import Column

SLICE = 1 << 20


@dataclass(eq=False)
class Pile:
    """The blocks of one site that were live when there were most of them."""

    site: int
    rows: Column  # in order of allocation
    rounds: Column  # for each, how many additions to the pile came before its own
    across_steps: bool  # or else within an inner loop
    additions: int  # steps or iterations in which it grew
    rate: float  # bytes a step or an iteration
    bytes: int
    began_ns: int
    peak_ns: int
    released_ns: int  # when the site's live blocks had fallen to half
    remade: bool = False  # each step replaces all of it with a larger one
    repeats: int = 1  # how often the site had a pile of half its size


def blocks_by_site(
    trace: Trace, process: int, least: int, also: Iterable[int]
) -> Iterator[tuple[int, Column]]:
    """In order of allocation, for the sites that ever had `least` live blocks, and for `also`.

    What backward frees was there for a purpose, and is left out.
    """
    blocks = trace.blocks
    backward = backward_sites(trace)
    own = (blocks.alloc_ns != BEFORE) & (blocks.origin != Origin.INHERITED)
    if len(trace.processes) > 1:
        own &= blocks.process == process
    if backward.any():
        for start in range(0, len(own), SLICE):
            part = slice(start, start + SLICE)
            # A gradient that replaces another is freed in backward too, but was also made there.
            own[part] &= ~backward[blocks.free_site[part]] | backward[blocks.site[part]]
    wanted = np.zeros(len(trace.sites), bool)
    wanted[list(also)] = True
    slices = list(_in_time_order(blocks.alloc_ns, own))
    carried = np.zeros(0, np.int32)
    for rows in slices:
        rows = np.concatenate([carried, rows])
        rows = _sorted_by_site(trace, rows[~wanted[blocks.site[rows]]])
        sites, alloc, free = blocks.site[rows], blocks.alloc_ns[rows], blocks.free_ns[rows]
        ahead = least - 1
        outlives = (sites[:-ahead] == sites[ahead:]) & (free[:-ahead] > alloc[ahead:])
        wanted[sites[:-ahead][outlives]] = True
        carried = rows[free > alloc.max(initial=0)]
    rows = np.concatenate([carried[:0], *(rows[wanted[blocks.site[rows]]] for rows in slices)])
    del slices
    rows = _sorted_by_site(trace, rows)
    edges = np.flatnonzero(np.diff(blocks.site[rows])) + 1
    for part_rows in np.split(rows, edges) if len(rows) else ():
        devices = blocks.device[part_rows]
        for device in np.flatnonzero(np.bincount(devices)):
            yield int(blocks.site[part_rows[0]]), part_rows[devices == device]


def _in_time_order(alloc_ns: Column, own: Column) -> Iterator[Column]:
    if (alloc_ns[1:] >= alloc_ns[:-1]).all():
        for start in range(0, len(own), SLICE):
            yield (np.flatnonzero(own[start : start + SLICE]) + start).astype(np.int32)
        return
    rows = np.flatnonzero(own).astype(np.int32)
    times = alloc_ns[rows]
    if (times[1:] < times[:-1]).any():
        rows = rows[np.argsort(times, kind="stable")]
    del times
    yield from np.split(rows, range(SLICE, len(rows), SLICE))


def _sorted_by_site(trace: Trace, rows: Column) -> Column:
    sites = trace.blocks.site[rows]
    small = len(trace.sites) <= 2**16  # NumPy sorts 16 bits in linear time
    return rows[np.argsort(sites.astype(np.uint16) if small else sites, kind="stable")]


def find_pile(trace: Trace, site: int, rows: Column, step_ends: Column, least: int) -> Pile | None:
    """Growth from step to step, or failing that from one run of the site to the next."""
    blocks = trace.blocks
    alloc, free = blocks.alloc_ns[rows], blocks.free_ns[rows]
    # Most sites never have `least` blocks at once, and some of those have millions in all.
    if len(rows) < least or not (np.sort(free)[: 1 - least] > alloc[least - 1 :]).any():
        return None
    first, last = (np.searchsorted(step_ends, times, "left") for times in (alloc, free))
    # What follows the last step counts as one more, which lasts while the site allocates.
    last += free > max(alloc[-1], step_ends[-1] if len(step_ends) else 0)
    lasting = last > first
    if lasting.sum() >= least:
        pile = _grow(trace, site, rows[lasting], first[lasting], last[lasting], least, True)
        if pile:
            return pile
    ops = blocks.op[rows]
    first = np.cumsum(np.append(False, (ops[1:] != ops[:-1]) | (ops[1:] < 0)))
    ticks = alloc[np.append(first[1:] != first[:-1], True)]
    last = np.searchsorted(ticks, free, "left")
    lasting = last > first
    if lasting.sum() < least:
        return None
    return _grow(trace, site, rows[lasting], first[lasting], last[lasting], least, False)


def _grow(
    trace: Trace,
    site: int,
    rows: Column,
    first: Column,
    last: Column,
    least: int,
    across_steps: bool,
) -> Pile | None:
    """Each block is live at the ticks of some clock from `first` up to `last`."""
    blocks = trace.blocks
    ends = np.flatnonzero(np.append(first[1:] != first[:-1], True))
    ticks = first[ends]
    live = ends + 1 - np.searchsorted(np.sort(last), ticks, "right")
    top = int(live.argmax())
    bottom = top - int(live[top::-1].argmin())
    rising = live[bottom : top + 1]
    records = bottom + np.flatnonzero(np.append(True, np.diff(np.maximum.accumulate(rising)) > 0))
    # A record or two long after the others is a bounded buffer caught between push and pop.
    for _ in range(2):
        gaps = np.diff(ticks[records])
        if len(gaps) > 1 and gaps[-1] > max(3 * gaps[:-1].max(), gaps[:-1].sum() / 2):
            records = records[:-1]
    if len(records) < least:
        return None
    top = int(records[-1])

    def level(tick: int) -> int:
        return int(blocks.size[rows[(first <= tick) & (tick < last)]].sum())

    held = (first <= ticks[top]) & (ticks[top] < last)
    remade = bool(first[held][0] == ticks[top])
    held &= first >= ticks[bottom]
    members = rows[held]
    rounds = np.arange(len(members)) if remade else np.unique(first[held], return_inverse=True)[1]
    # The last addition may be cut short, or swollen by what is only passing through.
    # The first ones may include a warm-up.
    until = ticks[records[-2 if len(records) > 3 else -1]]
    since = ticks[records[len(records) // 3 if len(records) > 15 else 0]]
    rate = (level(until) - level(since)) / (until - since)
    high = 2 * live > live[top]
    falls = np.flatnonzero(~high[top:])
    # The site's level stays high while what it frees is replaced.
    end = ticks[top + falls[0] - 1] if len(falls) else ticks[-1]
    at_end = rows[(first <= end) & (end < last)]
    return Pile(
        site,
        members,
        rounds,
        across_steps,
        additions=len(records),
        rate=float(rate),
        bytes=int(blocks.size[members].sum()),
        began_ns=int(blocks.alloc_ns[rows[ends[bottom]]]),
        peak_ns=int(blocks.alloc_ns[members[-1]]),
        released_ns=int(np.sort(blocks.free_ns[at_end])[len(at_end) // 2]),
        remade=remade,
        repeats=int((high[1:] & ~high[:-1]).sum()),
    )


def find_swelling(trace: Trace, site: int, rows: Column, step_ends: Column) -> Pile | None:
    """One block that is replaced again and again by a larger one, as by `x = cat([x, y])`."""
    blocks = trace.blocks
    rows = rows[: blocks.size[rows].argmax() + 1]
    size, alloc = blocks.size[rows], blocks.alloc_ns[rows]
    follows = (size[1:] > size[:-1]) & (blocks.free_ns[rows[:-1]] > alloc[1:])
    start = int(np.flatnonzero(np.append(True, ~follows))[-1])
    steps = np.searchsorted(step_ends, alloc[start:])
    if steps[-1] == steps[0]:
        return None
    return Pile(
        site,
        rows[start:],
        np.arange(len(rows) - start),
        across_steps=True,
        additions=len(np.unique(steps)),
        rate=float((size[-1] - size[start]) / (steps[-1] - steps[0])),
        bytes=int(size[-1]),
        began_ns=int(alloc[start]),
        peak_ns=int(alloc[-1]),
        released_ns=int(blocks.free_ns[rows[-1]]),
        remade=True,
    )
