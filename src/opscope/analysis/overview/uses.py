"""Which operators read and wrote each of some blocks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opscope.log.codes import Role
from opscope.trace.model import Accesses, Trace
from opscope.trace.table import Column

_MOST_A_BLOCK = 40


@dataclass(eq=False)
class Uses:
    """The first three have a value for each block asked about."""

    layout: Column  # as the block was first seen
    total: Column
    shown: Column
    accesses: Accesses  # `shown` rows for each block in turn: its earliest uses and its latest


def uses_of(trace: Trace, rows: Column, limit: int) -> Uses:
    """A row of -1 stands for no block. About `limit` accesses are kept in all."""
    position = np.full(len(trace.blocks) + 1, -1, np.int32)
    position[rows] = np.arange(len(rows))
    position[-1] = -1
    accesses = trace.accesses
    found = np.flatnonzero((position >= 0)[accesses.block])
    found = found[np.argsort(position[accesses.block[found]], kind="stable")]
    owner = position[accesses.block[found]]

    layout = np.zeros(len(rows), np.int64)
    earliest = np.diff(owner, prepend=-1) != 0
    layout[owner[earliest]] = accesses.layout[found[earliest]]

    touches = (accesses.role[found] < Role.VIEW) & (accesses.op[found] >= 0)
    found, owner = found[touches], owner[touches]
    total = np.bincount(owner, minlength=len(rows))
    most = _MOST_A_BLOCK
    while most > 2 and np.minimum(total, most).sum() > limit:
        most -= 2
    rank = np.arange(len(found)) - (np.cumsum(total) - total)[owner]
    kept = (rank < most // 2) | (rank >= total[owner] - most // 2)
    return Uses(layout, total, np.minimum(total, most), accesses.take(found[kept]))
