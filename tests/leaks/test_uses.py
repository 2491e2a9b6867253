"""Growth on either side of the line between a leak and a use."""

from dataclasses import replace

import pytest
import torch

import opscope
from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.api.loading import load_trace
from opscope.trace.model import Hardware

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


def test_every_one_of_many_leaks_is_reported(tmp_path):
    lines = [f"kept_{n} = []" for n in range(40)] + ["for step in range(8):"]
    lines += [f"    kept_{n}.append(torch.ones({1000 + n}))" for n in range(40)]
    script = tmp_path / "many.py"
    script.write_text("\n".join([*lines, "    opscope.step()"]))
    names = {"torch": torch, "opscope": opscope}
    found = leaks(tmp_path, lambda: exec(compile(script.read_text(), script, "exec"), names))
    assert {(f.holder, f.location.line, f.bytes_per_step) for f in found} == {
        (f"kept_{n}[*]", 42 + n, 4000 + 4 * n) for n in range(40)
    }


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("steps", [2, 3])
def test_a_short_run_that_grows_has_too_few_steps(tmp_path, steps, keeps):
    kept = []
    with opscope.record(tmp_path / "run"):
        for _ in range(steps):
            kept.append(torch.ones(LENGTH))
            del kept[: 0 if keeps else -1]
            opscope.step()
    why = opscope.load(tmp_path / "run").report().not_analysed.get("leak", "")
    assert ("too few steps" in why) == keeps


def test_values_that_are_read_still_grow_once_their_graph_is_cut(tmp_path):
    weight, outputs = torch.ones(4 * LENGTH, requires_grad=True), []
    with opscope.record(tmp_path / "run"):
        for step in range(1, 25):
            outputs.append(weight * weight)
            outputs[-1].sum().backward()
            if step % 6 == 0:
                max(output.detach().max() for output in outputs)
            opscope.step()
    leak, growth = opscope.load(tmp_path / "run").report().findings[:2]
    assert (leak.kind, growth.kind, growth.bytes_per_step) == ("leak", "growth", 4 * BYTES)
    assert ".detach()" in leak.remedy
    assert "clear them" in leak.remedy


def test_growth_with_no_finding_is_listed_with_its_reason(tmp_path):
    window = []
    with opscope.record(tmp_path / "run"):
        for _ in range(30):
            window = [*window[-7:], torch.ones(16 * LENGTH)]
            torch.stack(window).sum()
            opscope.step()
    report = opscope.load(tmp_path / "run").report()
    assert "growth" not in [finding.kind for finding in report.findings]
    (growth,) = report.explained_growth
    assert (growth.holder, growth.bytes) == ("window[*]", 8 * 16 * BYTES)
    assert "levelled off" in growth.reason


def test_the_step_at_which_a_device_is_full(tmp_path):
    kept = []
    with opscope.record(tmp_path / "run"):
        for _ in range(10):
            kept.append(torch.ones(LENGTH))
            opscope.step()
    trace = load_trace(tmp_path / "run")
    before = int(trace.blocks.size.sum()) - 10 * BYTES
    trace.processes[0].hardware["cpu"] = Hardware(capacity=before + 5000 * BYTES)
    (finding,) = summarise(trace, Options()).findings
    assert finding.evidence["runs_out_at_step"] == 5000


def test_the_step_at_which_the_hosts_memory_is_full(tmp_path):
    kept = []
    with opscope.record(tmp_path / "run"):
        for _ in range(10):
            kept.append(torch.ones(LENGTH))
            opscope.step()
    trace = load_trace(tmp_path / "run")
    trace.host_memory = replace(
        trace.host_memory, cgroup_used=2**20, cgroup_limit=2**20 + 90 * BYTES
    )
    (finding,) = summarise(trace, Options()).findings
    assert finding.evidence["runs_out_at_step"] == 100


def test_a_variable_of_the_same_name_in_another_file_is_another_variable(tmp_path):
    def program():
        results = []
        for _ in range(12):
            results.append(torch.ones(LENGTH))

    runner = tmp_path / "runner.py"
    runner.write_text("import pickle\ndef report(results):\n    pickle.dumps(results)\nprogram()")
    code = compile(runner.read_text(), runner, "exec")
    (finding,) = leaks(tmp_path, lambda: exec(code, {"program": program}))
    assert (finding.holder, finding.location.file) == ("results[*]", __file__)


def test_a_sparse_tensor_has_a_category(tmp_path):
    with opscope.record(tmp_path / "run"):
        adjacency = torch.ones(1000).to_sparse()
        opscope.label(adjacency, "graph")
    assert opscope.load(tmp_path / "run").report().devices["cpu"].by_category["graph"] == 12_000


def test_a_last_batch_that_is_much_larger_counts(tmp_path):
    def program():
        kept = []
        for length in [*[LENGTH] * 7, 100 * LENGTH]:
            kept.append(torch.ones(length))
            opscope.step()

    assert [f.bytes for f in leaks(tmp_path, program)] == [107 * BYTES]
