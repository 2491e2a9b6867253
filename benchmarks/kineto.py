"""Measure `report --json` on torch.profiler traces.

With a trace, time it against a process that only calls `json.load`: the target is 1.5x or less.
With --generate, write a large trace and measure peak memory: the target is less than its size.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET = 1.5
LOAD = """
import gzip, json, sys
with open(sys.argv[1], "rb") as file:
    json.load(gzip.open(file) if file.peek(2).startswith(b"\\x1f\\x8b") else file)
"""
OPERATORS = ("linear", "addmm", "relu", "add_", "softmax", "layer_norm", "bmm")


def measure(*args):
    """Wall seconds, CPU seconds, peak bytes and output of a new interpreter."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, args)], stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{args} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak, output


def report(path):
    return measure("-m", "opscope", "report", path, "--json")


def speed(path, repeats):
    runs = [(measure("-c", LOAD, path), report(path)) for _ in range(repeats)]
    ratios = []
    for column, clock in enumerate(("wall", "CPU")):
        load, ours = (min(run[side][column] for run in runs) for side in (0, 1))
        ratios.append(ours / load)
        print(f"{clock}: json.load {load:.2f} s, report {ours:.2f} s, ratio {ratios[-1]:.2f}")
    return ratios[0] <= TARGET


def call(n):
    """The nine events of one operator call, with few arguments: more events to the gigabyte."""
    name, ts, address = OPERATORS[n % len(OPERATORS)], 10**12 + n * 50, 2**40 + n % 1000 * 4096

    def event(phase, category, title, offset, rest, track='"pid": 40, "tid": 40'):
        return (
            f'{{"ph": "{phase}", "cat": "{category}", "name": "{title}", {track},'
            f' "ts": {ts + offset}.{n % 1000:03}, {rest}}}'
        )

    def memory(offset, size):
        args = (
            f'"Device Type": 1, "Device Id": 0, "Addr": {address}, "Bytes": {size},'
            f' "Total Allocated": {max(size, 0)}, "Total Reserved": 2097152'
        )
        return event("i", "cpu_instant_event", "[memory]", offset, f'"args": {{{args}}}')

    ids = f'"args": {{"External id": {2 * n}, "correlation": {n}, "device": 0, "stream": 7}}'
    shapes = '"args": {"Input type": ["float", "float"], "Input Dims": [[32, 32], [32]]}'
    device = '"pid": 0, "tid": 7'
    return ",\n".join(
        [
            event("X", "python_function", f"model.py({n % 300}): forward", 0, '"dur": 45'),
            event("X", "cpu_op", f"aten::{name}", 1, f'"dur": 40, {shapes}'),
            event("X", "cpu_op", "aten::empty", 2, '"dur": 3'),
            memory(3, 4096),
            event("X", "cuda_runtime", "cudaLaunchKernel", 10, f'"dur": 5, {ids}'),
            event("s", "ac2g", "ac2g", 10, f'"id": {n}'),
            event("X", "kernel", f"void {name}_kernel<float>()", 20, f'"dur": 7, {ids}', device),
            event("f", "ac2g", "ac2g", 20, f'"id": {n}, "bp": "e"', device),
            memory(44, -4096),
        ]
    )


def memory_use(gigabytes):
    with tempfile.TemporaryDirectory() as folder:
        path, calls = Path(folder, "trace.json"), 0
        with path.open("w") as file:
            size = file.write('{"schemaVersion": 1, "traceEvents": [\n')
            while size < gigabytes * 1e9:
                size += file.write(",\n" * bool(calls) + call(calls))
                calls += 1
            file.write("]}")
        wall, cpu, peak, output = report(path)
    counts = json.loads(output)["counts"]
    if (counts["ops"], counts["frees"], counts["kernel_time_ns"]) != (calls, calls, calls * 7000):
        sys.exit(f"wrong counts for {calls} calls: {counts}")
    print(
        f"{size / 1e9:.2f} GB, {9 * calls:,} events: peak {peak / 1e9:.2f} GB"
        f" ({peak / size:.2f} of the file), {wall:.1f} s wall, {cpu:.1f} s CPU"
    )
    return peak < size


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?")
    parser.add_argument("--generate", type=float, metavar="GB")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if not (options.trace or options.generate):
        parser.error("give a trace, or --generate 2")
    met = [speed(options.trace, options.repeats)] if options.trace else []
    met += [memory_use(options.generate)] if options.generate else []
    sys.exit(not all(met))
