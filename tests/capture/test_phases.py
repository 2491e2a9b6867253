"""Phases, the categories that follow from them, and the time of a step."""

import runpy
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import line_of, write_program
from torch import nn
from torch.utils.data import DataLoader

import opscope
from opscope.analysis.results import Counts, LineTime, RankSummary, Report, Source, StepTime
from opscope.api.loading import load_trace
from opscope.capture import lifecycle
from opscope.log.notes.program import Pause
from opscope.report.source import short_path
from opscope.report.step_time import render_step_time
from opscope.trace.notes import notes_of

# The functions' names are misleading on purpose.
JOB = """
    import io, torch
    from torch import nn

    def evaluate(model, teacher, x):
        out = model(x)
        with torch.no_grad():
            target = teacher(x)
        loss = (out - target).square().mean()
        loss.backward()
        return loss

    def save(model, x):
        with torch.no_grad():
            scores = model(x * 2)
            return scores.argmax(1).float().mean()

    table = torch.randn(32, 8).cumsum(0)
    student, teacher = nn.Linear(8, 4), nn.Linear(8, 4)
    optimizer = torch.optim.SGD(student.parameters(), 0.1, momentum=0.9)
    for step, batch in enumerate(torch.utils.data.DataLoader(table, 4)):
        x = batch + torch.randn(4, 8).abs()
        evaluate(student, teacher, x)
        nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        with torch.no_grad():
            teacher.weight.lerp_(student.weight, 0.1)
        if step % 4 == 3:
            save(student, x)
    torch.save(student.state_dict(), io.BytesIO())
"""
PHASES = {
    "table =": {"load"},
    "student, teacher =": {"load"},
    "for step": {"data"},
    "x = batch": {"data"},
    "out =": {"forward", "backward"},
    "target =": {"forward"},
    "loss =": {"forward", "backward"},
    "loss.backward": {"backward"},
    "clip_grad": {"optimizer"},
    "optimizer.step": {"optimizer"},
    "lerp_": {"optimizer"},
    "scores =": {"data", "eval"},
    "argmax": {"eval"},
    "torch.save": {"save"},
}


@pytest.fixture
def engine():
    return "native"


def test_each_line_has_its_phase(tmp_path, record):
    with record() as run:
        runpy.run_path(str(write_program(tmp_path, JOB)))
    found = dict(run.rows("SELECT line, list(DISTINCT phase) FROM ops GROUP BY line"))
    assert {text: set(found[line_of(JOB, text)]) for text in PHASES} == PHASES
    assert run.column("SELECT count(*) FROM blocks WHERE phase IS NULL") == [0]
    cpu = run.report().devices["cpu"]
    assert sum(cpu.by_phase.values()) == cpu.peak_allocated_bytes
    assert {"student", "teacher"} <= set(cpu.by_module)


class Decoder(nn.Module):
    def forward(self, x, past):
        return x.tanh(), torch.cat([past, x])


def test_caches_and_gathered_outputs_are_not_temporaries(record):
    with record() as run, torch.no_grad():
        model, past, outputs = Decoder(), torch.ones(1, 256), []
        for _ in range(12):
            out, past = model(torch.ones(1, 256), past)
            outputs.append(out)
    sizes = run.report().devices["cpu"].by_category
    assert (sizes["kv_cache"], sizes["gathered_output"]) == ((12 + 13) * 1024, 12 * 1024)


class Slow:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        time.sleep(0.05)
        return torch.ones(4)


def train(batches, pause=0.0):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        model(torch.randn(4) if batch is None else batch).sum().backward()
        optimizer.step()
        time.sleep(pause)


@pytest.mark.parametrize(
    "batches", [DataLoader(Slow()), (Slow()[n] for n in range(6))], ids=["loader", "generator"]
)
def test_the_wait_for_data_is_measured(record, batches):
    with record() as run:
        train(batches)
    timing = run.report().step_time
    assert timing.by_phase["data"] == timing.by_activity["data"] >= 50e6
    assert sum(timing.by_phase.values()) == sum(timing.by_activity.values()) == timing.typical_ns
    durations = run.column("SELECT duration_ns FROM steps ORDER BY begin_ns")[1:]
    paused = sum(note.data.duration_ns for note in notes_of(load_trace(run.path), Pause))
    assert -100 <= sum(durations) / 5 - timing.typical_ns <= paused / 5 + 100
    if isinstance(batches, DataLoader):
        line = next(each.line for each in timing.by_line if each.activity == "data")
        assert line == train.__code__.co_firstlineno + 3


@pytest.mark.parametrize("batches", [DataLoader(torch.ones(6, 4)), [None] * 6])
def test_a_pause_at_the_end_of_a_step_is_not_a_wait_for_data(record, batches):
    with record() as run:
        train(batches, pause=0.05)
    assert run.report().step_time.by_phase["other"] >= 50e6


@pytest.mark.parametrize(
    "batch, expected",
    [
        ("torch.randn(4)", "in Python between {file}:{step} and {file}:{batch}"),
        ("rows[n]", "waiting for data at {file}:{batch}, or in Python after {file}:{step}"),
    ],
)
def test_time_without_operators_is_given_with_the_lines_around_it(
    tmp_path, record, batch, expected
):
    program = write_program(
        tmp_path,
        f"""
        import time, torch
        model, rows = torch.nn.Linear(4, 1), torch.ones(6, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for n in range(6):
            x = {batch}  # batch
            model(x).sum().backward()
            optimizer.step()  # step
            time.sleep(0.1)
        """,
    )
    with record() as run:
        runpy.run_path(str(program))
    (summary,) = render_step_time(run.report(), False, None)
    lines = {name: line_of(program.read_text(), f"# {name}") for name in ("batch", "step")}
    shown = str(summary).replace(short_path(str(program)), "train.py")
    assert shown.endswith(expected.format(file="train.py", **lines))


def test_opscopes_own_work_is_left_out_of_a_step(record):
    with record() as run:
        lifecycle.current.on_step.append(lambda: time.sleep(0.05))
        train(torch.ones(3, 4))
    durations = run.column("SELECT duration_ns FROM steps ORDER BY begin_ns")[1:]
    assert 0 < run.report().step_time.typical_ns <= sum(durations) / 2 - 50e6


def test_the_summary_names_a_long_wait_and_the_slowest_rank():
    lines = [LineTime("train.py", 12, "data", 900)]
    activities = {"data": 900, "operators": 100}
    timing = StepTime(typical_ns=1000, by_activity=activities, by_line=lines, rank=1)
    ranks = [RankSummary(rank=0), RankSummary(rank=1)]
    source = Source(format="opscope", complete=True)
    report = Report(source=source, counts=Counts(), step_time=timing, ranks=ranks)
    (line,) = render_step_time(report, False, None)
    expected = "A step on the slowest rank (1) takes 1.0 us: 90% waiting for data at train.py:12"
    assert str(line) == expected


def test_another_threads_work_gets_the_line_that_asked_for_it(record):
    here = test_another_threads_work_gets_the_line_that_asked_for_it.__code__.co_firstlineno
    with record() as run, ThreadPoolExecutor(1) as pool:
        pool.submit(torch.ones, 100).result()
        pool.submit(torch.ones, 200).result()
        pool.submit(lambda: opscope.scope("own")(torch.ones)(300)).result()
        (thread := threading.Thread(target=torch.ones, args=[400])).start()
        thread.join()
    found = run.rows(f"SELECT size // 4, line - {here}, scope FROM blocks ORDER BY size")
    assert found == [(100, 3, None), (200, 4, None), (300, 5, "own"), (400, 6, None)]


def test_a_model_is_named_without_keeping_its_callers_variables(record):
    class Agent:
        def act(self):
            self.actor, scratch = nn.Linear(4, 4), torch.ones(55)
            self.actor(torch.ones(4))
            gone = weakref.ref(scratch)
            del scratch
            return gone() is None

    with record() as run:
        assert Agent().act()
    assert run.column("SELECT module FROM ops WHERE name = 'aten::linear'") == ["actor"]


def test_a_function_with_the_name_of_a_modules_method_can_name_it(record):
    def train():
        student = nn.Linear(4, 4)
        student(torch.ones(4))

    with record() as run:
        train()
    assert run.column("SELECT module FROM ops WHERE name = 'aten::linear'") == ["student"]


def test_models_of_one_class_and_generated_code(record):
    scope = {"torch": torch}
    exec("def make(): return torch.ones(77)", scope)
    with record() as run:
        models = [nn.Sequential(nn.Linear(4, 4)) for _ in range(2)]
        models[1](models[0](torch.ones(4)))
        scope["make"]()
    modules = run.column("SELECT module FROM ops WHERE name = 'aten::linear' ORDER BY id")
    assert modules == ["Sequential.0", "Sequential#2.0"]
    assert run.column("SELECT file FROM blocks WHERE size = 4 * 77") == [__file__]
