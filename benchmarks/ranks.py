"""Report on 100 to 1,000 generated ranks. Time should be linear in their number, and memory flat.

Each rank is a copy of one real recorded process. All are on one host unless --ranks-per-host is
given, which is the hard case: they share `cpu`, so all their curves must be added up.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from opscope.log.contract import page_checksums

MOST_TIME_A_RANK = 1.25  # at the largest size, as a multiple of that at the smallest
MOST_MEMORY = 1.5

PROGRAM = """
import sys, torch, opscope
from torch import nn
model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))
optimizer = torch.optim.Adam(model.parameters())
with opscope.record(sys.argv[1]):
    for _ in range(int(sys.argv[2])):
        model(torch.randn(32, 64)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def generate(template, folder, ranks, per_host):
    (part,) = [meta.parent for meta in template.glob("*/process.json")]
    meta = json.loads((part / "process.json").read_text())
    folder.mkdir()
    shutil.copy(template / "recording.json", folder)
    for rank in range(ranks):
        host, pid = f"node{rank // (per_host or ranks)}", rank + 2
        own = shutil.ignore_patterns("process.json", "definitions", "checksums.json")
        copy = shutil.copytree(part, folder / f"{host}-{pid}", ignore=own, copy_function=os.link)
        (copy / "process.json").write_text(
            json.dumps(meta | {"host": host, "pid": pid, "parent_pid": 1})
        )
        checksums = json.loads((part / "checksums.json").read_text())
        checksums["process.json"] = page_checksums((copy / "process.json").read_bytes())
        (copy / "checksums.json").write_text(json.dumps(checksums))
        note = ["note", "rank", meta["begin_ns"], 0, {"rank": rank, "world_size": ranks}]
        (copy / "definitions").write_text(
            f"{(part / 'definitions').read_text()}{json.dumps(note)}\n"
        )


def measure(folder, ranks, workers):
    """Wall and CPU seconds, and the bytes of the largest process, of `opscope report`."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "opscope", "report", folder],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"OPSCOPE_WORKERS": str(workers)},
    ) as child:
        text = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0 and f"{ranks:,} ranks" in text, text
    memory = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[100, 300, 1000])
    parser.add_argument("--ranks-per-host", type=int)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        template = Path(scratch, "template")
        subprocess.run([sys.executable, "-c", PROGRAM, template, str(args.steps)], check=True)
        print("ranks    wall s   CPU s   CPU ms a rank   largest process, MiB")
        for ranks in args.ranks:
            folder = Path(scratch, str(ranks))
            generate(template, folder, ranks, args.ranks_per_host)
            wall, cpu, memory = measure(folder, ranks, args.workers)
            results.append((cpu / ranks, memory))
            print(
                f"{ranks:5} {wall:9.1f} {cpu:7.1f} {1e3 * cpu / ranks:15.1f} {memory / 2**20:22.0f}"
            )
    time_ratio, memory_ratio = (b / a for a, b in zip(results[0], results[-1], strict=True))
    print(f"time a rank: {time_ratio:.2f}x (target {MOST_TIME_A_RANK}x or less)")
    print(f"memory: {memory_ratio:.2f}x (target {MOST_MEMORY}x or less)")
    return int(time_ratio > MOST_TIME_A_RANK or memory_ratio > MOST_MEMORY)


if __name__ == "__main__":
    sys.exit(main())
