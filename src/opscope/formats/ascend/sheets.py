"""The CSV files of an export."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.formats.ascend.file_data import (
    NOT_A_KERNEL,
    Allocations,
    FileData,
    Readings,
    first_release,
    or_unknown,
    task_kind,
)
from opscope.formats.ascend.profiles import is_header
from opscope.formats.cann import device_name
from opscope.formats.cells import MISSING, is_blank, mapped_pairs, normalise
from opscope.formats.chunk import Chunk, require_columns
from opscope.formats.delimited import find_sheet
from opscope.trace.model import BEFORE, NEVER, KernelKind, Kernels, Steps, Trace
from opscope.trace.table import Column

_NS = 1000  # in a microsecond
_UNITS = {"mb": 2**20, "kb": 2**10}
_COMPONENTS = {"pta", "ge", "pta+ge", "app", "workspace", "mindspore", "mindspore+ge", "device"}
_NAME = ("name", "opname", "kernelname")
_TYPE = ("type", "optype")
_CORE = ("acceleratorcore", "tasktype", "kerneltype", "coretype")
_START = ("starttimeus", "taskstarttimeus", "taskstartus")
_DURATION = ("durationus", "taskdurationus", "tasktimeus")
_DEVICE = ("devicetype", "deviceid", "device")


def read_kernels(path: Path, trace: Trace) -> FileData:
    """kernel_details.csv and op_summary.csv, or task_time.csv, which lists every task."""
    data, tables, step_ids = FileData(), [], [np.zeros(0, np.int64)]
    required = {"Name": _NAME, "Start Time(us)": _START, "Duration(us)": _DURATION}
    wanted = (*_TYPE, *_CORE, *_DEVICE, "stepid", "streamid", "taskid")
    for chunk in _chunks(path, data, required, wanted):
        begin, duration = chunk.times(*_START, scale=_NS), chunk.numbers(*_DURATION, scale=_NS)
        kind_of = task_kind if "kerneltype" in chunk.columns else _kernel_kind
        kind = mapped_pairs(chunk.text(*_CORE), chunk.text(*_NAME), kind_of)
        real = kind != NOT_A_KERNEL
        # A row whose cells have shifted has a duration where the others have a date.
        chunk.require((begin >= max(np.median(begin) // 1000 - 10**12, 0)) | ~real, *_START)
        chunk.require((duration >= 0) | ~real, *_DURATION)
        kernels = Kernels(
            begin_ns=begin,
            end_ns=begin + duration,
            name=_labels(chunk, trace, *_NAME),
            kind=kind,
            type=_labels(chunk, trace, *_TYPE),
            device=_devices(chunk, trace),
            stream=or_unknown(chunk.numbers("streamid")),
            task_id=or_unknown(chunk.numbers("taskid")),
        )
        tables.append(kernels.take(real))
        step_ids.append(or_unknown(chunk.numbers("stepid"))[real])
    data.kernels = kernels = Kernels.concatenate(tables)
    if data.rounded:
        durations = kernels.end_ns - kernels.begin_ns
        kernels.end_ns = 1 + np.cumsum(durations)
        kernels.begin_ns = kernels.end_ns - durations
    data.steps = _steps(kernels, np.concatenate(step_ids))
    return data


def read_kernel_totals(path: Path, trace: Trace) -> FileData:
    data, required = FileData(), {"Count": ("count",), "Total Time(us)": ("totaltimeus",)}
    for chunk in _chunks(path, data, required, _CORE):
        compute = chunk.convert(lambda core: _kernel_kind(core, ""), *_CORE) == KernelKind.COMPUTE
        for key, name, scale in (("kernels", "count", 1), ("kernel_time_ns", "totaltimeus", _NS)):
            values = chunk.numbers(name, scale=scale)
            chunk.require(values >= 0, name)
            trace.counts[key] = trace.counts.get(key, 0) + int(values[compute].sum())
    trace.caveats.append(f"{path.name} has only totals: kernel_details.csv lists each kernel.")
    return data


def read_levels(path: Path, trace: Trace) -> FileData:
    data, tables = FileData(), []
    required = {"Component": ("component",), "Timestamp(us)": ("timestampus",)}
    wanted = (*_DEVICE, *_sized("totalallocated"), *_sized("totalreserved"))
    for chunk in _chunks(path, data, required, wanted):
        time_ns = chunk.times("timestampus", scale=_NS)
        chunk.require(time_ns >= 0, "timestampus")
        component = chunk.convert(lambda cell: trace.strings.add(normalise(cell)), "component")
        totals = (_bytes(chunk, name).clip(-1) for name in ("totalallocated", "totalreserved"))
        tables.append(Readings(time_ns, component, _devices(chunk, trace), *totals))
    data.readings = Readings.concatenate(tables)
    components = {trace.strings[index] for index in np.unique(data.readings.component)}
    if unknown := sorted(components - _COMPONENTS):
        data.caveats.append(f"{path.name} has an unknown component, {unknown[0]!r}: left out.")
    if data.rounded:
        data.readings.time_ns = np.arange(1, len(data.readings) + 1)
    return data


def read_blocks(path: Path, trace: Trace) -> FileData:
    data, tables = FileData(), []
    totals = [
        f"{when}total{what}"
        for when in ("allocation", "release")
        for what in ("allocated", "reserved")
    ]
    required = {
        "Size(KB)": _sized("size"),
        "Allocation Time(us)": ("allocationtimeus",),
        "Release Time(us)": ("releasetimeus", "durationus"),
    }
    wanted = ("name", "activereleasetimeus", "streamptr", *_DEVICE)
    for chunk in _chunks(path, data, required, (*wanted, *(n for t in totals for n in _sized(t)))):
        size, alloc_ns = _bytes(chunk, "size"), chunk.times("allocationtimeus", scale=_NS)
        chunk.require(size != MISSING, *_sized("size"))
        free_ns = chunk.times("releasetimeus", scale=_NS)
        if "releasetimeus" not in chunk.columns:  # as msprof writes it
            lifetime = chunk.numbers("durationus", scale=_NS)
            free_ns = np.where((lifetime >= 0) & (alloc_ns >= 0), alloc_ns + lifetime, MISSING)
        elif not chunk.rounded:
            free_ns = first_release(free_ns, chunk.times("activereleasetimeus", scale=_NS))
        tables.append(
            Allocations(
                np.abs(size),
                _labels(chunk, trace, "name"),
                _devices(chunk, trace),
                _stream(chunk),
                np.where(alloc_ns < 0, BEFORE, alloc_ns),
                np.where(free_ns < 0, NEVER, free_ns),
                *(_bytes(chunk, total).clip(-1) for total in totals),
            )
        )
    data.allocations = Allocations.concatenate(tables)
    return data


def _chunks(
    path: Path, data: FileData, required: Mapping[str, tuple[str, ...]], wanted: tuple[str, ...]
) -> Iterator[Chunk]:
    sheet = find_sheet(path, is_header)
    assert sheet  # that is how the file was classified
    require_columns(path, sheet.names, required)
    for chunk in sheet.chunks({*wanted, *(name for names in required.values() for name in names)}):
        yield chunk
        data.rounded = data.rounded or chunk.rounded
    data.complete, data.caveats = sheet.complete, sheet.caveats


def _kernel_kind(core: str, name: str) -> int:
    if normalise(core) in ("hccl", "communication") or (
        is_blank(core) and normalise(name).startswith("hcom")
    ):
        return KernelKind.COMMUNICATION
    # Old exports list waits and events too, without a name.
    return NOT_A_KERNEL if normalise(name) == "na" else KernelKind.COMPUTE


def _steps(kernels: Kernels, step_ids: Column) -> Steps:
    """Each step from its first kernel to its last."""
    known = kernels.take(step_ids >= 0)
    numbers, step = np.unique(step_ids[step_ids >= 0], return_inverse=True)
    begin, end = np.full(len(numbers), NEVER), np.zeros(len(numbers), np.int64)
    np.minimum.at(begin, step, known.begin_ns)
    np.maximum.at(end, step, known.end_ns)
    return Steps(begin, end, numbers)


def _sized(name: str) -> tuple[str, ...]:
    return tuple(name + unit for unit in _UNITS)


def _bytes(chunk: Chunk, name: str) -> Column:
    unit = next((unit for unit in _UNITS if name + unit in chunk.columns), "mb")
    values = chunk.numbers(name + unit, scale=_UNITS[unit])
    chunk.require((values == MISSING) | (np.abs(values) < 2**50), name + unit)
    return values


def _labels(chunk: Chunk, trace: Trace, *names: str) -> Column:
    return chunk.convert(lambda c: 0 if is_blank(c) else trace.strings.add(c.strip()), *names)


def _devices(chunk: Chunk, trace: Trace) -> Column:
    return chunk.convert(lambda cell: trace.strings.add(device_name(cell)), *_DEVICE)


def _stream(chunk: Chunk) -> Column:
    """A stream's pointer only tells streams apart, so one that lost its digits is no error."""
    try:
        return chunk.numbers("streamptr").clip(0)
    except OpscopeError:
        return np.zeros(len(chunk.rows), np.int64)
