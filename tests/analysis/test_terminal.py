"""The report as it looks in a narrow window, and for programs that did little."""

import io
import re

import pytest
from msgspec.structs import replace
from rich.console import Console
from support import run_program

from opscope.analysis.options import Options
from opscope.analysis.results import ExplainedGrowth, Finding, Place, ShapeBytes
from opscope.api.reporting import report_path
from opscope.report.terminal import print_report, report_text

PROGRAM = """
    import torch
    weight = torch.randn(4096, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight], max_iter=2, history_size=50)
    def closure():
        optimizer.zero_grad()
        (loss := (weight**4 * torch.arange(4096)).mean()).backward()
        return loss
    for step in range(7):
        optimizer.step(closure)
    state = optimizer.state[weight]
    kept = [*state["old_dirs"], *state["old_stps"], state["d"], state["prev_flat_grad"]]
    print(sum(tensor.nbytes for tensor in kept))
    torch.ones(2**20)
    raise SystemExit(3)
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    recording, done = run_program(tmp_path_factory.mktemp("lbfgs"), PROGRAM, "-q", status=3)
    return report_path(str(recording), Options()), int(done.stdout)


def test_state_that_an_optimizer_made_in_its_latest_steps(ran):
    report, state_bytes = ran
    found = report.devices["cpu"].by_category["optimizer_state"]
    assert found == pytest.approx(state_bytes, rel=0.01)


@pytest.mark.parametrize("width", [60, 80, 120])
def test_the_report_fits_the_window(ran, width):
    console = Console(file=io.StringIO(), width=width)
    print_report(ran[0], console)
    lines = console.file.getvalue().splitlines()[:-1]  # the last is a command, so it is left whole
    assert all(len(line) <= width and line == line.rstrip() for line in lines)
    assert any(line.startswith("▁") and line.endswith("at the end") for line in lines)
    assert any(line.startswith("Host memory: ") for line in lines)
    assert "exit status 3" in " ".join(lines)


def test_a_line_shows_the_shapes_of_its_tensors(ran):
    largest = ran[0].devices["cpu"].by_line[0]
    assert largest.shapes == [ShapeBytes("float32[1048576]", 1, 2**22)]
    assert re.search(r"torch.ones\(2\*\*20\)\n +float32\[1048576\]\n", report_text(ran[0]))


def test_growth_that_is_no_leak_is_listed_in_full_only(ran):
    growth = ExplainedGrowth(
        reason="it is bounded", location=Place("a.py", 7), holder="self.cache", bytes=2048, rank=1
    )
    for full in (False, True):
        console = Console(file=io.StringIO(), width=100)
        print_report(replace(ran[0], explained_growth=[growth]), console, full)
        pattern = r"2.0 KiB +a.py:7\n +it is bounded \(on rank 1, held by self.cache\)"
        assert bool(re.search(pattern, console.file.getvalue())) == full


def test_the_summary_is_short_and_full_has_the_rest(ran):
    summary = report_text(replace(ran[0], findings=[]))
    assert len(summary.splitlines()) <= 20
    assert "By category: temporary 4.0 MiB" in summary
    console = Console(file=io.StringIO(), width=120)
    print_report(ran[0], console, full=True)
    for detail in ("Operators by time", "Python objects"):
        assert detail in console.file.getvalue() and detail not in summary


def test_host_memory_is_divided_when_a_finding_is_about_it(ran):
    leak = Finding(kind="host_leak", severity="warning", message="", device="host")
    assert "Python objects" in report_text(replace(ran[0], findings=[leak]))


def test_a_program_that_ended_before_using_a_tensor(tmp_path):
    _, done = run_program(tmp_path, "import torch; raise SystemExit(2)", status=2)
    assert "Nothing to report" in done.stderr and "No findings" not in done.stderr
