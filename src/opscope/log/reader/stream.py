"""A process's log as one small trace after another, for work that needs every event."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from opscope.log.codes import Origin
from opscope.log.reader.events import LogReader
from opscope.log.reader.spans import Span, fill
from opscope.trace.model import NEVER, Trace
from opscope.trace.table import Column


@dataclass(eq=False)
class VolumeTrace:
    """A volume's events, with the blocks and operators that were open when it began.

    An access or a mark is in one volume only. A block or an operator is in each that it lasts into,
    with the same id, and is `final` in the last of them, which knows its end and its tags.
    """

    trace: Trace  # its rows refer to each other, as in any trace
    op_ids: Column
    block_ids: Column
    made_by: Column  # the id of each block's operator, which may be in an earlier volume, or -1
    final_ops: Column  # a mask
    final_blocks: Column


def volume_traces(folder: Path) -> Iterator[VolumeTrace]:
    """They share their pools, which only grow. Steps and what notes add are left to `read`."""
    reader = LogReader(folder)
    segment_ids = np.zeros(0, np.int32)
    for span, following in pairwise(chain(reader.spans(), [None])):
        assert span
        reserved = span.blocks.origin >= Origin.SEGMENT
        segment_ids = np.union1d(segment_ids, span.ids["blocks"][reserved])
        span = span.take(blocks=~reserved) if reserved.any() else span
        final_ops, final_blocks = (_is_final(span, following, name) for name in ("ops", "blocks"))
        if following and following.after_gap:  # what is missing after it ended at an unknown time
            ops, blocks = span.ops, span.blocks
            end_ns = np.minimum(ops.end_ns, span.end_ns + 1)
            free_ns = np.where(final_blocks, np.minimum(blocks.free_ns, span.end_ns + 1), NEVER)
            ended = {"ops": replace(ops, end_ns=end_ns), "blocks": replace(blocks, free_ns=free_ns)}
            span = replace(span, tables=span.tables | ended)
        trace = replace(reader.definitions.trace, processes=[reader.files.process])
        fill(trace, span)
        # Without the segments, ids are the rows of a whole trace of an unbroken log.
        block_ids = span.ids["blocks"] - segment_ids.searchsorted(span.ids["blocks"])
        yield VolumeTrace(
            trace, span.ids["ops"], block_ids, span.blocks.op, final_ops, final_blocks
        )


def _is_final(span: Span, following: Span | None, name: str) -> Column:
    later = following.ids[name][following.is_carried(name)] if following else ()
    return ~np.isin(span.ids[name], later)
