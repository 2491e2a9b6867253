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

PREBUILT = Path(__file__).parent / "prebuilt"  # tools/build_wheel.py fills it
_RETRY_SECONDS = 600  # so that the processes of one job do not each repeat a failed build
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class BuildError(Exception):
    """The message says what went wrong and how to mend it."""


def load_extension(
    name: str, source: Path, what: str, flags: Sequence[str] = (), why_no_build: str = ""
) -> ModuleType:
    """Import the module `name`, building it from `source` and the files beside it if need be.

    With `why_no_build`, only a build that exists already will do.
    """
    if sys.platform != "linux":
        raise BuildError("it is built only on Linux")
    options = [*torch_flags(), *flags, *shlex.split(os.environ.get("OPSCOPE_CXXFLAGS", ""))]
    # The engine reads CPython's frames, whose layout is promised only within one release.
    python = sysconfig.get_config_var("SOABI"), platform.python_version()
    abi = torch.__version__, torch.version.git_version, python, platform.machine()
    digest = hashlib.sha256(repr(abi).encode())
    # The install's own paths are left out, so environments with the same torch share a build.
    digest.update(repr([option for option in options if "/" not in option]).encode())
    sources = sorted(source.parent.glob("*.cpp"))
    for file in [*sources, *sorted(source.parent.glob("*.h"))]:
        digest.update(file.read_bytes())
    file_name = f"{name}-{digest.hexdigest()[:20]}.so"
    with contextlib.suppress(ImportError, OSError):  # as with an older C library than its builder's
        if _is_intact(PREBUILT / file_name):
            return _load(name, PREBUILT / file_name)
    try:
        library = _cache_folder() / file_name
        if not _is_intact(library):
            if why_no_build:
                raise BuildError(why_no_build)
            _build(sources, options, library, what)
        return _load(name, library)
    except OSError as error:
        raise BuildError(f"{error}; set OPSCOPE_CACHE to a writable folder") from None
    except ImportError as error:
        raise BuildError(f"it did not load ({error}); delete that file to rebuild it") from None


def _load(name: str, library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, library)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_intact(library: Path) -> bool:
    """Loading a cut or damaged library kills the process, so a build ends with its checksum."""
    try:
        content = library.read_bytes()
    except FileNotFoundError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def torch_flags() -> list[str]:
    root = Path(torch.__file__).parent
    if not (root / "include" / "ATen").is_dir():  # conda keeps these in the environment's root
        root = next((up for up in root.parents if (up / "include" / "ATen").is_dir()), root)
    headers = [str(root / "include"), sysconfig.get_path("include")]
    return [
        *("-O2", "-std=c++20", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-plt"),
        # Methods' tables and designated initializers leave fields zero on purpose.
        *("-Wall", "-Wextra", "-Wno-missing-field-initializers"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        # System headers give no warnings. Naming the compiler's own folder would break its search.
        *(f"-isystem{folder}" for folder in headers if folder != "/usr/include"),
        f"-L{root / 'lib'}",
        *("-lc10", "-ltorch_cpu", "-ltorch_python"),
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
        if _is_intact(library):  # another process built it meanwhile
            return
        recent = log.exists() and time.time() - log.stat().st_mtime < _RETRY_SECONDS
        if recent and log.read_text(errors="replace").startswith(heading):
            raise failed
        say_once(f"building {what} for torch {torch.__version__} (once, about 15 s)...")
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            output = Path(scratch, library.name)
            objects = {source: Path(scratch, f"{source.stem}.o") for source in sources}
            built, messages = _run_together(
                [[*compiler, "-c", source, *options, "-o", objects[source]] for source in sources]
            )
            library.with_suffix(".warnings").write_text(messages)  # the tests allow none
            if built:
                link: list[str | Path] = [*compiler, *objects.values(), *options, "-o", output]
                built, messages = _run_together([link])
            if not built or not output.exists():
                log.write_text(heading + messages)
                raise failed
            content = output.read_bytes()
            output.write_bytes(content + hashlib.sha256(content).digest())
            output.replace(library)  # whole or absent, whoever is reading


def _run_together(commands: list[list[str | Path]]) -> tuple[bool, str]:
    """Whether all succeeded, and what they printed."""
    with tempfile.TemporaryFile("a+", errors="replace") as output:
        with contextlib.ExitStack() as running:
            jobs = [
                running.enter_context(
                    subprocess.Popen(
                        command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
                    )
                )
                for command in commands
            ]
        failures = [f"exit status {job.returncode}\n" for job in jobs if job.returncode]
        output.seek(0)
        return not failures, output.read() + "".join(failures)
