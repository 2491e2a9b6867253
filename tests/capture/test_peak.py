"""The peak and its parts, against torch.profiler and against sizes worked out by hand."""

import json
import runpy

import pytest
import torch
from support import cli, line_of, python, run_program, write_program
from torch.utils.checkpoint import checkpoint

import opscope

MODELS = """
    import sys
    import torch
    from torch import nn
    import opscope

    def convolutional():
        layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3)
        return nn.Sequential(*layers), torch.randn(8, 3, 32, 32)

    def transformer():
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        return nn.TransformerEncoder(layer, 2), torch.randn(4, 32, 64)

    def lstm():
        return nn.LSTM(32, 64, 2), torch.randn(20, 8, 32)

    def train(build):
        model, x = build()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            model(x)[0].pow(2).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    for build in (convolutional, transformer, lstm):
        with torch.profiler.profile(profile_memory=True) as profiler:
            train(build)
        profiler.export_chrome_trace(f"{build.__name__}.json")
        for level in ("ops", "memory"):
            with opscope.record(f"{build.__name__}-{level}", level=level, engine="native"):
                train(build)
"""


def test_peak_matches_torch_profiler_and_its_parts_add_up(tmp_path):
    python(write_program(tmp_path, MODELS), cwd=tmp_path)
    for name in ("convolutional", "transformer", "lstm"):
        events = json.loads((tmp_path / f"{name}.json").read_text())["traceEvents"]
        expected = max(e["args"]["Total Allocated"] for e in events if e["name"] == "[memory]")
        for level in ("ops", "memory"):
            cpu = opscope.load(tmp_path / f"{name}-{level}").report()["devices"]["cpu"]
            peak = cpu["peak_allocated_bytes"]
            assert peak == pytest.approx(expected, rel=0.001)
            assert sum(cpu["by_category"].values()) == sum(cpu["by_module"].values()) == peak
            assert sum(line["bytes"] for line in cpu["by_line"]) == peak


TRAINING = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(100, 200, bias=False), nn.Tanh())
            self.register_buffer("scale", torch.ones(200))

        def forward(self, x):
            return self.encoder(x).sum()

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(4):
        x = torch.randn(50, 100)
        loss = model(x)
        if step == 2:
            spike = torch.ones(1_000_000)
            del spike
        loss.backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("engine", "level"), [("native", "ops"), ("native", "memory"), ("python", "ops")]
)
def test_each_category_has_the_size_that_the_model_implies(tmp_path, record, level):
    if level == "memory":  # beside pytest's threads, the first allocation would have no module
        recording, _ = run_program(tmp_path, TRAINING, "-q", "--level", level)
    else:
        with record() as run:
            runpy.run_path(str(write_program(tmp_path, TRAINING)))
        recording = run.path
    cpu = opscope.load(recording).report()["devices"]["cpu"]
    weights = 100 * 200 * 4
    expected = {
        "parameter": weights,
        "gradient": weights,
        "optimizer_state": weights,
        "buffer": 200 * 4,
        "input": 50 * 100 * 4,
        "activation": 50 * 200 * 4,
        "temporary": 4_000_000,
    }
    if level == "memory":  # only operators show that something is fed to the model
        expected["temporary"] += expected.pop("input")
    assert cpu["by_category"] == pytest.approx(expected, abs=16)
    assert cpu["by_module"]["model.encoder.0"] == 3 * weights
    assert cpu["by_line"][0]["line"] == cpu["peak_location"]["line"] == line_of(TRAINING, "spike =")
    assert cpu["peak_step"] == 2


@pytest.mark.parametrize(("engine", "level"), [("native", "ops"), ("native", "memory")])
def test_a_peak_in_backward_has_gradients_and_recomputed_activations(record, level):
    def stretch(x):
        return x.repeat(1000).exp().sin().sum()

    with record() as run:
        x = torch.ones(1000, requires_grad=True)
        checkpoint(stretch, x, use_reentrant=False).backward()
    by_category = opscope.load(run.path).report()["devices"]["cpu"]["by_category"]
    # The sine's backward multiplies the cosine of its recomputed input by the incoming gradient.
    assert by_category["activation"] == pytest.approx(4_000_000, rel=0.01)
    made = by_category["intermediate_gradient"] + by_category.get("temporary", 0)
    assert made == pytest.approx(8_000_000, rel=0.01)
    assert by_category["intermediate_gradient"] >= 4_000_000


def test_terminal_report_fits_a_screen_and_reading_needs_no_torch(tmp_path):
    recording, done = run_program(tmp_path, TRAINING, cwd=tmp_path)
    assert done.stdout == ""
    assert done.stderr.endswith(cli("report", recording, cwd=tmp_path).stdout)
    assert len(done.stderr.splitlines()) <= 25
    assert (
        f"program.py:{line_of(TRAINING, 'spike =')}  spike = torch.ones(1_000_000)" in done.stderr
    )
    assert f"opscope report {recording} --html" in done.stderr
    code = (
        "import opscope, sys; t = opscope.load(sys.argv[1]); t.report(); t.ops; print(*sys.modules)"
    )
    assert "torch" not in python("-c", code, recording).stdout.split()

    (tmp_path / "program.py").write_text("edited = 1\n" * 50)
    assert "edited" not in cli("report", recording).stdout


def test_an_earlier_tensor_that_cannot_be_read_hides_no_other(tmp_path):
    class Dying(torch.Tensor):
        @property
        def is_leaf(self):
            raise RuntimeError("cannot call get_autograd_meta() on undefined tensor")

    dying, layer = torch.ones(1).as_subclass(Dying), torch.nn.Linear(37, 41, bias=False)
    with opscope.record(tmp_path / "run"):
        pass
    del dying
    query = f"SELECT category FROM blocks WHERE address = {layer.weight.data_ptr()}"
    assert list(opscope.load(tmp_path / "run").sql(query)) == [("parameter",)]


def test_of_equal_peaks_the_one_whose_lines_are_known_is_explained(tmp_path):
    source = """
        import opscope, torch

        batch = torch.empty(100_000)
        with opscope.record("run.opscope"):
            for _ in range(3):
                batch.neg()
                del batch
                batch = torch.empty(100_000)
    """
    python(write_program(tmp_path, source), cwd=tmp_path)
    device = opscope.load(tmp_path / "run.opscope").report()["devices"]["cpu"]
    assert [line["bytes"] for line in device["by_line"] if line["file"]] == [400_000, 400_000]
