"""The command line: the demo, thresholds, marks, other tools' files and damaged notes."""

import json
import random
import shutil

import numpy as np
import pytest
from support import cli, line_of, python, report, write_program

import opscope
from opscope.analysis import leaks
from opscope.analysis.context import Context
from opscope.analysis.options import Options
from opscope.trace.model import NEVER, Blocks, Process, Steps, Trace

PROGRAM = """
    import sys
    import torch
    import opscope

    with opscope.record("marks"):
        cache = []
        for round in range(4):
            opscope.mark("round")
            scratch = torch.ones(100)
            if round == 1:
                cache.append(torch.ones(300))
            del scratch
        opscope.mark("end")

    def profile(name, keep):
        kept = []
        schedule = torch.profiler.schedule(wait=0, warmup=1, active=8)
        export = lambda profiler: profiler.export_chrome_trace(name)
        with torch.profiler.profile(
            profile_memory=True, with_stack=True, schedule=schedule, on_trace_ready=export
        ) as profiler:
            for step in range(9):
                kept.append(torch.ones(5000))
                del kept[:-keep]
                profiler.step()

    profile("leaky.json", keep=100)
    profile("bounded.json", keep=4)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdicts")
    python(write_program(folder, PROGRAM), cwd=folder)
    return folder


def leaks_in(path, *options):
    return [f for f in report(path, *options)["findings"] if f["kind"] == "leak"]


def test_demo_shows_a_holder_and_leaves_the_working_folder_alone(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    summary = cli("demo", cwd=work).stderr
    assert "warning: leak" in summary
    assert "confidence.total -> grad_fn" in summary
    assert "self.total = self.total + value" in summary
    assert not list(work.iterdir())


def test_three_marks(folder):
    recording = folder / "marks"
    assert leaks_in(recording, "--leak-marks", "round") == []
    (finding,) = leaks_in(recording, "--leak-marks", "round:1,round,end")
    assert finding["bytes"] == 1200
    assert finding["location"]["line"] == line_of(PROGRAM, "cache.append")
    missing = report(recording, "--leak-marks", "round,nope,end")
    assert "no mark 'nope'" in missing["not_analysed"]["leak"]
    assert "three" in cli("report", recording, "--leak-marks", "a,b", status=2).stderr


def test_a_profiler_trace(folder):
    (finding,) = leaks_in(folder / "leaky.json")
    assert (finding["bytes_per_step"], finding["holder"]) == (20_000, None)
    assert finding["location"]["file"].endswith("program.py")
    assert leaks_in(folder / "bounded.json") == []
    assert leaks_in(folder / "leaky.json", "--leak-min-bytes", "1MB") == []
    assert "leak" in report(folder / "leaky.json", "--leak-min-steps", "20")["not_analysed"]


DAMAGED = ("validation_in_epochs", "top_of_a_sort", "list_of_losses")


@pytest.mark.parametrize("name", DAMAGED)
def test_damaged_notes(record_all, tmp_path, name):
    recording = shutil.copytree(record_all(DAMAGED) / name, tmp_path / "copy")
    (file,) = recording.glob("*/definitions*")
    rows, chance = [json.loads(line) for line in file.read_text().splitlines()], random.Random(1)

    def damaged(value):
        if chance.random() < 0.03:
            return chance.choice([None, -1, 0, 2**70, "", [], {}, [[]], 1.5])
        if isinstance(value, dict):
            return {key: damaged(item) for key, item in value.items() if chance.random() > 0.02}
        return list(map(damaged, value)) if isinstance(value, list) else value

    for _ in range(25):
        lines = [[*row[:4], damaged(row[4])] if row[0] == "note" else row for row in rows]
        file.write_text("".join(json.dumps(line) + "\n" for line in lines))
        findings = opscope.load(recording).report().findings
        assert sum(finding.severity == "warning" for finding in findings) <= 3


@pytest.mark.parametrize("seed", range(20))
def test_a_leak_among_blocks_with_no_stacks(seed):
    """Temporaries and a bounded buffer of random sizes, with and without a leak beside them."""
    chance = np.random.default_rng(seed)
    steps, kept, size = chance.integers(20, 60), chance.integers(1, 8), chance.integers(2048, 9999)
    for leaking in (False, True):
        rows = []
        for step in range(steps):
            at = 100 * step
            rows += [(at + t, at + t + 5, chance.integers(1, 9999)) for t in range(10, 50, 10)]
            rows += [(at + 60, at + 59 + 100 * kept if step + kept < steps else NEVER, 4096)]
            rows += [(at + 70, NEVER, size)] * leaking
        alloc, free, sizes = np.array(rows)[chance.permutation(len(rows))].T
        trace = Trace(
            "other", features={"allocations"}, processes=[Process(step_source="profiler")]
        )
        trace.blocks = Blocks(sizes, trace.strings.add("npu:0"), alloc_ns=alloc, free_ns=free)
        trace.steps = Steps(100 * np.arange(steps), 100 * np.arange(steps) + 100, np.arange(steps))
        context = Context(trace, Options())
        found = [finding.bytes_per_step for finding in leaks.find(context)]
        assert found == [pytest.approx(size, rel=0.1)] * leaking
        assert leaks.explained_blocks(context)[sizes == size].any() == leaking
