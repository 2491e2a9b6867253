"""Trains, with a second thread, a second stream, an emptied cache and a failed allocation."""

import ctypes
import json
import os
import sys
import threading

import torch
from torch import nn

if "--as-rocm" in sys.argv:
    torch.version.hip = "6"
facts = {"initialised_at_start": torch.cuda.is_initialized()}
pretend = (
    ctypes.CDLL(os.environ["LD_PRELOAD"])
    if "pretend_gpu" in os.environ.get("LD_PRELOAD", "")
    else None
)


def set_streams_busy(busy):
    if pretend:
        ctypes.c_int.in_dll(pretend, "pretend_streams_busy").value = busy
    elif busy:
        torch.cuda._sleep(4_000_000_000)  # about two seconds


def synchronisations():
    return ctypes.c_int.in_dll(pretend, "pretend_synchronisations").value if pretend else 0


first = torch.empty(1001, dtype=torch.uint8, device="cuda")
layers = nn.Linear(256, 512, bias=False), nn.ReLU(), nn.Linear(512, 8, bias=False)
model = nn.Sequential(*layers).cuda()
optimizer = torch.optim.Adam(model.parameters())
before = synchronisations()
torch.cuda.set_sync_debug_mode("error")  # the pretend driver also counts those that bypass torch
for _ in range(5):
    optimizer.zero_grad()
    loss = model(torch.randn(64, 256, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
torch.cuda.set_sync_debug_mode("default")
facts["synchronisations"] = synchronisations() - before

thread = threading.Thread(target=lambda: torch.empty(1003, dtype=torch.uint8, device="cuda"))
thread.start()
thread.join()

# Its memory is still in use when the next is allocated, and `requested_bytes` says so.
side = torch.cuda.Stream()
waiting = torch.empty(200 * 2**20 + 1, dtype=torch.uint8, device="cuda")
waiting.record_stream(side)
with torch.cuda.stream(side):
    on_side = torch.empty(1005, dtype=torch.uint8, device="cuda")
    set_streams_busy(True)
del waiting
largest = torch.empty(100 * 2**20 + 1, dtype=torch.uint8, device="cuda")
set_streams_busy(False)
torch.cuda.empty_cache()

# A second storage over part of a block, as a CUDA graph's outputs are.
alias = torch._C._construct_storage_from_data_pointer(
    largest.data_ptr() + 512, largest.device, 2**20
)
torch.empty(0, dtype=torch.uint8, device="cuda").set_(alias).add_(1)

try:
    torch.empty(2**40, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError:
    facts["stats"] = torch.cuda.memory_stats()
facts["contexts"] = [torch._C._cuda_hasPrimaryContext(i) for i in range(torch.cuda.device_count())]
print(json.dumps(facts))
