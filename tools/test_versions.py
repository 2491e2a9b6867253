"""Run the tests on several pairs of Python and torch, from conda-forge. Needs micromamba.

Usage: test_versions.py [--pair PYTHON,TORCH]... [PYTEST ARGUMENT...]
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

PAIRS = ["3.10,2.8", "3.12,2.10", "3.13,2.14", "3.14,2.10"]
IN_PARALLEL = ["-n", "auto", "--maxprocesses", "8", "--dist", "loadfile"]
PROJECT = Path(__file__).resolve().parents[1]
ENVIRONMENTS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opscope-versions")


def environment(python: str, torch: str) -> Path:
    """The interpreter of this pair's environment, which is made on first use."""
    prefix = ENVIRONMENTS / f"python{python}-torch{torch}"
    interpreter, ready = prefix / "bin" / "python", prefix / "ready"
    if not ready.exists():
        create = ["micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge"]
        subprocess.run([*create, f"python={python}", f"pytorch-cpu={torch}", "pip"], check=True)
    # conda-forge's torch 2.14 ships it without this bit, and then cannot share tensors by name.
    (prefix / "bin" / "torch_shm_manager").chmod(0o755)
    wanted = f"{PROJECT}[dev]"
    subprocess.run([interpreter, "-m", "pip", "install", "-q", "-e", wanted], check=True)
    ready.touch()
    return interpreter


def passes(interpreter: Path, pytest_arguments: list[str]) -> bool:
    # The manual's commands, and launchers such as torchrun, are found on the path.
    variables = os.environ | {"PATH": f"{interpreter.parent}{os.pathsep}{os.environ['PATH']}"}
    # As `make test` does, build the engine first: no test should have to wait for that.
    commands = ["opscope", "doctor"], ["pytest", "-q", *(pytest_arguments or IN_PARALLEL)]
    return not any(
        subprocess.run([interpreter, "-m", *command], cwd=PROJECT, env=variables).returncode
        for command in commands
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pair", action="append", metavar="PYTHON,TORCH")
    options, pytest_arguments = parser.parse_known_args()
    failed = []
    for pair in options.pair or PAIRS:
        print(f"Python and torch {pair}", flush=True)
        if not passes(environment(*pair.split(",")), pytest_arguments):
            failed.append(pair)
    print(f"failed: {'; '.join(failed)}" if failed else "every pair passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
