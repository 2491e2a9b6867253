"""Time `opscope report` on a loop of tiny operators, as a ratio to the untraced loop."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = """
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


def run(*arguments: object) -> tuple[str, float, int]:
    """A Python process's output, its seconds, and its peak resident bytes."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as job:
        assert job.stdout
        output = job.stdout.read().decode()
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return output, time.perf_counter() - began, usage.ru_maxrss * 1024


def measure(operators: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        script, recording = Path(scratch, "loop.py"), Path(scratch, "recording")
        script.write_text(PROGRAM)
        untraced = float(run(script, operators)[0])
        run("-m", "opscope", "run", "--quiet", "-o", recording, script, operators)
        output, seconds, memory = run("-m", "opscope", "report", recording, "--json")
        log_bytes = sum(file.stat().st_size for file in recording.rglob("*"))
    recorded = json.loads(output)["counts"]["ops"]
    print(
        f"{recorded:,} operators, {log_bytes / recorded:.0f} bytes each: report takes"
        f" {seconds:.1f} s, {seconds / untraced:.2f}x the untraced loop, in {memory / 1e9:.2f} GB"
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operators", type=int, default=10_000_000)
    operators = parser.parse_args().operators
    tenth, whole = measure(operators // 10), measure(operators)
    print(f"ten times the operators take {whole / tenth:.1f}x the time")


if __name__ == "__main__":
    main()
