"""The cost of the waste advice and of `diff` on a long run, beside that of the memory timeline.

A short real recording is repeated to the length wanted: `python benchmarks/waste.py [OPERATORS]`.
"""

import sys
import tempfile
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import opscope
from opscope.analysis import postmortem, waste
from opscope.analysis.context import Context
from opscope.analysis.diff.compare import compare
from opscope.analysis.options import Options
from opscope.api.loading import load_trace
from opscope.trace.model import NEVER


def train(extra_operator):
    layers = (torch.nn.Linear(32, 32) for _ in range(4))
    model = torch.nn.Sequential(*layers, torch.nn.Linear(32, 1000))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        logits = model(torch.randn(64, 32))
        loss = torch.nn.functional.cross_entropy(logits, torch.randint(1000, (64,)))
        (loss.cos() if extra_operator else loss).backward()
        optimizer.step()
        optimizer.zero_grad()


def lengthen(trace, operators):
    """Repeat the middle step of three."""
    begin, end = trace.steps.begin_ns[1], trace.steps.end_ns[1]
    ops, blocks, accesses = trace.ops, trace.blocks, trace.accesses
    first_op, last_op = np.searchsorted(ops.begin_ns, [begin, end])
    first_block, last_block = np.searchsorted(blocks.alloc_ns, [begin, end])
    count = operators // (last_op - first_op)

    def repeat(table, first, last, **shifts):
        rows = np.append(np.arange(first), np.tile(np.arange(first, last), count))
        turn = np.append(np.zeros(first, int), np.repeat(np.arange(count), last - first))
        varied = {k: v[rows] if v.strides[0] else v[0] for k, v in table.columns().items()}
        for name, (step, least) in shifts.items():
            moves = (varied[name] >= least) & (varied[name] != NEVER)
            varied[name] = varied[name] + turn * step * moves
        return replace(table, **varied)

    later, op = (end - begin, 0), (last_op - first_op, 0)
    carried = np.flatnonzero((blocks.free_ns >= begin) & (blocks.free_ns < end))[0]
    block = last_block - first_block, carried
    trace.ops = repeat(ops, first_op, last_op, begin_ns=later, end_ns=later)
    bounds = np.searchsorted(accesses.op, [first_op, last_op])
    trace.accesses = repeat(accesses, *bounds, op=op, block=block)
    blocks = replace(
        blocks,
        free_ns=np.where(
            np.arange(len(blocks)) < carried,
            np.where(blocks.free_ns < end, blocks.free_ns, NEVER),
            blocks.free_ns,
        ),
    )
    trace.blocks = repeat(blocks, first_block, last_block, alloc_ns=later, free_ns=later, op=op)
    trace.steps = repeat(trace.steps, 1, 2, begin_ns=later, end_ns=later, number=(1, 0))
    trace.processes[0].end_ns = int(trace.steps.end_ns[-1])
    return trace


def measure(name, work, baseline=None):
    start = time.process_time()
    result = work()
    seconds = time.process_time() - start
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"{name:12}{seconds:6.2f} s {seconds / (baseline or seconds):5.1f}x {peak / 1e6:6.0f} MB")
    return result, seconds


def long_run(extra_operator, operators):
    with tempfile.TemporaryDirectory() as folder:
        with opscope.record(Path(folder, "run")):
            train(extra_operator)
        return lengthen(load_trace(Path(folder, "run")), operators)


def main(operators=10_000_000):
    train(False)
    trace = long_run(False, operators)
    sizes = len(trace.ops), len(trace.accesses), len(trace.blocks)
    print("{:,} operators, {:,} accesses, {:,} blocks".format(*sizes))
    context = Context(trace, Options())
    _, baseline = measure("timeline", lambda: Context(trace, Options()).timelines)
    assert context.timelines
    findings, _ = measure("waste", lambda: waste.find(context), baseline)
    assert findings[0].kind == "late_free", findings
    measure("post-mortem", lambda: postmortem.find(context), baseline)
    other = long_run(True, operators)
    measure("diff", lambda: compare(trace, other), baseline)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
