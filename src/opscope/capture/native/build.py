"""Compile an extension against the installed torch, once for each torch, Python and source."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import torch

from opscope.capture.faults import say_once

_RETRY_SECONDS = 600  # so that the processes of one job do not each repeat a failed build


class BuildError(Exception):
    """The message says what went wrong and how to mend it."""


def load_extension(name: str, source: Path, what: str, flags: Sequence[str] = ()) -> ModuleType:
    """Import the module `name`, building it from `source` and the files beside it if need be."""
    if sys.platform != "linux":
        raise BuildError("it is built only on Linux")
    options = [*torch_flags(), *flags, *shlex.split(os.environ.get("OPSCOPE_CXXFLAGS", ""))]
    digest = hashlib.sha256(
        repr(
            (torch.__version__, torch.version.git_version, sys.version, platform.machine())
        ).encode()
    )
    # The install's own paths are left out, so environments with the same torch share a build.
    digest.update(repr([option for option in options if "/" not in option]).encode())
    sources = sorted(source.parent.glob("*.cpp"))
    for file in [*sources, *sorted(source.parent.glob("*.h"))]:
        digest.update(file.read_bytes())
    try:
        library = _cache_folder() / f"{name}-{digest.hexdigest()[:20]}.so"
        if not library.exists():
            _build(sources, options, library, what)
        spec = importlib.util.spec_from_file_location(name, library)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except OSError as error:
        raise BuildError(f"{error}; set OPSCOPE_CACHE to a writable folder") from None
    except ImportError as error:
        raise BuildError(f"it did not load ({error}); delete that file to rebuild it") from None
    return module


def torch_flags() -> list[str]:
    root = Path(torch.__file__).parent
    if not (root / "include" / "ATen").is_dir():  # conda keeps these in the environment's root
        root = next((up for up in root.parents if (up / "include" / "ATen").is_dir()), root)
    return [
        *("-O2", "-std=c++20", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-w"),
        "-fno-plt",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{root / 'include'}",
        f"-I{sysconfig.get_path('include')}",
        f"-L{root / 'lib'}",
        *("-lc10", "-ltorch_cpu"),
    ]


def _cache_folder() -> Path:
    if chosen := os.environ.get("OPSCOPE_CACHE"):
        folder = Path(chosen)
    else:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "opscope")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    problem = (
        f"the compiler CXX={chosen[0]} was not found" if chosen else "no C++ compiler was found"
    )
    raise BuildError(f"{problem}; install g++, or set CXX to a C++20 compiler")


def _build(sources: list[Path], options: list[str], library: Path, what: str) -> None:
    compiler = _compiler()
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise BuildError("Python's headers were not found; install python3-dev")
    log = library.with_suffix(".log")
    heading = shlex.join([*compiler, *map(str, sources), *options]) + "\n"
    failed = BuildError(f"the build failed; see {log}, mend the cause and delete that file")
    with open(library.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library.exists():  # another process built it meanwhile
            return
        recent = log.exists() and time.time() - log.stat().st_mtime < _RETRY_SECONDS
        if recent and log.read_text().startswith(heading):
            raise failed
        say_once(f"building {what} for torch {torch.__version__} (once, about 15 s)...")
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            output = Path(scratch, library.name)
            objects = {source: Path(scratch, f"{source.stem}.o") for source in sources}
            errors = _run_together(
                [[*compiler, "-c", source, *options, "-o", objects[source]] for source in sources]
            ) or _run_together([[*compiler, *objects.values(), *options, "-o", output]])
            if errors or not output.exists():
                log.write_text(heading + errors)
                raise failed
            output.replace(library)  # whole or absent, whoever is reading


def _run_together(commands: list[list[str | Path]]) -> str:
    """The output of those that fail, which is never empty if one does."""
    with contextlib.ExitStack() as running:
        jobs = []
        for command in commands:
            output = running.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            job = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            jobs.append((running.enter_context(job), output))
        errors = ""
        for job, output in jobs:
            if job.wait():
                output.seek(0)
                errors += f"{output.read()}exit status {job.returncode}\n"
        return errors
