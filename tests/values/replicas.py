"""Two ranks run each of these. A comment marks the line to blame."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import opscope


def train(rank, model, forward=None, before_step=lambda step: None, after=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.Generator().manual_seed(rank)
    for step in range(8):
        optimizer.zero_grad()
        (forward or model)(torch.randn(8, 8, generator=data)).square().mean().backward()
        before_step(step)
        optimizer.step()  # update
        after(step)


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))


def healthy(rank):
    train(rank, DistributedDataParallel(network(rank)))


def own_head(rank):
    body, head = DistributedDataParallel(network(0)), nn.Linear(2, 2)
    train(rank, nn.Sequential(body, head))


def local_steps(rank):
    model = network(0)

    @torch.no_grad()
    def average(step):
        for weight in model.parameters() if step % 3 == 0 else ():
            dist.all_reduce(weight)
            weight /= 2

    for weight in model.parameters():
        dist.broadcast(weight.data, 0)
    train(rank, model, after=average)


def bypasses_the_wrapper(rank):
    model = DistributedDataParallel(network(rank))
    train(rank, model, model.module)


def clips_on_one_rank(rank):
    model = DistributedDataParallel(network(0))

    def clip(step):
        if rank == 1 and step >= 5:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    train(rank, model, before_step=clip)


def decays_on_one_rank(rank):
    model = DistributedDataParallel(network(0))

    def decay(step):
        if rank == 0 and step == 3:
            model.module[2].weight.data.mul_(0.9)  # decay

    train(rank, model, after=decay)


def without_values(rank):
    healthy(rank)


def scales_data_on_one_rank(rank):
    model = DistributedDataParallel(network(rank))
    train(rank, model, lambda inputs: model(inputs * 2 if rank else inputs))  # scale


if __name__ == "__main__":
    import torch._dynamo  # once, for both ranks

    child = os.fork()
    rank = int(not child)
    dist.init_process_group(
        "gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2
    )
    for name in sys.argv[1:]:
        with opscope.record(name, engine="native", values=name != "without_values", job=name):
            globals()[name](rank)
    dist.destroy_process_group()
    sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
