"""Gives a site in `torch.compile`'s generated code the statement and module that it stands for."""

from __future__ import annotations

from bisect import bisect_right
from contextlib import suppress
from typing import Any

import msgspec

from opscope.common.paths import Owner, owner
from opscope.log.notes.compiling import GeneratedCode
from opscope.trace.sites import Frame, Site


class GeneratedFiles:
    def __init__(self) -> None:
        self._files: dict[str, list[GeneratedCode]] = {}

    def learn(self, kind: str, data: Any) -> None:
        """Takes any note, before the sites are defined."""
        if kind == GeneratedCode.KIND:
            with suppress(msgspec.ValidationError):
                code = msgspec.convert(data, GeneratedCode)
                self._files.setdefault(code.file, []).insert(0, code)

    def explain(self, site: Site) -> Site:
        for frame in site.stack if self._files else ():
            if meanings := self._files.get(frame.file):
                # Functions with equal graphs share a file. Take the one that is running.
                running = {(each.file, each.function) for each in site.stack + site.forward}
                sites = [_at_line(site, code, frame.line) for code in meanings]
                return next(
                    (each for each in sites if _compiled_function(each) in running), sites[0]
                )
            if owner(frame.file) == Owner.USER:  # a custom operator speaks for itself
                break
        return site


def _compiled_function(site: Site) -> tuple[str, str] | None:
    return (site.compiled[-1].file, site.compiled[-1].function) if site.compiled else None


def _at_line(site: Site, code: GeneratedCode, line: int) -> Site:
    row = bisect_right(code.lines, line, key=lambda row: row[0]) - 1
    if row < 0 or not 0 <= code.lines[row][1] < len(code.stacks):
        return site
    _, stack, path = code.lines[row]
    # With no module round it, the graph itself was taken for the one being called.
    calls = [frame.function for frame in site.stack]
    only_graphs = calls.count("_wrapped_call_impl") == calls.count("call_wrapped") > 0
    called = "" if only_graphs else site.module
    module = f"{called}{path}".lstrip(".") if path.startswith(".") else path or called
    return site._replace(module=module, compiled=tuple(Frame(*each) for each in code.stacks[stack]))
