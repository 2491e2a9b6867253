"""Without the checker, a run whose loss has become NaN says so."""

import math
import sys

import pytest
import torch
from torch import nn

import opscope


def train(bad_step, steps=6, read_every=1, restore=False):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        optimizer.zero_grad()
        loss = model(torch.full((3, 2), math.nan if step == bad_step else 1.0)).mean()
        loss.backward()
        if step % read_every == 0:
            text, line = f"{loss:.3f}", sys._getframe().f_lineno
        optimizer.step()
        if restore and text == "nan":
            model.reset_parameters()
    return line


def scale_losses(value, steps):
    model, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu", 2.0**22)
    optimizer, norms = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.tensor([[value, 0.0]])).float().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        scaler.step(optimizer)
        scaler.update()
    assert math.isnan(norms[0])


def findings(path):
    return [f for f in opscope.load(path).report().findings if f.kind == "nonfinite"]


@pytest.mark.parametrize(("bad_step", "read_every", "since"), [(2, 1, 2), (5, 1, 5), (1, 4, 4)])
def test_the_read_and_its_step_are_named(tmp_path, bad_step, read_every, since):
    with opscope.record(tmp_path):
        line = train(bad_step, read_every=read_every)
    (finding,) = findings(tmp_path)
    assert (finding.severity, finding.location.line) == ("error", line)
    assert f"after {since} steps" in finding.message and "--check" in finding.remedy


def test_a_scaler_that_skips_every_step_is_reported(tmp_path):
    with opscope.record(tmp_path):
        scale_losses(math.nan, 20)
    (finding,) = findings(tmp_path)
    assert "gradients" in finding.message


def undefined_metric():
    train(None)
    for _ in range(20):
        assert math.isnan(torch.zeros(0).mean().item())


@pytest.mark.parametrize(
    "program",
    [
        lambda: scale_losses(1.0, 3),
        lambda: scale_losses(1.0, 20),
        lambda: train(2, restore=True),
        undefined_metric,
    ],
)
def test_nans_that_leave_the_weights_sound_are_quiet(tmp_path, program):
    with opscope.record(tmp_path):
        program()
    assert findings(tmp_path) == []


def test_the_checker_gives_the_cause_instead(tmp_path):
    with opscope.record(tmp_path, check=True):
        line = train(2)
    (finding,) = findings(tmp_path)
    assert finding.location.line == line - 3
