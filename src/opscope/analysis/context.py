"""What every analysis starts from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from opscope.analysis.options import Options
from opscope.analysis.timeline import Timeline, allocated, device_names
from opscope.trace.model import Trace

T = TypeVar("T")


@dataclass(eq=False)
class Context:
    """A trace, with the results that several analyses need, each computed once."""

    trace: Trace
    options: Options
    _results: dict[Callable[[Context], Any], Any] = field(default_factory=dict, init=False)

    def once(self, compute: Callable[[Context], T]) -> T:
        """`compute(self)`, which is kept for whichever analysis asks next."""
        if compute not in self._results:
            self._results[compute] = compute(self)
        return self._results[compute]

    @cached_property
    def timelines(self) -> dict[str, Timeline]:
        return {device: allocated(self.trace, device) for device in device_names(self.trace)}
