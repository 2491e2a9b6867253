"""Programs that take a size. `python programs.py FOLDER` records each at each of its sizes."""

import json
import sys
from pathlib import Path

import torch
from torch import nn

import opscope


def train(model, batch, steps=4, after_step=None):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(batch()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if after_step:
            after_step()


def mlp(width=256):
    return nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, width), nn.Tanh())


def batch_size(size):
    """The peak moves from the optimizer to backward."""
    train(mlp(), lambda: torch.randn(size, 32))


def width(size):
    train(mlp(size), lambda: torch.randn(16, 32))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(32, 32)

    def forward(self, x):
        x = self.project(x)
        return (x @ x.mT).softmax(-1) @ x


def shifted_length(size):
    train(nn.Sequential(Attention(), Attention()), lambda: torch.randn(2, size, 32)[:, 1:])


def padded_length(size):
    def batch():
        return nn.functional.pad(torch.randn(2, size, 32), (0, 0, 0, -size % 16))

    train(nn.Sequential(Attention(), Attention()), batch)


def image_side(size):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3), nn.Tanh()
    )
    train(model, lambda: torch.randn(4, 3, size, size))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(64, 64)

    def forward(self, inputs):
        state = inputs[0]
        for each in inputs[1:]:
            state = torch.tanh(self.cell(state) + each)
        return state


def unrolled_length(size):
    """Each size runs another number of operators."""
    train(Recurrent(), lambda: torch.randn(size, 32, 64))


def evaluated_afterwards(size):
    """The number of steps falls with the size, and the peak comes after them."""
    model = mlp()
    train(model, lambda: torch.randn(size, 32), steps=4 + 64 // size)
    with torch.no_grad():
        model(torch.randn(16 * size, 32))


def selected_rows(size):
    """Shapes depend on the data, a little."""

    def batch():
        rows = torch.randn(256 * size, 32)
        return rows[rows[:, 0] > -2]

    train(mlp(32), batch)


def padded_batch(size, limit):
    length = min(int(torch.empty(size).exponential_(1 / 24).max()) + 1, limit)
    return torch.randn(size, length, 32)


def truncated_samples(size):
    """Each batch is as long as its longest sample, which is often cut to the limit."""
    train(nn.Sequential(Attention(), mlp(64)), lambda: padded_batch(size, 64), steps=8)


def unlimited_samples(size):
    train(nn.Sequential(Attention(), mlp(64)), lambda: padded_batch(size, 10**6), steps=8)


class Reordering(torch.autograd.Function):
    """As Inductor's code does, one line makes the gradients in an order that the size decides."""

    @staticmethod
    def forward(context, x, weight, bias):
        context.order = 1 if len(x) < 100 else -1
        return x @ weight + bias

    @staticmethod
    def backward(context, output):
        made = [output.new_ones(shape) for shape in [(512, 512), (512,)][:: context.order]]
        return None, *made[:: context.order]


class ReorderingLinear(nn.Linear):
    def forward(self, x):
        return Reordering.apply(x, self.weight, self.bias)


def reordered_gradients(size):
    train(ReorderingLinear(512, 512), lambda: torch.randn(size, 512))


def erratic(size):
    train(mlp(32), lambda: torch.randn(2000 * (1 + size % 7), 32))


def leaking(size):
    kept = []
    train(mlp(), lambda: torch.randn(size, 32), 6, lambda: kept.append(torch.ones(size, 1000)))


# The sizes to fit, and the one to predict.
SIZES = {
    batch_size: ([4, 8, 16], 1000),
    width: ([16, 32, 64], 700),
    shifted_length: ([8, 16, 32, 64], 900),
    padded_length: ([16, 32, 33, 64], 609),
    image_side: ([16, 24, 32, 48], 160),
    unrolled_length: ([6, 9, 12], 90),
    evaluated_afterwards: ([16, 32, 64], 500),
    selected_rows: ([2, 4, 8], 64),
    truncated_samples: ([2, 8, 16, 17], 200),
    unlimited_samples: ([2, 8, 16, 17], 20),
    reordered_gradients: ([4, 8, 9, 128], 2000),
    erratic: ([4, 8, 16, 32], 64),
    leaking: ([4, 8, 16], 500),
}


def profiled_peak(program, size, file):
    with torch.profiler.profile(profile_memory=True) as profile:
        program(size)
    profile.export_chrome_trace(str(file))
    events = json.loads(file.read_text())["traceEvents"]
    events = [event for event in events if event.get("name") == "[memory]"]
    first = min(events, key=lambda event: event["ts"])["args"]
    before = first["Total Allocated"] - first["Bytes"]
    return max(event["args"]["Total Allocated"] for event in events) - before


if __name__ == "__main__":
    folder, answers = Path(sys.argv[1]), {}
    for program, (sizes, target) in SIZES.items():
        for size in sizes:
            torch.manual_seed(size)
            with opscope.record(folder / f"{program.__name__}-{size}"):
                program(size)
        peak = profiled_peak(program, target, folder / "profile.json")
        answers[program.__name__] = {"sizes": sizes, "target": target, "peak": peak}
    print(json.dumps(answers))
