"""Reads one process's whole log. Of the volumes before a gap, it keeps only the peaks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from opscope.common.units import format_bytes
from opscope.log import contract
from opscope.log.reader.assemble import make_trace
from opscope.log.reader.events import LogReader
from opscope.log.reader.fold import Fold, curves, keep_blocks
from opscope.log.reader.spans import Span, join
from opscope.trace.model import NEVER, Trace

FOLD_FROM_BYTES = 2**27  # some 2 million operators, which take 500 MiB when they are read whole


def is_long(folders: Sequence[Path]) -> bool:
    """Whether these processes have too many events to be held whole, all at once."""
    size = 0
    for file in (file for folder in folders for file in folder.glob(f"{contract.EVENTS}.*")):
        with contextlib.suppress(OSError):  # a running program may have dropped it
            size += file.stat().st_size
    return size > FOLD_FROM_BYTES


def read_process(folder: Path, fold: bool = False, detail: Sequence[tuple[int, int]] = ()) -> Trace:
    reader = LogReader(folder)
    files, pools = reader.files, reader.definitions.trace
    steps = files.read(contract.STEPS)  # first, so that a running program has logged their events
    peaks: dict[int, tuple[int, Span]] = {}
    span, folding = None, None
    for run in _unbroken_runs(reader.spans()):
        if span:
            _note_peaks(peaks, span, pools)
        folding = Fold(reader.definitions, detail) if fold else None
        span = folding.read(run) if folding else join(list(run))
    span = span or reader.empty_span()
    detail_from_ns = span.begin_ns if span.after_gap else 0
    earlier = _higher_peaks(peaks, span, pools)
    span = replace(join([*earlier, span]), begin_ns=span.begin_ns, after_gap=span.after_gap)
    files.process.detail_from_ns = detail_from_ns
    trace = make_trace(reader, span, steps)
    if folding:
        folding.describe(trace)
    if detail_from_ns and not files.damage:
        trace.caveats.append(
            f"Old detail was dropped to keep the log within {format_bytes(files.meta.max_size)}"
            " (--max-size): the counts cover its latest part."
        )
    return trace


def _unbroken_runs(spans: Iterator[Span]) -> Iterator[Iterator[Span]]:
    gaps = 0

    def gaps_so_far(span: Span) -> int:
        nonlocal gaps
        gaps += span.after_gap
        return gaps

    return (run for _, run in groupby(spans, gaps_so_far))


def _note_peaks(peaks: dict[int, tuple[int, Span]], span: Span, pools: Trace) -> None:
    """Of a run that ends in a gap, only the blocks at each device's peak are kept.

    What became of its blocks in the gap is unknown, so no analysis could judge them.
    """
    blocks = span.blocks
    for device, (times, levels) in curves(span, pools):
        if levels.max() > peaks.get(device, (0,))[0]:
            peak_ns = times[levels.argmax()]
            live = (blocks.alloc_ns <= peak_ns) & (peak_ns < blocks.free_ns)
            no_ops = np.zeros(len(span.ops), bool)
            kept = keep_blocks(span, live & (blocks.device == device), no_ops)
            kept = kept.take(marks=np.zeros(len(kept.tables["marks"]), bool))
            peaks[device] = int(levels.max()), kept


def _higher_peaks(peaks: dict[int, tuple[int, Span]], last: Span, pools: Trace) -> list[Span]:
    """Those above the last run's. What they left open, and it lacks, ends where they do."""
    reached = {d: levels.max() for d, (_, levels) in (curves(last, pools) if peaks else ())}
    higher = [span for device, (level, span) in peaks.items() if level > reached.get(device, 0)]
    for span in higher:
        end_ns = min(span.end_ns + 1, last.begin_ns - 1)
        ops, blocks = span.ops, span.blocks
        span.tables["ops"] = replace(ops, end_ns=np.where(ops.end_ns < NEVER, ops.end_ns, end_ns))
        free_ns = np.maximum(np.minimum(blocks.free_ns, end_ns), blocks.alloc_ns + 1)
        span.tables["blocks"] = replace(blocks, free_ns=free_ns)
    return sorted(higher, key=lambda span: span.begin_ns)
