"""What matters most in a long run outlives the volumes that are dropped for space."""

import shutil
from pathlib import Path

import pytest
from support import line_of, python, write_program

import opscope
from opscope.log.reader import process

ENGINES = {"native": 600, "python": 200}  # and the steps that fill 1 MiB

PROGRAM = """
    import os, signal, sys, threading
    import opscope, torch

    library = torch.library.Library("test", "DEF")
    library.define("hang(Tensor x) -> Tensor")
    waiting = threading.Semaphore(0)

    def wait():
        waiting.release()
        threading.Event().wait()

    library.impl("hang", lambda x: wait(), "CPU")

    def in_an_operator():
        torch.ops.test.hang(weights)  # hangs

    def after_an_operator():
        weights.cos()  # then waits
        wait()

    def train(engine, steps):
        global weights
        opscope.start(engine, engine=engine, max_size="1MiB")
        weights = torch.ones(256)
        opscope.label(weights, "weights")
        for target in (in_an_operator, after_an_operator):
            threading.Thread(target=target, daemon=True).start()
            waiting.acquire()
        for step in range(steps):
            if step == 2:
                parts = [torch.ones(2**20) for _ in range(8)]  # gathered
                torch.cat(parts)  # spike
                del parts
            for _ in range(50):
                weights.neg()
            opscope.step()
        os.kill(os.getpid(), signal.SIGKILL)

    for engine, steps in ENGINES.items():
        if not (pid := os.fork()):
            train(engine, steps)
        os.waitpid(pid, 0)
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rotated")
    python(write_program(folder, PROGRAM.replace("ENGINES", repr(ENGINES))), cwd=folder)
    return folder


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("engine", ENGINES)
def test_an_early_peak_keeps_its_breakdown(recorded, engine, folded, monkeypatch):
    if folded:
        monkeypatch.setattr(process, "FOLD_FROM_BYTES", 0)
    result = opscope.load(recorded / engine).report()
    assert result.counts.ops < 50 * ENGINES[engine] * 0.8
    assert sum(file.stat().st_size for file in (recorded / engine).glob("*/*")) <= 2**20
    cpu = result.devices["cpu"]
    assert (cpu.peak_allocated_bytes, cpu.peak_step, cpu.peak_op) == (2**26 + 1024, 2, "aten::cat")
    assert {line.line: line.bytes for line in cpu.by_line[:2]} == {
        line_of(PROGRAM, "# gathered"): 2**25,
        line_of(PROGRAM, "# spike"): 2**25,
    }
    assert cpu.by_category["weights"] == cpu.final_allocated_bytes == 1024
    assert max(cpu.timeline) == cpu.peak_allocated_bytes
    assert [finding.kind for finding in result.findings] == ["crash"]


@pytest.mark.parametrize("engine", ENGINES)
def test_threads_that_hung_long_ago_are_in_the_crash(recorded, engine):
    (crash,) = opscope.load(recorded / engine).report().findings
    assert (crash.op, crash.location.line) == ("test::hang", line_of(PROGRAM, "# hangs"))
    lines = {related.line: related.role for related in crash.related}
    assert lines[line_of(PROGRAM, "# then waits")].endswith("after aten::cos")


def test_the_level_of_a_peak_whose_volume_is_lost_comes_from_its_step(recorded, tmp_path):
    recording = Path(shutil.copytree(recorded / "native", tmp_path / "native"))
    next(recording.glob("*/events.1")).unlink()
    result = opscope.load(recording).report()
    cpu = result.devices["cpu"]
    assert (cpu.peak_allocated_bytes, cpu.peak_step) == (2**26 + 1024, 2)
    assert cpu.by_category == {"unknown": 2**26, "weights": 1024}
    assert any("events.1 is missing" in caveat for caveat in result.caveats)
