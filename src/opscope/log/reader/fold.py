"""Summarise a long log a volume at a time, so that memory does not grow with its length.

Some volumes stay whole, as windows: those at the start and the end, round each device's peak and
failed allocations, where most new code first runs, and any that the caller asks for. Of the spans
between them, which `Process.folded` lists, these stay:

- the blocks that are live in a window, that live through a whole volume, or that a note names;
- for each of those, the operator that made it, and its first and last access by each operator, site
  and role. The same goes for tensors that have no block, by their layout;
- the first and the last operator of each site, each thread's last, and all marks;
- the values and other records of the operators that stay;
- totals of what was left out, and a coarse curve of each device's level.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from opscope.log.codes import Origin
from opscope.log.notes.devices import Attached
from opscope.log.reader.definitions import Definitions
from opscope.log.reader.spans import Index, Span, join
from opscope.trace.model import BEFORE, NEVER, FoldedLevels, OmittedBlocks, OmittedOps, Trace
from opscope.trace.notes import notes_of
from opscope.trace.table import Column

_LARGE_VOLUME = 2**19  # operators and blocks. A window of such a volume needs no neighbours.
_NEW_CODE_WINDOWS = 3
_OOM_WINDOWS = 2  # of the first failed allocations, and as many of the last
_LEVELS_A_VOLUME = 8
_NEW_MARK = 10**6  # it counts as this many new sites, since a check for leaks may end there

Curve = tuple[Column, Column]  # times, and the level from each on


def curves(span: Span, trace: Trace) -> Iterator[tuple[int, Curve]]:
    """Each device's level during the span."""
    blocks = span.blocks
    counted = _is_counted(span, trace)
    for device in np.flatnonzero(np.bincount(blocks.device)).tolist():
        mask = counted & (blocks.device == device)
        own = slice(None) if mask.all() else mask
        times = np.concatenate([[BEFORE], blocks.free_ns[own], blocks.alloc_ns[own]])
        order = np.argsort(times, kind="stable")
        changes = np.concatenate([[0], -blocks.size[own], blocks.size[own]])
        yield device, (times[order], changes[order].cumsum())


def _is_counted(span: Span, trace: Trace) -> Column:
    """Where an allocator is followed by its history, what operators saw is logged as well."""
    blocks = span.blocks
    counted = (blocks.origin != Origin.INHERITED) & (blocks.origin < Origin.SEGMENT)
    if (observed := blocks.origin == Origin.OBSERVED).any():
        adapters = (note.data for note in notes_of(trace, Attached))
        prefixes = tuple(f"{adapter.type}:" for adapter in adapters if adapter.history)
        by_history = np.array([name.startswith(prefixes) for name in trace.strings])
        counted &= ~(observed & by_history[blocks.device])
    return counted


def keep_blocks(span: Span, blocks: Column, ops: Column) -> Span:
    """These blocks and operators, with the blocks' first and last uses and their operators."""
    accesses, op_index = span.accesses, Index(span.ids["ops"])
    block_rows = Index(span.ids["blocks"][blocks]).rows(accesses.block)
    rows = np.flatnonzero((block_rows >= 0) | (accesses.block < 0))
    op_rows = op_index.rows(accesses.op[rows])
    rows, op_rows = rows[op_rows >= 0], op_rows[op_rows >= 0]
    key = np.where(block_rows[rows] < 0, -1 - accesses.layout[rows], block_rows[rows])
    for values in (span.ops.site[op_rows], span.ops.name[op_rows], accesses.role[rows]):
        key = key * np.int64(int(values.max(initial=0)) + 1) + values
    outermost = _is_first_or_last(key, span.ops.begin_ns[op_rows])
    masks = {"blocks": blocks, "accesses": np.zeros(len(accesses), bool)}
    masks["accesses"][rows[outermost]] = True

    kept_ops = np.append(ops, False)  # with a spare last row, for no operator
    kept_ops[op_rows[outermost]] = True
    kept_ops[op_index.rows(span.blocks.op[blocks])] = True
    kept_ops[-1] = False
    for name in span.tables.keys() - {"ops", "blocks", "accesses"}:
        table = span.tables[name]
        of_an_op = hasattr(table, "op")
        masks[name] = kept_ops[op_index.rows(table.op)] if of_an_op else np.ones(len(table), bool)
    return span.take(ops=kept_ops[:-1], **masks)


def _is_first_or_last(keys: Column, times: Column) -> Column:
    """A mask of the rows that are the earliest or the latest with their key."""
    mask = np.zeros(len(keys), bool)
    if len(keys):
        order = np.argsort(keys)
        keys, times = keys[order], times[order]
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        sizes = np.diff(starts, append=len(keys))
        for extreme in (np.minimum, np.maximum):
            mask[order[times == np.repeat(extreme.reduceat(times, starts), sizes)]] = True
    return mask


class _Windows:
    """Chooses the volumes that stay whole. They are numbered from 0, in the order they come."""

    def __init__(self, definitions: Definitions, asked: Sequence[tuple[int, int]]) -> None:
        self._trace, self._asked = definitions.trace, asked
        ooms = [row[0] for row in definitions.ooms]
        self._oom_times = ooms[:_OOM_WINDOWS] + ooms[-_OOM_WINDOWS:]
        self._fixed: set[int] = set()
        self._margin = 1
        self._peaks: dict[int, tuple[int, int]] = {}  # by device: the level, and its volume
        self._seen_sites: Column = np.zeros(0, bool)
        self._seen_marks: set[int] = set()
        self._new_sites: dict[int, int] = {}  # how many first ran in each of the leading volumes

    def add(self, number: int, span: Span, levels: dict[int, Curve]) -> set[int]:
        """Gives those that stay, as far as is known by now."""
        if len(span.ops) + len(span.blocks) > _LARGE_VOLUME:
            self._margin = 0
        before, after = range(-self._margin, 0), range(self._margin + 1)
        if any(begin <= span.end_ns and span.begin_ns <= end for begin, end in self._asked):
            self._fixed.add(number)
        if any(span.begin_ns <= time <= span.end_ns for time in self._oom_times):
            self._fixed |= {number + near for near in (*before, *after)}
        for device, (_, level) in levels.items():
            if (highest := int(level.max())) > self._peaks.get(device, (0, 0))[0]:
                self._peaks[device] = highest, number
        if (new_sites := self._count_new(span)) and number not in after:
            ranked = sorted(
                {**self._new_sites, number: new_sites}.items(), key=lambda item: -item[1]
            )
            self._new_sites = dict(ranked[:_NEW_CODE_WINDOWS])
        return {
            *after,
            *self._fixed,
            *(volume + near for _, volume in self._peaks.values() for near in (*before, *after)),
            *(volume + near for volume in self._new_sites for near in after),
            *range(number - 1 - self._margin, number + 1),  # the last may have only just begun
        }

    def _count_new(self, span: Span) -> int:
        before, marks = self._seen_sites, len(self._seen_marks)
        seen = np.append(before, np.zeros(len(self._trace.sites) - len(before), bool))
        seen[span.ops.site] = seen[span.blocks.site] = True
        self._seen_sites = seen
        self._seen_marks.update(np.unique(span.tables["marks"].name).tolist())
        return int(seen.sum() - before.sum()) + _NEW_MARK * (len(self._seen_marks) > marks)


@dataclass(eq=False)
class _Piece:
    span: Span
    number: int | None  # that of a whole volume. A summary has none.
    levels: list[FoldedLevels]

    @property
    def rows(self) -> int:
        return sum(map(len, self.span.tables.values()))


class Fold:
    """Of one unbroken run of volumes."""

    def __init__(self, definitions: Definitions, detail: Sequence[tuple[int, int]]) -> None:
        self._definitions, self._windows = definitions, _Windows(definitions, detail)
        self._noted = np.fromiter(definitions.noted_serials, np.int64)
        self._pieces: list[_Piece] = []
        self._edges: list[int] = []  # when each volume ended
        self._folded: list[tuple[int, int]] = []
        self._levels: list[FoldedLevels] = []
        self._omitted_blocks: list[OmittedBlocks] = []
        self._omitted_ops: dict[int, Column] = defaultdict(lambda: np.zeros(3, np.int64))

    def read(self, spans: Iterable[Span]) -> Span:
        for number, span in enumerate(_read_ahead(iter(spans))):
            levels = dict(curves(span, self._definitions.trace))
            self._edges.append(span.end_ns)
            self._pieces.append(_Piece(span, number, [_coarse(span, *c) for c in levels.items()]))
            whole = self._windows.add(number, span, levels)
            for piece in self._pieces:
                if piece.number is not None and piece.number not in whole:
                    piece.span, piece.number = self._summarise(piece.span), None
                    self._levels += piece.levels
            self._join_summaries(eagerly=False)
        self._join_summaries(eagerly=True)
        summaries = [piece.span for piece in self._pieces if piece.number is None]
        self._folded = [(span.begin_ns + 1, span.end_ns + 1) for span in summaries]
        return join([self._pieces.pop(0).span for _ in range(len(self._pieces))])

    def describe(self, trace: Trace) -> None:
        """Tell the trace what was left out."""
        trace.processes[0].folded = self._folded
        trace.folded_levels = FoldedLevels.concatenate(self._levels)
        trace.omitted_blocks = OmittedBlocks.concatenate(self._omitted_blocks)
        totals = np.array(list(self._omitted_ops.values()), np.int64).reshape(-1, 3)
        trace.omitted_ops = OmittedOps(np.array(list(self._omitted_ops)), *totals.T)

    def _join_summaries(self, eagerly: bool) -> None:
        """One waits for its neighbour to be of its size, or a leak would take quadratic time."""
        pieces: list[_Piece] = []
        for piece in self._pieces:
            while pieces and pieces[-1].number is piece.number is None:
                if not eagerly and pieces[-1].rows > 2 * piece.rows:
                    break
                piece = _Piece(self._summarise(join([pieces.pop().span, piece.span])), None, [])
            pieces.append(piece)
        self._pieces = pieces

    def _summarise(self, span: Span) -> Span:
        ops, blocks = span.ops, span.blocks
        lasting = span.is_carried("blocks") | (blocks.free_ns == NEVER)
        edges = np.array(self._edges)
        edges = edges[(span.begin_ns < edges) & (edges < span.end_ns)]
        if len(edges) > 1:
            lasting |= edges.searchsorted(blocks.free_ns) - edges.searchsorted(blocks.alloc_ns) > 1
        lasting |= (blocks.origin >= Origin.SEGMENT) | (blocks.alloc_ns == BEFORE)
        lasting[(rows := Index(blocks.serial).rows(self._noted))[rows >= 0]] = True

        kept_ops = span.is_carried("ops") | (ops.end_ns == NEVER)
        kept_ops[:-1] |= ops.thread[1:] != ops.thread[:-1]
        kept_ops[-1:] = True
        rows, used = np.arange(len(ops)), np.full(len(self._definitions.trace.sites), -1)
        for order in (rows, rows[::-1]):  # the last to be assigned stays
            used[ops.site[order]] = order
            kept_ops[used[used >= 0]] = True

        summary = keep_blocks(span, lasting, kept_ops)
        self._count(span, summary, ~lasting & _is_counted(span, self._definitions.trace))
        return summary

    def _count(self, span: Span, summary: Span, omitted: Column) -> None:
        blocks, names = span.blocks, len(self._definitions.trace.strings)
        counts = np.bincount(blocks.site[omitted])
        sites = np.flatnonzero(counts)
        begin_ns, end_ns = (
            np.full(len(sites), time_ns) for time_ns in (span.begin_ns, span.end_ns)
        )
        self._omitted_blocks.append(OmittedBlocks(begin_ns, end_ns, sites, counts[sites]))

        totals = np.zeros((3, names), np.int64)
        for sign, ops in ((1, span.ops), (-1, summary.ops)):
            durations = (ops.end_ns - ops.begin_ns) * (ops.end_ns != NEVER)
            totals[0] += sign * np.bincount(ops.name, minlength=names)
            totals[1] += sign * np.bincount(ops.name, durations, names).astype(np.int64)
        made = omitted & (blocks.op >= 0) & (blocks.origin != Origin.EXTERNAL)
        makers = span.ops.name[Index(span.ids["ops"]).rows(blocks.op[made])]
        totals[2] = np.bincount(makers, blocks.size[made], names)
        for name in np.flatnonzero(totals.any(axis=0)).tolist():
            self._omitted_ops[name] += totals[:, name]


def _read_ahead(spans: Iterator[Span]) -> Iterator[Span]:
    """Decode the next volume on a second core, while this one is summarised."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, spans, None)
        while span := coming.result():
            coming = pool.submit(next, spans, None)
            yield span


def _coarse(span: Span, device: int, curve: Curve) -> FoldedLevels:
    times, levels = curve
    steps = np.arange(_LEVELS_A_VOLUME + 1)
    edges = span.begin_ns + 1 + (span.end_ns - span.begin_ns) * steps // _LEVELS_A_VOLUME
    starts = times.searchsorted(edges, "right") - 1
    highest = np.maximum.reduceat(levels[: starts[-1] + 1], starts[:-1])
    return FoldedLevels(edges[:-1], edges[1:], np.full(len(highest), device), highest)
