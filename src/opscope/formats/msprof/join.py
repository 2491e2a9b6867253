"""Give each run on a device the name and the launch of the host's task."""

from __future__ import annotations

import numpy as np

from opscope.formats.msprof.device import WHOLE_TASK, Device
from opscope.formats.msprof.host import NOT_A_KERNEL, Host, first_known
from opscope.formats.msprof.metadata import Chip
from opscope.formats.msprof.slices import Losses
from opscope.formats.nesting import latest
from opscope.trace.columns import Columns, find, occurrence, take
from opscope.trace.lookup import at_rows
from opscope.trace.model import KernelKind
from opscope.trace.table import Column

_STREAMS = 1 << 16
_MARKER_NS = 100
_CLOCK_SKEW_NS = 100_000  # a run can seem to begin before its task was submitted


def join(host: Host, device: Device, chip: Chip, losses: Losses) -> tuple[Columns, int]:
    """The kernels, with the columns of both sides, and how many tasks the host has no record of."""
    tasks, runs = take(host.tasks, host.tasks["device"] == device.number), device.runs
    # For each run, its row of `tasks`.
    task = _match_by_batch(tasks, runs, chip)
    if (losses or (chip.flips and not len(device.flip_streams))) and not chip.wide_ids:
        # Batches count flips, so they mean nothing on a stream of which one side lost some.
        host_flips = host.flips["stream"][host.flips["device"] == device.number]
        counts = [np.bincount(s, minlength=_STREAMS) for s in (host_flips, device.flip_streams)]
        unsure = (counts[0] != counts[1])[runs["stream"]] | (not chip.flips or bool(losses.damaged))
        task = np.where(unsure, _match_by_time(tasks, runs, task), task)
    # The profiler's own markers have no host record either, but they last a tick at most.
    lasting = (runs["context"] == WHOLE_TASK) & (runs["end_ns"] - runs["begin_ns"] > _MARKER_NS)
    unknown = int((lasting & (task < 0)).sum())
    runs, task = take(runs, task >= 0), task[task >= 0]
    rows = runs | take(tasks, task)

    # A mixed kernel is logged twice, as a whole and as sub-tasks. The latter are its real work.
    whole = rows["context"] == WHOLE_TASK
    context = np.where(whole, -1, find(host.contexts["key"], rows["call"] << 32 | rows["context"]))
    part = (context >= 0) | (rows["first_context"] & (rows["context"] == 0))
    part &= rows["kind"] == KernelKind.COMPUTE
    for name in ("name", "op_type"):
        rows[name] = first_known(at_rows(host.contexts[name], context), rows[name])
    counted = part | (whole & ~np.isin(task, task[part]))
    return take(rows, counted & (rows["kind"] != NOT_A_KERNEL)), unknown


def _ids(table: Columns) -> Column:
    return table["stream"] << 16 | table["task_id"]


def _match_by_batch(tasks: Columns, runs: Columns, chip: Chip) -> Column:
    submitted, ran = (
        table["task_id"] if chip.wide_ids else table["batch"].astype(np.int64) << 32 | _ids(table)
        for table in (tasks, runs)
    )
    # A replayed graph runs one task many times. Where ids repeat with no flip, order decides.
    repeated = find(submitted, ran, 1) >= 0
    return find(submitted, ran, occurrence(ran, runs["context"]) * repeated)


def _match_by_time(tasks: Columns, runs: Columns, by_batch: Column) -> Column:
    """The last task with the same ids that was submitted before the run began."""
    task = latest(_ids(tasks), tasks["time_ns"], _ids(runs), runs["begin_ns"] + _CLOCK_SKEW_NS)
    # A second run for one task is a replay, or else a later task whose own record is gone.
    replay = (task == by_batch) & (task == by_batch[find(task, task)])
    return np.where((occurrence(task, runs["context"]) == 0) | replay, task, -1)
