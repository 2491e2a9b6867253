"""Apply the advice to real programs, and let torch.profiler say what it saved."""

import json
import random
import re
import runpy
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import SHARED, cli, needs_shared, python, report, run_program

import opscope
from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.api.loading import load_trace
from opscope.trace.sites import Frame, Site

HERE = Path(__file__).parent
PROGRAMS = runpy.run_path(str(HERE / "programs.py"))
SEEDS = 30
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
        ("detached_results_in_a_list", "`del` what holds the results"),
        ("checkpoint", "any name for a part of it"),
        ("made_by_a_method_for_the_constructor", "After line 10,"),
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


def test_a_memscope_dump_gets_the_same_advice(recorded, tmp_path):
    recording, dump = recorded[0] / "kept_logits.opscope", tmp_path / "memscope_dump_1.db"
    cli("export", recording, "--to", "memscope", "-o", dump)
    (expected,), (found,) = advice(recording), advice(dump)
    assert (found["bytes"], found["remedy"]) == (expected["bytes"], expected["remedy"])


def rewritten(recording, change_site, other_thread):
    trace = load_trace(recording)
    backward = np.array([bool(site.node) for site in trace.sites])[trace.ops.site]
    trace.sites[:] = map(change_site, trace.sites)
    trace.ops = replace(trace.ops, thread=backward * other_thread)
    return summarise(trace, Options()).findings


@pytest.mark.parametrize("name", ["kept_logits", "retained_graph", "gradients_kept_as_zeros"])
def test_backward_on_a_thread_with_no_stack_as_on_an_accelerator(recorded, name):
    recording = recorded[0] / f"{name}.opscope"
    (found,) = rewritten(recording, lambda s: s._replace(stack=()) if s.node else s, True)
    (expected,) = advice(recording)
    assert (found.bytes, found.remedy) == (expected["bytes"], expected["remedy"])


@pytest.mark.parametrize(
    ("name", "kind", "op"),
    [
        ("kept_logits", "late_free", "aten::cross_entropy_loss"),
        ("result_buffer", "early_alloc", "aten::mul.out"),
        ("scratch_buffer", "idle", "aten::normal_"),
    ],
)
def test_without_stacks_advice_names_operators(recorded, name, kind, op):
    found = rewritten(recorded[0] / f"{name}.opscope", lambda site: Site(), True)[0]
    assert (found.kind, found.location, found.op) == (kind, None, op)
    assert op in found.remedy
    assert found.bytes == pytest.approx(recorded[1][name], rel=0.03)


def test_nothing_is_said_of_what_compiled_kernels_may_have_used(recorded):
    def compile_backward(site):
        generated = Frame("/cache/torchinductor_me/ab/cabc.py", 9, "call")
        return site._replace(stack=(generated, *site.stack)) if site.node else site

    assert rewritten(recorded[0] / "kept_logits.opscope", compile_backward, False) == []


def random_program(rng):
    lines, names = ["import torch"], []
    for number in range(14):
        new, old = f"torch.ones({rng.randint(1, 30) * 8192})", rng.choice(names or [""])
        made = [f"v{number} = {new}", f"v{number} = {new}.add_({old}[0])"]
        line = rng.choice([*made, f"{old}.add_(1)", f"{old}.max()", f"{new}.cos()"])
        lines.append(line if names else made[0])
        names += [f"v{number}"] * (lines[-1] in made)
    return lines


def with_fix(lines, finding):
    lines, at = list(lines), finding["location"]["line"]
    if after := re.search(r"[Aa]fter line (\d+)", finding["remedy"]):
        lines[int(after[1]) - 1] += f"; del {lines[at - 1].split()[0]}"
    if move := re.search(
        r"Move lines? (\d+)(?: to (\d+))? to just before line (\d+)", finding["remedy"]
    ):
        first, last, target = int(move[1]) - 1, int(move[2] or move[1]), int(move[3]) - 1
        lines[first:target] = lines[last:target] + lines[first:last]
    return lines


def test_advice_on_random_programs_can_be_followed_to_the_letter(tmp_path):
    programs = {seed: random_program(random.Random(seed)) for seed in range(SEEDS)}
    (fixes := tmp_path / "fixes").mkdir()
    for seed, lines in programs.items():
        (tmp_path / f"{seed}.py").write_text("\n".join(lines))
    python(HERE / "measure.py", tmp_path)
    predicted = {}
    for seed, lines in programs.items():
        for number, finding in enumerate(advice(tmp_path / f"{seed}.opscope")):
            (fixes / f"{seed}-{number}.py").write_text("\n".join(lines))
            (fixes / f"{seed}-{number}.fixed").write_text("\n".join(with_fix(lines, finding)))
            predicted[f"{seed}-{number}"] = finding["bytes"]
    assert len(predicted) > SEEDS
    assert json.loads(python(HERE / "measure.py", fixes).stdout) == pytest.approx(predicted, abs=64)
