"""Apply the advice to real programs, and let torch.profiler say what it saved."""

import ast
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
from opscope.trace.table import Pool

HERE = Path(__file__).parent
PROGRAMS = runpy.run_path(str(HERE / "programs.py"))
SEEDS = 20
KINDS = ("late_free", "early_alloc", "idle")
WASTEFUL = [(kind, name) for kind in KINDS for name in PROGRAMS[kind.upper()]]
LEFT_TO_THE_READER = (  # their remedies are no simple edit
    "only_the_last_state_is_read",
    "validation_set",
    "averaged_model",
    "gradients_kept_as_zeros",
)


def random_program(rng):
    """Straight-line code, with uses that run no operator and branches that only run later."""
    lines, names = ["import torch", "for step in range(1):"], []
    for number in range(14):
        new, old = f"torch.ones({rng.randint(1, 30) * 8192})", rng.choice(names or [""])
        made = [f"v{number} = {new}", f"v{number} = {new}.add_({old}[0])"]
        used = [f"{old}.add_(1)", f"{old}.max()", f"{new}.cos()"]
        unseen = [f"print(len({old}))", f"if step == 2: print({old}.sum())"]
        line = rng.choice([*made, *used, *made, *used, *unseen]) if names else made[0]
        lines.append(f"    {line}")
        names += [f"v{number}"] * (line in made)
    return "\n".join(lines)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The folder of scripts and recordings, and each one's advice with what following it did."""
    folder = tmp_path_factory.mktemp("programs")
    for group in (*map(str.upper, KINDS), "THRIFTY", "NEEDED"):
        for name, body in PROGRAMS[group].items():
            source = PROGRAMS["PRELUDE"] + textwrap.dedent(body)
            (folder / f"{name}.py").write_text(source)
            if group.lower() in KINDS:
                fixed = re.sub(r"(?m)^.*#-$", "", source).replace("#+", "")
                (folder / f"{name}.fixed").write_text(fixed)
    for seed in range(SEEDS):
        (folder / f"random_{seed}.py").write_text(random_program(random.Random(seed)))
    return folder, json.loads(python(HERE / "follow.py", folder, timeout=900).stdout)


def advice(recording, **thresholds):
    findings = opscope.load(recording).report(**thresholds)["findings"]
    return [finding for finding in findings if finding["kind"] in KINDS]


def marked(script, mark):
    return [n for n, line in enumerate(script.read_text().splitlines(), 1) if mark in line]


@pytest.mark.parametrize(("kind", "name"), WASTEFUL)
def test_the_advice_keeps_the_results_and_saves_what_it_predicts(recorded, kind, name):
    folder, followed = recorded
    (finding,) = followed[name]
    assert (finding["kind"], finding["severity"]) == (kind, "advice")
    assert [finding["location"]["line"]] == marked(folder / f"{name}.py", "# at")
    assert not finding.get("error")
    assert finding["bytes"] == pytest.approx(finding["saved"], rel=0.03)
    for line in marked(folder / f"{name}.py", "# use"):
        assert line in [other["line"] for other in finding["related"]]
    if name not in LEFT_TO_THE_READER:
        fixed = (folder / f"{name}.fixed").read_text()
        assert ast.unparse(ast.parse(finding["edited"])) == ast.unparse(ast.parse(fixed))


def test_advice_on_random_programs_can_be_followed_to_the_letter(recorded):
    findings = [each for seed in range(SEEDS) for each in recorded[1][f"random_{seed}"]]
    assert len(findings) > SEEDS
    assert [each["edited"] for each in findings if each["error"]] == []
    assert [f["saved"] for f in findings] == pytest.approx([f["bytes"] for f in findings], abs=64)


@pytest.mark.parametrize("name", [*PROGRAMS["THRIFTY"], *PROGRAMS["NEEDED"]])
def test_no_advice_where_none_would_be_right(recorded, name):
    assert recorded[1][name] == []


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("kept_logits", "After line 13, add `del logits`."),
        ("inference_with_a_graph", "Run line 11 under `torch.no_grad()`."),
        ("used_by_a_loop", "After the loop on lines 10 to 12, add `del warmup`."),
        ("gradients_through_the_next_forward", "After line 14, add `opt.zero_grad()`."),
        ("gradients_kept_as_zeros", "Clear them with `zero_grad(set_to_none=True)` on line 13."),
        ("normalised_over_two_lines", "Move lines 8 to 9 to just before line 13."),
        ("every_hidden_state", "Remove line 13: nothing reads what it stores."),
        ("only_the_last_state_is_read", "Keep in `states` only the entries that later lines read."),
    ],
)
def test_the_remedy_fits_the_cause(recorded, name, remedy):
    assert [finding["remedy"] for finding in recorded[1][name]] == [remedy]


def test_the_line_that_ran_the_collector_is_not_named(recorded):
    (finding,) = recorded[1]["in_a_cycle"]
    assert "until the garbage collector runs" in finding["message"]
    assert [other["role"] for other in finding["related"]] == ["last used"]


def test_the_recording_carries_what_the_advice_needs(recorded, tmp_path):
    folder, followed = recorded
    for name in ("same_name_in_other_scopes", "logged_now_and_then"):
        script = folder / f"{name}.py"
        script.rename(tmp_path / name)
        found = advice(folder / f"{name}.opscope")
        (tmp_path / name).rename(script)
        assert [each["remedy"] for each in found] == [each["remedy"] for each in followed[name]]


def test_without_the_source_no_edit_is_given_as_safe(recorded):
    trace = load_trace(recorded[0] / "loss_that_backward_only_views.opscope")
    trace.notes[:] = [note for note in trace.notes if note.kind != "source"]
    assert summarise(trace, Options()).findings == []
    trace = load_trace(recorded[0] / "kept_logits.opscope")
    trace.notes[:] = [note for note in trace.notes if note.kind != "source"]
    (finding,) = summarise(trace, Options()).findings
    assert finding.remedy.startswith("If no other code needs it")
    assert (finding.bytes, finding.edits) == (recorded[1]["kept_logits"][0]["bytes"], [])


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
        raw = torch.ones(512, 256)
        held_out.sum(), raw.sum()
        for step in range(3):
            scores = torch.ones(1024, 256)
            scores.sum()
            torch.ones(1024 * (step + 1), 256)
        os.abort()
        held_out.sum()
    """
    recording, _ = run_program(tmp_path, source, "-q", "--engine", "python", status=None)
    found = [(each["location"]["line"], each["bytes"]) for each in advice(recording)]
    assert found == [(6, 2**20), (3, 2**19)]


@needs_shared
def test_a_file_without_accesses_says_so():
    result = report(SHARED / "corpus/torch-snapshot/cuda_small_from_start.pickle")
    assert set(KINDS) <= set(result["not_analysed"])


def test_a_memscope_dump_gets_the_same_advice(recorded, tmp_path):
    recording, dump = recorded[0] / "kept_logits.opscope", tmp_path / "memscope_dump_1.db"
    cli("export", recording, "--to", "memscope", "-o", dump)
    (expected,), (found,) = advice(recording), advice(dump)
    assert (found["bytes"], found["message"]) == (expected["bytes"], expected["message"])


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
    assert found.bytes == pytest.approx(recorded[1][name][0]["saved"], rel=0.03)


@pytest.mark.parametrize(("code", "findings"), [("", 1), ("side = torch.cuda.Stream()", 0)])
def test_no_advice_on_a_device_whose_streams_the_program_chooses(recorded, code, findings):
    trace = load_trace(recorded[0] / "kept_logits.opscope")
    trace.strings[trace.strings.find("cpu")] = "cuda:0"
    trace.strings = Pool(*trace.strings)
    for note in trace.notes:
        if note.kind == "source":
            note.data["text"] += f"\n{code}"
    result = summarise(trace, Options())
    assert len(result.findings) == findings
    assert ("late_free" in result.not_analysed) == (not findings)


def test_nothing_is_said_of_what_compiled_kernels_may_have_used(recorded):
    def compile_backward(site):
        generated = Frame("/cache/torchinductor_me/ab/cabc.py", 9, "call")
        return site._replace(stack=(generated, *site.stack)) if site.node else site

    assert rewritten(recorded[0] / "kept_logits.opscope", compile_backward, False) == []
