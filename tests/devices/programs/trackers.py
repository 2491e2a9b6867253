"""Records an XPU or a recent NPU whose allocator is a stand-in that plays a few entries."""

import ctypes
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

import opscope

folder, type = Path(sys.argv[1]), sys.argv[2]
library = ctypes.CDLL(str(folder / "lib/libc10_xpu.so"))
MIB, BASE = 2**20, 2**32
held = {"state": "active_allocated", "size": MIB, "requested_size": 1001}
earlier = {"device": 0, "stream": 0, "address": BASE, "total_size": 2 * MIB, "blocks": [held]}
if type == "npu":
    import torch_npu

    torch_npu.__file__ = str(folder / "__init__.py")
else:
    torch.xpu._is_compiled = lambda: True
    torch.xpu.get_device_properties = lambda index: SimpleNamespace(total_memory=64 * MIB)
vars(getattr(torch, type)).update(
    is_initialized=lambda: True,
    device_count=lambda: 1,
    memory_snapshot=lambda: [earlier],
    mem_get_info=lambda index: (40 * MIB, 64 * MIB),
    is_current_stream_capturing=lambda: False,
)


def play(action, address, size):
    library.play(action.encode(), ctypes.c_size_t(address), ctypes.c_size_t(size))


with opscope.record(folder / type):
    play("segment_alloc", 2 * BASE, 20 * MIB)
    play("alloc", 2 * BASE, 3 * MIB)
    play("oom", 40 * MIB, 100 * MIB)
    play("free_requested", 2 * BASE, 3 * MIB)
    play("free_completed", 2 * BASE, 3 * MIB)
if type == "xpu":
    with opscope.record(folder / "untracked", engine="python"):
        torch.ones(1)
print(json.dumps({}))
