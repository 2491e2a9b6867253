"""A loop that only reads the data is not the program's main loop."""

import pytest
import torch
from torch import nn

import opscope


@pytest.mark.parametrize("level", ["ops", "memory"])
def test_a_long_loop_before_the_model_runs_is_not_the_steps(tmp_path, level):
    with opscope.record(tmp_path / "run", level), torch.no_grad():
        model, rows = nn.Linear(4, 4), []
        for _ in range(300):
            rows.append(torch.ones(4).neg())
        for step in range(7):
            model(torch.stack(rows[step::7]))
    assert opscope.load(tmp_path / "run").report().counts.steps == 7
