"""When blocks were used, and when they may have been used without a record of it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opscope.analysis.opaque import opaque_ops
from opscope.analysis.waste.program import Program
from opscope.log.codes import Origin, Role
from opscope.trace.model import NEVER, Accesses, Trace
from opscope.trace.table import Column

_SLICE = 1 << 20
_FUSING = ("/_inductor/", "/torchinductor_")
_GRAPHING = ("/cuda/graphs.py", "/npu/graphs.py", "/cudagraph_trees.py")


class Sight:
    """What each site says about the events that happened there."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.backward = np.array([bool(site.node) for site in trace.sites])
        self._blind: dict[int, Column] = {}
        self._files_of_site = [{frame.file for frame in site.stack} for site in trace.sites]
        self._files: set[str] = set().union(*self._files_of_site)

    def within(self, *parts: str) -> Column:
        """A mask of the sites that have a frame in a file with one of these in its path."""
        files = {f for f in self._files if any(part in f.replace("\\", "/") for part in parts)}
        if not files:
            return np.zeros(len(self.trace.sites), bool)
        return np.array([not files.isdisjoint(own) for own in self._files_of_site])

    @cached_property
    def replays_graphs(self) -> bool:
        """A device graph uses its tensors, whenever it is replayed, with no event at all."""
        return bool(self.within(*_GRAPHING).any())

    @cached_property
    def fuses(self) -> Column:
        return self.within(*_FUSING)

    @cached_property
    def loads(self) -> Column:
        return self.within("/torch/serialization.py")

    @cached_property
    def opaque_ops(self) -> Column:
        return opaque_ops(self.trace)

    def blind_times(self, process: int) -> Column:
        """When compiled code or an opaque operator ran. Either may have used any block."""
        if not self.fuses.any() and not len(self.opaque_ops):
            return np.zeros(0, np.int64)
        if process in self._blind:
            return self._blind[process]
        ops, blocks = self.trace.ops, self.trace.blocks
        blind = self.fuses[ops.site]
        blind[self.opaque_ops] = True
        times = (
            ops.begin_ns[blind & (ops.process == process)],
            blocks.alloc_ns[self.fuses[blocks.site] & (blocks.process == process)],
        )
        return self._blind.setdefault(process, np.sort(np.concatenate(times)))

    @cached_property
    def saves(self) -> dict[tuple[int, int], list[tuple[int, int]]]:
        """By process and serial number, the times and sites at which a block was serialised."""
        found: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for note in self.trace.notes:
            if note.kind == "saved" and isinstance(serial := note.data.get("serial"), int):
                found.setdefault((note.process, serial), []).append((note.time_ns, note.site))
        return found

    @cached_property
    def out_of_reach(self) -> Column:
        """A mask of the sites whose blocks get no advice. Quantised layers keep theirs packed."""
        mask = self._lent() | self.within("/torch/ao/")
        # Which of these sites' blocks were saved, and when, is not known.
        mask[[note.site for note in self.trace.notes if note.kind == "often_saved"]] = True
        return mask

    def _lent(self) -> Column:
        """A mask of the sites with a block that a forked child used, as a loader's worker does.

        A child reads whichever samples it is asked for, so their like are in use too.
        """
        trace, blocks = self.trace, self.trace.blocks
        lent = np.zeros(len(trace.sites), bool)
        inherited = np.flatnonzero(blocks.origin == Origin.INHERITED)
        if len(trace.processes) < 2 or not len(inherited):
            return lent
        inherited = inherited[np.isin(inherited, trace.accesses.block)]
        same = np.flatnonzero(np.isin(blocks.address, blocks.address[inherited]))
        same = same[blocks.origin[same] != Origin.INHERITED]
        for child in np.unique(blocks.process[inherited]).tolist():
            fork_ns = trace.processes[child].begin_ns
            rows = same[(blocks.alloc_ns[same] <= fork_ns) & (fork_ns < blocks.free_ns[same])]
            used = blocks.address[inherited[blocks.process[inherited] == child]]
            lent[blocks.site[rows[np.isin(blocks.address[rows], used)]]] = True
        return lent


@dataclass(eq=False)
class Uses:
    """Accesses, in order of time."""

    block: Column
    position: Column
    role: Column
    layout: Column

    def take(self, rows: Column) -> Uses:
        return Uses(self.block[rows], self.position[rows], self.role[rows], self.layout[rows])


def _mask(program: Program, blocks: Column) -> Column:
    wanted = np.zeros(len(program.trace.blocks) + 1, bool)  # a spare last row, for block -1
    wanted[blocks] = True
    return wanted


def _slice_of(accesses: Accesses, start: int, wanted: Column) -> Accesses:
    rows = np.flatnonzero(wanted.take(accesses.block[start : start + _SLICE], mode="wrap")) + start
    return Accesses(*(getattr(accesses, key)[rows] for key in ("op", "block", "role", "layout")))


def all_accesses(program: Program, blocks: Column) -> Uses:
    accesses, wanted = program.trace.accesses, _mask(program, blocks)
    starts = range(0, len(accesses) if len(blocks) else 0, _SLICE)
    found = Accesses.concatenate([_slice_of(accesses, start, wanted) for start in starts])
    uses = Uses(found.block, program.positions(found.op), found.role, found.layout)
    if (uses.position[1:] < uses.position[:-1]).any():
        return uses.take(np.argsort(uses.position, kind="stable"))
    return uses


def touches_data(program: Program, sight: Sight, role: Column, position: Column) -> Column:
    """A view is not a use, but one in backward shows that autograd had saved the tensor."""
    touches = role < Role.VIEW
    views = np.flatnonzero(~touches)
    touches[views] = sight.backward[program.site(position[views])]
    return touches


def nearest_uses(
    program: Program, sight: Sight, blocks: Column, position: int
) -> tuple[Column, Column]:
    """For each of these sorted rows: its last use up to `position` or -1, and its next or NEVER."""
    trace, accesses = program.trace, program.trace.accesses
    previous, following = np.full(len(blocks), -1), np.full(len(blocks), NEVER)
    index = np.zeros(len(trace.blocks), np.int32)
    index[blocks] = np.arange(len(blocks))
    here = int(np.searchsorted(accesses.op, np.int32(program.row(position)), "right"))
    # Scan outwards, and give up each block once it is settled: parameters have most accesses.
    later = range(here, len(accesses), _SLICE)
    earlier = range(here - _SLICE, -_SLICE, -_SLICE)
    for starts in (later, earlier):
        wanted = _mask(program, blocks)
        for start in starts:
            part = _slice_of(accesses, max(start, 0), wanted)
            at = program.positions(part.op).astype(np.int64)
            used, which = touches_data(program, sight, part.role, at), index[part.block]
            np.maximum.at(previous, which, np.where(used & (at <= position), at, -1))
            np.minimum.at(following, which, np.where(used & (at > position), at, NEVER))
            if not program.in_order:
                continue
            if starts is later:
                reached = trace.ops.begin_ns[accesses.op[min(start + _SLICE, len(accesses) - 1)]]
                settled = (following != NEVER) | (trace.blocks.free_ns[blocks] < reached)
            else:
                settled = previous >= 0
            wanted[blocks[settled]] = False
            if settled.all():
                break
    return previous, following


def unseen(program: Program, sight: Sight, blocks: Column, accesses: Uses) -> Column:
    """A mask of these sorted rows: those that something other than an operator had the use of."""
    trace = program.trace
    which = np.searchsorted(blocks, accesses.block)
    hidden = np.zeros(len(blocks), bool)

    # `numpy()` leaves only the views that it takes on the way. So does `tolist()`, but for `to`.
    views = np.flatnonzero(accesses.role == Role.VIEW)
    name = trace.ops.name[program.rows(accesses.position[views])]
    if trace.processes and trace.processes[program.process].engine == "python":
        exported = views[name == trace.strings.find("aten::detach")]
        exported = exported[trace.blocks.module[accesses.block[exported]] == 0]
    else:
        exported = views[name == trace.strings.find("aten::resolve_neg")]
    hidden[which[exported]] = True

    # Memory that no operator filled is a library's workspace, or belongs to a kernel of its own.
    first_role = np.full(len(blocks), Role.EMPTY, np.uint8)
    data = np.flatnonzero(accesses.role < Role.VIEW)[::-1]
    first_role[which[data]] = accesses.role[data]
    unfilled = (first_role != Role.WRITE) & (first_role != Role.OUTPUT)
    left_empty, known = np.zeros((2, len(blocks)), bool)
    left_empty[which[accesses.role == Role.EMPTY]] = True
    known[which] = True
    if len(lifted := views[name == trace.strings.find("aten::lift_fresh")]):
        left_empty[which[lifted]] = False  # `torch.tensor` filled it from Python's values
    loaded = sight.loads[trace.blocks.site[blocks]]
    return hidden | (unfilled & (left_empty | ~known) & ~loaded)
