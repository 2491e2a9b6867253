"""Record a training run at small sizes, ask `fit`, and then try its answers on the allocator."""

import json
import subprocess
import sys

import torch
from torch import nn

import opscope


def train(rows):
    with torch.device("cuda"):
        model = nn.Sequential(nn.Linear(512, 3000, False), nn.GELU(), nn.Linear(3000, 700, False))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(4):
            model(torch.empty(rows, 512)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()


def start_afresh():
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def reserved(rows):
    start_afresh()
    try:
        train(rows)
    except torch.OutOfMemoryError:
        return None
    return torch.cuda.max_memory_reserved()


runs = []
for size in (8, 16, 32):
    start_afresh()
    with opscope.record(f"{sys.argv[1]}/{size}"):
        train(size)
    runs.append(f"{sys.argv[1]}/{size}={size}")
command = [sys.executable, "-m", "opscope", "fit", "--json", "--at", "300,5000,20000", *runs]
answer = json.loads(subprocess.check_output(command))
sizes = [300, 5000, 20000, answer["largest"], int(answer["largest"] * 1.05)]
print(json.dumps({"answer": answer, "reserved": list(map(reserved, sizes))}))
