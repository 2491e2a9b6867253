"""Time `opscope report` on a long run, as a ratio to the untraced loop, and measure its memory.

The log takes some 55 bytes an operator in the temporary folder, which TMPDIR chooses.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

# Tiny operators, in a loop that marks no steps: the least work for which a report has to account.
LOOP = """
import sys, time, torch
torch.set_num_threads(1)
a, b = torch.randn(64), torch.rand(64)
began = time.perf_counter()
for _ in range(int(sys.argv[1]) // 1000):
    x = a.clone()
    for _ in range(250):
        x = (x * b + a).relu()
        x.sub_(b)
print(time.perf_counter() - began)
"""

# Many sites and long-lived blocks, and a leak to be found.
TRAINING = """
import sys, time, torch
from torch import nn
torch.set_num_threads(1)
model = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 8) for _ in range(4)))
optimizer, outputs = torch.optim.AdamW(model.parameters()), []
began = time.perf_counter()
for _ in range(int(sys.argv[1]) // 1250):
    output = model(torch.randn(8, 8, 8))
    output.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    outputs.append(output.detach())
print(time.perf_counter() - began)
"""
PROGRAMS = {"loop": LOOP, "training": TRAINING}


class Run(NamedTuple):
    output: str
    seconds: float
    cpu_seconds: float
    resident_bytes: int


def run(*arguments: object) -> Run:
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as job:
        assert job.stdout
        output = job.stdout.read().decode()
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    seconds = time.perf_counter() - began
    return Run(output, seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def measure(program: str, operators: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        script, recording = Path(scratch, "program.py"), Path(scratch, "recording")
        script.write_text(program)
        untraced = float(run(script, operators).output)
        options = ["--quiet", "--max-size", max(200 * operators, 2**30), "-o", recording]
        run("-m", "opscope", "run", *options, script, operators)
        report = run("-m", "opscope", "report", recording, "--json")
        log_bytes = sum(file.stat().st_size for file in recording.rglob("*"))
    result = json.loads(report.output)
    counts, kinds = result["counts"], [finding["kind"] for finding in result["findings"]]
    print(
        f"{counts['ops']:,} operators in {counts['steps']:,} steps,"
        f" {log_bytes / counts['ops']:.0f} bytes each: report takes {report.seconds:.1f} s"
        f" ({report.cpu_seconds:.1f} CPU s), {report.seconds / untraced:.2f}x the untraced loop,"
        f" in {report.resident_bytes / 2**20:.0f} MiB, and finds {', '.join(kinds) or 'nothing'}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operators", type=int, nargs="+", default=[3_000_000, 30_000_000])
    parser.add_argument("--program", choices=PROGRAMS, default="loop")
    args = parser.parse_args()
    for operators in args.operators:
        measure(PROGRAMS[args.program], operators)


if __name__ == "__main__":
    main()
