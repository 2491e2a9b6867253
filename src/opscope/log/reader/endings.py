"""What others saw of a process's end. capture/ranks/endings.py leaves this evidence."""

from __future__ import annotations

import contextlib
import signal
from pathlib import Path

from opscope.common.errors import OpscopeError
from opscope.log import contract
from opscope.log.reader.folder import read_json
from opscope.trace.model import Note, Trace

_TERMINATED = "terminated"


def add_ending(trace: Trace, folder: Path) -> None:
    """Add an `ended` note: when the process was seen to fail, and if its launcher stopped it."""
    process, seen = trace.processes[0], {}
    if process.exit_status and process.pid is not None:
        with contextlib.suppress(OpscopeError):
            seen = read_json(folder.parent / contract.exit_file(process.host, process.pid))
    if isinstance(time_ns := seen.get("time_ns"), int):
        trace.notes.append(Note("ended", time_ns, 0, {"stopped": seen.get("stopped") is True}))
    elif process.state == "died" and process.exit_status is None:
        with contextlib.suppress(OSError):
            if (folder / _TERMINATED).stat().st_size:
                process.exit_status = -signal.SIGTERM
