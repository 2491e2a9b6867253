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


def only_an_inner_loop(x):
    for _ in range(20):
        for _ in range(250):
            x = x + 1


def only_a_comprehension(x, steps=20, width=50):
    for _ in range(steps):
        [x.sin() for _ in range(width)]


def inner_loop_of_known_length(x, steps=20):
    for _ in range(steps):
        for _ in range(40):
            x = (x * 2).relu()


def one_line_after_an_uneven_inner_loop(x, steps=20):
    def relax(x, times):
        while times:
            x, times = x.cos().sin().neg(), times - 1
        return x

    for step in range(steps):
        x = relax(x, 30 + step % 7)
        x.sum()


def logging_after_an_inner_loop(x):
    for step in range(20):
        for _ in range(30):
            x = x.neg()
        if step % 5 == 0:
            x.sum()


def layers_and_some_logging(x, steps=20):
    layers = nn.ModuleList(nn.Tanh() for _ in range(4))
    for step in range(steps):
        for index in range(4):
            x = layers[index](x)
        if step % 2 == 0:
            x.sum()


def batches_in_two_epochs(x):
    for _ in range(2):
        for _ in range(10):
            x.neg()
        x.sum()


def load_state_dict(x):
    forward(x)


def forward(x):
    for _ in range(20):
        x.neg()


LOOPS = [
    *(one_line, two_lines, around_a_call, with_some_logging, only_an_inner_loop),
    *(only_a_comprehension, inner_loop_of_known_length, one_line_after_an_uneven_inner_loop),
    *(logging_after_an_inner_loop, layers_and_some_logging, batches_in_two_epochs, load_state_dict),
]


@pytest.mark.parametrize("level", ["ops", "memory"])
@pytest.mark.parametrize("loop", LOOPS)
def test_the_steps_are_the_main_loops_iterations(tmp_path, loop, level):
    x = torch.ones(64)
    with opscope.record(tmp_path / "run", level):
        loop(x)
    assert opscope.load(tmp_path / "run").report().counts.steps == 20
