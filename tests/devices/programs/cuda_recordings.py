"""Makes several recordings after CUDA is in use, beside a history of its own, and forks."""

import json
import os
import sys

import torch

import opscope

folder, engine = sys.argv[1:]
earlier = torch.empty(5_000_001, dtype=torch.uint8, device="cuda")
torch.cuda.memory._record_memory_history(stacks="python")
facts = {"peaks": []}
for number in range(3):
    torch.cuda.reset_peak_memory_stats()
    with opscope.record(f"{folder}/{number}", engine=engine):
        kept = torch.empty(3_000_001 + number, dtype=torch.uint8, device="cuda")
        opscope.step()
        if number == 1:
            earlier = None
            if not os.fork():
                torch.ones(777, dtype=torch.uint8)
                os._exit(0)
            facts["child_status"] = os.wait()[1]
    facts["peaks"].append(torch.cuda.memory_stats()["requested_bytes.all.peak"])
history = torch.cuda.memory._snapshot()["device_traces"][0]
facts["own_history"] = [entry["size"] for entry in history if entry["action"] == "alloc"]
print(json.dumps(facts))
