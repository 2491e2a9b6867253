"""What opscope uses of torch_npu, behaving as its source does, over the test device."""

import sys
from collections import deque
from types import ModuleType, SimpleNamespace

import device

WORKSPACE = {"addr": 2**40, "size": device.PAGE, "stream": 0, "frames": []}

npu = ModuleType("torch_npu.npu")
state = SimpleNamespace(initialised=False, queued=[], workspace=False, longest_history=0)


def _lazy_init():
    queued, state.queued = state.queued, []
    for call in queued:
        call()
    state.initialised = True


def _record(enabled, context, stacks, max_entries):
    for books in allocator.devices:  # every call empties it
        books.history = deque(maxlen=max_entries if enabled == "all" else 1) if enabled else None


def _record_memory_history(enabled="all", context="all", stacks="all", max_entries=sys.maxsize):
    _lazy_init()
    _C._npu_record_memory_history(enabled, context, stacks, max_entries)


def _snapshot(pool):
    segments, traces = [], []
    for index, books in enumerate(allocator.devices):
        traces.append(list(books.history or ()))
        segments += books.snapshot(index)
        books.apply({"action": "snapshot", "addr": 0, "size": 0, "stream": 0})
        state.longest_history = max(state.longest_history, len(traces[-1]))
    if state.workspace:
        actions = "workspace_snapshot", "segment_alloc", "alloc"
        traces[0][:0] = [{"action": action, **WORKSPACE} for action in actions]
        shape = {"address": WORKSPACE["addr"], "total_size": WORKSPACE["size"]}
        segments.append({"device": 0, "stream": 0, "blocks": [], **shape})
    return {"segments": segments, "device_traces": traces}


def _mem_get_info(index):
    total = device.CAPACITY + device.CONTEXT
    return device.CAPACITY - allocator.devices[index].reserved, total


_C = SimpleNamespace(
    _npu_record_memory_history=_record,
    _npu_memorySnapshot=_snapshot,
    _npu_isHistoryEnabled=lambda: allocator.devices[0].history is not None,
    _npu_attach_out_of_memory_observer=lambda observer: allocator.observers.append(observer),
)
vars(npu).update(
    _lazy_init=_lazy_init,
    _lazy_call=lambda call: call() if state.initialised else state.queued.append(call),
    is_initialized=lambda: state.initialised,
    is_available=lambda: True,
    is_current_stream_capturing=lambda: False,
    current_device=lambda: 0,
    get_amp_supported_dtype=list,
    device_count=lambda: 2,
    mem_get_info=_mem_get_info,
    memory=SimpleNamespace(
        _record_memory_history=_record_memory_history,
        _snapshot=lambda: _C._npu_memorySnapshot(None),
    ),
)
allocator = device.install("npu", npu)
