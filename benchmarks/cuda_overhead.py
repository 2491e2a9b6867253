"""What recording costs on a CUDA device, beside PyTorch's own allocator history.

Each cell is a ratio to the unrecorded loop, the median of interleaved rounds. Each way has a
process of its own, since a tracker cannot be detached. To run it with no GPU:

python tests/devices/pretend_gpu.py python benchmarks/cuda_overhead.py
"""

import argparse
import contextlib
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import torch
from torch import nn
from workloads import tiny

import opscope
from opscope.capture.devices import cuda

WINDOW_SECONDS = 0.5


def training(width, depth, batch):
    layers = [(nn.Linear(width, width, bias=False), nn.ReLU()) for _ in range(depth)]
    model = nn.Sequential(*(layer for pair in layers for layer in pair)).cuda()
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        model(torch.randn(batch, width, device="cuda")).square().mean().backward()
        optimizer.step()

    return step


WORKLOADS = {
    "tiny": partial(tiny, "cuda"),
    "small kernels": partial(training, 64, 16, 32),  # it waits for the host
    "large kernels": partial(training, 2048, 8, 4096),  # it waits for the GPU, if that is real
}


@contextlib.contextmanager
def history(**options):
    torch.cuda.memory._record_memory_history(**options)
    yield
    torch.cuda.memory._record_memory_history(None)


@contextlib.contextmanager
def recording(level):
    with tempfile.TemporaryDirectory() as folder, opscope.record(folder, level):
        yield


@contextlib.contextmanager
def recording_without_tracker(level):
    with mock.patch.object(cuda, "load_tracker", return_value="it is left out"), recording(level):
        yield


WAYS = {
    "opscope": partial(recording, "ops"),
    "opscope --level memory": partial(recording, "memory"),
    "opscope, by the history": partial(recording_without_tracker, "ops"),
    '_record_memory_history(stacks="python")': partial(history, stacks="python"),
    "_record_memory_history()": history,
}


def seconds(step, steps, way=contextlib.nullcontext):
    """A way is charged for its stop, where what it has put off is done."""
    with way():
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    return time.perf_counter() - began


def measure(way, workload, rounds):
    step = WORKLOADS[workload]()
    seconds(step, 3, WAYS[way])  # builds, and warms every cache
    steps = max(2, round(3 * WINDOW_SECONDS / seconds(step, 3)))
    ratios = []
    for _ in range(rounds):
        before, recorded = seconds(step, steps), seconds(step, steps, WAYS[way])
        ratios.append(2 * recorded / (before + seconds(step, steps)))
    return f"{statistics.median(ratios):.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device, or a CUDA build and the pretend driver")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("| |", " | ".join(WORKLOADS), "|")
    for way in WAYS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            cells = list(pool.map(partial(measure, way, rounds=rounds), WORKLOADS))
        print(f"| {way} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
