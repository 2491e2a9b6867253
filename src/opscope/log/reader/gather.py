"""Put the processes of several recordings into a new one. The originals stay as they are."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from opscope.common.errors import OpscopeError
from opscope.log import contract
from opscope.log.reader.folder import (
    check_version,
    process_folders,
    read_json,
    read_meta,
    read_state,
)
from opscope.log.settings import create_recording


def gather(sources: Sequence[str], output: str) -> int:
    """Gives the number of processes. One that is in several of the sources is taken once."""
    folders = _distinct_processes([Path(source) for source in sources])
    if any(Path(output).resolve().is_relative_to(Path(s).resolve()) for s in sources):
        raise OpscopeError(f"{output} is inside a recording to be merged: choose another folder")
    target = Path(create_recording(output))
    try:
        taken: dict[tuple[str, int], Path] = {}
        for folder in folders:
            _add_process(folder, target, taken)
    except BaseException:  # half a job must not pass for the whole
        for entry in target.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        raise
    return len(folders)


def _distinct_processes(sources: Sequence[Path]) -> list[Path]:
    folders: dict[object, Path] = {}
    jobs: dict[str, Path] = {}
    for source in sources:
        if not (source / contract.HEADER).is_file():
            raise OpscopeError(f"{source} is not a recording: give folders that opscope wrote")
        header = read_json(source / contract.HEADER)
        check_version(header, source)
        if header.get("job") is not None:
            jobs[str(header["job"])] = source
        for folder in process_folders(source):
            try:
                meta = read_meta(folder)
                key: object = meta.host, meta.pid, meta.begin_ns
            except OpscopeError:  # the report will name it
                key = folder.resolve()
            # Of two copies, one may have been taken while the program ran.
            if key not in folders or _is_closed(folder):
                folders[key] = folder
    if len(jobs) > 1:
        first, second, *_ = jobs.values()
        raise OpscopeError(f"{first} and {second} have different job ids: merge one job at a time")
    if not folders:
        raise OpscopeError("these recordings hold no events: there is nothing to merge")
    return list(folders.values())


def _add_process(folder: Path, target: Path, taken: dict[tuple[str, int], Path]) -> None:
    name, copies = folder.name, 0
    while (target / name).exists():
        copies += 1
        name = f"{folder.name}-{copies}"
    # Only a closed log can be linked: a running program still writes to the other kind.
    copy = _link_or_copy if _is_closed(folder) else shutil.copy2
    shutil.copytree(folder, target / name, symlinks=True, copy_function=copy)
    try:
        meta = read_meta(folder)
    except OpscopeError:
        return
    if taken.setdefault((meta.host, meta.pid), folder.parent) != folder.parent:
        raise OpscopeError(
            f"{taken[meta.host, meta.pid]} and {folder.parent} both have a process {meta.pid} on"
            f" {meta.host}: give each host or container a name of its own, and record again"
        )
    ending = contract.exit_file(meta.host, meta.pid)
    if Path(ending).name == ending and (folder.parent / ending).is_file():
        shutil.copy2(folder.parent / ending, target / ending)


def _is_closed(folder: Path) -> bool:
    state = read_state(folder)
    return bool(state and state.closed_ns)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
