"""An allocator snapshot, for `torch.cuda._memory_viz` and pytorch.org/memory_viz."""

from __future__ import annotations

import pickle
from bisect import bisect_right
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.formats.export.allocations import (
    Lifetimes,
    changes,
    replayable_blocks,
    replayable_segments,
)
from opscope.formats.export.common import Export, device_numbers, rows, valid
from opscope.formats.files import head
from opscope.formats.snapshot import detect
from opscope.trace.model import BEFORE, NEVER, Blocks, Segments, Trace

Item = dict[str, Any]
# The viewer loads a whole file into a browser tab, and `pickle` needs all of it in memory.
MAX_CHANGES = 500_000
_SMALL_SEGMENT = 2**21


def may_replace(path: Path) -> bool:
    return detect(path) and b"segments" in head(path)  # people pickle other things too


def write(export: Export, path: Path) -> None:
    trace = export.trace
    if not export.memory:
        raise OpscopeError(f"{trace.path} has no memory events: export it with --to perfetto")
    numbers, writer = device_numbers(export.memory), _Writer(trace)
    state: list[Item] = []
    histories: list[list[Item]] = [[] for _ in range(max(numbers.values()) + 1)]
    for device, number in numbers.items():
        blocks, segments = replayable_blocks(export, device), replayable_segments(export, device)
        if not device.endswith(f":{number}"):
            export.notes.append(f"{device} is device {number} in the snapshot.")
        if not len(segments):  # no caching allocator: each block is reserved by itself
            segments = _as_segments(blocks)
        first, last = _window(blocks)
        if (first, last) != (BEFORE, NEVER):
            export.notes.append(
                f"For {device}, only the {MAX_CHANGES:,} allocations and frees around the peak are"
                " written, since the viewer cannot load many more."
            )
        blocks, segments = _clipped(blocks, first, last), _clipped(segments, first, last)
        histories[number] = writer.history(device, blocks, segments, first, last)
        state += writer.state(number, blocks, segments)
    snapshot = {
        "segments": state,
        "device_traces": histories,
        "external_annotations": writer.annotations() if trace.timed else [],
    }
    with path.open("wb") as file:
        pickle.dump(snapshot, file, protocol=4)  # the viewer's own unpickler knows no later one


def _as_segments(b: Blocks) -> Segments:
    return Segments(b.size, b.device, b.address, b.alloc_ns, b.free_ns, b.site, stream=b.stream)


def _window(blocks: Blocks) -> tuple[int, int]:
    """The times after which, and up to which, events are written."""
    times, _, sizes = changes(blocks)
    earlier = int((times == BEFORE).sum())
    if len(times) - earlier <= MAX_CHANGES:
        return BEFORE, NEVER
    start = int(np.cumsum(sizes).argmax()) - MAX_CHANGES // 2
    start = min(max(start, earlier), len(times) - MAX_CHANGES)
    stop = start + MAX_CHANGES
    first = int(times[start - 1]) if start else BEFORE
    last = int(times[stop - 1]) if stop < len(times) else NEVER
    return first, last


def _clipped(table: Lifetimes, first: int, last: int) -> Lifetimes:
    table = table.take((table.free_ns > first) & (table.alloc_ns <= last))
    return replace(
        table,
        alloc_ns=np.where(table.alloc_ns <= first, BEFORE, table.alloc_ns),
        free_ns=np.where(table.free_ns > last, NEVER, table.free_ns),
    )


class _Writer:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        # The pickle stores a shared list or frame once.
        self._frame = cache(
            lambda f: {"filename": valid(f.file), "line": f.line, "name": valid(f.function)}
        )
        self._frames = cache(self._stack)

    def _stack(self, site_id: int) -> list[Item]:
        return [self._frame(frame) for frame in self._trace.sites[site_id].call_path]

    def history(
        self, device: str, blocks: Blocks, segments: Segments, first: int, last: int
    ) -> list[Item]:
        """At one time: frees, segment frees, segment allocations, allocations, failures."""
        entries: list[tuple[int, int, Item]] = []

        def add(time: int, rank: int, action: str, site: int, **fields: int) -> None:
            if time == BEFORE:
                return
            entry = {"action": action, **fields, "frames": self._frames(site)}
            if self._trace.timed:
                entry["time_us"] = time // 1000
            entries.append((time, rank, entry))

        b, s, ooms = blocks, segments, self._trace.ooms
        for address, size, stream, begin, end, site, free_site in rows(
            b.address, b.size, b.stream, b.alloc_ns, b.free_ns, b.site, b.free_site
        ):
            add(begin, 3, "alloc", site, addr=address, size=size, stream=stream)
            for action in ("free_requested", "free_completed") if end != NEVER else ():
                # The viewer names a block from before the history by the stack of its free.
                at = site if begin == BEFORE and site else free_site
                add(end, 0, action, at, addr=address, size=size, stream=stream)
        for address, size, stream, begin, end, site, mapped in rows(
            s.address, s.size, s.stream, s.alloc_ns, s.free_ns, s.site, s.expandable
        ):
            reserve, release = ("map", "unmap") if mapped else ("alloc", "free")
            add(begin, 2, f"segment_{reserve}", site, addr=address, size=size, stream=stream)
            if end != NEVER:
                add(end, 1, f"segment_{release}", 0, addr=address, size=size, stream=stream)
        ooms = ooms.take(ooms.device == self._trace.strings.find(device))
        for time, size, free, stream, site in rows(
            ooms.time_ns, ooms.size.clip(0), ooms.device_free.clip(0), ooms.stream, ooms.site
        ):
            # A failure is never left out: one beyond the window goes at its edge.
            time = min(max(time, first + 1), last)
            add(time, 4, "oom", site, size=size, stream=stream, device_free=free)
        entries.sort(key=lambda entry: entry[:2])
        return [entry for _, _, entry in entries]

    def state(self, number: int, blocks: Blocks, segments: Segments) -> list[Item]:
        """The segments at the end, each divided wholly into live and free blocks."""
        s, b = segments.take(segments.free_ns == NEVER), blocks.take(blocks.free_ns == NEVER)
        held: list[Item] = []
        for address, size, stream, site, mapped in sorted(
            rows(s.address, s.size, s.stream, s.site, s.expandable)
        ):
            last = held[-1] if held else {}
            # A block can span the mapped ranges of one expandable segment.
            if mapped and last.get("is_expandable") and _end(last) == address:
                last["total_size"] += size
            else:
                held.append(self._segment(number, address, size, stream, site, mapped))
        starts = [segment["address"] for segment in held]
        for address, size, stream, site in sorted(rows(b.address, b.size, b.stream, b.site)):
            place = bisect_right(starts, address) - 1
            if place < 0 or not _filled_to(held[place]) <= address <= _end(held[place]) - size:
                held.append(self._segment(number, address, size, stream, site, False))
                place = -1
            segment = held[place]
            _add_free_block(segment, address)
            segment["blocks"].append(_block(address, size, "active_allocated", self._frames(site)))
            for total in ("allocated_size", "active_size", "requested_size"):
                segment[total] += size
        for segment in held:
            _add_free_block(segment, _end(segment))
        return held

    def _segment(
        self, number: int, address: int, size: int, stream: int, site: int, mapped: bool
    ) -> Item:
        return {
            "device": number,
            "address": address,
            "total_size": size,
            "allocated_size": 0,
            "active_size": 0,
            "requested_size": 0,
            "stream": stream,
            "segment_type": "small" if size <= _SMALL_SEGMENT else "large",
            "segment_pool_id": (0, 0),
            "is_expandable": mapped,
            "frames": self._frames(site),
            "blocks": [],
        }

    def annotations(self) -> list[Item]:
        """The first process's steps, named as torch.profiler names them."""
        steps = self._trace.steps
        steps = steps.take(np.isin(steps.process, steps.process[:1]))
        return [
            {"name": f"ProfilerStep#{number}", "stage": stage, "device": 0, "time_us": time // 1000}
            for begin, end, number in rows(steps.begin_ns.clip(0), steps.end_ns, steps.number)
            for stage, time in (("START", begin), ("END", end))
        ]


def _block(address: int, size: int, state: str, frames: list[Item]) -> Item:
    return {
        "address": address,
        "size": size,
        "requested_size": size,
        "state": state,
        "frames": frames,
    }


def _end(segment: Item) -> int:
    return segment["address"] + segment["total_size"]


def _filled_to(segment: Item) -> int:
    blocks = segment["blocks"]
    return blocks[-1]["address"] + blocks[-1]["size"] if blocks else segment["address"]


def _add_free_block(segment: Item, until: int) -> None:
    if (start := _filled_to(segment)) < until:
        segment["blocks"].append(_block(start, until - start, "inactive", []))
