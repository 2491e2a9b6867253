"""Recording from code. The annotations do nothing while no recording is in progress."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from opscope.common.errors import OpscopeError
from opscope.log.settings import Settings, create_recording

if TYPE_CHECKING:
    from opscope.capture.session import Session

DEFAULT_PATH = "run.opscope"


def _session() -> Session | None:
    lifecycle = sys.modules.get("opscope.capture.lifecycle")
    return lifecycle.current if lifecycle else None


def start(
    path: str | os.PathLike[str] = DEFAULT_PATH,
    level: str = "ops",
    check: bool | Sequence[str] = False,
    **options: Any,
) -> None:
    """Record into the new or empty folder `path`, until `stop()` or the end of the program.

    The options are the flags of `opscope run`, such as `max_size="500MB"` or `steps="3,10-12"`.
    `check` is True for every rule, or a list of rules.
    """
    options |= {"level": level, "check": check}
    settings = Settings(os.fspath(path), **options)
    from opscope.capture import engine as engines

    engines.require_torch()
    from opscope.capture import lifecycle

    if lifecycle.current and not lifecycle.current.automatic:
        raise OpscopeError(f"already recording to {lifecycle.current.settings.path}: stop it first")
    engines.load(settings.engine)  # a failed build must not leave a folder behind
    settings.path = create_recording(path, settings.job or _torchrun_job())
    lifecycle.start(settings)


def _torchrun_job() -> str | None:
    """The ranks of one torchrun on one host share a folder without being given a job's id."""
    one_host = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE") != "1"
    launch, found, _ = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")
    return os.path.basename(launch) if found and one_host else None  # a name from mkdtemp


def stop() -> None:
    """End the recording that `start()` began, if there is one."""
    session = _session()
    if session and not session.automatic:
        from opscope.capture import lifecycle

        lifecycle.stop()


@contextlib.contextmanager
def record(
    path: str | os.PathLike[str] = DEFAULT_PATH,
    level: str = "ops",
    check: bool | Sequence[str] = False,
    **options: Any,
) -> Iterator[None]:
    """Record the body of a `with` statement. It takes the arguments of `start`."""
    start(path, level, check, **options)
    try:
        yield
    except Exception as error:
        if session := _session():
            session.note_exception(error)
        raise
    finally:
        stop()


def step() -> None:
    """End a step. A program that calls this has no steps taken from its optimizer or its loop."""
    if session := _session():
        session.end_step("explicit")


def mark(name: str) -> None:
    """Name this moment."""
    if session := _session():
        session.mark(str(name))


@contextlib.contextmanager
def scope(name: str) -> Iterator[None]:
    """Name what this thread does inside a `with` statement or a decorated function."""
    session = _session()
    with session.scope(str(name)) if session else contextlib.nullcontext():
        yield


def label(tensors: Any, name: str) -> None:
    """Report memory under the category `name`: a tensor's, a module's or a container's of them."""
    if session := _session():
        session.label(tensors, str(name))
