"""One step with a far larger input, against steps that are high for other reasons."""

import pytest
from support import line_of, python, write_program

import opscope

PROGRAM = """
    import contextlib, torch, opscope
    from torch import nn

    def collate(length):
        samples = [torch.ones(length, 16) for _ in range(4)]
        return torch.stack(samples)

    def train(length_of, extra=lambda step, kept: None):
        model, kept = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 1)), []
        for step in range(20):
            batch = collate(length_of(step))
            hidden = model(batch)
            scores(batch)
            hidden.sum().backward()
            extra(step, kept)
            opscope.step()

    def scores(batch):
        return torch.zeros(batch.shape[1] ** (4 if batch.shape[1] > 10_000 else 1))

    def usual(step):
        return 40 + step * 7 % 15

    def long_at(*steps, length=900):
        return lambda step: length if step in steps else usual(step)

    def evaluate(step, kept):
        if step == 12:
            torch.ones(2**22).sum()

    def fault(message):
        raise RuntimeError(message)

    for name, level, work in [
        ("long", "ops", lambda: train(long_at(11))),
        ("long_memory", "memory", lambda: train(long_at(11))),
        ("oom", "ops", lambda: train(long_at(11, length=20_000))),
        ("often", "ops", lambda: train(long_at(*range(0, 20, 3)))),
        ("rising", "ops", lambda: train(lambda step: 50 * (step + 1))),
        ("evaluates", "ops", lambda: train(long_at(12, length=70), evaluate)),
        ("leaks", "ops", lambda: train(usual, lambda step, kept: kept.append(torch.ones(2**18)))),
        ("cuda", "ops", lambda: fault("CUDA error: device-side assert triggered\\\\nMore.")),
        ("npu", "ops", lambda: fault("ACL stream synchronize failed, error code:507015")),
        ("plain", "ops", lambda: fault("CUDA error: invalid device ordinal")),
    ]:
        with contextlib.suppress(RuntimeError), opscope.record(name, level):
            work()
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spikes")
    python(write_program(folder, PROGRAM), cwd=folder)

    def findings(name, kind):
        return [each for each in opscope.load(folder / name).report().findings if each.kind == kind]

    return findings


def test_the_step_and_its_input_are_named(found):
    (spike,) = found("long", "spike")
    assert spike.message.startswith("Step 11 peaks at")
    assert "float32[4, 900, 16], where float32[4, 4" in spike.message
    assert spike.location.line == line_of(PROGRAM, "torch.stack")
    assert spike.bytes > 2 * 4 * (900 - 54) * 256 * 4  # two activations of the hidden width


def test_without_operators_sizes_stand_in_for_shapes(found):
    (spike,) = found("long_memory", "spike")
    assert "Step 11" in spike.message and "input is 56.2 KiB" in spike.message


def test_a_job_that_died_of_it_has_it_in_its_oom(found):
    (oom,) = found("oom", "oom")
    assert "Step 11 is unlike" in oom.message and "float32[4, 20000, 16]" in oom.message
    assert oom.related[0].line == line_of(PROGRAM, "torch.stack") and not found("oom", "spike")


@pytest.mark.parametrize("name", ["often", "rising", "evaluates", "leaks"])
def test_other_high_steps_are_no_spike(found, name):
    assert found(name, "spike") == []


@pytest.mark.parametrize(("name", "variable"), [("cuda", "CUDA_"), ("npu", "ASCEND_")])
def test_a_device_fault_says_that_its_line_may_be_late(found, name, variable):
    (crash,) = found(name, "crash")
    assert "may be a later one" in crash.message and f"{variable}LAUNCH_BLOCKING=1" in crash.remedy
    assert crash.location.line == line_of(PROGRAM, "raise RuntimeError")
    assert found("plain", "crash") == []
