"""What `--values` costs, beside PyTorch's DebugMode with hashes, as ratios to the untraced step."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from workloads import WORKLOADS, Step

import opscope


@contextlib.contextmanager
def recording(values: bool) -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        opscope.record(Path(folder, "run"), engine="native", values=values),
    ):
        yield


@contextlib.contextmanager
def debug_mode() -> Iterator[None]:
    from torch.utils._debug_mode import DebugMode

    with DebugMode(), DebugMode.log_tensor_hashes():
        yield


MODES = {
    "untraced": contextlib.nullcontext,
    "opscope": lambda: recording(False),
    "--values": lambda: recording(True),
    "DebugMode": debug_mode,
}


def seconds(step: Step, repeats: int) -> float:
    step()
    times = []
    for _ in range(repeats):
        began = time.process_time()
        step()
        times.append(time.process_time() - began)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["train", "decode"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.workloads:
        step, ratios = WORKLOADS[name](), {mode: [] for mode in MODES}
        for _ in range(args.rounds):  # in turns, so that all meet the same noise
            times = {}
            for mode, context in MODES.items():
                with context():
                    times[mode] = seconds(step, 2 if mode == "DebugMode" else 9)
                ratios[mode].append(times[mode] / times["untraced"])
        shown = (f"{mode} {statistics.median(ratios[mode]):.2f}x" for mode in list(MODES)[1:])
        print(f"{name}: {', '.join(shown)}", flush=True)


if __name__ == "__main__":
    main()
