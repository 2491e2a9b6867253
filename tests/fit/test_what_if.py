"""Each change that `report` replays, against the peak of the program that really has it."""

import json
from pathlib import Path

import pytest
from support import cli_here, python, run_program, write_program

import opscope

TRIALS = [
    *("deep-checkpoint", "deep-accumulate", "deep-bfloat16", "wordy-chunked_loss"),
    *("summed-backward_each", "embeddings-optimizer", "wide-shard"),
]


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("changes")
    return folder, json.loads(python(Path(__file__).with_name("changed.py"), folder).stdout)


def changes(recording, *options):
    result = json.loads(cli_here("report", recording, "--json", *options).stdout)
    return {each["change"]: each for each in result["what_if"]}


@pytest.mark.parametrize("model", ["Handwritten", "Library"])
@pytest.mark.parametrize("trial", TRIALS)
def test_the_new_peak_is_within_a_tenth(measured, model, trial):
    (folder, peaks), (shape, change) = measured, trial.split("-")
    found = changes(folder / f"{model}-{shape}")
    assert found[change]["peak_allocated_bytes"] == pytest.approx(
        peaks[f"{model}-{trial}"], rel=0.1
    )
    assert max(found[change]["timeline"]) == found[change]["peak_allocated_bytes"]
    assert ("backward_each" in found) == (shape == "summed")
    assert "accumulate" not in found or shape not in ("wide", "embeddings")  # their batch is 1


@pytest.mark.parametrize("model", ["Handwritten", "Library"])
def test_a_budget_gets_the_cheapest_set(measured, model):
    folder, peaks = measured
    peak = peaks[f"{model}-deep-checkpoint+accumulate"]
    first, *_ = changes(folder / f"{model}-deep", "--budget", peak).values()
    assert (first["change"], first["cheapest_that_fits"]) == ("checkpoint+accumulate", True)
    assert first["peak_allocated_bytes"] == pytest.approx(peak, rel=0.1)
    shown = cli_here("report", folder / f"{model}-deep", "--budget", "1KiB").stdout
    assert "No set of the changes" in shown and "What if" in shown
    assert "What if" not in cli_here("report", folder / f"{model}-deep").stdout


def test_a_budget_in_the_configuration_is_answered_too(measured, tmp_path):
    folder, peaks = measured

    def shown(budget):
        (tmp_path / "pyproject.toml").write_text(f"[tool.opscope]\nbudget = {budget}")
        return cli_here("report", folder / "Handwritten-deep", cwd=tmp_path).stdout

    assert "(the cheapest that fits)" in shown(peaks["Handwritten-deep-checkpoint+accumulate"])
    assert "No set of the changes" in shown(1024)
    assert "What if" not in shown(2**40)


STARVED = """
    import resource, torch
    from torch import nn

    layers = (nn.Sequential(nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 16)) for _ in range(20))
    model = nn.Sequential(*layers)
    model(torch.ones(64, 16))
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + 400 * 2**20, -1))
    model(torch.ones(9000, 16)).sum().backward()
"""


def test_an_oom_ends_with_what_would_have_made_room(tmp_path):
    _, done = run_program(tmp_path, STARVED, status=1)
    shown = " ".join(done.stderr.split())
    assert "would have made room so far:" in shown and "checkpoint (" in shown
    assert "`opscope fit --budget" in shown and "What if" in shown


RECURRENT = """
    import torch

    cell, total = torch.nn.Linear(256, 256), 0
    state = torch.ones(256, 256)
    for _ in range(8):
        state = cell(state).tanh()
        total = total + state.mean()
    total.backward()
"""


def test_a_carried_state_is_not_taken_for_micro_batches(tmp_path):
    found = changes(run_program(tmp_path, RECURRENT, "-q")[0])
    assert "accumulate" in found and "backward_each" not in found


def test_chunking_the_loss_does_not_free_a_leak(tmp_path):
    demo = Path(opscope.__file__).parent / "cli/demo_program.py"
    found = changes(run_program(tmp_path, demo.read_text(), "-q")[0])
    leaked = 28 * 256 * 1000 * 4
    assert "accumulate" in found
    assert "chunked_loss" not in found or found["chunked_loss"]["peak_allocated_bytes"] > leaked


CLOSURE = """
    import opscope, torch
    from torch import nn

    layers = (nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Dropout()) for _ in range(4))
    model = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters())

    def closure():
        optimizer.zero_grad()
        model(torch.ones(4096, 32)).square().mean().backward()

    with opscope.record("outside"):
        for _ in range(3):
            closure()
            optimizer.step()
    with opscope.record("inside"):
        for _ in range(3):
            optimizer.step(closure)
"""


def test_a_step_inside_the_optimizers_closure_gets_the_same_answers(tmp_path):
    python(write_program(tmp_path, CLOSURE), cwd=tmp_path)
    outside, inside = (
        {name: each["peak_allocated_bytes"] for name, each in changes(tmp_path / name).items()}
        for name in ("outside", "inside")
    )
    assert "accumulate" in inside and "shard" not in inside
    assert inside == pytest.approx(outside, rel=0.02)
