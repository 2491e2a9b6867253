"""Find the collections under a path, and build the Trace of each."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.common.units import format_duration
from opscope.formats.msprof.device import read_device, task_logs
from opscope.formats.msprof.host import Host, first_known, read_host
from opscope.formats.msprof.join import join
from opscope.formats.msprof.metadata import Metadata
from opscope.formats.msprof.slices import SLICE, DataFolder, Losses
from opscope.trace.columns import Columns, take
from opscope.trace.lookup import at_rows
from opscope.trace.merge import merge
from opscope.trace.model import KernelKind, Kernels, Ops, Process, Trace
from opscope.trace.table import Column

_DEVICE = re.compile(r"device_([0-9]{1,4})")


def detect(path: Path) -> bool:
    return bool(_collections(path))


def read(path: Path) -> Trace:
    return merge([_read_collection(folder) for folder in _collections(path)])


def _collections(path: Path) -> list[Path]:
    """`path` is a collection, a part of one, or the folder that a job wrote its collections to."""
    if path.is_file():
        candidates = list(path.absolute().parents)[2:3] if SLICE.fullmatch(path.name) else []
    elif _is_side(path.resolve()):
        candidates = [path.resolve().parent]
    else:
        nested = [*path.glob("PROF_*"), *path.glob("*_ascend_*/PROF_*")]
        candidates = [path] if _sides(path) else sorted(nested)
    return [folder for folder in candidates if _sides(folder)]


def _sides(folder: Path) -> list[Path]:
    return [side for side in (folder / "host", *sorted(folder.glob("device_*"))) if _is_side(side)]


def _is_side(folder: Path) -> bool:
    if folder.name != "host" and not _DEVICE.fullmatch(folder.name):
        return False
    return any(folder.glob("start_info*")) or any(folder.glob("data/*.slice_*"))


def _read_collection(folder: Path) -> Trace:
    trace = Trace(format="msprof-raw", features={"operators"})
    losses = Losses()
    devices = [Metadata(side) for side in _sides(folder) if side.name != "host"]
    chips = [metadata.chip for metadata in devices]  # an unknown chip is the first thing to say
    host_metadata = Metadata(folder / "host")
    chip = chips[0] if chips else host_metadata.chip
    data = DataFolder(folder / "host" / "data", losses)
    if not data.stems("compact.task_track") and not data.stems("api_event.data"):
        raise OpscopeError(
            f"{data.path} has no record of tasks or calls: an export may have cleared it,"
            " so open the export, or collect again with task time on"
        )
    host = read_host(data, host_metadata.clock(), chip, host_metadata.level_zero, trace.strings)

    parts, unknown, logged = [], 0, []
    for metadata in devices:
        number = int(metadata.folder.name.partition("_")[2])
        data = DataFolder(metadata.folder / "data", losses)
        if not any(data.stems(log) for log in task_logs(chip, number)):
            continue
        device = read_device(data, number, metadata.clock(), chip, host.expanded)
        rows, unlogged = join(host, device, chip, losses)
        rows["device"] = np.full(len(rows["name"]), trace.strings.add(f"npu:{number}"))
        parts.append(_named(rows, host, trace))
        unknown += unlogged
        logged.append(number)

    op_of_call = _fill_ops(trace, host, [rows["call"] for rows in parts])
    trace.kernels = Kernels.concatenate([_kernels(rows, host, op_of_call) for rows in parts])
    trace.processes = [
        Process(
            host_metadata.identity("pid"),
            host_metadata.identity("rank_id"),
            str(host_metadata.info.get("hostname", "")),
        )
    ]
    if logged:
        trace.features.add("kernels")
    for number in np.setdiff1d(host.tasks["device"], logged):
        trace.caveats.append(f"The collection has no task log of npu:{number}, so no kernel of it.")
    if unknown:
        trace.caveats.append(f"{unknown:,} device tasks are left out: the host did not log them.")
    if chip.caveat:
        trace.caveats.append(chip.caveat)
    _note_losses(trace, losses, host_metadata.unfinished)
    return trace


def _named(rows: Columns, host: Host, trace: Trace) -> Columns:
    """Leave out the runtime's own nameless kernels, as the vendor does, unless names were lost."""
    nameless = (rows["name"] == 0) & (rows["kind"] == KernelKind.COMPUTE)
    rows["name"] = first_known(rows["name"], rows["task_type"])
    if not nameless.any():
        return rows
    if host.names_lost:
        trace.caveats.append("Kernel names are missing from hash_dic: task types stand for them.")
        return rows
    time = format_duration((rows["end_ns"] - rows["begin_ns"])[nameless].sum())
    trace.caveats.append(
        f"{nameless.sum():,} kernels without a name ({time}) are left out, as in msprof's tables."
    )
    return take(rows, ~nameless)


def _fill_ops(trace: Trace, host: Host, launching: list[Column]) -> Column:
    """Operator launches, and the ACL calls that launched a kernel. Gives the row of each call."""
    kept = np.arange(len(host.calls["name"])) < host.operator_launches
    for calls in launching:
        kept[calls[calls >= 0]] = True
    order = np.flatnonzero(kept)
    order = order[np.argsort(host.calls["begin_ns"][order], kind="stable")]
    trace.ops = Ops(**take(host.calls, order))
    op_of_call = np.full(len(kept), -1)
    op_of_call[order] = np.arange(len(order))
    return op_of_call


def _kernels(rows: Columns, host: Host, op_of_call: Column) -> Kernels:
    launch_ns = at_rows(host.calls["begin_ns"], rows["call"])
    return Kernels(
        **{name: rows[name] for name in ("begin_ns", "end_ns", "name", "kind", "device", "stream")},
        type=rows["op_type"],
        op=at_rows(op_of_call, rows["call"], -1),
        launch_ns=np.where(rows["call"] >= 0, launch_ns, rows["time_ns"]),
        task_id=rows["task_id"],
        batch_id=rows["batch"],
    )


def _note_losses(trace: Trace, losses: Losses, unfinished: bool) -> None:
    trace.complete = not (losses.damaged or unfinished)
    if unfinished:
        trace.caveats.append("The collection has no end_info: it was stopped early, or still runs.")
    if losses.damaged:
        trace.caveats.append(f"Records are cut or damaged in {', '.join(sorted(losses.damaged))}.")
    if losses.aged:
        trace.caveats.append(
            f"The collector deleted the oldest slices of {', '.join(sorted(losses.aged))}."
        )
