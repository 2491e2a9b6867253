"""Find the sites whose live blocks grow in number or in size, whatever the reason."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from opscope.analysis.timeline import replay
from opscope.log.codes import Origin
from opscope.trace.columns import runs
from opscope.trace.lookup import SLICE, at_rows, backward_sites
from opscope.trace.model import BEFORE, NEVER, WORKSPACE, Trace
from opscope.trace.table import Column


@dataclass(eq=False)
class Growth:
    """The blocks of one site that were live when there were most of them."""

    site: int
    rows: Column  # in order of allocation
    rounds: Column  # for each, how many additions came before its own
    across_steps: bool  # or else within an inner loop
    additions: int  # steps or iterations in which it grew
    rate: float  # bytes a step or an iteration
    bytes: int
    began_ns: int
    peak_ns: int
    released_ns: int  # when the site's live blocks had fallen to half
    remade: bool = False  # each step replaces all of it with a larger one
    resized: bool = False  # each addition copies a block into a larger one; `rows` has them all
    repeats: int = 1  # how often the site rose to half of this


def blocks_by_site(
    trace: Trace, process: int, least: int, also: Iterable[int]
) -> Iterator[tuple[int, Column]]:
    """In order of allocation, for the sites that ever had `least` live blocks, and for `also`.

    What backward frees was there for a purpose, and is left out. So are the libraries' workspaces,
    and the blocks of a peak whose part of the log was dropped, unless they outlast the steps.
    """
    blocks = trace.blocks
    backward = backward_sites(trace)
    own = (blocks.alloc_ns != BEFORE) & (blocks.origin != Origin.INHERITED)
    own &= blocks.category != trace.strings.find(WORKSPACE)
    last_step_ns = trace.steps.of(process).end_ns[-1:]
    own &= blocks.free_ns >= min([trace.processes[process].detail_from_ns, *last_step_ns])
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
    for run in runs(blocks.site[rows]):
        part_rows = rows[run]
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


def growth_in_number(
    trace: Trace, site: int, rows: Column, step_ends: Column, least: int
) -> Growth | None:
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
        growth = _longest_rise(
            trace, site, rows[lasting], first[lasting], last[lasting], least, True
        )
        if growth:
            return growth
    first = np.cumsum(_begins_a_run(blocks.op[rows])) - 1
    ticks = alloc[np.append(first[1:] != first[:-1], True)]
    last = np.searchsorted(ticks, free, "left")
    lasting = last > first
    if lasting.sum() < least:
        return None
    return _longest_rise(trace, site, rows[lasting], first[lasting], last[lasting], least, False)


def _begins_a_run(ops: Column) -> Column:
    """A mask. One operator may make several blocks."""
    return np.append(True, (ops[1:] != ops[:-1]) | (ops[1:] < 0))


def _new_highs(levels: Column) -> Column:
    """The positions at which the levels reach a new high, on the way from a low to the highest."""
    top = int(levels.argmax())
    bottom = top - int(levels[top::-1].argmin())
    running_max = np.maximum.accumulate(levels[bottom : top + 1])
    return bottom + np.flatnonzero(np.append(True, np.diff(running_max) > 0))


def _plateau(levels: Column, top: int) -> tuple[int, int]:
    """The last position after `top` that is still above half of it, and how often it got there."""
    high = 2 * levels > levels[top]
    falls = np.flatnonzero(~high[top:])
    end = top + int(falls[0]) - 1 if len(falls) else len(levels) - 1
    return end, int((high[1:] & ~high[:-1]).sum())


def _median(times: Column) -> int:
    return int(np.sort(times)[len(times) // 2])


def _only_passing(trace: Trace, rows: Column, earlier: Column) -> Column:
    """A mask of those far larger than the earlier blocks, and freed while the work went on."""
    blocks = trace.blocks
    large = blocks.size[rows] > 4 * blocks.size[earlier].max()
    if not large.any():
        return large
    last_work_ns = blocks.alloc_ns[blocks.alloc_ns < blocks.free_ns[earlier].min()].max(initial=0)
    return large & (blocks.free_ns[rows] < last_work_ns)


def _longest_rise(
    trace: Trace,
    site: int,
    rows: Column,
    first: Column,
    last: Column,
    least: int,
    across_steps: bool,
) -> Growth | None:
    """Each block is live at the ticks of some clock from `first` up to `last`."""
    blocks = trace.blocks
    ends = np.flatnonzero(np.append(first[1:] != first[:-1], True))
    ticks = first[ends]
    live = ends + 1 - np.searchsorted(np.sort(last), ticks, "right")
    highs = _new_highs(live)
    # A new high or two long after the others is a bounded buffer caught between push and pop.
    for _ in range(2):
        gaps = np.diff(ticks[highs])
        if len(gaps) > 1 and gaps[-1] > max(3 * gaps[:-1].max(), gaps[:-1].sum() / 2):
            highs = highs[:-1]
    if len(highs) < least:
        return None
    bottom, top = int(highs[0]), int(highs[-1])

    def level(tick: int) -> int:
        return int(blocks.size[rows[(first <= tick) & (tick < last)]].sum())

    held = (first <= ticks[top]) & (ticks[top] < last)
    remade = bool(first[held][0] == ticks[top])
    held &= first >= ticks[bottom]
    if not remade and (earlier := held & (first < ticks[top])).any():
        held[held] = ~_only_passing(trace, rows[held], rows[earlier])
    members = rows[held]
    rounds = np.arange(len(members)) if remade else np.unique(first[held], return_inverse=True)[1]
    # The last addition may be cut short, or swollen by what is only passing through.
    # The first ones may include a warm-up.
    until = ticks[highs[-2 if len(highs) > 3 else -1]]
    since = ticks[highs[len(highs) // 3 if len(highs) > 15 else 0]]
    rate = (level(until) - level(since)) / (until - since)
    # The site's level stays high while what it frees is replaced.
    end, repeats = _plateau(live, top)
    at_end = rows[(first <= ticks[end]) & (ticks[end] < last)]
    return Growth(
        site,
        members,
        rounds,
        across_steps,
        additions=len(highs),
        rate=float(rate),
        bytes=int(blocks.size[members].sum()),
        began_ns=int(blocks.alloc_ns[rows[ends[bottom]]]),
        peak_ns=int(blocks.alloc_ns[members[-1]]),
        released_ns=_median(blocks.free_ns[at_end]),
        remade=remade,
        repeats=repeats,
    )


def from_main_operator(trace: Trace, rows: Column, among: Column) -> Column:
    """Those of `rows` from the operator that made most bytes of `among`: a line can run several."""
    blocks, names = trace.blocks, trace.ops.name
    main = np.bincount(at_rows(names, blocks.op[among]), blocks.size[among]).argmax()
    return rows[at_rows(names, blocks.op[rows]) == main]


def growth_in_size(
    trace: Trace, site: int, rows: Column, step_ends: Column, least: int
) -> Growth | None:
    """A few blocks that are replaced again and again by larger ones, as by `x = cat([x, y])`."""
    blocks, rows = trace.blocks, from_main_operator(trace, rows, rows)
    alloc, free, size = blocks.alloc_ns[rows], blocks.free_ns[rows], blocks.size[rows]
    if len(rows) < least or size.min() == size.max():
        return None
    begins = _begins_a_run(blocks.op[rows])
    starts, run_of = np.flatnonzero(begins), np.cumsum(begins) - 1
    # The level after each run, once what it replaces has gone.
    is_largest = size == np.maximum.reduceat(size, starts)[run_of]
    ends = np.maximum.reduceat(np.where(is_largest, free, 0), starts)
    ticks = np.minimum(np.append(alloc[starts[1:]], NEVER), ends) - 1
    levels = replay(alloc, free, size).at(ticks)
    highs = _new_highs(levels)
    top = int(highs[-1])
    # One line may extend several tensors in turn, such as one for each layer.
    tensors = max(len(np.unique(run_of[(alloc <= ticks[top]) & (ticks[top] < free)])), 1)
    highs = highs[tensors - 1 :]
    if len(highs) // tensors < least:
        return None
    bottom = int(highs[0])
    steps = np.unique(np.searchsorted(step_ends, alloc[starts[highs]]))
    across_steps = len(steps) >= least
    since = int(highs[tensors])  # the first addition may be unlike the rest
    first_step = np.searchsorted(step_ends, alloc[starts[since]])
    length = max(steps[-1] - first_step if across_steps else (top - since) / tensors, 1)
    end, repeats = _plateau(levels, top)
    members = (bottom - tensors < run_of) & (run_of <= top)
    return Growth(
        site,
        rows[members],
        (run_of[members] - run_of[members][0]) // tensors,
        across_steps,
        additions=len(steps) if across_steps else len(highs) // tensors,
        rate=float((levels[top] - levels[since]) / length),
        bytes=int(levels[top]),
        began_ns=int(alloc[starts[bottom]]),
        peak_ns=int(alloc[members][-1]),
        released_ns=int(free[run_of == end].max()),
        remade=True,
        resized=True,
        repeats=repeats,
    )


def lasting_blocks(trace: Trace, site: int, rows: Column, step_ends: Column) -> Growth | None:
    """Those that stay for at least half of the steps. They do not grow, but a view may pin them."""
    blocks = trace.blocks
    first, last = (np.searchsorted(step_ends, t[rows]) for t in (blocks.alloc_ns, blocks.free_ns))
    rows = rows[last - first >= max(len(step_ends) / 2, 3)]
    if not len(rows):
        return None
    made, size = blocks.alloc_ns[rows], int(blocks.size[rows].sum())
    times = int(made[0]), int(made[-1]), int(blocks.free_ns[rows].min())
    return Growth(site, rows, np.arange(len(rows)), False, len(rows), 0.0, size, *times)
