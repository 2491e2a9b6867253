"""A long log is folded into windows and a summary, and gives the same report as when read whole."""

import numpy as np
import pytest
from support import python, write_program

from opscope.analysis.detail import allocations_between, in_detail
from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.analysis.timeline import allocated, envelope
from opscope.api.loading import load_trace
from opscope.log.reader import process
from opscope.log.reader.stream import volume_traces
from opscope.trace.model import NEVER

PROGRAMS = """
    import collections, threading
    import opscope, torch
    from opscope.log import contract
    from torch import nn

    contract.VOLUME_BYTES = 2**15  # so that a short run has a hundred volumes

    def busy(x):
        for _ in range(10):
            x = x.neg()
        return x

    def training(step_done, steps=600):
        model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        for step in range(steps):
            hidden = busy(torch.randn(128, 32))
            optimizer.zero_grad()
            model(hidden).mean().backward()
            optimizer.step()
            step_done(step, hidden)

    def leak():
        kept = []
        training(lambda step, hidden: kept.append(hidden))

    def spike_in_the_middle():
        training(lambda step, hidden: step == 301 and torch.ones(2**20).sum())

    def gathered_and_read_in_the_middle():
        kept = []
        def step_done(step, hidden):
            if step < 400:
                kept.append(hidden)
            elif step == 400:
                for each in kept:
                    each.sum()
        training(step_done)

    def bounded_buffer():
        recent = collections.deque(maxlen=8)
        training(lambda step, hidden: recent.append(hidden))

    def cache_that_fills():
        cache = {}
        training(lambda step, hidden: cache.setdefault(step % 150, hidden).sum())

    def late_free():
        raw = torch.randn(2**18)
        raw.std()
        training(lambda step, hidden: torch.ones(2**19).sum())

    def used_only_between_windows():
        table = torch.randn(2**18)
        training(lambda step, hidden: (table if step == 333 else hidden).sum())

    def unmarked_loop_that_leaks():
        kept, x = [], torch.ones(4096)
        for _ in range(200):
            y = x + 1
            for _ in range(12):
                y = busy(y)
            kept.append(y[:1024].clone())

    def threads():
        def work():
            for _ in range(2000):
                busy(torch.ones(64))
        worker = threading.Thread(target=work)
        worker.start()
        worker.join()
        training(lambda step, hidden: None, 300)

    def allocations_only():
        kept = []
        for _ in range(200):
            y = torch.ones(4096)
            for _ in range(25):
                y = busy(y)
            kept.append(y.clone())

    for program in PROGRAMS:
        level = "memory" if program == "allocations_only" else "ops"
        with opscope.record(program, engine="native", level=level):
            globals()[program]()
"""
KINDS = {
    "leak": ["leak"],
    "spike_in_the_middle": [],
    "gathered_and_read_in_the_middle": [],
    "bounded_buffer": [],
    "cache_that_fills": [],
    "late_free": ["late_free"],
    "used_only_between_windows": [],
    "unmarked_loop_that_leaks": ["leak"],
    "threads": [],
    "allocations_only": ["leak"],
}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    python(write_program(folder, PROGRAMS.replace("PROGRAMS", repr(list(KINDS)))), cwd=folder)
    return folder


@pytest.fixture(autouse=True)
def _fold_any_log(monkeypatch):
    monkeypatch.setattr(process, "FOLD_FROM_BYTES", 0)


@pytest.mark.parametrize("name", KINDS)
def test_the_report_is_the_same_folded_and_whole(recorded, name):
    whole, folded = (load_trace(recorded / name, fold) for fold in (False, True))
    assert not whole.processes[0].folded
    assert len(folded.blocks) < len(whole.blocks) * 0.6
    expected, result = (summarise(trace, Options()) for trace in (whole, folded))
    assert result.source == expected.source
    assert result.counts == expected.counts
    assert result.operators == expected.operators
    assert list(folded.steps.end_ns) == list(whole.steps.end_ns)
    for figure in ("peak_allocated_bytes", "final_allocated_bytes", "peak_step", "peak_op"):
        assert getattr(result.devices["cpu"], figure) == getattr(expected.devices["cpu"], figure)
    for parts in ("by_category", "by_module", "by_line"):
        assert getattr(result.devices["cpu"], parts) == getattr(expected.devices["cpu"], parts)

    def verdicts(report):
        return [(f.kind, f.location, f.holder, f.bytes, f.bytes_per_step) for f in report.findings]

    assert verdicts(result) == verdicts(expected)
    found = [f.kind for f in result.findings]
    assert set(found) >= set(KINDS[name])
    assert ("leak" in found) == ("leak" in KINDS[name])


def last_uses(trace):
    times = np.zeros(len(trace.blocks) + 1, np.int64)
    np.maximum.at(times, trace.accesses.block, trace.ops.begin_ns[trace.accesses.op])
    return dict(zip(trace.blocks.serial.tolist(), times.tolist(), strict=False))


def test_what_a_folded_trace_holds_is_true(recorded):
    path = recorded / "cache_that_fills"
    whole = load_trace(path)
    asked = int(whole.steps.begin_ns[350]), int(whole.steps.end_ns[351])
    folded = load_trace(path, fold=True, detail=[asked])
    assert last_uses(folded).items() <= last_uses(whole).items()

    exact, reduced = allocated(whole, "cpu"), allocated(folded, "cpu")
    times = exact.times[1:]
    detailed = in_detail(folded, 0, times)
    assert detailed[(asked[0] <= times) & (times < asked[1])].all()
    assert 0 < detailed.mean() < 0.5
    assert (reduced.at(times) <= exact.at(times)).all()
    assert (reduced.at(times) == exact.at(times))[detailed].all()
    edges = np.linspace(times[0], times[-1], 8).astype(np.int64)
    drawn = envelope(folded, "cpu", reduced).highest(edges)
    assert drawn == pytest.approx(exact.highest(edges), rel=0.05)
    counts = [allocations_between(trace, 0, 0, NEVER) for trace in (whole, folded)]
    assert list(counts[0]) == list(counts[1])


def test_volume_traces_give_each_row_of_the_whole_trace_once(recorded):
    (folder,) = (path for path in (recorded / "threads").iterdir() if path.is_dir())
    whole = load_trace(folder)
    blocks, ops, accesses = {}, {}, []
    for volume in volume_traces(folder):
        trace = volume.trace
        for row in np.flatnonzero(volume.final_blocks):
            life = trace.blocks.alloc_ns[row], trace.blocks.free_ns[row], volume.made_by[row]
            assert blocks.setdefault(volume.block_ids[row], life) is life
        ops |= dict(
            zip(*(c[volume.final_ops] for c in (volume.op_ids, trace.ops.end_ns)), strict=True)
        )
        block_ids = np.append(volume.block_ids, -1)
        accesses += zip(
            volume.op_ids[trace.accesses.op], block_ids[trace.accesses.block], strict=True
        )
    lives = zip(whole.blocks.alloc_ns, whole.blocks.free_ns, whole.blocks.op, strict=True)
    assert blocks == dict(enumerate(lives))
    assert ops == dict(enumerate(whole.ops.end_ns))
    assert sorted(accesses) == sorted(zip(whole.accesses.op, whole.accesses.block, strict=True))
