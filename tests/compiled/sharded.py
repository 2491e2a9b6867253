"""Two ranks on gloo, which record one loop under DDP and under FSDP2."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import opscope


def build(strategy):
    model = nn.Sequential(nn.Linear(64, 128, bias=False), nn.Linear(128, 2048, bias=False))
    if strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model


def train(strategy, steps=5, poison=False):
    model = build(strategy)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        logits = model(torch.ones(384, 64))
        loss = nn.functional.cross_entropy(logits, torch.zeros(384, dtype=torch.int64))
        loss.backward()
        if poison:
            model[0].weight.grad.mul_(0).div_(0)
        optimizer.step()
        optimizer.zero_grad()


child = os.fork()
folder, rank = sys.argv[1], int(not child)
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
for name in ("ddp", "fsdp"):
    with opscope.record(f"{folder}/{name}{rank}"):
        train(name)
with opscope.record(f"{folder}/nan{rank}", check=True):
    train("fsdp", steps=2, poison=True)
dist.destroy_process_group()
if child:
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
