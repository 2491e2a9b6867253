"""Turn on the fingerprints of `--values`. native/values.h takes them."""

from __future__ import annotations

from typing import Any

from opscope.capture.session import Session
from opscope.log.notes.process import RecordsValues
from opscope.log.settings import parse_steps


def attach(session: Session) -> None:
    if not session.settings.values:
        return
    if session.engine_name != "native" or session.settings.level != "ops":
        session.caveat("No values were recorded: --values needs the native engine and --level ops.")
        return
    native: Any = session.engine
    native.record_values(True)
    session.cleanup.callback(native.record_values, False)
    session.write_note(RecordsValues(), site=0)
    if session.settings.steps:
        firsts = {steps.start for steps in parse_steps(session.settings.steps)}

        def start_afresh() -> None:
            """The steps that were left out have changed the weights."""
            if session.step in firsts:
                native.record_values(True)

        session.on_step.append(start_afresh)
