"""Fingerprints against NumPy's answers, and what recording them must leave alone."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from support import cli_here, python, write_program

import opscope
from opscope.analysis.divergence.distances import differences
from opscope.analysis.divergence.run import Run
from opscope.api.loading import load_trace

PROGRAM = """
    import json, os, signal
    import opscope, torch
    from torch import nn

    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1))
        optimizer, norms = torch.optim.SGD(model.parameters(), lr=0.1), []
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randn(4, 8)).square().mean().backward()
            norms.append(sum((p.grad.numpy() ** 2).sum() for p in model.parameters()) ** 0.5)
            optimizer.step()
        return [float(norm) for norm in norms]

    plain = train()
    with opscope.record("training", values=True):
        recorded = train()
    with opscope.record("two steps", values=True, steps="2-3"):
        train()

    base = torch.randn(3, 50, 70)
    tensors = {
        "base": base,
        "permuted strides": base.permute(2, 0, 1).contiguous().permute(1, 2, 0),
        "gaps": torch.stack([base, base], -1)[..., 1],
        "flipped": base.flip(1),
        "negated": -base,
        "nudged": base + 1e-3 * torch.randn(3, 50, 70),
        "masked": base.masked_fill(base > 2, -torch.inf),
        "beyond float32": base.double().masked_fill(base > 2, 1e300),
    }
    for name in "float16 bfloat16 float64 int64 int32 uint8 bool complex64".split():
        tensors[f"torch.{name}"] = (base * 9).abs().to(getattr(torch, name))
    expected = {}
    for name, tensor in tensors.items():
        finite = (tensor.real if tensor.is_complex() else tensor).double().nan_to_num(neginf=0)
        finite = finite * (finite < 1e17)  # so large a number is taken for a mask
        expected[name] = finite.norm().item(), finite.mean().item(), tensor.isinf().sum().item()
    print(json.dumps([plain, recorded, expected]), flush=True)
    opscope.start("tensors", values=True)
    for tensor in tensors.values():
        tensor.flip(0)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fingerprints")
    return folder, *json.loads(python(write_program(folder, PROGRAM), cwd=folder, status=-9).stdout)


def test_statistics_are_right_and_survive_a_kill(recorded):
    folder, _, _, expected = recorded
    query = "SELECT norm, mean, nonfinite FROM fingerprints WHERE role = 'read' ORDER BY id"
    found = list(opscope.load(folder / "tensors").sql(query))
    assert len(found) == len(expected)
    for row, figures in zip(found, expected.values(), strict=True):
        assert row == pytest.approx(tuple(figures), rel=1e-5, abs=1e-6)


def test_strides_do_not_matter_but_order_and_sign_do(recorded):
    folder, _, _, expected = recorded
    run = Run(load_trace(folder / "tensors"), 0)
    rows = dict(zip(expected, np.flatnonzero(run.is_entry), strict=True))

    def distance(first, second="base"):
        return float(differences(run, rows[first], run, rows[second]))

    assert distance("permuted strides") == distance("gaps") == 0
    assert distance("torch.int64", "torch.int32") == 0
    assert distance("flipped") > 0.3 and distance("negated") > 0.3
    assert 2e-4 < distance("nudged") < 3e-3


def test_results_are_unchanged_and_the_manuals_query_gives_the_gradients_norm(recorded):
    folder, plain, with_values, _ = recorded
    assert with_values == plain
    page = (Path(__file__).parents[2] / "docs" / "values.md").read_text()
    query = re.search(r'opscope sql \S+ "(.*)"', page)[1]
    norms = [norm for _, norm in opscope.load(folder / "training").sql(query)]
    assert norms == pytest.approx(plain, rel=1e-5)


def test_chosen_steps_are_compared_with_the_same_steps_of_a_whole_run(recorded):
    folder = recorded[0]
    steps = opscope.load(folder / "two steps").sql("SELECT DISTINCT step FROM fingerprints")
    assert sorted(steps) == [(2,), (3,)]
    output = cli_here("diff", folder / "training", folder / "two steps", "--json", "--exact").stdout
    result = json.loads(output)
    assert (result["divergence"], result["values"]["step_offset"]) == (None, 0)
    assert result["values"]["compared"] > 20 and not result["values"]["differing"]
