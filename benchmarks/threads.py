"""What recording costs on one thread and on several at once, as ratios to the untraced run.

The loop is TorchScript, which runs without the GIL, so threads could only queue in the recorder.
"""

import argparse
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import opscope

LOOP = """
def loop(scale: Tensor, shift: Tensor, repeats: int):
    value = shift
    for _ in range(repeats):
        value = (value * scale + shift).relu()
    return value
"""


def seconds(loop, threads):
    def work(_):
        with torch.jit.optimized_execution(False):
            loop(torch.rand(64), torch.randn(64), 100_000)

    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=min(os.cpu_count(), 8))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    torch.set_num_threads(1)
    loop = torch.jit.CompilationUnit(LOOP).loop
    ratios = {1: [], args.threads: []}
    for _ in range(args.rounds):
        for threads, found in ratios.items():
            untraced = seconds(loop, threads)
            with tempfile.TemporaryDirectory() as folder, opscope.record(folder, engine="native"):
                found.append(seconds(loop, threads) / untraced)
    for threads, found in ratios.items():
        print(f"{threads} at once: {statistics.median(found):.2f}x")


if __name__ == "__main__":
    main()
