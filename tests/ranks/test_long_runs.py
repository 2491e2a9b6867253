"""A recording that is read in windows gives the report, comparison and page of the whole."""

import json

import pytest
from ranks.jobs import environment
from support import cli_here, line_of, python, write_program

import opscope
from opscope.analysis.diff.window import window
from opscope.analysis.options import Options
from opscope.api.jobs import open_path
from opscope.api.reporting import analyse
from opscope.log.reader import process

# The small budget makes small volumes, so that a short run has enough of them to fold.
PROGRAM = """
    import os, torch, opscope, torch.multiprocessing as mp

    def train(name, extra, spike):
        kept = []
        with opscope.record(name, max_size="9MiB", job="test"):
            for step in range(STEPS):
                x = torch.ones(256)
                for _ in range(100):
                    x = x.neg()
                if extra:
                    x = x.cos()
                if step == spike:
                    torch.ones(2**21)
                kept.append(torch.ones(1024))
                opscope.step()

    def rank(number):
        os.environ.update(RANK=str(number), WORLD_SIZE="2")
        train("job", False, (200, None)[number])

    STEPS = 1000
    train("a", False, 200)
    train("b", True, 200)
    mp.start_processes(rank, nprocs=2, start_method="fork")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    python(write_program(folder, PROGRAM), cwd=folder, env=environment())
    return folder


@pytest.fixture
def whole_and_folded(monkeypatch):
    def both(work):
        whole = work()
        monkeypatch.setattr(process, "FOLD_FROM_BYTES", 0)
        return whole, work()

    return both


def diff(*args):
    return json.loads(cli_here("diff", *args, "--json").stdout)


def test_a_step_that_was_folded_is_read_again(folder, whole_and_folded):
    whole, folded = whole_and_folded(lambda: diff(folder / "a", folder / "b", "--steps", "550,600"))
    assert folded == whole and whole["alignment"]["only_b"] == 1
    assert window(open_path(folder / "a"), 550).folded


def test_whole_runs_have_their_totals_and_align_their_start(folder, whole_and_folded):
    whole, folded = whole_and_folded(lambda: diff(folder / "a", folder / "b"))
    assert all(folded[key] == whole[key] for key in ("a", "b", "devices", "operators"))
    alignment = folded["alignment"]
    assert 0 < alignment["matched"] < whole["alignment"]["matched"] / 2
    assert [(each["name"], each["only_in"]) for each in alignment["differences"]] == [
        ("aten::cos", "b")
    ]
    assert "over the first" in folded["caveats"][0]


def test_tables_stay_whole_and_findings_name_no_wrong_rows(folder, whole_and_folded):
    whole, folded = whole_and_folded(lambda: opscope.load(folder / "a"))
    assert repr(folded) == repr(whole) and len(folded.blocks) == len(whole.blocks)
    assert whole.report().findings[0].blocks and not folded.report().findings[0].blocks


def test_the_page_has_the_peak_and_the_finding_and_marks_the_rest(folder, whole_and_folded):
    def page():
        ((_, overview),) = analyse(open_path(folder / "a"), Options()).overviews()
        return overview.summarised, overview.devices[0].memory

    (none, whole), (spans, folded) = whole_and_folded(page)
    assert spans and not none and len(folded.blocks.size) < len(whole.blocks.size)
    assert folded.moments.time[folded.peak] == whole.moments.time[whole.peak]
    assert folded.moments.allocated.max() == whole.moments.allocated.max()
    assert len(folded.highlights[0]) == len(whole.highlights[0]) > 0


def test_a_shared_peak_is_divided_from_every_ranks_detail(folder, whole_and_folded):
    whole, folded = whole_and_folded(lambda: opscope.load(folder / "job").report())
    assert folded.counts == whole.counts and folded.ranks == whole.ranks
    cpu, exact = folded.devices["cpu"], whole.devices["cpu"].peak_allocated_bytes
    assert exact - 4096 <= cpu.peak_allocated_bytes <= exact  # a rank has three short-lived blocks
    assert sum(line.bytes for line in cpu.by_line) == cpu.peak_allocated_bytes
    assert {line.line for line in cpu.by_line} >= {line_of(PROGRAM, "kept.append")}
    assert "read in windows" in " ".join(folded.caveats) and not whole.caveats
