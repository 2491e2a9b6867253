"""The tables that SQL users see. Their names and columns are promised: add, never rename."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from opscope.log.codes import Origin, Role
from opscope.trace.lookup import at_rows, step_numbers
from opscope.trace.model import BEFORE, NEVER, KernelKind, Trace
from opscope.trace.table import Column, Pool


class Field(NamedTuple):
    """A column: the numbers that the Trace holds, and how SQL makes them readable."""

    values: Column
    sql: str = "{}::BIGINT"
    # The values are rows of this pool, and `sql` is given that row: a name in POOLS, or texts.
    pool: str | Pool | None = None


Fields = dict[str, Field]


def _optional(values: Column, unknown: int = -1) -> Field:
    return Field(values, f"nullif({{}}::BIGINT, {unknown})")


def _time(values: Column) -> Field:
    return Field(values, f"nullif(nullif({{}}::BIGINT, {BEFORE}), {NEVER})")


def _elapsed(begin: Column, end: Column) -> Field:
    return _optional(np.where((begin == BEFORE) | (end == NEVER), -1, end - begin))


def _text(values: Column) -> Field:
    return Field(values, "{}.text", "strings")


def _address(values: Column) -> Field:
    return Field(values, "nullif({}::UBIGINT, 0::UBIGINT)")


def _flag(values: Column) -> Field:
    return Field(values, "{}::BOOLEAN")


def _named(values: Column, codes: type[IntEnum]) -> Field:
    cases = " ".join(f"WHEN {code.value} THEN '{code.name.lower()}'" for code in codes)
    return Field(values, f"CASE {{}} {cases} END")


def _span(table: Any) -> Fields:
    return {
        "begin_ns": _time(table.begin_ns),
        "end_ns": _time(table.end_ns),
        "duration_ns": _elapsed(table.begin_ns, table.end_ns),
    }


def _life(table: Any) -> Fields:
    return {
        "device": _text(table.device),
        "size": Field(table.size),
        "address": _address(table.address),
        "alloc_ns": _time(table.alloc_ns),
        "free_ns": _time(table.free_ns),
    }


def _site(site: Column, *names: str, prefix: str = "") -> Fields:
    fields = {name: Field(site, f'{{}}."{name}"', "sites") for name in ("file", "line", *names)}
    fields["site_id"] = Field(site, "nullif({}.id::BIGINT, 0)", "sites")
    return {prefix + name: field for name, field in fields.items()}


def _op(trace: Trace, op: Column) -> Fields:
    return {"op": _text(at_rows(trace.ops.name, op)), "op_id": _optional(op)}


def _step(trace: Trace, time_ns: Column, process: Column) -> Fields:
    return {"step": _optional(step_numbers(trace, time_ns, process)), "process_id": Field(process)}


def _ops(trace: Trace) -> Fields:
    ops = trace.ops
    return {
        "name": _text(ops.name),
        **_span(ops),
        **_site(ops.site, "function", "module", "scope", "backward"),
        "phase": _text(ops.phase),
        "thread": Field(ops.thread),
        **_step(trace, ops.begin_ns, ops.process),
    }


def _accesses(trace: Trace) -> Fields:
    accesses = trace.accesses
    layout = ("dtype", "shape", "strides", "device")
    return {
        **_op(trace, accesses.op),
        "role": _named(accesses.role, Role),
        **{name: Field(accesses.layout, f"{{}}.{name}", "layouts") for name in layout},
        "storage_offset": Field(accesses.offset),
        "block_id": _optional(accesses.block),
    }


def _blocks(trace: Trace) -> Fields:
    blocks = trace.blocks
    # The module that owns a block, such as a parameter, comes before the one that allocated it.
    modules = Field(blocks.module, "coalesce({}.text, {file}.module)", "strings")
    return {
        **_life(blocks),
        "category": _text(blocks.category),
        "phase": _text(blocks.phase),
        **_site(blocks.site, "function", "module", "scope"),
        "module": modules,
        **_site(blocks.free_site, prefix="free_"),
        **_op(trace, blocks.op),
        "origin": _named(blocks.origin, Origin),
        "stream": Field(blocks.stream),
        **_step(trace, blocks.alloc_ns, blocks.process),
    }


def _segments(trace: Trace) -> Fields:
    segments = trace.segments
    return {
        **_life(segments),
        **_site(segments.site),
        "expandable": _flag(segments.expandable),
        "stream": Field(segments.stream),
        "process_id": Field(segments.process),
    }


def _levels(trace: Trace) -> Fields:
    levels = trace.levels
    return {
        "time_ns": _time(levels.time_ns),
        "device": _text(levels.device),
        **{name: _optional(getattr(levels, name)) for name in ("allocated", "reserved", "driver")},
        "process_id": Field(levels.process),
    }


def _kernels(trace: Trace) -> Fields:
    kernels = trace.kernels
    launched = np.where(kernels.launch_ns < 0, kernels.begin_ns, kernels.launch_ns)
    return {
        "name": _text(kernels.name),
        "kind": _named(kernels.kind, KernelKind),
        "type": _text(kernels.type),
        "device": _text(kernels.device),
        "stream": _optional(kernels.stream),
        **_span(kernels),
        "launch_ns": _time(kernels.launch_ns),
        **_op(trace, kernels.op),
        "task_id": _optional(kernels.task_id),
        "batch_id": _optional(kernels.batch_id),
        **_step(trace, launched, kernels.process),
    }


def _steps(trace: Trace) -> Fields:
    steps = trace.steps
    return {"step": Field(steps.number), **_span(steps), "process_id": Field(steps.process)}


def _step_memory(trace: Trace) -> Fields:
    memory = trace.step_memory
    return {
        "step": _optional(memory.step),
        "time_ns": _time(memory.time_ns),
        "device": _text(memory.device),
        "allocated": _optional(memory.allocated),
        "peak": _optional(memory.peak),
        "process_id": Field(memory.process),
    }


def _host_memory(trace: Trace) -> Fields:
    memory = trace.host_memory
    sizes = (
        *("anonymous", "file_backed", "shared", "swapped", "private"),
        *("tensors", "numpy", "python", "pinned", "malloc_free"),
        *("cgroup_used", "cgroup_limit", "machine_used", "machine_total"),
    )
    return {
        "time_ns": _time(memory.time_ns),
        "step": _optional(step_numbers(trace, memory.time_ns, memory.process)),
        "resident": _optional(memory.anonymous + memory.file_backed + memory.shared),
        **{name: _optional(getattr(memory, name)) for name in sizes},
        "process_id": Field(memory.process),
    }


def _fingerprints(trace: Trace) -> Fields:
    values, ops, blocks = trace.values, trace.ops, trace.blocks
    return {
        **_op(trace, values.op),
        **_site(at_rows(ops.site, values.op), "module", "backward"),
        "role": _named(values.role, Role),
        "block_id": _optional(values.block),
        "category": _text(at_rows(blocks.category, values.block)),
        **{name: Field(values.layout, f"{{}}.{name}", "layouts") for name in ("dtype", "shape")},
        "hash": Field(values.hash),
        **{name: Field(getattr(values, name), "{}::DOUBLE") for name in ("norm", "mean")},
        "nonfinite": Field(values.nonfinite),
        "time_ns": _time(values.time_ns),
        **_step(trace, values.time_ns, values.process),
    }


def _marks(trace: Trace) -> Fields:
    marks = trace.marks
    return {
        "name": _text(marks.name),
        "time_ns": _time(marks.time_ns),
        **_step(trace, marks.time_ns, marks.process),
    }


def _ooms(trace: Trace) -> Fields:
    ooms = trace.ooms
    return {
        "time_ns": _time(ooms.time_ns),
        "device": _text(ooms.device),
        "size": _optional(ooms.size),
        "device_free": _optional(ooms.device_free),
        **_site(ooms.site, "function", "module", "scope"),
        **_op(trace, ooms.op),
        "stream": Field(ooms.stream),
        **_step(trace, ooms.time_ns, ooms.process),
    }


def _frames(trace: Trace) -> Fields:
    rows = [
        (site_id, forward, depth, *frame)
        for site_id, site in enumerate(trace.sites)
        for forward, stack in enumerate((site.stack, site.forward))
        for depth, frame in enumerate(stack)
    ]
    columns = {"site_id": int, "forward": bool, "depth": int, "file": str, "line": int}
    return _listed(rows, **columns, function=str)


def _processes(trace: Trace) -> Fields:
    begin, end = trace.span()
    rows = [
        (p.pid, p.rank, p.host, p.state, p.exit_status, p.begin_ns or begin, p.end_ns or end)
        for p in trace.processes
    ]
    columns = {"pid": int, "rank": int, "host": str, "state": str, "exit_status": int}
    return _listed(rows, **columns, begin_ns=int, end_ns=int)


def _sites(trace: Trace) -> Fields:
    rows = [(*(s.location or ("", None, "")), s.module, s.scope, s.node) for s in trace.sites]
    return _listed(rows, file=str, line=int, function=str, module=str, scope=str, backward=str)


def _layouts(trace: Trace) -> Fields:
    rows = [
        (t.dtype, t.shape if t.dtype or t.shape else None, t.strides, t.device)
        for t in trace.layouts
    ]
    return _listed(rows, dtype=str, shape=list, strides=list, device=str)


def _listed(rows: Sequence[tuple[Any, ...]], **types: type) -> Fields:
    """Fields from rows of Python values, in which None and "" mean NULL."""
    fields = {}
    for position, (name, kind) in enumerate(types.items()):
        values = [row[position] for row in rows]
        if kind is bool:
            fields[name] = _flag(np.array(values, bool))
        elif kind is int:
            numbers = [NEVER if value is None or abs(value) > NEVER else value for value in values]
            fields[name] = _optional(np.array(numbers, np.int64), NEVER)
        else:
            if kind is list:
                values = ["" if value is None else str([*map(int, value)]) for value in values]
            texts = Pool()
            codes = np.array([texts.add(text) for text in values], np.int32)
            fields[name] = Field(codes, "{}.text::BIGINT[]" if kind is list else "{}.text", texts)
    return fields


TABLES: dict[str, Callable[[Trace], Fields]] = {
    "ops": _ops,
    "accesses": _accesses,
    "blocks": _blocks,
    "segments": _segments,
    "levels": _levels,
    "kernels": _kernels,
    "steps": _steps,
    "step_memory": _step_memory,
    "host_memory": _host_memory,
    "fingerprints": _fingerprints,
    "marks": _marks,
    "ooms": _ooms,
    "frames": _frames,
    "processes": _processes,
}
POOLS: dict[str, Callable[[Trace], Fields | Pool]] = {
    "strings": lambda trace: trace.strings,
    "sites": _sites,
    "layouts": _layouts,
}
