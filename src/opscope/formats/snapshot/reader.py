"""Fill a Trace from a snapshot."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import convert

from opscope.common.errors import OpscopeError
from opscope.formats.files import MAX_LOADED_BYTES, Unpacked, head
from opscope.formats.snapshot.history import History, Lifetime, State, replay
from opscope.formats.snapshot.layout import (
    MAX_TEXT,
    Annotation,
    Block,
    Entry,
    Inconsistent,
    OldAllocation,
    Segment,
    as_list,
)
from opscope.formats.snapshot.sites import Sites
from opscope.formats.snapshot.unpickle import load
from opscope.formats.torch_names import PROFILER_STEP, annotated_steps
from opscope.log.codes import Origin
from opscope.log.notes.devices import pool_number
from opscope.trace.model import BEFORE, WORKSPACE, Blocks, Marks, Ooms, Process, Segments, Trace
from opscope.trace.sites import WORKSPACE_FRAME
from opscope.trace.table import Column, strictly_increasing

_PICKLE = re.compile(rb"\x80[\x02-\x05]|(?:\([dl]p0\n|[}\]]q\0).*(?:segments|total_size)", re.S)
_MAX_TOTAL_BYTES = 2**62


def detect(path: Path) -> bool:
    return bool(_PICKLE.match(head(path, 4096)))


def read(path: Path) -> Trace:
    with Unpacked(path, MAX_LOADED_BYTES) as file:
        data = file.read()
    top, whole = load(data, path)
    if isinstance(top, list):
        top = {"segments": top}
    if not isinstance(top, dict) or not {"segments", "device_traces"} & top.keys():
        cause = "is a pickle, but not an allocator snapshot" if whole else "is cut before any data"
        raise OpscopeError(f"{path} {cause}: write one with torch.cuda.memory._dump_snapshot")
    trace = Trace("torch-snapshot", complete=whole and not file.truncated)
    try:
        _fill(trace, top, None if whole else _drop_partial_item(top), len(data))
    except (msgspec.ValidationError, Inconsistent) as error:
        raise OpscopeError(
            f"{path} is not a valid allocator snapshot ({error}): dump it again"
        ) from None
    return trace


def _drop_partial_item(top: dict[str, Any]) -> str:
    """Gives the key within which the file was cut."""
    key = list(top)[-1]
    items = top[key]
    if key == "device_traces" and isinstance(items, list):
        items[:] = [entries for entries in items if isinstance(entries, list)]
        items = items[-1] if items else None
    if isinstance(items, list):
        del items[-1:]
    return key


def _fill(trace: Trace, top: dict[str, Any], cut_in: str | None, file_size: int) -> None:
    segments = convert(top.get("segments", []), list[Segment])
    traces = dict(enumerate(map(as_list, as_list(top.get("device_traces") or []))))
    # A pickle can refer to one long list many times. Each real item takes some bytes.
    if sum(map(len, [*traces.values(), *(as_list(s.blocks) for s in segments)])) > file_size:
        raise Inconsistent("it repeats the same lists over and over")
    actions = {device: convert(items, list[Entry]) for device, items in traces.items() if items}
    trace.timed = bool(actions) and all(
        entry.time_us is not None for entries in actions.values() for entry in entries
    )

    sites = Sites(trace)
    finals: dict[int, State] = defaultdict(State)
    for segment in segments:
        _add_segment(finals[segment.device], segment, sites)
    entry_sites = {
        device: [sites.of(entry.frames, entry.user_metadata) for entry in entries]
        for device, entries in actions.items()
    }
    device_type = _device_type(trace, top, actions)
    histories, ooms, marks, edges = {}, [], [], []
    for device in sorted({*finals, *actions}):
        name, entries = trace.strings.add(f"{device_type}:{device}"), actions.get(device, [])
        stamps = [entry.time_us or 0 for entry in entries] if trace.timed else [0] * len(entries)
        times = strictly_increasing(np.maximum(np.array(stamps, np.int64) * 1000, 1)).tolist()
        edges += times[:1] + [time + 1 for time in times[-1:]]
        at = entry_sites.get(device, [])
        gap = cut_in in ("device_traces", "segments")
        histories[name] = replay(entries, times, at, finals[device], gap=gap)
        for entry, time, site in zip(entries, times, at, strict=True):
            if entry.action == "oom":
                free = -1 if entry.device_free is None else entry.device_free
                pool = _pool_asked(entry, finals[device])
                ooms.append((time, entry.size, name, free, entry.stream, site, pool))
            elif entry.action == "snapshot":
                marks.append((time, trace.strings.add("snapshot")))

    process = Process(begin_ns=min(edges, default=0), end_ns=max(edges, default=0))
    trace.processes = [process]
    *failures, pools = _columns(sorted(ooms), 7)
    trace.ooms = replace(Ooms(*failures), pool=pools)
    _add_lifetimes(trace, histories)
    of_workspace = np.array([site.stack[:1] == (WORKSPACE_FRAME,) for site in trace.sites])
    category = of_workspace[trace.blocks.site] * trace.strings.add(WORKSPACE)
    trace.blocks = replace(trace.blocks, category=category)
    if trace.timed:
        annotations = convert(top.get("external_annotations") or [], list[Annotation])
        marks += _add_steps(trace, annotations)
    trace.marks = Marks(*_columns(sorted(marks), 2))
    trace.features = {"allocations", "segments"} | ({"stacks"} if len(trace.sites) > 1 else set())
    trace.caveats = _caveats(trace, list(histories.values()))


def _pool_asked(failure: Entry, final: State) -> int:
    if failure.pool_id is not None:
        return pool_number(failure.pool_id)
    # An old snapshot does not say. A graph is captured on a stream of its own, in its latest pool.
    pools = {segment.pool for segment in final.segments if segment.stream == failure.stream}
    return max(pools) if failure.stream and pools and 0 not in pools else 0


def _columns(rows: list[Any], width: int) -> Column:
    return np.array(rows, np.int64).reshape(-1, width).T


def _add_segment(state: State, segment: Segment, sites: Sites) -> None:
    address, stream = segment.address, segment.stream
    site, pool = sites.of(segment.frames), pool_number(segment.segment_pool_id)
    state.segments.append(
        Lifetime(address, segment.total_size, stream, site, segment.is_expandable, pool=pool)
    )
    for block in convert(segment.blocks, list[Block]):
        address = address if block.address is None else block.address
        size, frames = block.requested_size, block.frames
        if block.state.startswith("active"):
            if block.history:
                old = convert(as_list(block.history)[0], OldAllocation)
                size, frames = size or old.real_size, frames or old.frames
            if (size or 0) > block.size:
                raise Inconsistent(f"the block at {address:#x} is smaller than its request")
            state.blocks.append(Lifetime(address, size or block.size, stream, sites.of(frames)))
        elif block.state != "inactive":
            raise Inconsistent(f"a block has the unknown state {block.state[:40]!r}")
        if not segment.address <= address <= segment.address + segment.total_size - block.size:
            raise Inconsistent(f"the block at {address:#x} lies outside its segment")
        address += block.size


def _device_type(trace: Trace, top: dict[str, Any], actions: dict[int, list[Entry]]) -> str:
    settings = top.get("allocator_settings")
    npu = (
        (isinstance(settings, dict) and "PYTORCH_NPU_ALLOC_CONF" in settings)
        or any("torch_npu" in frame.file for site in trace.sites for frame in site.stack)
        or any(e.action == "workspace_snapshot" for entries in actions.values() for e in entries)
    )
    return "npu" if npu else "cuda"


def _add_lifetimes(trace: Trace, histories: dict[int, History]) -> None:
    blocks, segments = [], []
    for device, history in histories.items():
        if sum(item.size for item in history.blocks + history.segments) > _MAX_TOTAL_BYTES:
            raise Inconsistent("its sizes are impossibly large")
        address, size, stream, site, _, alloc, free, free_site, _ = _columns(history.blocks, 9)
        origin = np.where(alloc == BEFORE, Origin.EARLIER, Origin.ALLOCATED)
        name = np.full(len(size), device)
        blocks.append(
            Blocks(size, name, address, alloc, free, site, free_site, stream=stream, origin=origin)
        )
        address, size, stream, site, mapped, alloc, free, _, pool = _columns(history.segments, 9)
        name = np.full(len(size), device)
        segments.append(
            Segments(
                size, name, address, alloc, free, site, stream=stream, expandable=mapped, pool=pool
            )
        )
    trace.blocks, trace.segments = Blocks.concatenate(blocks), Segments.concatenate(segments)
    trace.counts = {
        "allocations": sum(history.allocations for history in histories.values()),
        "frees": sum(history.frees for history in histories.values()),
    }


def _add_steps(trace: Trace, annotations: list[Annotation]) -> list[tuple[int, int]]:
    """Gives the annotations that have nothing to do with steps, as marks."""
    process = trace.processes[0]
    oldest_ns = process.begin_ns - 1000  # annotations outlast the ring buffer of actions
    opened: dict[int, int] = {}
    spans, marks = [], []
    for annotation in sorted(annotations, key=lambda annotation: annotation.time_us):
        text, time = annotation.name[:MAX_TEXT], annotation.time_us * 1000
        name = trace.strings.add(text)
        if annotation.stage == "START":
            opened[name] = time
            if time >= oldest_ns and not (
                PROFILER_STEP.match(text) or text.startswith("Optimizer.")
            ):
                marks.append((time, name))
        elif time >= oldest_ns:
            spans.append((name, opened.pop(name, -1), time))
    names, begins, ends = _columns(spans, 3)
    trace.steps, process.step_source = annotated_steps(
        trace.strings, names, begins, ends, process.begin_ns
    )
    return marks


def _caveats(trace: Trace, histories: list[History]) -> list[str]:
    caveats = []
    if not trace.complete:
        caveats.append("The snapshot is cut short, so the true peak may be higher.")
    elif not any(trace.counts.values()):
        caveats.append(
            "The snapshot has no history, so the peak is the level when it was taken: call"
            " torch.cuda.memory._record_memory_history() first to see the true one."
        )
    elif (trace.blocks.alloc_ns == BEFORE).any():
        caveats.append(
            "Some blocks are older than the snapshot's history; an earlier peak would not show."
        )
    if mismatches := sum(history.mismatches for history in histories):
        caveats.append(
            f"The history and the final state disagree on {mismatches} blocks, so actions are"
            " missing and the peak is approximate."
        )
    return caveats
