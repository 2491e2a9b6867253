"""Write to dist/ a platform wheel that holds the native engine, so that its users need no compiler.

It gets an engine for each Python given as an argument, or else for this one, each against the
torch that is installed there.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).parents[1]

BUILD = """
import shutil, sys, torch
from opscope.capture import engine
from opscope.capture.devices import cuda
from opscope.capture.native.build import PREBUILT

modules = [engine.load("native").engine]
if torch.version.cuda:
    modules.append(cuda.load_tracker())
for module in modules:
    if isinstance(module, str):
        sys.exit(f"the CUDA tracker could not be built: {module}")
    PREBUILT.mkdir(exist_ok=True)
    if not module.__file__.startswith(str(PREBUILT)):
        shutil.copy(module.__file__, PREBUILT)
print(f"Python {sys.version.split()[0]}, torch {torch.__version__}")
"""

# The engines are chosen when torch is imported, so the wheel is tied to a platform and no more.
TAG = """
import sysconfig
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

class Hook(BuildHookInterface):
    def initialize(self, version, build_data):
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
"""


def main() -> None:
    output = Path(os.environ.get("DIST", PROJECT / "dist")).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        shutil.copytree(PROJECT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("README.md", "LICENSE"):
            shutil.copy(PROJECT / name, copy)
        settings = (PROJECT / "pyproject.toml").read_text()
        (copy / "pyproject.toml").write_text(f"{settings}\n[tool.hatch.build.hooks.custom]\n")
        (copy / "hatch_build.py").write_text(TAG)
        environment = os.environ | {"PYTHONPATH": str(copy / "src")}
        for python in sys.argv[1:] or [sys.executable]:
            if subprocess.run([python, "-B", "-c", BUILD], env=environment).returncode:
                sys.exit(f"no engine for {python}: it needs torch, its headers and a C++ compiler")
        pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir"]
        subprocess.run([*pip, output, copy], check=True)
    print(f"Wrote the wheel to {output}")


if __name__ == "__main__":
    main()
