"""Pair allocation and free events, given in order of time, into the lives of blocks."""

from __future__ import annotations

import numpy as np

from opscope.log.codes import Origin
from opscope.trace.columns import Columns, repeats
from opscope.trace.model import BEFORE, NEVER
from opscope.trace.table import Column


def partners(allocates: Column, *keys: Column) -> Column:
    """For each allocation the event that ends it, for each free its allocation, or -1.

    `keys` name a block, as its address does. An allocation at a live address ends the block there:
    the file has lost its free.
    """
    order = np.lexsort(keys)
    follows = repeats(order, *keys)[1:] & allocates[order[:-1]]
    begins, ends = order[:-1][follows], order[1:][follows]
    partner = np.full(len(order), -1)
    partner[begins] = ends
    freed = ~allocates[ends]
    partner[ends[freed]] = begins[freed]
    return partner


def lifetimes(
    rows: Column, allocates: Column, partner: Column, time: Column, site: Column
) -> Columns:
    """Columns for `Blocks`. Each of `rows` is an allocation, or the free of an earlier block."""
    new = allocates[rows]
    end = np.where(new, partner[rows], rows)
    return {
        "alloc_ns": np.where(new, time[rows], BEFORE),
        "free_ns": np.where(end >= 0, time[end], NEVER),
        "site": np.where(new, site[rows], 0),
        "free_site": np.where((end >= 0) & ~allocates[end], site[end], 0),
        "origin": np.where(new, np.uint8(Origin.ALLOCATED), np.uint8(Origin.EARLIER)),
    }
