"""Records scenes on the test device as an NPU. Each gives the allocator's own account."""

import json
import os
import signal
import sys
import time

import torch
from torch import nn

import opscope
from opscope.capture import lifecycle
from opscope.capture.devices import history

folder, engine = sys.argv[1:]
facts = {}


def scene(function, **options):
    name = function.__name__
    if "torch_npu" in sys.modules:
        books = sys.modules["torch_npu"].allocator.devices[0]
        books.peak = books.level
        sys.modules["torch_npu"].allocator.lifetimes.clear()
    with opscope.record(f"{folder}/{name}", engine=engine, **options):
        offset = lifecycle.current.files.clock_offset
        facts[name] = function() or {}
    allocator = sys.modules["torch_npu"].allocator
    books = allocator.devices[0]
    facts[name] |= {"peak": books.peak, "reserved": books.reserved, "offset": offset}
    facts[name] |= {"lifetimes": [list(row) for row in allocator.lifetimes]}
    facts[name] |= {"history_left_on": books.history is not None}


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="npu")


@torch.library.custom_op("scenes::smooth", mutates_args=())
def smooth(values: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(values)
    block(3_000_001)
    block(values.nbytes)  # at the address that the next operator's output will have
    return result.copy_(values)


def training():
    global torch_npu
    import torch_npu

    initialised = torch.npu.is_initialized()
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8)).to("npu")
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(4):
        optimizer.zero_grad()
        inputs = smooth(torch.randn(100, 32).to("npu")) * 2
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        torch_npu.state.workspace = True
    try:
        block(2**30 + 1)
    except torch.OutOfMemoryError:
        return {"initialised_by_import": initialised}


def leak():
    results = []
    for _ in range(20):
        results.append(block(2**19))
        opscope.step()


def memory_level():
    first = block(1001)
    del first
    block(1002)


def many_operators():
    torch_npu.state.longest_history = 0
    values = block(16)
    for _ in range(11_000):
        torch.empty_like(values)
    return {"longest_history": torch_npu.state.longest_history}


def own_history():
    block(2001)
    torch.npu.memory._record_memory_history()
    block(2002)
    opscope.step()
    torch.npu.memory._snapshot()
    block(2003)
    opscope.step()
    entries = torch.npu.memory._snapshot()["device_traces"][0][3:]
    torch.npu.memory._record_memory_history(None)
    block(2004)
    return {"own": [entry["size"] for entry in entries if entry["action"] == "alloc"]}


def overflow():
    kept = [block(3001 + number) for number in range(40)]
    opscope.step()
    del kept


def killed():
    kept = [block(4001)]
    dropped = block(4002)
    follower = lifecycle.current.requests["devices"].__self__
    while not any(
        ledger.size_at(dropped.data_ptr()) for ledger in list(follower._ledgers.values())
    ):
        time.sleep(0.05)  # until the history has been read, with no step to ask for that
    with follower._lock:
        history.IDLE_SECONDS = 600
    del dropped
    kept.append(block(4003))
    print(json.dumps(facts), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


scene(training)
earlier = block(5001)
scene(memory_level, level="memory")
history.IDLE_SECONDS = 600
scene(many_operators, max_size="1MiB")
scene(own_history)
scene(leak)
history.MAX_ENTRIES, usual = 16, history.MAX_ENTRIES
scene(overflow)
history.MAX_ENTRIES, history.IDLE_SECONDS = usual, 0.3
scene(killed)
