"""Uses the test device under a name that no adapter knows."""

import json
import sys
from types import ModuleType

import device
import torch

import opscope

streams = []


class Streams(opscope.OpHook):
    def begin(self, op):
        streams.append([str(op.stream.device), op.stream.stream_id])


allocator = device.install("toy", ModuleType("toy"))
books = allocator.devices[0]
for engine in ("native", "python"):
    with opscope.record(f"{sys.argv[1]}/{engine}", engine=engine):
        old = [torch.empty(1000, device="toy") for _ in range(200)]
        for number in range(100):  # each takes the address of a storage far from the newest
            old[number] = None
            old[number] = torch.empty(999, device="toy")
        with Streams():
            total = old[0] + old[1]
        del old, total
allocations = len(allocator.lifetimes) // 2
print(json.dumps({"peak": books.peak, "allocations": allocations, "streams": streams}))
