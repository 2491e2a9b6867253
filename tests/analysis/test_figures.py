"""The sparkline, the steps' ratios and the blocks of the checker's findings."""

import time

import numpy as np
import pytest
import torch

import opscope
from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.trace.model import Blocks, Process, Steps, Trace


def test_a_pause_takes_no_room_in_the_timeline(tmp_path):
    with opscope.record(tmp_path / "run"):
        kept = [torch.ones(2**18)]
        time.sleep(0.3)
        for _ in range(20):
            time.sleep(0.001)
            kept.append(torch.ones(2**18))
    timeline = opscope.load(tmp_path / "run").report().devices.cpu.timeline
    assert len(timeline) == 60 and timeline == sorted(timeline)
    assert len(set(timeline)) >= 21


@pytest.mark.parametrize("seed", range(5))
def test_step_ratios_against_a_level_for_each_nanosecond(seed):
    rng = np.random.default_rng(seed)
    alloc, sizes = rng.integers(1, 900, 80), rng.integers(1, 1000, 80)
    free, begins = alloc + rng.integers(1, 400, 80), 100 * np.arange(9)
    trace = Trace("other", processes=[Process(step_source="profiler")])
    trace.blocks = Blocks(sizes, trace.strings.add("npu:0"), alloc_ns=alloc, free_ns=free)
    trace.steps = Steps(begins, begins + 90, np.arange(9))
    levels = np.array([sizes[(alloc <= t) & (t < free)].sum() for t in range(900)])
    steps = levels.reshape(9, 100)[1:, :90]
    expected = sorted((row.min() / row.max(), n) for n, row in enumerate(steps, 1))
    found = summarise(trace, Options()).devices["npu:0"].step_ratios
    assert [(each.ratio, each.step) for each in found] == [expected[0], expected[-1]]


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_nan_names_the_block_that_it_was_written_to(tmp_path, in_backward):
    weight = torch.zeros(777, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with opscope.record(tmp_path / "run", check=True):
        loss = (weight.sqrt() * 0 if in_backward else (weight - 1).log()).sum()
        loss.backward()
        optimizer.step()
        loss.item()
    trace = opscope.load(tmp_path / "run")
    (finding,) = [f for f in trace.report().findings if f.kind == "nonfinite"]
    (block,) = finding.blocks
    query = (
        f"SELECT size, ops.name FROM blocks JOIN ops ON op_id = ops.id WHERE blocks.id = {block}"
    )
    assert list(trace.sql(query)) == [(777 * 4, finding.op)]
