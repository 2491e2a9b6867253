"""Time `--check` beside SchemaCheckMode and detect_anomaly, as ratios to the plain run.

usage: python benchmarks/check.py [ROUNDS]
"""

import statistics
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch._subclasses.schema_check_mode import SchemaCheckMode
from workloads import WORKLOADS

import opscope

TARGETS = {"train": 1.7, "tiny": 4}
STEPS = {"train": 5, "tiny": 50}


class SchemaCheck(SchemaCheckMode):
    """It fails on the profiler's markers, which every optimizer emits."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "profiler":
            return func(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)


@contextmanager
def checked():
    with tempfile.TemporaryDirectory() as folder, opscope.record(Path(folder, "run"), check=True):
        yield


def seconds(context, step, count):
    """CPU time, which other work on the machine disturbs less than it does the clock."""
    with context():
        step()
        began = time.process_time()
        for _ in range(count):
            step()
        return (time.process_time() - began) / count


def main(rounds=5):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    contenders = {
        "opscope --check": checked,
        "detect_anomaly": torch.autograd.detect_anomaly,
        "SchemaCheckMode": SchemaCheck,
    }
    missed = False
    for workload, target in TARGETS.items():
        step, count = WORKLOADS[workload](), STEPS[workload]
        print(f"{workload}: {seconds(nullcontext, step, count) * 1e3:.1f} ms a step")
        for name, context in contenders.items():
            ratios = [
                seconds(context, step, 1 if context is SchemaCheck else count)
                / seconds(nullcontext, step, count)
                for _ in range(int(rounds))
            ]
            median = statistics.median(ratios)
            print(f"  {name}: {median:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
            missed |= context is checked and median > target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
