"""`opscope diff` on real runs, and its alignment against an exact one."""

import csv
import json
import random

import numpy as np
import pytest
from support import SHARED, cli, cli_here, line_of, needs_shared, python, write_program

import opscope
from opscope.analysis.diff.align import align

BEFORE = """
    import torch
    model = torch.nn.Sequential(torch.nn.Linear(16, 1000))
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    history = []
    for step in range(5):
        x = torch.randn(256, 16)
        scores = model(x)
        loss = scores.logsumexp(1).mean()
        loss.backward()
        history.append(torch.ones(1000))
        opt.step()
        opt.zero_grad()
"""
AFTER = (
    BEFORE.replace("import torch", "import os\n\n    import torch")
    .replace("history = []", "history = []\n    table = torch.arange(4096.0)")
    .replace("torch.ones(1000)", "torch.ones(3000)")
    .replace("loss.backward()", "loss = loss.cos()\n        loss.backward()")
)
RECORD = """
    import opscope, torch
    torch.optim.SGD([torch.zeros(1)]).step()
    for name, script, level in [
        ("a", "old/train.py", "ops"), ("again", "old/train.py", "ops"),
        ("b", "new/renamed.py", "ops"),
        ("a-memory", "old/train.py", "memory"), ("b-memory", "new/renamed.py", "memory"),
    ]:
        names = {}
        with opscope.record(name, level):
            exec(compile(open(script).read(), script, "exec"), names)
        names.clear()
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for part, name, source in (("old", "train.py", BEFORE), ("new", "renamed.py", AFTER)):
        (folder / part).mkdir()
        write_program(folder / part, source, name)
    python(write_program(folder, RECORD), cwd=folder)
    return folder


def report(path):
    return opscope.load(path).report()


def diff(*args):
    return json.loads(cli_here("diff", *args, "--json").stdout)


def changed_lines(memory):
    return {
        tuple((row[side] or {}).get("line") for side in ("a_location", "b_location")): row["change"]
        for row in memory["by_line"]
        if abs(row["change"]) > 100
    }


def test_the_same_program_twice(runs):
    result = diff(runs / "a", runs / "again")
    assert changed_lines(result["devices"]["cpu"]["peak"]) == {}
    alignment = result["alignment"]
    assert alignment["matched"] == report(runs / "a")["counts"]["ops"]
    assert alignment["first_difference"] is alignment["first_memory_difference"] is None


@pytest.mark.parametrize("suffix", ["", "-memory"])
def test_lines_are_followed_through_a_move_and_an_edit(runs, suffix):
    a, b = runs / f"a{suffix}", runs / f"b{suffix}"
    device = diff(a, b)["devices"]["cpu"]
    assert device["peak"]["b"] == report(b)["devices"]["cpu"]["peak_allocated_bytes"]
    for moment in ("peak", "end"):
        for division in ("by_line", "by_module", "by_category"):
            assert (
                sum(row["change"] for row in device[moment][division]) == device[moment]["change"]
            )
    assert changed_lines(device["end"]) == {
        (line_of(BEFORE, "history.append"), line_of(AFTER, "history.append")): 5 * 2000 * 4,
        (None, line_of(AFTER, "table =")): 4096 * 4,
    }


def test_where_the_operators_part(runs, tmp_path):
    result = diff(runs / "a", runs / "b", "--csv", tmp_path / "rows.csv")
    alignment = result["alignment"]
    for key in ("first_difference", "first_memory_difference"):
        assert alignment[key]["a"] is None
        assert alignment[key]["b"]["location"]["line"] == line_of(AFTER, "table =")
    assert (alignment["only_a"], alignment["only_b"]) == (
        0,
        result["b"]["ops"] - result["a"]["ops"],
    )
    differences = {
        each["name"]: (each["only_in"], each["count"]) for each in alignment["differences"]
    }
    assert (differences["aten::cos"], differences["aten::ones"]) == (("b", 5), (None, 5))
    ones = next(op for op in result["operators"] if op["name"] == "aten::ones")
    assert (ones["a_allocated_bytes"], ones["b_allocated_bytes"]) == (5 * 4000, 5 * 12000)

    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert [int(row["b_index"]) for row in rows] == list(range(result["b"]["ops"]))
    assert [row["change"] for row in rows if row["name"] == "aten::ones"] == ["8000"] * 5
    assert {row["a_index"] for row in rows if row["name"] == "aten::cos"} == {""}


def test_two_steps_of_one_run(runs):
    result = diff(runs / "a", "--steps", "1,4")
    line = line_of(BEFORE, "history.append")
    assert changed_lines(result["devices"]["cpu"]["end"]) == {(line, line): 3 * 4000}
    assert result["alignment"]["first_difference"] is None


def test_the_terminal_view(runs):
    shown = cli("diff", "a", "b", "--html", "diff.html", cwd=runs).stdout
    assert (runs / "diff.html").read_text().startswith("<!doctype html>")
    moved = (
        f"renamed.py:{line_of(AFTER, 'history.append')} (was {line_of(BEFORE, 'history.append')})"
    )
    assert moved in shown and "First difference in the sequence" in shown
    assert "history.append(" in shown
    assert "history.append(" not in cli_here("diff", "a", "b", "--no-source", cwd=runs).stdout


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["a"], "give a second run"),
        (["a", "--steps", "1,99"], "choose from 0 to 4"),
        (["a", "--steps", "x"], "two step numbers"),
        (["a", "b", "--rank", "3"], "no rank 3"),
        (["a", "missing"], "missing"),
    ],
)
def test_bad_input(runs, args, words):
    (line,) = cli_here("diff", *args, cwd=runs, status=2).stderr.splitlines()
    assert words in line


@needs_shared
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("memscope/baseline.csv", "memscope/leaks.csv"),
        ("kineto/h100_bert_memory.json.gz", "kineto/mi300_norm_memory.json.gz"),
        ("torch-snapshot/cuda_small_from_start.pickle", "torch-snapshot/npu_expandable.pkl"),
    ],
)
def test_imported_files(a, b):
    a, b = SHARED / "corpus" / a, SHARED / "corpus" / b
    devices = diff(a, b)["devices"].values()
    for side, path in (("a", a), ("b", b)):
        peaks = sum(each["peak_allocated_bytes"] for each in report(path)["devices"].values())
        assert sum(device["peak"][side] for device in devices) == peaks


def longest_common(a, b):
    row = np.zeros(len(b) + 1, int)
    for item in a:
        row[1:] = np.maximum.accumulate(np.maximum(row[1:], row[:-1] + (b == item)))
    return row[-1]


@pytest.mark.parametrize("seed", range(40))
def test_the_alignment_is_valid_and_nearly_the_longest(seed):
    rng = random.Random(seed)
    step = rng.choices(range(12), k=rng.randint(20, 60))
    edited = list(step)
    for _ in range(rng.randint(0, 3)):
        at = rng.randrange(len(edited))
        edited[at : at + rng.randint(0, 3)] = rng.choices(range(16), k=rng.randint(0, 3))
    setup = rng.choices(range(20, 30), k=rng.choice([0, 5, 300]))
    a, b = np.array(step * 8, np.int32), np.array(setup + edited * rng.randint(6, 10), np.int32)
    in_a, in_b, thorough = align(a, b, *np.zeros((2, 0), int))
    assert thorough and (a[in_a] == b[in_b]).all()
    assert (np.diff(in_a) > 0).all() and (np.diff(in_b) > 0).all()
    assert len(in_a) >= 0.9 * longest_common(a, b)


DEEP = """
    import opscope, torch

    model = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(12)), torch.nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters())
    for rows, steps in ((100, 4), (400, 9)):
        with opscope.record(f"{rows}.opscope"):
            for _ in range(steps):
                weights = torch.ones(rows // 100)
                model(torch.ones(rows, 64, requires_grad=True)).sum().backward()
                optimizer.step()
"""


def test_the_summary_of_unequal_runs_keeps_to_what_changed(tmp_path):
    python(write_program(tmp_path, DEEP), cwd=tmp_path)
    shown = cli_here("diff", "100.opscope", "400.opscope", cwd=tmp_path).stdout
    assert "4 steps" in shown and "9 steps" in shown and "--steps 2" in shown
    assert "model.*" in shown and "model.3" not in shown
    assert "weights =" not in shown and "calls" not in shown
    full = cli_here("diff", "100.opscope", "400.opscope", "--full", cwd=tmp_path).stdout
    assert "model.3" in full and "weights =" in full and "calls" in full


@pytest.mark.parametrize("seed", range(5))
def test_a_long_stretch_with_a_cast_every_few_operators_is_aligned(seed):
    chance = np.random.default_rng(seed)
    a = np.tile(chance.integers(0, 20, 30), 100)
    casts = np.cumsum(chance.integers(2, 5, len(a)))
    b = np.insert(a, casts[casts < len(a)], 99)
    in_a, in_b, thorough = align(a, b, *np.zeros((2, 0), int), loosely=True)
    assert thorough and len(in_a) >= 0.99 * len(a)
    assert (a[in_a] == b[in_b]).all() and (np.diff(in_b) > 0).all()
