"""Run the tests on several pairs of Python and torch, from conda-forge. Needs micromamba.

Usage: test_versions.py [--pair PYTHON,TORCH]... [PYTEST ARGUMENT...]
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

PAIRS = ["3.10,2.8", "3.12,2.10", "3.13,2.14"]
PROJECT = Path(__file__).resolve().parents[1]
ENVIRONMENTS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opscope-versions")


def environment(python: str, torch: str) -> Path:
    """The interpreter of this pair's environment, which is made on first use."""
    prefix = ENVIRONMENTS / f"python{python}-torch{torch}"
    interpreter, ready = prefix / "bin" / "python", prefix / "ready"
    if not ready.exists():
        create = ["micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge"]
        subprocess.run([*create, f"python={python}", f"pytorch-cpu={torch}", "pip"], check=True)
    wanted = f"{PROJECT}[dev]"
    subprocess.run([interpreter, "-m", "pip", "install", "-q", "-e", wanted], check=True)
    ready.touch()
    return interpreter


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pair", action="append", metavar="PYTHON,TORCH")
    options, pytest_arguments = parser.parse_known_args()
    failed = []
    for pair in options.pair or PAIRS:
        print(f"Python and torch {pair}", flush=True)
        command = [environment(*pair.split(",")), "-m", "pytest", "-q"]
        if subprocess.run(
            [*command, *(pytest_arguments or ["-n", "auto"])], cwd=PROJECT
        ).returncode:
            failed.append(pair)
    print(f"failed: {'; '.join(failed)}" if failed else "every pair passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
