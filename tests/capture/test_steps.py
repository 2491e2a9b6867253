import pytest
import torch
from torch import nn

import opscope


def train(steps, optimizers=1, kind=torch.optim.SGD, each=lambda: None):
    models = [nn.Linear(4, 4) for _ in range(optimizers)]
    pairs = [(model, kind(model.parameters(), lr=0.1)) for model in models]
    for _ in range(steps):
        for model, optimizer in pairs:
            model(torch.ones(4)).sum().backward()
            optimizer.step()
        each()


class Subclassed(torch.optim.SGD):
    def step(self):
        super().step()


def steps_of(run):
    report = run.report()
    return report.counts.steps, report.processes[0].step_source


@pytest.mark.parametrize("options", [{}, {"optimizers": 2}, {"kind": Subclassed}])
def test_steps_come_from_the_optimizer(record, options):
    torch.optim.SGD([torch.ones(1)])  # torch wraps a class's `step` when it is first used
    with record() as run:
        train(7, **options)
    assert steps_of(run) == (7, "optimizer")


@pytest.mark.parametrize(
    ("order", "steps"),
    [
        ("aaaabbb", 7),
        ("aaaab", 5),
        ("aaabbbaaabbb", 12),
        ("aaabcbcbc", 6),
        ("ababbb", 4),
        ("aaabaaab", 6),
        ("aaababab", 5),
    ],
)
def test_no_step_is_lost_or_added_when_optimizers_take_turns(record, order, steps):
    optimizers = {name: torch.optim.SGD([torch.ones(1)]) for name in "abc"}
    with record() as run:
        for name in order:
            optimizers[name].step()
    assert steps_of(run) == (steps, "optimizer")


@pytest.mark.parametrize("order", ["aabb", "aaba"])
def test_a_peak_before_another_optimizers_first_step_is_kept(record, order):
    optimizers = {name: torch.optim.SGD([torch.ones(1)]) for name in "ab"}
    with record() as run:
        for index, name in enumerate(order):
            torch.ones(2**22 if index == 2 else 1)
            optimizers[name].step()
    query = "SELECT step FROM step_memory WHERE peak - allocated >= 4 << 22"
    assert run.column(query) == [2]


def test_explicit_steps_outrank_the_optimizer(record):
    with record() as run:
        for _ in range(3):
            train(4)
            opscope.step()
    assert steps_of(run) == (3, "explicit")


def plain(model):
    for _ in range(11):
        model(torch.ones(2, 4)).sum()


def with_logging(model):
    for index in range(11):
        out = model(torch.ones(2, 4))
        if index % 3 == 0:
            out.mean().item()


def with_inner_loop(model):
    for index in range(11):
        token = torch.ones(1, 4)
        for _ in range(3 + index % 4):
            token = model(token)


def starting_with_inner_loop(model):
    for _ in range(11):
        samples = []
        for _ in range(8):
            sample = torch.ones(4)
            samples.append(sample.neg())
        model(torch.stack(samples)).sum()


@pytest.mark.parametrize("level", ["ops", "memory"])
@pytest.mark.parametrize("loop", [plain, with_logging, with_inner_loop, starting_with_inner_loop])
def test_steps_come_from_the_loop_without_an_optimizer(record, loop, level):
    with record(level=level) as run, torch.no_grad():
        loop(nn.Sequential(*(nn.Linear(4, 4) for _ in range(5))))
    assert steps_of(run) == (11, "loop")


def test_straight_line_code_has_no_steps(record):
    with record() as run:
        nn.Sequential(*(nn.Linear(4, 4) for _ in range(5))).double()(torch.ones(4).double())
    assert steps_of(run) == (0, "")


def test_only_chosen_steps_have_operators(record):
    with record(steps="2,5-6") as run:
        train(9)
    assert run.column("SELECT DISTINCT step FROM ops ORDER BY 1") == [2, 5, 6]
    query = "SELECT DISTINCT step FROM blocks WHERE step IS NOT NULL ORDER BY 1"
    assert run.column(query) == list(range(9))
    assert "late_free" in run.report().not_analysed
