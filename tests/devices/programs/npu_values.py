"""Records values on the test device, as an NPU, and on the CPU. It ends by being killed."""

import contextlib
import json
import os
import signal
import sys

import device
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import opscope

device.CAPACITY = 256 * 2**20
import torch_npu  # noqa: E402

TYPES = "float16 bfloat16 float64 int64 int32 int8 uint8 bool complex64"
backend, facts = device.backend(), {}
torch_npu._lazy_init()


def record(name, values=True, **options):
    return opscope.record(f"{sys.argv[1]}/{name}", engine="native", values=values, **options)


def awkward_tensors(where):
    torch.manual_seed(0)
    base = torch.randn(3, 50, 70)
    tensors = [base.masked_fill(base > 2, -torch.inf).masked_fill(base < -2, torch.nan)]
    tensors += [base.masked_fill(base > 0, torch.finfo().min), base.sum(), base * 1e-3]
    huge = base.double().masked_fill(base > 2, 1e300).masked_fill(base < -2, torch.inf)
    tensors += [huge, torch.complex(huge, -huge), torch.randint(-(2**62), 2**62, (600,))]
    for name in TYPES.split():
        tensors.append((base * 9).abs().to(getattr(torch, name)))
    tensors = [tensor.to(where) for tensor in tensors]
    tensors.append(base.to(where, copy=True).permute(2, 0, 1))
    tensors.append(base.to(where, copy=True)[1:, ::3, 5:])
    tensors.append(base.to(where, copy=True)[0, 0].expand(9, 70))
    # These need more than one filling of the buffer, which ends in the middle of a row of theirs.
    tensors.append(torch.randn(2, 1501, 1403).to(where).permute(2, 0, 1))
    tensors.append(torch.randn(3, 700_001, dtype=torch.float64).to(where).mT)
    return tensors


def train(where, rate=0.1, steps=4):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).to(where)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate if step >= 2 else 0.1
        optimizer.zero_grad()
        model(torch.randn(8, 16).to(where)).square().sum().backward()
        optimizer.step()  # update
    return [parameter.cpu().tolist() for parameter in model.parameters()]


class Counting(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls += 1
        return function(*args, **kwargs or {})


for where in ("cpu", "npu"):
    tensors = awkward_tensors(where)
    with record(f"tensors on {where}"):
        for tensor in tensors:
            tensor.any()
    facts["tensors"] = len(tensors)
    del tensors, tensor
    with record(f"training on {where}"):
        facts[f"weights on {where}"] = train(where)
with record("training without values", values=False):
    facts["weights without values"] = train("npu")
with record("another rate"):
    train("npu", 0.2)

for name, seed, extra_draws in (
    ("seed", 1, 0),
    ("same seed", 1, 0),
    ("other seed", 2, 0),
    ("extra draw", 1, 1),
):
    backend.seed(seed)
    with record(name):
        for _ in range(extra_draws):
            torch.empty(3, device="npu").uniform_()
        torch.empty(100, device="npu").uniform_().sum().item()  # draw

ones = torch.ones(100, device="npu")
for name in ("observers without values", "observers"):
    with record(name, values=name == "observers"):
        with Counting() as mode, torch.profiler.profile() as profile:
            ones + ones
        with torch.inference_mode():
            ones + ones
        ones + ones
    facts[name] = mode.calls, len(profile.events())

with record("streams"):
    for number in range(6):
        backend.set_stream(number % 2)
        ones * number
backend.set_stream(0)

with record("slow device", max_size=2**22):
    backend.set_busy(True)
    for number in range(3000):
        ones * number
    backend.set_busy(False)

hogs = []
with contextlib.suppress(torch.OutOfMemoryError):
    while True:
        hogs.append(torch.empty(32 * 2**20 - 4096, dtype=torch.uint8, device="npu"))
with record("no room"):
    facts["sum with no room"] = (ones + ones).sum().item()
with record("room"):
    hogs.clear()
    (ones + ones).sum().item()

print(json.dumps(facts), flush=True)
opscope.start(f"{sys.argv[1]}/killed", engine="native", values=True)
ones * 2
opscope.step()
backend.set_busy(True)
ones * 3
os.kill(os.getpid(), signal.SIGKILL)
