"""Find KV caches and gathered outputs among the temporaries and inputs of inference."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cache

import numpy as np

from opscope.common.paths import installed_name
from opscope.log.codes import Role
from opscope.trace.lookup import at_rows, is_one_of
from opscope.trace.model import Trace
from opscope.trace.sites import Frame
from opscope.trace.table import Column

_GATHERING = 3  # more blocks of one site than this, live at once, are being gathered
_JOINS = ("aten::cat", "aten::concat", "aten::concatenate", "aten::hstack", "aten::vstack")
_LIBRARY_CATEGORIES = {
    "kv_cache": re.compile(r"^transformers/cache_utils\.py:"),
    "gathered_output": re.compile(
        r"^transformers/trainer_pt_utils\.py:(nested|distributed)_concat$"
        r"|^accelerate/.*:(gather_for_metrics|pad_across_processes)$"
    ),
}


def categorise_inference(trace: Trace) -> None:
    """It uses the blocks' phases, which in turn use their other categories."""
    blocks, number = trace.blocks, trace.strings.add
    inferring = is_one_of(trace, blocks.phase, "eval", "generate")
    unclaimed = is_one_of(trace, blocks.category, "temporary", "input")
    in_module = np.array([bool(site.module) for site in trace.sites])[blocks.site]
    category = blocks.category.copy()

    rows = np.flatnonzero(inferring & (blocks.category == number("temporary")))
    category[rows[_outlive_their_pass(trace, rows)]] = number("gathered_output")
    extended = _extended_by_cat(trace) & inferring & unclaimed
    category[extended & ~in_module & (category == number("temporary"))] = number("gathered_output")
    category[extended & in_module] = number("kv_cache")
    for name, pattern in _LIBRARY_CATEGORIES.items():
        made_there = np.array([_passes_through(site.stack, pattern) for site in trace.sites])
        category[made_there[blocks.site] & unclaimed] = number(name)
    trace.blocks = replace(blocks, category=category)


def _passes_through(stack: tuple[Frame, ...], pattern: re.Pattern[str]) -> bool:
    return any(_matches(frame.file, frame.function, pattern) for frame in stack)


@cache
def _matches(file: str, function: str, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.search(f"{installed_name(file)}:{function}"))


def _outlive_their_pass(trace: Trace, rows: Column) -> Column:
    """A mask of the rows whose site gathers blocks: each is live many allocations later."""
    blocks = trace.blocks
    names = at_rows(trace.ops.name, blocks.op[rows])  # one line may run several operators
    keys = blocks.site[rows] * np.int64(len(trace.strings)) + names
    _, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)
    order = np.lexsort((blocks.alloc_ns[rows], groups))
    group, now, later = groups[order], rows[order[:-_GATHERING]], rows[order[_GATHERING:]]
    outlives = (group[:-_GATHERING] == group[_GATHERING:]) & (
        blocks.free_ns[now] > blocks.alloc_ns[later]
    )
    outlives &= (blocks.op[now] != blocks.op[later]) | (blocks.op[now] < 0)  # not its workspaces
    often = np.bincount(group[:-_GATHERING][outlives], minlength=len(counts)) * _GATHERING > counts
    return often[groups]


def _extended_by_cat(trace: Trace) -> Column:
    """A mask of the blocks from sites that join their own earlier result to something new."""
    accesses, blocks, ops = trace.accesses, trace.blocks, trace.ops
    joins = is_one_of(trace, ops.name, *_JOINS)
    rows = np.flatnonzero(joins[accesses.op] & (accesses.role == Role.READ) & (accesses.block >= 0))
    sites = ops.site[accesses.op[rows]]
    read = accesses.block[rows]
    joined = at_rows(joins, blocks.op)
    return joined & np.isin(blocks.site, sites[joined[read] & (sites == blocks.site[read])])
