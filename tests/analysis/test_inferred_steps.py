"""The steps of programs that mark none."""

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


def one_line(x):
    for _ in range(20):
        y = (x * 2).relu()
    return y


def two_lines(x):
    for _ in range(20):
        y = torch.randn(8, 8) @ torch.randn(8, 8)
        y.sum()


def around_a_call(x):
    def inner(value):
        return value.sin()

    for _ in range(20):
        inner(x * 2) + 1


def with_some_logging(x):
    for step in range(20):
        y = x + 1
        if step % 10 == 0:
            y.sum()


@pytest.mark.parametrize("level", ["ops", "memory"])
@pytest.mark.parametrize("loop", [one_line, two_lines, around_a_call, with_some_logging])
def test_a_line_that_does_several_things_is_one_step(tmp_path, loop, level):
    x = torch.ones(64)
    with opscope.record(tmp_path / "run", level):
        loop(x)
    assert opscope.load(tmp_path / "run").report().counts.steps == 20
