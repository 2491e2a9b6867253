"""A device's side of a collection: when each task started and ended."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.formats.msprof.flips import batch_ids
from opscope.formats.msprof.metadata import Chip, Clock
from opscope.formats.msprof.slices import DataFolder, layout
from opscope.trace.columns import repeats
from opscope.trace.table import Column

WHOLE_TASK = 0xFFFFFFFF  # the context id of a task that is not a sub-task

_MAGIC = 0x6BD3
_START, _END, _SUBTASK_START, _SUBTASK_END = 0, 1, 34, 35
_PLACEHOLDER, _EVENT_RECORD = 3, 4
_FLIP_TAG = 14

_HEADER = {"head": (0, "<u2"), "magic": (2, "<u2"), "ticks": (8, "<i8")}
_STARS = layout(
    64,
    **_HEADER,
    stream_word=(4, "<u2"),
    task_word=(6, "<u2"),
    context=(18, "<u2"),
    thread=(22, "<u2"),
)
_WIDE_STARS = layout(32, **_HEADER, task_id=(4, "<u4"))
_HWTS = layout(64, **_HEADER, task_id=(6, "<u2"), stream=(16, "<u4"))
_TRACK = layout(
    40,
    tag=(1, "u1"),
    magic=(2, "<u2"),  # these records have none, but each states its size
    ticks=(8, "<i8"),
    stream=(16, "<u2"),
    flip_num=(18, "<u2"),
    task_id=(22, "<u2"),
)


@dataclass
class Device:
    number: int
    runs: dict[str, Column]  # in order of start: stream, task_id, batch, context, begin_ns, end_ns
    flip_streams: Column


def task_logs(chip: Chip, number: int) -> list[str]:
    return [f"{chip.log}.data.{number}", f"{chip.log}.aiv_data.{number}"]


def read_device(data: DataFolder, number: int, clock: Clock, chip: Chip, expanded: bool) -> Device:
    record = _HWTS if chip.log == "hwts" else _WIDE_STARS if chip.wide_ids else _STARS
    logs = task_logs(chip, number)
    records = np.concatenate([data.records(log, record, _MAGIC) for log in logs])
    function = records["head"] & (0x7 if record is _HWTS else 0x3F)
    known = [_START, _END, _SUBTASK_START, _SUBTASK_END] if record is _STARS else [_START, _END]
    wanted, sound = np.isin(function, known), clock.plausible(records["ticks"])
    if (wanted & ~sound).any():
        if not (wanted & sound).any():
            raise OpscopeError(
                f"the times in {data.path} do not fit the clock in dev_start.log:"
                " copy the whole PROF folder again"
            )
        data.losses.damaged.add(logs[0])
    records, function = records[wanted & sound], function[wanted & sound]

    ticks = np.ascontiguousarray(records["ticks"])
    context, thread = np.full(len(records), WHOLE_TASK), np.zeros(len(records), np.uint16)
    if record is _STARS:
        stream, task_id = _unpack(records, expanded)
        sub = function >= _SUBTASK_START
        context[sub], thread[sub] = records["context"][sub], records["thread"][sub]
    else:
        task_id = records["task_id"]
        stream = records["stream"] & 0x7FF if record is _HWTS else np.zeros_like(thread)
    starts, ends = _pair(ticks, function & 1 == _END, stream, task_id, context, thread)

    track = data.records(f"ts_track.data.{number}", _TRACK, _TRACK.itemsize)
    flips = track[(track["tag"] == _FLIP_TAG) & chip.flips]
    # Only the expanded packing has room for more than 11 bits of a stream.
    flip_streams = flips["stream"] & (0x7FFF if expanded else 0x7FF)
    runs = {"stream": stream[starts], "task_id": task_id[starts]}
    batch = batch_ids(
        {**runs, "device": np.zeros(len(starts), np.uint8), "timestamp": ticks[starts]},
        {
            "device": np.zeros(len(flips), np.uint8),
            "stream": flip_streams,
            "task_id": flips["task_id"],
            "flip_num": flips["flip_num"],
            "timestamp": flips["ticks"],
        },
    )
    begin_ns = clock.time(ticks[starts])
    runs = {name: values.astype(np.int64) for name, values in runs.items()} | {
        "batch": batch,
        "context": context[starts],
        "begin_ns": begin_ns,
        "end_ns": begin_ns + clock.duration(ticks[ends] - ticks[starts]),
    }
    return Device(number, runs, flip_streams)


def _unpack(records: Column, expanded: bool) -> tuple[Column, Column]:
    """The stream and the task id, which the hardware shuffles between two words."""
    s, t = records["stream_word"], records["task_word"]
    if expanded:
        swapped = (s & 0x8000 != 0) & ~np.isin(records["head"] >> 10, [_PLACEHOLDER, _EVENT_RECORD])
        return np.where(swapped, t, s) & 0x7FFF, np.where(swapped, t & 0x8000 | s & 0x7FFF, t)
    split = s & 0x1000 != 0
    swapped = ~split & (s & 0x2000 != 0)
    task_id = np.select([split, swapped], [s & 0xE000 | t & 0x1FFF, t & 0xF000 | s & 0x0FFF], t)
    return np.where(swapped, t, s) & 0x7FF, task_id


def _pair(ticks: Column, is_end: Column, *keys: Column) -> tuple[Column, Column]:
    """The rows of each start that an end follows directly, and of those ends, by start time."""
    order = np.lexsort((is_end, ticks, *keys))
    closes = repeats(order, *keys) & is_end[order] & ~np.roll(is_end[order], 1)
    starts, ends = np.roll(order, 1)[closes], order[closes]
    by_time = np.lexsort((starts, ticks[starts]))
    return starts[by_time], ends[by_time]
