"""Keeps every step's output, until the device is full."""

import json
import os
import signal
import sys

import torch

total = torch.cuda.get_device_properties(0).total_memory
torch.cuda.set_per_process_memory_fraction(2**30 / total)
weight = torch.nn.Parameter(torch.ones(2**21, device="cuda"))
optimizer = torch.optim.SGD([weight], lr=0.1)
outputs = []
print(json.dumps({}), flush=True)
while True:
    output = weight * 2
    output.sum().backward()
    outputs.append(output.detach())
    optimizer.step()
    if len(outputs) == 20 and "--killed" in sys.argv:
        last = torch.empty(1007, dtype=torch.uint8, device="cuda")
        os.kill(os.getpid(), signal.SIGKILL)
