"""The host's side of a collection: the tasks that it submitted, and the calls that did so."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.formats.msprof.flips import batch_ids
from opscope.formats.msprof.metadata import Chip, Clock
from opscope.formats.msprof.slices import DataFolder, layout
from opscope.formats.nesting import innermost
from opscope.trace.columns import find, translate
from opscope.trace.lookup import at_rows
from opscope.trace.model import KernelKind
from opscope.trace.table import Column, Pool

NOT_A_KERNEL = -1

_MAGIC = 0x5A5A
_RUNTIME, _HCCL, _NODE, _ACL = 5000, 5500, 10000, 20000  # the levels of the software stack
_LAUNCH, _MAINTENANCE, _FLIP = 5, 6, 98
_MAX_CONTEXTS = 55
_TASK_TYPES = {  # the collection's own dictionary overrides these
    0: "KERNEL_AICORE",
    1: "KERNEL_AICPU",
    4: "KERNEL_FUSION",
    5: "MEMCPY_ASYNC",
    50: "STARS_COMMON",
    52: "FFTS_PLUS",
    66: "KERNEL_AIVEC",
    107: "KERNEL_FUSION",
    108: "KERNEL_MIX_AIC",
    109: "KERNEL_MIX_AIV",
}

# Ticks are read as signed, so that arithmetic on them never passes through floats.
_HEADER = {
    "magic": (0, "<u2"),
    "level": (2, "<u2"),
    "type": (4, "<u4"),
    "thread": (8, "<u4"),
    "ticks": (16, "<i8"),
}
_CALL = layout(40, **_HEADER, end=(24, "<i8"), name=(32, "<u8"))
_TASK = layout(
    64,
    **_HEADER,
    device=(24, "<u2"),
    stream=(26, "<u2"),
    task_id=(28, "<u2"),
    flip_num=(30, "<u2"),
    task_type=(32, "<u8"),
    name=(40, "<u8"),
)
_NODE_INFO = layout(64, **_HEADER, name=(24, "<u8"), op_type=(36, "<u8"))
_CONTEXTS = layout(
    256, **_HEADER, name=(24, "<u8"), count=(32, "<u4"), ids=(36, ("<u4", _MAX_CONTEXTS))
)
_PACKING = layout(64, **_HEADER, expanded=(24, "u1"))


@dataclass
class Host:
    """Names are positions in the trace's strings, with 0 for none."""

    # thread, begin_ns, end_ns, name: every operator launch, then every ACL call
    calls: dict[str, Column]
    operator_launches: int
    # In order of time: device, stream, task_id, batch, time_ns, call, kind, name, op_type,
    # task_type, and first_context, which marks those timed by their first sub-task.
    tasks: dict[str, Column]
    # key (the call's row << 32 | the context id), name, op_type
    contexts: dict[str, Column]
    flips: dict[str, Column]
    expanded: bool
    names_lost: bool


def read_host(data: DataFolder, clock: Clock, chip: Chip, level_zero: bool, strings: Pool) -> Host:
    hashes = data.dictionary("additional.hash_dic")
    names_lost = not hashes or any(
        "hash_dic" in stem for stem in data.losses.damaged | data.losses.aged
    )
    types = {f"{_RUNTIME}_{number}": name for number, name in _TASK_TYPES.items()}
    types |= data.dictionary("additional.type_info_dic")

    def names(keys: Column) -> Column:
        return translate(keys, lambda key: strings.add(hashes.get(str(key), "")))

    def type_names(level: int, keys: Column) -> Column:
        return translate(keys, lambda key: strings.add(types.get(f"{level}_{key}", f"type {key}")))

    def having(name: Column, test: Callable[[str], bool]) -> Column:
        return translate(name, lambda position: test(strings[position])).astype(bool)

    launches, acl_calls, collectives = _calls(data, clock)
    launch_name = names(launches["name"])
    records, flips = _tasks(data, clock)
    launch, acl_call, collective = (
        _open_call(calls, records) for calls in (launches, acl_calls, collectives)
    )
    nodes, node_launch = _details(data, "compact.node_basic_info", _NODE_INFO, launches)
    node_name, node_type = names(nodes["name"]), names(nodes["op_type"])
    details, owner = _details(data, "additional.context_id_info", _CONTEXTS, launches)
    detail_name = names(details["name"])
    detail_node = find(node_launch << 32 | node_name, owner << 32 | detail_name)
    detail, slot = np.nonzero(np.arange(_MAX_CONTEXTS) < details["count"][:, None])

    task_type, own_name = type_names(_RUNTIME, records["task_type"]), names(records["name"])
    name = first_known(
        at_rows(detail_name, find(owner, launch)),
        at_rows(launch_name, launch),
        at_rows(names(collectives["name"]), collective),
        own_name,
    )
    kind = np.select(
        [
            (collective >= 0) | having(name, lambda text: text.startswith("Lccl")),
            having(task_type, lambda t: t.startswith(("KERNEL", "STARS_COMMON", "FFTS_PLUS"))),
            having(task_type, lambda text: text.startswith("MEMCPY")),
        ],
        [KernelKind.COMMUNICATION, KernelKind.COMPUTE, KernelKind.COPY],
        NOT_A_KERNEL,
    )
    direct = launch < 0
    mixed = having(task_type, lambda text: text.startswith("KERNEL_MIX"))
    task_id = records["task_id"].astype(np.int64)
    if chip.wide_ids:
        task_id |= records["flip_num"].astype(np.int64) << 16
    calls = np.concatenate([launches, acl_calls])
    packing = data.records("compact.expand_stream_spec", _PACKING, _MAGIC)
    return Host(
        calls={
            "thread": calls["thread"],
            "begin_ns": clock.time(calls["ticks"]),
            "end_ns": clock.time(calls["end"]),
            "name": np.append(
                first_known(launch_name, strings.add("launch")), type_names(_ACL, acl_calls["type"])
            ),
        },
        operator_launches=len(launches),
        tasks={
            "device": records["device"],
            "stream": records["stream"].astype(np.int64),
            "task_id": task_id,
            "batch": batch_ids(_columns(records), _columns(flips if chip.flips else flips[:0])),
            "time_ns": clock.time(records["ticks"]),
            "call": np.where(direct & (acl_call >= 0), acl_call + len(launches), launch),
            "kind": kind,
            "name": name,
            "op_type": np.where(direct, own_name, at_rows(node_type, find(node_launch, launch))),
            "task_type": task_type,
            "first_context": direct & mixed & (not level_zero),
        },
        contexts={
            "key": owner[detail] << 32 | details["ids"][detail, slot],
            "name": detail_name[detail],
            "op_type": at_rows(node_type, detail_node)[detail],
        },
        flips=_columns(flips),
        expanded=bool(len(packing) and packing["expanded"][0] == 1),
        names_lost=names_lost,
    )


def first_known(*names: Column | int) -> Column:
    """For each row, the first of the names that is not empty."""
    return np.select([np.asarray(name) != 0 for name in names], names, 0)


def _open_call(calls: Column, records: Column) -> Column:
    """The row of the innermost call that was under way when each record was written."""
    return innermost(
        calls["thread"], calls["ticks"], calls["end"], records["thread"], records["ticks"]
    )


def _columns(tasks: Column) -> dict[str, Column]:
    named = {name: tasks[name] for name in ("device", "stream", "task_id", "flip_num")}
    return named | {"timestamp": tasks["ticks"]}


def _sound(data: DataFolder, name: str, records: Column, sound: Column) -> Column:
    if len(sound) and not sound.any():
        raise OpscopeError(
            f"the times in {data.path} do not fit the clock in host_start.log:"
            " copy the whole PROF folder again"
        )
    if not sound.all():
        data.losses.damaged.update(data.stems(name))
    return records[sound]


def _calls(data: DataFolder, clock: Clock) -> tuple[Column, Column, Column]:
    """Operator launches, ACL calls and HCCL calls, each by thread and then outermost first."""
    calls = data.records("api_event.data", _CALL, _MAGIC)
    calls = calls[(calls["end"] != -1) & (calls["ticks"] != 0)]  # the others are point events
    begin, end = calls["ticks"], calls["end"]
    sound = clock.plausible(begin) & clock.plausible(end) & (begin <= end)
    calls = _sound(data, "api_event.data", calls, sound)
    calls = calls[np.lexsort((-calls["end"], calls["ticks"], calls["thread"]))]
    level = calls["level"]
    launch = (level == _NODE) & (calls["type"] == _LAUNCH)
    return calls[launch], calls[level == _ACL], calls[level == _HCCL]


def _tasks(data: DataFolder, clock: Clock) -> tuple[Column, Column]:
    """The tasks for NPUs in order of time, and the flips among them."""
    tasks = data.records("compact.task_track", _TASK, _MAGIC)
    tasks = tasks[(tasks["device"] >> 12 == 0) & (tasks["task_type"] != _MAINTENANCE)]
    tasks = _sound(data, "compact.task_track", tasks, clock.plausible(tasks["ticks"]))
    tasks = tasks[np.argsort(tasks["ticks"], kind="stable")]
    flip = tasks["task_type"] == _FLIP
    return tasks[~flip], tasks[flip]


def _details(
    data: DataFolder, name: str, record: np.dtype[Any], launches: Column
) -> tuple[Column, Column]:
    """The records that describe an operator launch, and the row of each one's launch."""
    records = data.records(name, record, _MAGIC)
    records = records[records["level"] == _NODE]
    launch = _open_call(launches, records)
    return records[launch >= 0], launch[launch >= 0]
