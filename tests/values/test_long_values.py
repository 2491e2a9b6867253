"""Runs that are too long to hold are compared window by window, with the verdict of the whole."""

import json

import pytest
from support import cli_here, line_of, python, write_program

from opscope.log.reader import process, windows

# The small budget makes small volumes, so that a short run has many windows.
PROGRAM = """
    import numpy as np, opscope, torch

    def train(name, steps=range(400), fused=False, late=None, marked=True):
        with opscope.record(name, values=True, max_size="4MiB"):
            torch.manual_seed(0)
            weight = torch.load("weight.pt") if steps.start else torch.randn(16, 16) / 4
            for step in steps:
                x = torch.from_numpy(np.random.default_rng(step).random((8, 16), np.float32))
                for _ in range(10):
                    x = (x @ weight).tanh() if fused else (x[..., None] * weight).sum(1).tanh()
                weight.add_(x.mean(), alpha=0.02 if step == late else 0.01)  # update
                if name == "base" and step == 249:
                    torch.save(weight, "weight.pt")
                if marked:
                    opscope.step()

    train("base")
    train("again")
    train("late", late=390)
    train("fused", fused=True)
    train("fused late", fused=True, late=390)
    train("resumed", range(250, 400))
    train("resumed late", range(250, 400), late=390)
    train("unmarked", marked=False)
    train("unmarked late", fused=True, late=390, marked=False)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    python(write_program(folder, PROGRAM), cwd=folder)
    return folder


@pytest.fixture
def diff(folder, monkeypatch):
    """Gives the results of a comparison of the whole, and of one in windows."""

    def both(a, b):
        def run():
            return json.loads(cli_here("diff", folder / a, folder / b, "--json").stdout)

        whole, held, read = run(), [], windows.MovingWindow.read

        def counting(self, begin_ns):
            trace, is_last = read(self, begin_ns)
            held.append(len(trace.ops))
            return trace, is_last

        monkeypatch.setattr(process, "FOLD_FROM_BYTES", 0)
        monkeypatch.setattr(windows, "WINDOW_OPS", 1000)
        monkeypatch.setattr(windows.MovingWindow, "read", counting)
        in_windows = run()
        assert len(held) > 4 and max(held) < 7000  # of some 17,000 operators
        return whole, in_windows

    return both


@pytest.mark.parametrize("name", ["again", "fused", "resumed"])
def test_runs_that_agree_are_compared_to_the_end(diff, name):
    whole, in_windows = diff("base", name)
    assert whole["divergence"] is in_windows["divergence"] is None
    assert in_windows["values"]["step_offset"] == 250 * (name == "resumed")
    assert in_windows["values"]["compared"] == pytest.approx(whole["values"]["compared"], rel=0.01)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("base", "late"),
        ("base", "fused late"),
        ("base", "resumed late"),
        ("unmarked", "unmarked late"),
    ],
)
def test_a_late_change_is_named(diff, a, b):
    for result in diff(a, b):
        found = result["divergence"]
        assert (found["cause"], found["base_step"]) == ("scalar", 390)
        assert found["location"]["line"] == line_of(PROGRAM, "# update")
