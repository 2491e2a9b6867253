"""The share of a recorded loop's CPU time that goes to sampling host memory.

It is too small to see as a difference of two timings, so the samples themselves are timed.

Usage: python benchmarks/host_sampling.py [SECONDS]
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from workloads import WORKLOADS

import opscope
from opscope.capture.host.sampler import Sampler


def main():
    seconds = float(sys.argv[1]) if len(sys.argv) > 1 else 10
    costs, take = [], Sampler._take

    def timed(*args, **options):
        began = time.thread_time()
        take(*args, **options)
        costs.append(time.thread_time() - began)

    Sampler._take = timed
    torch.set_num_threads(1)
    for name, build in WORKLOADS.items():
        step = build()
        step()
        with tempfile.TemporaryDirectory() as folder, opscope.record(Path(folder, "run")):
            costs.clear()
            began = time.thread_time()
            while time.thread_time() - began < seconds:
                step()
        print(f"{name}: {len(costs)} samples, {sum(costs) / seconds:.2%} of {seconds:g} s")


if __name__ == "__main__":
    main()
