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
from torch import nn
from torch._subclasses.schema_check_mode import SchemaCheckMode

import opscope

TARGET = 4
STEPS = 5


def train():
    """One AdamW step of a 4-layer transformer on 4 sequences of 64 tokens."""
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(1000, 128), encoder, nn.Linear(128, 1000))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    tokens, targets = torch.randint(1000, (2, 4, 64))

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()

    return step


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


def seconds(context, step):
    """CPU time, which other work on the machine disturbs less than it does the clock."""
    with context():
        step()
        began = time.process_time()
        for _ in range(STEPS):
            step()
        return time.process_time() - began


def main(rounds=5):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    step, medians = train(), {}
    contenders = {
        "opscope --check": checked,
        "detect_anomaly": torch.autograd.detect_anomaly,
        "SchemaCheckMode": SchemaCheck,
    }
    print(f"plain: {seconds(nullcontext, step) / STEPS * 1e3:.1f} ms a step")
    for name, context in contenders.items():
        ratios = [seconds(context, step) / seconds(nullcontext, step) for _ in range(int(rounds))]
        medians[name] = statistics.median(ratios)
        print(f"{name}: {medians[name]:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
    return 0 if medians["opscope --check"] <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
