"""What recording adds to a small operator, at several depths of the Python stack.

python benchmarks/stack_depth.py
"""

from __future__ import annotations

import tempfile
import time
from pathlib import Path

import torch

import opscope

OPERATORS, ROUNDS = 1000, 200


def nanoseconds(depth):
    """For one operator, in the fastest round."""
    if depth:
        return nanoseconds(depth - 1)
    x, times = torch.ones(64), []
    for _ in range(ROUNDS):
        began = time.thread_time_ns()
        for _ in range(OPERATORS):
            x = x.neg()
        times.append(time.thread_time_ns() - began)
    return min(times) / OPERATORS


def main():
    torch.set_num_threads(1)
    for depth in (0, 20, 100, 500):
        ratios = []
        for level in ("ops", "memory"):
            before = nanoseconds(depth)
            with tempfile.TemporaryDirectory() as folder, opscope.record(Path(folder, "r"), level):
                recorded = nanoseconds(depth)
            ratios.append(f"{level} {recorded / min(before, nanoseconds(depth)):.2f}x")
        print(f"{depth:3} frames", *ratios, sep="   ")


if __name__ == "__main__":
    main()
