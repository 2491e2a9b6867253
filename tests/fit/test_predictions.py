"""`fit` from recordings, against the peaks that torch.profiler measures."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from support import SHARED, cli_here, needs_shared, python

from opscope.analysis.allocator import Allocator
from opscope.analysis.fit.formulas import fit_formulas
from opscope.analysis.timeline import reserved
from opscope.formats.export.allocations import changes
from opscope.formats.registry import read

MIB = 2**20
PREDICTABLE = [
    *("batch_size", "width", "shifted_length", "padded_length", "image_side"),
    *("unrolled_length", "evaluated_afterwards", "selected_rows", "leaking"),
    *("truncated_samples", "reordered_gradients"),
]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizes")
    answers = json.loads(python(Path(__file__).with_name("programs.py"), folder).stdout)
    for name, answer in answers.items():
        answer["runs"] = [f"{folder}/{name}-{size}={size}" for size in answer["sizes"]]
    return answers


def fitted(program, *options):
    return json.loads(cli_here("fit", "--json", *options, *program["runs"]).stdout)


@pytest.mark.parametrize("name", PREDICTABLE)
def test_the_peak_and_the_largest_size_are_those_measured(programs, name):
    program = programs[name]
    target, peak = program["target"], program["peak"]
    answer = fitted(program, "--at", target, "--budget", peak)
    predicted = {row["size"]: row["peak_allocated_bytes"] for row in answer["predictions"]}
    assert predicted[target] == pytest.approx(peak, rel=0.02)
    last_that_fits = target + (-target % 16 if name == "padded_length" else 0)
    assert 0.95 * target <= answer["largest"] <= last_that_fits
    assert sum(answer["by_category"].values()) == predicted[answer["largest"]]
    assert sum(line["bytes"] for line in answer["by_line"]) == predicted[answer["largest"]]


@pytest.mark.parametrize("name", ["erratic", "unlimited_samples"])
def test_a_program_that_follows_no_formula_is_refused_at_its_line(programs, name):
    done = cli_here("fit", "--budget", "1GiB", *programs[name]["runs"], status=2)
    assert "cannot predict" in done.stderr and "programs.py:" in done.stderr


def test_a_leak_is_counted_for_the_steps_of_the_job(programs):
    short = fitted(programs["leaking"], "--budget", "1GiB")
    long = fitted(programs["leaking"], "--budget", "1GiB", "--steps", 1000)
    assert "fits for only" in short["caveats"][-1]
    assert long["largest"] == pytest.approx(2**30 / 4000 / 1000, rel=0.02)
    assert not fitted(programs["batch_size"], "--budget", "1GiB")["caveats"]


def test_the_summary_gives_the_size_and_the_line(programs):
    shown = cli_here("fit", "--budget", "64MiB", *programs["shifted_length"]["runs"]).stdout
    largest = fitted(programs["shifted_length"], "--budget", "64MiB")["largest"]
    assert shown.startswith(f"The largest size that fits in 64.0 MiB on cpu is {largest}.")
    assert "(x @ x.mT).softmax(-1)" in shown
    assert "No size fits" in cli_here("fit", "--budget", 99, *programs["batch_size"]["runs"]).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "nothing to vary"),
        (["--", "python", "train.py"], "nothing to vary"),
        (["a=1", "b=1"], "same size"),
        (["--at", "0", "a=1"], "whole numbers"),
        (["--sizes", "1,2", "--", "echo", "{}"], "3 different sizes"),
        (["python", "train.py", "--batch", "{}"], "put -- before the command"),
        (["--", "train.py", "{}"], "put python before a script"),
        (["--verify", "a=1"], "run the program"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    assert cause in cli_here("fit", *arguments, status=2).stderr


def test_formulas_of_shapes_are_found_exactly():
    rng, sizes = random.Random(0), [8, 16, 32, 33, 64]
    dimensions = [lambda n: n, lambda n: n + 1, lambda n: n - 2, lambda n: 7]

    def shape():
        chosen, itemsize = rng.choices(dimensions, k=2), 4 * rng.randrange(1, 999)
        multiple = rng.choice([4, 8, 32])
        if rng.random() < 0.3:
            return lambda n: itemsize * (n + -n % multiple) ** 2
        return lambda n: itemsize * chosen[0](n) * chosen[1](n)

    shapes = [shape() for _ in range(300)]
    formulas = fit_formulas(np.array(sizes), np.array([list(map(each, sizes)) for each in shapes]))
    assert formulas.at(4001).tolist() == [each(4001) for each in shapes]


def requests(*sizes):
    """A negative number frees the request at that position, counted from 1."""
    return [(n, False, s, 0) if s > 0 else (-s, True, 0, 0) for n, s in enumerate(sizes, 1)]


@pytest.mark.parametrize(
    ("events", "options", "mib"),
    [
        (requests(1, MIB, 2 * MIB, 11 * MIB), {}, 22),
        (requests(30 * MIB, -1, 41 * MIB), {}, 72),
        (requests(30 * MIB, -1, 41 * MIB), {"limit": 50 * MIB}, 42),
        (requests(30 * MIB, -1, 41 * MIB), {"expandable": True}, 60),
        (requests(40 * MIB, 20 * MIB, -1, 60 * MIB), {"expandable": True}, 120),
        (requests(40 * MIB, 20 * MIB, -1, 60 * MIB), {"expandable": True, "limit": 99 * MIB}, 80),
    ],
)
def test_the_allocator_rounds_splits_and_gives_back(events, options, mib):
    assert Allocator(**options).replay(events) == mib * MIB


@needs_shared
@pytest.mark.parametrize("name", ["cuda_small_from_start", "cuda_windows_training"])
def test_real_requests_give_the_real_reserved_peak(name):
    trace = read(SHARED / f"corpus/torch-snapshot/{name}.pickle")
    _, rows, sizes = changes(trace.blocks)
    columns = rows, sizes < 0, abs(sizes), trace.blocks.stream[rows]
    replayed = Allocator().replay(zip(*(column.tolist() for column in columns), strict=True))
    assert replayed == pytest.approx(reserved(trace, "cuda:0").peak, rel=0.02)
