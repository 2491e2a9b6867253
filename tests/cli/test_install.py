"""The package works away from its checkout."""

import os
import shutil
import subprocess
from pathlib import Path

from support import python

PROJECT = Path(__file__).parents[2]


def test_demo_runs_from_a_wheel_built_from_a_git_url(tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    shutil.copytree(PROJECT / "src", clone / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(PROJECT / name, clone)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Add the package"]):
        subprocess.run(["git", *command], cwd=clone, check=True)
    python("-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, f"git+{clone.as_uri()}")
    shutil.rmtree(clone)
    (wheel,) = tmp_path.glob("opscope-*.whl")
    python("-m", "pip", "install", "-q", "--no-deps", "--target", site, wheel)

    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert str(site) in python("-c", "import opscope; print(opscope)", **options).stdout
    done = python("-m", "opscope", "demo", **options)
    output = done.stdout + done.stderr
    assert "Peak on cpu" in output
    assert "held by" in output
    assert "Python engine" not in output
