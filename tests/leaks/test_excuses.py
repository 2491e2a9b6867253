"""Growth on either side of the line between a leak and a use."""

import pytest
import torch

import opscope

LENGTH = 4096
BYTES = 4 * LENGTH


def leaks(tmp_path, program, level="ops"):
    with opscope.record(tmp_path / "run", level):
        program()
    return [f for f in opscope.load(tmp_path / "run").report().findings if f.severity != "advice"]


def walk(x):
    return (x + torch.randn(LENGTH)).tanh()


def half_is_burn_in():
    x, chain = torch.zeros(LENGTH), []
    for _ in range(60):
        x = walk(x)
        chain.append(x)
    torch.stack(chain[-30:]).mean()


def burn_in_and_thinning():
    for length in (60, 64):  # the second chain is the larger pile, and gets no scan of its own
        x, samples = torch.zeros(LENGTH), []
        for _ in range(length):
            x = walk(x)
            samples.append(x)
        torch.stack(samples[44::4]).mean()


def only_the_last_few():
    x, history = torch.zeros(LENGTH), []
    for _ in range(20):
        x = walk(x)
        history.append(x)
    torch.stack(history[-5:]).mean()


def sparse_data_set():
    graphs = []
    for _ in range(40):
        graphs.append((torch.rand(100, 100) > 0.7).float().to_sparse())
    for graph in graphs:
        torch.sparse.mm(graph, torch.ones(100, 8))


@pytest.mark.parametrize(
    ("program", "level"),
    [
        (half_is_burn_in, "ops"),
        (burn_in_and_thinning, "ops"),
        (burn_in_and_thinning, "memory"),
        (sparse_data_set, "memory"),
    ],
)
def test_what_is_gathered_for_later_is_no_leak(tmp_path, program, level):
    assert leaks(tmp_path, program, level) == []


def test_a_look_at_the_last_few_is_no_use_of_the_rest(tmp_path):
    assert [f.bytes_per_step for f in leaks(tmp_path, only_the_last_few)] == [BYTES]


def test_the_rate_counts_what_a_line_saves_beside_a_result_that_is_read(tmp_path):
    def program():
        weight, outputs = torch.ones(LENGTH, requires_grad=True), []
        for _ in range(12):
            outputs.append(weight.neg().sin().sin())  # each sine saves its input
        torch.cat(outputs).mean()

    assert [f.bytes_per_step for f in leaks(tmp_path, program)] == [2 * BYTES]


@pytest.mark.parametrize(("other_peak", "reported"), [(0, True), (30, True), (100, False)])
def test_an_unread_list_that_is_freed_counts_if_it_costs_much(tmp_path, other_peak, reported):
    def evaluate():
        maps = []
        for _ in range(12):
            hidden = torch.randn(LENGTH)
            maps.append(hidden)
            hidden.sum()

    def program():
        for _ in range(5):
            torch.ones(other_peak * LENGTH)
            opscope.step()
        evaluate()

    assert ["freed later" in f.message for f in leaks(tmp_path, program)] == [True] * reported


@pytest.mark.parametrize(
    ("steps", "other_bytes", "reported"), [(2200, 0, True), (500, 0, False), (2200, 2**25, False)]
)
def test_a_trickle_counts_once_it_adds_up(tmp_path, steps, other_bytes, reported):
    def program():
        model, scores = torch.ones(other_bytes // 4), []
        for _ in range(steps):
            scores.append(torch.ones(128))
            opscope.step()
        model.sum()

    assert [f.bytes_per_step for f in leaks(tmp_path, program)] == [512] * reported
