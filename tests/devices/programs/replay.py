"""Plays snapshots' histories through the NPU adapter, and the engine's end of the tracker."""

import ctypes
import json
import pickle
import sys
from pathlib import Path

import torch_npu
from device import Books

import opscope
from opscope.capture import lifecycle
from opscope.capture.devices.common import extents
from opscope.log.notes.devices import pool_number

OPPOSITES = {
    "alloc": "free_completed",
    "segment_alloc": "segment_free",
    "segment_map": "segment_unmap",
}
OPPOSITES |= {after: before for before, after in OPPOSITES.items()}
ACTIONS = {"alloc": 0, "free_requested": 1, "free_completed": 2, "segment_alloc": 3}
ACTIONS |= {"segment_map": 4, "segment_free": 5, "segment_unmap": 5}
PRIVATE_USE_1 = 20


class Event(ctypes.Structure):
    _fields_ = [
        *(("action", ctypes.c_int32), ("type", ctypes.c_int8), ("index", ctypes.c_int8)),
        *((name, ctypes.c_uint64) for name in ("address", "size", "stream", "pool")),
    ]


def opening_state(snapshot, index):
    """The final state, with the history undone."""
    books = Books()
    for segment in snapshot["segments"]:
        if segment["device"] == index:
            action = "segment_map" if segment["is_expandable"] else "segment_alloc"
            books.apply(
                {"action": action, "addr": segment["address"], "size": segment["total_size"]}
            )
            for block in segment["blocks"]:
                if block["state"] != "inactive":
                    size = block["requested_size"]
                    books.apply({"action": "alloc", "addr": block["address"], "size": size})
    for entry in reversed(snapshot["device_traces"][index]):
        if entry["action"] in OPPOSITES:
            books.apply(entry | {"action": OPPOSITES[entry["action"]]})
    books.peak_reserved = books.reserved
    return books


def through_history(traces, devices):
    for books, trace in zip(devices, traces, strict=False):
        for number, entry in enumerate(trace):
            books.apply(entry)
            if number % 997 == 0:
                opscope.step()


def through_tracker(traces, devices):
    engine = lifecycle.current.engine
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    table = get_pointer(engine.reporter(), b"opscope.reporter.2")
    report = ctypes.CFUNCTYPE(None, ctypes.POINTER(Event)).from_address(table)
    engine.seed_from(
        lambda: [
            (engine.device_number(f"npu:{index}"), *extent)
            for index, books in enumerate(devices)
            for segment in books.snapshot(index)
            for extent in extents(segment)
        ]
    )
    for index, (books, trace) in enumerate(zip(devices, traces, strict=False)):
        for entry in trace:
            books.apply(entry)
            where = entry["addr"], entry["size"], entry["stream"]
            where += (pool_number(entry.get("pool_id", (0, 0))),)
            report(Event(ACTIONS[entry["action"]], PRIVATE_USE_1, index, *where))


WAYS = {
    "tracker": (through_tracker, "native"),
    "history": (through_history, "native"),
    "python": (through_history, "python"),
}
folder, *files = map(Path, sys.argv[1:])
facts = {}
for file in files:
    snapshot = pickle.loads(file.read_bytes())
    snapshot["device_traces"] += [[]]
    for way, (play, engine) in WAYS.items():
        devices = torch_npu.allocator.devices = [opening_state(snapshot, index) for index in (0, 1)]
        torch_npu.state.initialised = play is through_history
        with opscope.record(folder / f"{file.name}.{way}", engine=engine):
            play(snapshot["device_traces"], devices)
    facts[file.name] = [(books.peak_reserved, books.reserved) for books in devices]
print(json.dumps(facts))
