"""Give work on another thread the line that asked for it, as that thread's stack lacks it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures.thread import _WorkItem
from typing import Any

from opscope.capture import patches
from opscope.capture.faults import contained
from opscope.capture.session import Session


def attach(session: Session) -> None:
    waiting: dict[int, int] = {}  # the submitter's site, by the address of a thread or a task

    @contained
    def remember(work: object) -> None:
        waiting[id(work)] = session.submitting_site()

    def submitting(submit: Callable[..., Any]) -> Callable[..., Any]:
        def remember_and_submit(work: object, /, *args: Any, **kwargs: Any) -> Any:
            remember(work)
            return submit(work, *args, **kwargs)

        return remember_and_submit

    def running(run: Callable[..., Any]) -> Callable[..., Any]:
        def run_for_submitter(work: object, /, *args: Any) -> Any:
            outer = session.work_for(waiting.pop(id(work), 0))
            try:
                return run(work, *args)
            finally:
                session.work_for(outer or 0)
                del work  # a failed task's traceback holds this frame, and its future holds that

        return run_for_submitter

    for owner, submit, run in (
        (threading.Thread, "start", "_bootstrap_inner"),
        (_WorkItem, "__init__", "run"),
    ):
        patches.replace(session, owner, submit, submitting)
        patches.replace(session, owner, run, running)
