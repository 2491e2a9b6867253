"""Blocks and levels of the framework's pool. The components overlap, so they are never added."""

from __future__ import annotations

import numpy as np

from opscope.formats.ascend.file_data import Allocations, Readings, Spans
from opscope.formats.ascend.host import op_at
from opscope.formats.nesting import innermost
from opscope.log.codes import Origin
from opscope.trace.columns import translate
from opscope.trace.lookup import at_rows
from opscope.trace.model import BEFORE, NEVER, Blocks, Levels, Trace
from opscope.trace.sites import Site
from opscope.trace.table import strictly_increasing

_POOLS = ("pta", "mindspore", "ge")  # GE, the operators' workspace, serves only without the others
_PROCESS = "app"


def framework_blocks(allocations: Allocations, readings: Readings, trace: Trace) -> Allocations:
    """Leave out the operators' workspace, unless it is all that the profile knows."""
    workspace = np.array([text.startswith("cann::") for text in trace.strings])[allocations.name]
    pooled = np.isin(readings.component, [trace.strings.find(name) for name in _POOLS[:-1]])
    return allocations.take(~workspace) if pooled.any() or not workspace.all() else allocations


def find_levels(readings: Readings, allocations: Allocations, trace: Trace) -> Levels:
    """Frees of earlier blocks can be missing, so the curve comes from totals, not from blocks."""
    levels = []
    for device in np.union1d(readings.device, allocations.device):
        own = readings.take(readings.device == device)
        blocks = allocations.take(allocations.device == device)
        pools = [own.take(own.component == trace.strings.find(name)) for name in _POOLS]
        pool = next(filter(len, pools), Readings())
        if not len(pool) or (pool is pools[-1] and len(blocks)):
            pool = max(pool, _totals(blocks), key=len)
        if pool is pools[-1]:
            trace.caveats.append("Memory covers only the operators' workspace, not the tensors.")
        if len(pool):
            pool = pool.take(np.argsort(pool.time_ns, kind="stable"))
            time_ns = np.append(BEFORE, strictly_increasing(pool.time_ns))
            opening = pool.allocated[0] - blocks.size[blocks.alloc_ns == pool.time_ns[0]][:1].sum()
            allocated = np.append(max(opening, -1), pool.allocated)
            levels.append(
                Levels(time_ns, device, allocated=allocated, reserved=np.append(-1, pool.reserved))
            )
        sampled = own.take(own.component == trace.strings.find(_PROCESS))
        if len(pool) or len(blocks):
            levels.append(Levels(sampled.time_ns, device, driver=sampled.reserved))
        elif len(sampled):
            trace.caveats.append(
                f"{trace.strings[device]} has only samples of the whole process's memory, which"
                " give no peak: profile with profile_memory=True."
            )
    joined = Levels.concatenate(levels)
    return joined.take(np.argsort(joined.time_ns, kind="stable"))


def find_blocks(rows: Allocations, spans: Spans, trace: Trace) -> Blocks:
    """A row names its operator but no thread, which a range of that name open at the time gives."""
    span = innermost(spans.name, spans.begin_ns, spans.end_ns, rows.name, rows.alloc_ns)
    op = op_at(trace.ops, at_rows(spans.thread, span, -1), rows.alloc_ns)
    site = at_rows(trace.ops.site, op)
    site = np.where(site > 0, site, at_rows(spans.site, span))
    # Without a stack, the operator's name is all that says where a block came from.
    named = translate(rows.name, lambda name: trace.sites.add(Site(scope=trace.strings[name])))
    return Blocks(
        size=rows.size,
        device=rows.device,
        alloc_ns=rows.alloc_ns,
        free_ns=np.maximum(rows.free_ns, rows.alloc_ns + 1),
        site=np.where(site > 0, site, named),
        op=op,
        stream=rows.stream,
        origin=np.where(rows.alloc_ns == BEFORE, Origin.EARLIER, Origin.ALLOCATED),
    )


def _totals(blocks: Allocations) -> Readings:
    """The pool's totals, as each allocation and free reported them."""
    readings = Readings(
        time_ns=np.concatenate([blocks.alloc_ns, blocks.free_ns]),
        allocated=np.concatenate([blocks.allocated_at_alloc, blocks.allocated_at_free]),
        reserved=np.concatenate([blocks.reserved_at_alloc, blocks.reserved_at_free]),
    )
    timed = (readings.time_ns != BEFORE) & (readings.time_ns != NEVER)
    return readings.take(timed & (readings.allocated >= 0))
