"""What a frame of `opscope top` costs, beside reading the whole recording.

Usage: python benchmarks/top.py [STEPS]
"""

import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from opscope.analysis.status import process_status
from opscope.api.loading import load_trace
from opscope.log.reader.follow import JobFollower

PROGRAM = """
import sys, torch, opscope
opscope.start(sys.argv[1], max_size="2GiB")
x = torch.ones(16)
for steps in sys.stdin:
    for _ in range(int(steps)):
        for _ in range(1000):
            y = x + 1
        opscope.step()
    print(flush=True)
"""


def measure(name, work):
    tracemalloc.start()
    begin = time.process_time()
    work()
    seconds, peak = time.process_time() - begin, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"{name:<36}{seconds:8.3f} CPU s{peak / 2**20:8.0f} MiB")


def main(steps):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.opscope")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", PROGRAM, path], **pipes) as program:
            job = JobFollower(path)
            for name, count in (("first frame", steps), ("next frame", 100), ("idle frame", 0)):
                print(count, file=program.stdin, flush=True)
                program.stdout.readline()
                label = f"{name}, {count * 1000:,} new ops"
                measure(label, lambda: [process_status(trace) for trace in job.poll()])
            measure("the whole recording", lambda: load_trace(path))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5000)
