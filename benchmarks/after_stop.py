"""What is left of the cost after `stop()`, as a ratio to a process that never recorded.

Two forks of one process take turns on the `tiny` workload, and one of them has made a recording.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from workloads import tiny

import opscope

torch.set_num_threads(1)
STEP = tiny()


def record_once():
    with tempfile.TemporaryDirectory() as folder, opscope.record(folder, engine="native"):
        STEP()


def seconds():
    began = time.perf_counter()
    for _ in range(20):
        STEP()
    return time.perf_counter() - began


def ratio():
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, fork) as never, ProcessPoolExecutor(1, fork) as stopped:
        stopped.submit(record_once).result()
        return statistics.median(
            stopped.submit(seconds).result() / never.submit(seconds).result() for _ in range(15)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    ratios = sorted(ratio() for _ in range(parser.parse_args().rounds))
    print(f"after stop: {statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
