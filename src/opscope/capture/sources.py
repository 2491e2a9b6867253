"""Note the user's source files, so that advice can be checked against code that did not run.

A recording is read later and elsewhere, so it carries them. It may be shared too, so they go in
as outlines.
"""

from __future__ import annotations

import json
import linecache
import os
import re
import sys
import time
import tokenize
import traceback
from collections.abc import Iterable
from functools import lru_cache
from types import ModuleType

from opscope.capture.loops import loops_in
from opscope.capture.outline import outline
from opscope.capture.session import Session
from opscope.common.paths import OPSCOPE_FOLDER, Owner, owner
from opscope.log import contract
from opscope.log.notes.program import Loops
from opscope.log.notes.uses import AllSources, SourceFile

_MAX_BYTES = 2**20
_MAX_OTHER_BYTES = 2**17  # of modules that ran no operator, but might read an attribute
_FILE_NAME = re.compile(rb'\n\["string", ?\d+, ?("[^./<[\n]*[./<[].*")\]')

loaded_by_ns = 0  # set when attaching: files that changed after this time may not be what runs


class _Sources:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._began_ns = loaded_by_ns or time.time_ns()
        self._bytes_left = min(_MAX_BYTES, session.files.quota_bytes // 4)
        self._noted: dict[str, bool] = {}
        self._offset = 0
        self._steps = 0

    def on_step(self) -> None:
        """Often at first, since the process may be killed, or its files edited."""
        self._steps += 1
        if self._steps.bit_count() == 1:
            self.note(self._files_in_stacks())

    def on_stop(self) -> None:
        self.note(self._files_in_stacks())
        if self._session.settings.level != "ops":
            return
        imported = _users_modules(len(sys.modules))
        others = [file for file in imported if file not in self._noted and os.path.isfile(file)]
        if sum(map(os.path.getsize, others)) <= _MAX_OTHER_BYTES:
            self.note(sorted(others))
            if all(self._noted.values()):
                self._session.write_note(AllSources(), site=0)

    def _files_in_stacks(self) -> list[str]:
        with open(self._session.files.folder / contract.DEFINITIONS, "rb") as definitions:
            definitions.seek(self._offset)
            new = definitions.read().rpartition(b"\n")[0]
        self._offset += len(new)
        return [json.loads(name) for name in _FILE_NAME.findall(b"\n" + new)]

    def note(self, files: Iterable[str]) -> None:
        for file in files:
            if file not in self._noted and (_is_cell(file) or _is_users(file)):
                self._noted[file] = self._note(file)

    def _note(self, file: str) -> bool:
        try:
            text = self._read(file)
            if text is None or len(text) > self._bytes_left:
                return False
            self._bytes_left -= len(text)
            if not self._session.step and (loops := loops_in(text)):  # steps may be inferred
                self._session.write_note(Loops(file, loops), site=0)
            if self._session.settings.level == "ops":
                self._session.write_note(SourceFile(file, outline(text), _is_cell(file)), site=0)
        except (OSError, ValueError, SyntaxError, RecursionError):
            return False
        return True

    def _read(self, file: str) -> str | None:
        """Nothing, if the file may no longer be what ran."""
        if _is_cell(file):
            return re.sub(r"\A%%.*", "", "".join(linecache.getlines(file)))
        status = os.stat(file)
        if status.st_mtime_ns > self._began_ns or status.st_size > self._bytes_left:
            return None
        with tokenize.open(file) as source:
            return source.read()


def attach(session: Session) -> None:
    sources = _Sources(session)
    session.on_step.append(sources.on_step)
    if not session.forked:  # a loader forks its workers anew for each epoch
        session.on_stop.append(sources.on_stop)
        sources.note(frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))


@lru_cache(maxsize=1)
def _users_modules(count: int) -> set[str]:
    """Their files. There are thousands of modules, so look again only if their `count` changes."""
    files = (vars(m).get("__file__") for m in list(sys.modules.values()) if type(m) is ModuleType)
    return {f for f in files if type(f) is str and "/site-packages/" not in f and _is_users(f)}


def _is_users(file: str) -> bool:
    return (
        file.endswith(".py") and owner(file) == Owner.USER and not file.startswith(OPSCOPE_FOLDER)
    )


def _is_cell(file: str) -> bool:
    cached = linecache.cache.get(file, ())
    return len(cached) == 4 and cached[1] is None and owner(file) == Owner.USER
