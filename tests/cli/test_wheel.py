"""The platform wheel records natively where there is no compiler."""

import os
import sys
from pathlib import Path

from support import python, write_program

PROJECT = Path(__file__).parents[2]


def test_a_wheels_engine_is_used_only_where_it_matches(tmp_path):
    python(PROJECT / "tools/build_wheel.py", env=os.environ | {"DIST": str(tmp_path)})
    (wheel,) = tmp_path.glob(f"opscope-*-py3-none-{sys.platform}_*.whl")
    python(
        "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "-t", tmp_path / "site", wheel
    )
    script = write_program(tmp_path, "import torch; torch.ones(1000).sort()")
    bare = {"PYTHONPATH": str(tmp_path / "site"), "PATH": "", "OPSCOPE_CACHE": str(tmp_path / "c")}

    def run(*options, **environment):
        command = ["-m", "opscope", "run", *options, script]
        return python(*command, env=bare | environment, cwd=tmp_path).stderr

    shown = run("--engine", "native")
    assert "Peak on cpu" in shown and "at least" not in shown and "building" not in shown
    shown = run(OPSCOPE_CXXFLAGS="-DANOTHER_BUILD")
    assert "no C++ compiler" in shown and "Peak on cpu: at least" in shown
