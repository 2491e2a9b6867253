"""Turn on the fingerprints of `--values`. native/values.h takes them."""

from __future__ import annotations

import atexit
from collections.abc import Callable
from typing import Any

import torch

from opscope.capture import patches
from opscope.capture.session import Session
from opscope.log.notes.process import RecordsValues
from opscope.log.settings import parse_steps

# Seconds to wait for a device's results. One that is stuck must not hold up the program or its end.
_PATIENCE_AT_A_STEP, _PATIENCE_AT_THE_END = 2.0, 20.0
_GRAPHS = {"cuda": "CUDAGraph", "npu": "NPUGraph", "xpu": "XPUGraph"}


def attach(session: Session) -> None:
    if not session.settings.values:
        return
    if session.engine_name != "native" or session.settings.level != "ops":
        session.caveat("No values were recorded: --values needs the native engine and --level ops.")
        return
    native: Any = session.engine
    session.requests["values"] = lambda: _on_first_use_of_a_device(session)
    native.record_values(True)
    session.cleanup.callback(native.record_values, False)
    session.write_note(RecordsValues(), site=0)
    session.on_step.append(lambda: native.flush_values(_PATIENCE_AT_A_STEP))
    if session.settings.steps:
        firsts = {steps.start for steps in parse_steps(session.settings.steps)}

        def start_afresh() -> None:
            """The steps that were left out have changed the weights."""
            if session.step in firsts:
                native.forget_values()

        session.on_step.append(start_afresh)


def own_memory(session: Session) -> set[tuple[int, int]]:
    """The addresses and sizes of the buffers in which devices make fingerprints."""
    native: Any = session.engine
    return set(native.own_memory()) if session.engine_name == "native" else set()


def _on_first_use_of_a_device(session: Session) -> None:
    native: Any = session.engine

    def finish() -> None:
        native.flush_values(_PATIENCE_AT_THE_END)

    session.on_stop.insert(0, finish)
    atexit.register(finish)  # so that it comes before the handler that shuts the device down
    session.cleanup.callback(atexit.unregister, finish)
    for name, graph in _GRAPHS.items():
        runtime = vars(torch).get(name)
        if runtime and hasattr(runtime, graph):
            _stay_out_of_graphs(session, getattr(runtime, graph))
            if runtime.is_initialized() and runtime.is_current_stream_capturing():
                native.pause_devices(True)


def _stay_out_of_graphs(session: Session, graph: type) -> None:
    """Nothing runs during a capture, and a replay writes memory without an operator."""
    native: Any = session.engine

    def pausing(begin: Callable[..., None]) -> Callable[..., None]:
        def pause_and_begin(*args: Any, **kwargs: Any) -> None:
            native.pause_devices(True)
            try:
                begin(*args, **kwargs)
            except BaseException:
                native.pause_devices(False)
                raise

        return pause_and_begin

    def resuming(call: Callable[..., None]) -> Callable[..., None]:
        def call_and_resume(*args: Any, **kwargs: Any) -> None:
            try:
                call(*args, **kwargs)
            finally:
                native.pause_devices(False)

        return call_and_resume

    def forgetting(replay: Callable[..., None]) -> Callable[..., None]:
        def forget_and_replay(*args: Any, **kwargs: Any) -> None:
            native.forget_values()
            replay(*args, **kwargs)

        return forget_and_replay

    patches.replace(session, graph, "capture_begin", pausing)
    patches.replace(session, graph, "capture_end", resuming)
    patches.replace(session, graph, "replay", forgetting)
