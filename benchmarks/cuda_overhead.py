"""What recording costs on a CUDA device, beside PyTorch's own allocator history.

Prints the median time of each way as a ratio to the unrecorded loop, from interleaved rounds.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from functools import partial

import torch
from torch import nn

import opscope

# The width, depth and batch of each model: the first waits for the host, the second for the GPU.
WORKLOADS = {"small kernels": (64, 16, 32), "large kernels": (2048, 8, 4096)}


def training_step(width, depth, batch):
    layers = [(nn.Linear(width, width, bias=False), nn.ReLU()) for _ in range(depth)]
    model = nn.Sequential(*(layer for pair in layers for layer in pair)).cuda()
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        model(torch.randn(batch, width, device="cuda")).square().mean().backward()
        optimizer.step()

    return step


@contextlib.contextmanager
def history(**options):
    torch.cuda.memory._record_memory_history(**options)
    yield
    torch.cuda.memory._record_memory_history(None)


@contextlib.contextmanager
def recording(level):
    with tempfile.TemporaryDirectory() as folder, opscope.record(folder, level):
        yield


WAYS = {
    "unrecorded": contextlib.nullcontext,
    "_record_memory_history()": history,
    '_record_memory_history(stacks="python")': partial(history, stacks="python"),
    "opscope --level memory": partial(recording, "memory"),
    "opscope": partial(recording, "ops"),
}


def seconds(way, step, steps):
    with way():
        step()
        torch.cuda.synchronize()
        begin = time.perf_counter()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        return time.perf_counter() - begin


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for workload, shape in WORKLOADS.items():
        step = training_step(*shape)
        for way in WAYS.values():  # builds, and warms every cache
            seconds(way, step, 1)
        rounds = [
            {name: seconds(way, step, args.steps) for name, way in WAYS.items()}
            for _ in range(args.rounds)
        ]
        base = statistics.median(times["unrecorded"] for times in rounds)
        print(f"\n{workload}: {base / args.steps * 1e3:.2f} ms a step")
        for name in list(WAYS)[1:]:
            ratio = statistics.median(times[name] / times["unrecorded"] for times in rounds)
            print(f"  {ratio:5.2f}  {name}")


if __name__ == "__main__":
    main()
