"""The user's part of each site's stack, and what the rest of it says about the site's events."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import takewhile

import numpy as np

from opscope.common.paths import Owner, owner
from opscope.log.notes.uses import COLLECTOR_SCOPE
from opscope.trace.lookup import backward_sites
from opscope.trace.model import Trace
from opscope.trace.sites import Frame
from opscope.trace.table import Column, Pool

Stack = tuple[Frame, ...]  # only the user's frames, outermost first
Lines = set[tuple[str, int]]  # by file and number


def lines_in(stacks: Iterable[Stack]) -> Lines:
    return {(frame.file, frame.line) for stack in stacks for frame in stack}


def is_on(lines: Lines, stack: Stack) -> bool:
    return any((frame.file, frame.line) in lines for frame in stack)


class Sites:
    """What each site says about its events. The masks have one item a site."""

    def __init__(self, trace: Trace) -> None:
        self._sites = trace.sites
        self._files = [{frame.file for frame in site.stack} for site in trace.sites]
        self._all_files: set[str] = set().union(*self._files)
        own = {file for file in self._all_files if owner(file) == Owner.USER}
        self.stacks = Pool(())  # there are far fewer of these than sites
        stacks = (tuple(f for f in reversed(site.stack) if f.file in own) for site in trace.sites)
        self.stack_of = np.array([self.stacks.add(stack) for stack in stacks], np.int32)
        self.collector = np.array([site.scope == COLLECTOR_SCOPE for site in trace.sites])
        self.stack_of[self.collector] = 0  # the line that was running had no part in it
        self.backward = backward_sites(trace)
        self.loading = self.within("/torch/serialization.py")
        self.compiled = self.within("/_inductor/", "/torchinductor_")
        self.graphed = self.within("/cuda/graphs.py", "/npu/graphs.py", "/cudagraph_trees.py")

    def stack(self, site: int) -> Stack:
        return self.stacks[self.stack_of[site]]

    def lines(self, sites: Column | list[int]) -> Lines:
        return lines_in(map(self.stack, np.unique(sites)))

    def where(self, test: Callable[[Stack], bool]) -> Column:
        return np.array([test(stack) for stack in self.stacks])[self.stack_of]

    def within(self, *parts: str) -> Column:
        """The sites that have a frame in a file with one of these in its path."""
        files = {f for f in self._all_files if any(part in f.replace("\\", "/") for part in parts)}
        return np.array([not files.isdisjoint(own) for own in self._files])

    def in_library(self, site: int) -> bool:
        owners = (owner(frame.file) for frame in self._sites[site].stack)
        return next((each for each in owners if each != Owner.RUNTIME), None) != Owner.USER


def shared_depth(a: Stack, b: Stack) -> int:
    """The depth of the innermost call that both stacks can be in, or -1."""
    same = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))))
    if same == min(len(a), len(b)):
        return same - 1
    one_function = (a[same].file, a[same].function) == (b[same].file, b[same].function)
    return same if one_function else same - 1
