"""Text logs of the collector's `memscope-aten-` begin, access and end messages.

They have no times and no allocations. Storages are inferred from the addresses that are touched.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.formats.files import Unpacked, as_text, head_text
from opscope.formats.memscope.events import Events, Kind, layout, operator_name
from opscope.formats.memscope.operators import find_ops
from opscope.log.codes import Origin, Role
from opscope.trace.model import BEFORE, NEVER, Accesses, Blocks, Process, Trace

_SEARCHED_BYTES = 2**24  # a job can print a lot before its first operator
_FIRST_MESSAGE = re.compile(r"memscope-aten-(?:[be]:\s*name=\w|ac:\s*ptr=\d)")
_MESSAGE = re.compile(r"memscope-aten-(b|e|ac):\s*(.*?)(?=memscope-aten-|[}\"\x1b\n]|$)")
_POINTER = re.compile(r"ptr=\s*(0[xX][0-9a-fA-F]{1,16}|[1-9]\d{0,18}|0)\s*(?:;|$)")


@dataclass
class _Storage:
    address: int
    size: int
    device: int
    alloc_ns: int
    op: int
    free_ns: int = NEVER


@dataclass
class _Device:
    """The latest storage at each address. No two of them overlap."""

    starts: list[int] = field(default_factory=list)
    storages: list[int] = field(default_factory=list)


def is_log(path: Path) -> bool:
    if not path.is_file() or "\0" in head_text(path, 512):
        return False
    text = head_text(path, _SEARCHED_BYTES)
    return "memscope-aten-" in text and bool(_FIRST_MESSAGE.search(text))


def read_log(path: Path, trace: Trace) -> None:
    """A message's time is its position in the log."""
    trace.timed = False
    edges, touches = _messages(path, trace)
    time_ns, kind, name = np.array(edges, np.int64).reshape(-1, 3).T
    ops = trace.ops = find_ops(Events(time_ns=time_ns, kind=kind, name=name))
    if not len(ops):
        raise OpscopeError(f"{path} has no whole `memscope-aten-b:` message: give the whole log")
    trace.complete &= bool(ops.end_ns[-1] != NEVER)
    times = np.array([touch[0] for touch in touches], np.int64)
    owners = np.searchsorted(ops.begin_ns, times) - 1
    owners[times > ops.end_ns[owners]] = -1
    _add_storages(touches, owners.tolist(), trace)
    trace.processes.append(Process(begin_ns=1, end_ns=len(edges) + len(touches)))
    trace.features |= {"operators", "accesses"}
    trace.caveats.append(
        "The log has no allocations or frees. A new tensor counts up to its last use,"
        " so memory is an estimate."
    )


def _messages(path: Path, trace: Trace) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """(time, kind, name) of begins and ends; (time, address, role, size, layout, device)."""

    @cache
    def name_of(body: str) -> int:
        return trace.strings.add(operator_name(_value(body, "name")))

    @cache
    def describe(body: str) -> tuple[int, ...] | None:
        size, device = _value(body, "tensor_size"), _value(body, "device") or "npu"
        if not re.fullmatch(r"\d{0,15}", size):
            return None
        write, output = (_value(body, key).lower() == "true" for key in ("is_write", "is_output"))
        unknown = _value(body, "is_write").lower() == _value(body, "is_read").lower() == "false"
        role = Role.OUTPUT if output else Role.UPDATE if write or unknown else Role.READ
        shape = layout(_value(body, "dtype"), _value(body, "shape"), device)
        return role, int(size or 0), trace.layouts.add(shape), trace.strings.add(device)

    edges: list[tuple[int, ...]] = []
    touches: list[tuple[int, ...]] = []
    unreadable = 0
    with Unpacked(path) as source, as_text(source) as file:
        for line in file:
            for kind, body in _MESSAGE.findall(line):
                time = len(edges) + len(touches) + 1
                if kind != "ac":
                    edges.append(
                        (time, Kind.OP_BEGIN if kind == "b" else Kind.OP_END, name_of(body))
                    )
                elif not line.endswith("\n"):
                    trace.complete = False
                elif (pointer := _POINTER.search(body)) and (
                    rest := describe(body[pointer.end() :] + ";" + body[: pointer.start()])
                ):
                    touches.append((time, int(pointer[1], 0), *rest))
                else:
                    unreadable += 1
        trace.complete &= not (source.truncated or unreadable)
    if unreadable:
        trace.caveats.append(f"Accesses left out for want of an address or size: {unreadable}.")
    return edges, touches


def _value(body: str, key: str) -> str:
    return body.partition(f"{key}=")[2].partition(";")[0].strip()


def _add_storages(touches: list[tuple[int, ...]], owners: list[int], trace: Trace) -> None:
    """An output that is none of its operator's inputs is new, and replaces what it overlaps."""
    storages: list[_Storage] = []
    devices: dict[int, _Device] = {}
    accesses: list[tuple[int, ...]] = []
    inputs: dict[int, int] = {}  # from a storage to the last operator that used it
    op_ends = trace.ops.end_ns.tolist()
    for (time, address, role, size, shape, device), op in zip(touches, owners, strict=True):
        if op < 0:
            continue
        known = devices.get(device) or devices.setdefault(device, _Device())
        position = bisect_right(known.starts, address)
        block = known.storages[position - 1] if position else -1
        if block >= 0 and address >= storages[block].address + storages[block].size:
            block = -1
        if role == Role.OUTPUT and inputs.get(block) == op:
            role = Role.UPDATE
        if not address or not size:
            block = -1
        elif block < 0 or role == Role.OUTPUT:
            first, last = position - (block >= 0), bisect_right(known.starts, address + size - 1)
            for old in known.storages[first:last]:
                if storages[old].free_ns == NEVER:
                    storages[old].free_ns = min(op_ends[inputs[old]], time)
            new = role == Role.OUTPUT
            storages.append(
                _Storage(address, size, device, time if new else BEFORE, op if new else -1)
            )
            block = len(storages) - 1
            known.starts[first:last], known.storages[first:last] = [address], [block]
        offset = 0
        if block >= 0:
            storage, inputs[block] = storages[block], op
            if storage.alloc_ns != BEFORE:
                storage.free_ns = op_ends[op]
            offset = (address - storage.address) // max(trace.layouts[shape].itemsize, 1)
        accesses.append((op, block, role, shape, offset))
    trace.accesses = Accesses(*np.array(accesses, np.int64).reshape(-1, 5).T)
    columns = {key: [getattr(s, key) for s in storages] for key in _Storage.__annotations__}
    arrays = {k: np.array(v, np.uint64 if k == "address" else np.int64) for k, v in columns.items()}
    trace.blocks = Blocks(**arrays, origin=np.full(len(storages), Origin.OBSERVED))
