"""Trains on a GPU with and without values, captures a graph, and trains on the CPU."""

import ctypes
import json
import os
import sys

import torch
from torch import nn

import opscope

driver = os.environ.get("LD_PRELOAD", "")
facts = {}


def record(name, values=True):
    return opscope.record(f"{sys.argv[1]}/{name}", engine="native", values=values)


def synchronisations():
    if "pretend_gpu" not in driver:
        return 0
    return ctypes.c_int.in_dll(ctypes.CDLL(driver), "pretend_synchronisations").value


def train(where, rate=0.1):
    torch.manual_seed(0)
    layers = nn.Linear(256, 512, bias=False), nn.Tanh(), nn.Linear(512, 8, bias=False)
    model, batches = nn.Sequential(*layers).to(where), torch.randn(4, 64, 256).to(where)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, foreach=False)
    before = synchronisations()
    torch.cuda.set_sync_debug_mode("error")
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()  # update
    torch.cuda.set_sync_debug_mode("default")
    facts["synchronisations"] = facts.get("synchronisations", 0) + synchronisations() - before


train("cuda")  # cuBLAS takes its workspaces
for name, arguments in {
    "without values": ["cuda"],
    "cuda": ["cuda"],
    "another rate": ["cuda", 0.2],
    "cpu": ["cpu"],
}.items():
    torch.cuda.empty_cache()
    with record(name, values=name != "without values"):
        train(*arguments)

torch.manual_seed(0)
base = torch.randn(1501, 3001) * 9
types = "float32 float16 bfloat16 float64 int64 int32 uint8 bool complex64"
tensors = [base.abs().to(getattr(torch, name)) for name in types.split()] + [base.log().mT]
for where in ("cpu", "cuda"):
    moved = [tensor.to(where) for tensor in tensors]
    with record(f"tensors on {where}"):
        for tensor in moved:
            tensor.clone()

with record("graph"):
    static, graph = torch.ones(100, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = static * 2
    static.fill_(3)
    graph.replay()
    facts["replayed"] = doubled.sum().item()
print(json.dumps(facts))
