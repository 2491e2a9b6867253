"""Compare recorders: time as a ratio to the untraced loop, memory growth and file size.

Each pair of tool and workload runs in its own process. opscope and memray are charged for their
stop, and torch.profiler for its loop alone. memray is left out if it is not installed.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from workloads import WORKLOADS, Step

import opscope

TOOLS = ("opscope ops", "opscope memory", "torch.profiler", "memray", "MemTracker")
WINDOW_SECONDS = 0.4


@contextlib.contextmanager
def recording(tool: str, output: Path, export: bool) -> Iterator[None]:
    if tool.startswith("opscope"):
        with opscope.record(output, level=tool.split()[1], engine="native"):
            yield
    elif tool == "torch.profiler":
        options = {"profile_memory": True, "record_shapes": True, "with_stack": True}
        with torch.profiler.profile(**options) as profiler:
            yield
        if export:
            profiler.export_chrome_trace(str(output))
    elif tool == "memray":
        import memray

        with memray.Tracker(output):
            yield
    else:
        from torch.distributed._tools.mem_tracker import MemTracker

        tracker = MemTracker()

        def reset_after_the_outermost(*_: object) -> None:  # it refuses a second call otherwise
            if tracker._mod_tracker.parents == {"Global"}:
                tracker.reset_mod_stats()

        register = torch.nn.modules.module.register_module_forward_pre_hook
        with register(reset_after_the_outermost), tracker:
            yield


def loop(step: Step, repeats: int) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        step()
    return time.perf_counter() - began


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def traced_seconds(tool: str, step: Step, repeats: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        with recording(tool, Path(scratch, "output"), export=False):
            began = time.perf_counter()
            seconds = loop(step, repeats)
        return seconds if tool == "torch.profiler" else time.perf_counter() - began


def footprint(tool: str, step: Step, repeats: int) -> tuple[float, float]:
    """For each step: how much the process grows, and how much is written."""
    with tempfile.TemporaryDirectory() as scratch:
        with recording(tool, Path(scratch, "output"), export=True):
            loop(step, repeats)
            before = resident_bytes()
            loop(step, 3 * repeats)
            growth = max(resident_bytes() - before, 0)
        size = sum(file.stat().st_size for file in Path(scratch).rglob("*") if file.is_file())
    return growth / (3 * repeats), size / (4 * repeats)


def measure(tool: str, workload: str, rounds: int) -> str:
    torch.set_num_threads(1)
    step = WORKLOADS[workload]()
    loop(step, 3)
    repeats = max(2, round(3 * WINDOW_SECONDS / loop(step, 3)))
    if tool == "MemTracker":  # it is too slow for the whole window
        repeats = 2
    growth, size = footprint(tool, step, repeats)
    ratios = []
    for _ in range(rounds):
        before, traced = loop(step, repeats), traced_seconds(tool, step, repeats)
        ratios.append(2 * traced / (before + loop(step, repeats)))
    return f"{statistics.median(ratios):.2f}x, {growth / 1e3:,.0f} kB, {size / 1e3:,.0f} kB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="", help="the start of a tool's name, such as opscope")
    args = parser.parse_args()
    print("Time, memory growth a step, file size a step")
    print("| |", " | ".join(WORKLOADS), "|")
    for tool in (tool for tool in TOOLS if tool.startswith(args.only)):
        if tool == "memray" and not importlib.util.find_spec("memray"):
            continue
        cells = []
        for workload in WORKLOADS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                cells.append(pool.submit(measure, tool, workload, args.rounds).result())
        print(f"| {tool} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
