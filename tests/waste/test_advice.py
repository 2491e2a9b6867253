"""Apply the advice to real programs, and let torch.profiler say what it saved."""

import json
import re
import runpy
import textwrap
from pathlib import Path

import pytest
from support import SHARED, cli, needs_shared, python, report, run_program

import opscope

HERE = Path(__file__).parent
PROGRAMS = runpy.run_path(str(HERE / "programs.py"))
KINDS = ("late_free", "early_alloc", "idle")
WASTEFUL = [(kind, name) for kind in KINDS for name in PROGRAMS[kind.upper()]]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The folder of scripts and recordings, and the saving that each fix really gives."""
    folder = tmp_path_factory.mktemp("programs")
    for group in (*map(str.upper, KINDS), "THRIFTY"):
        for name, body in PROGRAMS[group].items():
            source = PROGRAMS["PRELUDE"] + textwrap.dedent(body)
            (folder / f"{name}.py").write_text(source)
            if group != "THRIFTY":
                fixed = re.sub(r"(?m)^.*#-$", "", source).replace("#+", "")
                (folder / f"{name}.fixed").write_text(fixed)
    return folder, json.loads(python(HERE / "measure.py", folder).stdout)


def advice(recording, **thresholds):
    findings = opscope.load(recording).report(**thresholds)["findings"]
    return [finding for finding in findings if finding["kind"] in KINDS]


def marked(script, mark):
    return [n for n, line in enumerate(script.read_text().splitlines(), 1) if mark in line]


@pytest.mark.parametrize(("kind", "name"), WASTEFUL)
def test_the_advice_saves_what_it_predicts(recorded, kind, name):
    folder, savings = recorded
    (finding,) = advice(folder / f"{name}.opscope")
    assert (finding["kind"], finding["severity"]) == (kind, "advice")
    assert [finding["location"]["line"]] == marked(folder / f"{name}.py", "# at")
    assert finding["bytes"] == pytest.approx(savings[name], rel=0.03)
    for line in marked(folder / f"{name}.py", "# use"):
        assert re.search(rf"(fter|before) (the loop around )?line {line}\b", finding["remedy"])
        assert line in [other["line"] for other in finding["related"]]


@pytest.mark.parametrize("name", PROGRAMS["THRIFTY"])
def test_no_advice_where_none_would_be_right(recorded, name):
    assert advice(recorded[0] / f"{name}.opscope") == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("inference_with_a_graph", "torch.no_grad()"),
        ("used_by_a_loop", "After the loop around"),
        ("gradients_through_the_next_forward", "Move `zero_grad()`"),
        ("gradients_kept_as_zeros", "set_to_none=True"),
        ("normalised_over_two_lines", "Move lines"),
        ("noise_drawn_at_the_top_of_the_step", "and `del`"),
        ("every_hidden_state", "Keep only those results"),
        ("only_viewed_later", "reads none of its data"),
    ],
)
def test_the_remedy_fits_the_cause(recorded, name, words):
    (finding,) = advice(recorded[0] / f"{name}.opscope")
    assert words in finding["remedy"]


def test_thresholds(recorded):
    folder, _ = recorded
    (small,) = report(folder / "under_two_percent.opscope", "--min-saving", "0.01")["findings"]
    assert (small["kind"], small["bytes"]) == ("late_free", 80 * 64 * 4)
    (idle,) = advice(folder / "a_short_wait.opscope", idle_ops=2)
    assert (idle["kind"], idle["bytes"]) == ("idle", 2**20)
    done = cli("report", folder / "kept_logits.opscope", "--fail-on", "late_free", status=1)
    assert "logits = model(tokens)" in done.stdout


def test_a_run_cut_short_may_still_have_needed_what_was_live(tmp_path):
    source = """
        import os, torch
        held_out = torch.ones(1024, 256)
        held_out.sum()
        for step in range(3):
            scores = torch.ones(1024, 256)
            scores.sum()
            torch.ones(1024 * (step + 1), 256)
        os.abort()
    """
    recording, _ = run_program(tmp_path, source, "-q", "--engine", "python", status=None)
    assert [(f["location"]["line"], f["bytes"]) for f in advice(recording)] == [(5, 2**20)]


@needs_shared
def test_a_file_without_accesses_says_so():
    result = report(SHARED / "corpus/torch-snapshot/cuda_small_from_start.pickle")
    assert set(KINDS) <= set(result["not_analysed"])
