"""What a recording shows of a training job, in the form that a change to it is replayed on."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opscope.analysis.phases import phase_of_stack
from opscope.analysis.timeline import counted_blocks, lifetimes
from opscope.log.codes import Role
from opscope.trace.lookup import backward_sites, first_layouts, is_one_of
from opscope.trace.model import BEFORE, NEVER, Accesses, Blocks, Layout, Trace
from opscope.trace.table import Column

TICK = 2**20  # between two recorded events, which leaves room for those that a change adds
_MOST_BLOCKS = 200_000  # beyond it, only those around the peak are replayed
_NUMBERED = re.compile(r"(|.*?\.)(\d+)(?:\.|$)")


class Repeated(NamedTuple):
    """Modules such as `layers.0` and `layers.1`."""

    pattern: str
    of_site: Column  # the one that each site is in, or -1
    of_name: Column  # the same for each string, taken as a module's path


class Training:
    """`blocks` are one device's, in order of allocation. Their times count ticks.

    `serial` is a block's row in the trace, or -1 for the request that ended the job.
    """

    def __init__(self, trace: Trace, device: str, peak_ns: int, failed: int | None) -> None:
        self.trace, self.backward = trace, backward_sites(trace)
        alloc_ns, free_ns = lifetimes(trace)
        rows = np.flatnonzero(counted_blocks(trace, device))
        moment = peak_ns if failed is None else int(trace.ooms.time_ns[failed])
        if len(rows) > _MOST_BLOCKS:
            times = np.sort(alloc_ns[rows])
            first = max(int(times.searchsorted(moment)) - _MOST_BLOCKS // 2, 0)
            begin, end = times[first], times[min(first + _MOST_BLOCKS, len(times) - 1)]
            rows = rows[(free_ns[rows] > begin) & (alloc_ns[rows] <= end)]
        rows = rows[np.argsort(alloc_ns[rows], kind="stable")]
        blocks = replace(
            trace.blocks.take(rows), alloc_ns=alloc_ns[rows], free_ns=free_ns[rows], serial=rows
        )
        if failed is not None:
            blocks = self._until_failure(blocks, failed)
        self.times = np.unique(np.concatenate([blocks.alloc_ns, blocks.free_ns, [BEFORE, NEVER]]))
        self.blocks = replace(
            blocks, alloc_ns=self.ticks(blocks.alloc_ns), free_ns=self.ticks(blocks.free_ns)
        )
        self.end = int(self.ticks(np.array(NEVER)))

    def _until_failure(self, blocks: Blocks, row: int) -> Blocks:
        oom = self.trace.ooms.take(slice(row, row + 1))
        blocks = blocks.take(blocks.alloc_ns < oom.time_ns)
        blocks = replace(
            blocks, free_ns=np.where(blocks.free_ns < oom.time_ns, blocks.free_ns, NEVER)
        )
        site = oom.site[0]
        kind = "temporary" if self.backward[site] or self.in_optimizer[site] else "activation"
        request = Blocks(oom.size.clip(0), alloc_ns=oom.time_ns, site=oom.site, op=oom.op)
        category = np.array([self.trace.strings.add(kind)])
        return Blocks.concatenate([blocks, replace(request, category=category)])

    def ticks(self, time_ns: Column) -> Column:
        return self.times.searchsorted(time_ns) * TICK

    def are(self, blocks: Blocks, *categories: str) -> Column:
        return is_one_of(self.trace, blocks.category, *categories)

    @cached_property
    def in_optimizer(self) -> Column:
        """A mask of the sites. A closure, which is how Lightning trains, is not counted."""
        trace = self.trace
        inside = np.array([phase_of_stack(site.call_path) == "optimizer" for site in trace.sites])
        inside[trace.blocks.site[is_one_of(trace, trace.blocks.phase, "forward")]] = False
        return inside & ~self.backward

    @cached_property
    def accesses(self) -> Accesses:
        """Those of the blocks, with `block` as a position in `blocks`."""
        position = np.full(len(self.trace.blocks) + 1, -1, np.int32)
        position[self.blocks.serial] = np.arange(len(self.blocks))
        position[-1] = -1
        touched = position[self.trace.accesses.block]
        return replace(self.trace.accesses, block=touched).take(touched >= 0)

    @cached_property
    def _layout_rows(self) -> Column:
        """By a block's row in the trace, with a spare last item for the request that failed."""
        layouts = np.zeros(len(self.trace.blocks) + 1, np.int32)
        layouts[self.blocks.serial] = first_layouts(self.accesses, np.arange(len(self.blocks)))
        return layouts

    def layouts(self, blocks: Blocks) -> Column:
        """The layout with which each block was first used, or 0."""
        return self._layout_rows[blocks.serial]

    def inputs_of(self, *operators: str) -> list[tuple[int, Layout]]:
        """The first tensor that each call of these read: its position in `blocks`, and layout."""
        trace, accesses = self.trace, self.accesses
        by_these = is_one_of(trace, trace.ops.name[accesses.op], *operators)
        read = accesses.take(by_these & (accesses.role == Role.READ))
        read = read.take(np.unique(read.op, return_index=True)[1])
        pairs = zip(read.block.tolist(), read.layout, strict=True)
        return [(block, trace.layouts[layout]) for block, layout in pairs]

    @cached_property
    def repeated(self) -> Repeated | None:
        """Of the outermost numbered modules that have parts, those that save most for backward."""
        trace, saved = self.trace, self.blocks.take(self.are(self.blocks, "activation"))
        by_site = np.bincount(saved.site, saved.size, len(trace.sites))
        weight: Counter[str] = Counter()
        numbers, sites_in = defaultdict(set), defaultdict(set)
        for row in np.flatnonzero(by_site).tolist():
            if match := _NUMBERED.match(trace.sites[row].module):
                weight[match[1]] += by_site[row]
                numbers[match[1]].add(match[2])
                sites_in[match[1]].add(row)
        # A module of one operator has nothing to recompute but its output, which is kept.
        prefixes = [p for p, _ in weight.most_common() if 1 < len(numbers[p]) < len(sites_in[p])]
        if not prefixes:
            return None

        def number(path: str) -> int:
            match = _NUMBERED.match(path)
            return int(match[2][:9]) if match and match[1] == prefixes[0] else -1

        of_site = np.array([number(site.module) for site in trace.sites])
        return Repeated(f"{prefixes[0]}*", of_site, np.array(list(map(number, trace.strings))))


def stretches(keys: Column) -> tuple[Column, Column]:
    """The first and last position of each stretch of equal keys."""
    edges = np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1, append=keys[-1:] - 1))
    return edges[:-1], edges[1:] - 1
