"""A small distributed job on gloo: `torchrun training.py ddp|fsdp [leak|kill]`."""

import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

STEPS = 12
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
history = []


def train(strategy, fault=None, workers=0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 8))
    if strategy == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for part in (model[0], model[3], model):
            fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    data = TensorDataset(torch.randn(32 * STEPS, 64), torch.randint(8, (32 * STEPS,)))
    faulty = dist.get_rank() == 1 and ATTEMPT == 0
    # A fork server's worker would outlive a rank that is killed.
    context = "fork" if workers else None
    loader = DataLoader(data, 32, num_workers=workers, multiprocessing_context=context)
    for step, (inputs, labels) in enumerate(loader):
        loss = nn.functional.cross_entropy(model(inputs), labels)
        if faulty and fault == "leak":
            history.append(inputs.repeat(32, 1))
        if faulty and fault == "kill" and step == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach())


if __name__ == "__main__":
    # torchrun's own store keeps the addresses of the attempt before, which gloo may then dial.
    place = {name.lower(): int(os.environ[name]) for name in ("RANK", "WORLD_SIZE")}
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store{ATTEMPT}", **place)
    train(*sys.argv[1:3], workers=1)
    dist.destroy_process_group()
