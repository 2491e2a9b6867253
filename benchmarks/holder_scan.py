"""The share of a recorded run's CPU time that goes to holder scans, and the leak pass's speed.

python benchmarks/holder_scan.py [--blocks 10000000]
"""

from __future__ import annotations

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

import opscope
from opscope.analysis import leaks
from opscope.analysis.context import Context
from opscope.analysis.options import Options
from opscope.capture.holders.scan import Scan
from opscope.trace.model import NEVER, Accesses, Blocks, Ops, Process, Steps, Trace
from opscope.trace.sites import Frame, Site

SECONDS = 2.0


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        model(torch.randn(4, 64, 128)).mean().backward()
        optimizer.step()

    return step


def unrolled_rnn():
    cell = nn.LSTMCell(64, 64)
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.01)

    def step():
        state = None
        for x in torch.randn(64, 16, 64):
            state = cell(x, state)
        optimizer.zero_grad()
        state[0].mean().backward()
        optimizer.step()

    return step


def decoding():
    project = nn.Linear(128, 128)

    @torch.no_grad()
    def step():
        keys = x = torch.randn(1, 128)
        for _ in range(64):
            keys = torch.cat([keys, project(x)])
            x = (x @ keys.T).softmax(-1) @ keys

    return step


def leaking():
    model, kept = nn.Linear(128, 128), []
    return lambda: kept.append(model(torch.randn(1, 128)).sum())


def scan_share(build, level):
    spent, run = [], Scan.run

    def timed(*args):
        began = time.thread_time()
        try:
            return run(*args)
        finally:
            spent.append(time.thread_time() - began)

    with (
        mock.patch.object(Scan, "run", timed),
        tempfile.TemporaryDirectory() as folder,
        opscope.record(Path(folder, "run"), level),
    ):
        began, step = time.thread_time(), build()
        while time.thread_time() - began < SECONDS:
            step()
    return f"{1000 * sum(spent):4.0f} ms ({sum(spent) / SECONDS:5.1%}) in {len(spent):2} scans"


def long_trace(count):
    """Steps of 100 operators, each reading the result before. One result a step leaks."""
    rows = np.arange(count, dtype=np.int32)
    times, sites = rows * np.int64(10) + 10, rows % 100 + 1
    trace = Trace("opscope", features={"allocations", "accesses"})
    trace.processes = [Process(step_source="optimizer")]
    for line in range(1, 101):
        trace.sites.add(Site((Frame("train.py", line),)))
    free = np.where(sites == 50, NEVER, times + 15)
    cpu = trace.strings.add("cpu")
    trace.blocks = Blocks(4096, cpu, alloc_ns=times + 1, free_ns=free, site=sites, op=rows)
    trace.ops = Ops(times, times + 2, site=sites)
    trace.accesses = Accesses(rows.repeat(2), np.stack([rows - 1, rows], axis=1).ravel())
    trace.steps = Steps(times[::100], times[::100] + 1000, np.arange(count // 100))
    return trace


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=10_000_000)
    count = parser.parse_args().blocks // 100 * 100
    torch.set_num_threads(1)
    transformer()()  # the first optimizer imports much of torch
    for build in (transformer, unrolled_rnn, decoding, leaking):
        shares = (f"{level} {scan_share(build, level)}" for level in ("ops", "memory"))
        print(f"{build.__name__:13}", *shares, sep="   ")

    context = Context(long_trace(count), Options())
    assert context.timelines  # shared with the other passes
    tracemalloc.start()
    began = time.process_time()
    (finding,) = leaks.find(context)
    seconds, peak = time.process_time() - began, tracemalloc.get_traced_memory()[1]
    print(f"{count:,} blocks: {seconds:.2f} s, {peak / 1e6:.0f} MB; {finding.message}")


if __name__ == "__main__":
    main()
