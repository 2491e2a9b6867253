"""What every analysis starts from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from opscope.analysis.options import Options
from opscope.analysis.timeline import Timeline, allocated, device_names
from opscope.trace.model import Trace


@dataclass(eq=False)
class Context:
    """A trace, with the results that several analyses need, each computed once."""

    trace: Trace
    options: Options

    @cached_property
    def timelines(self) -> dict[str, Timeline]:
        return {device: allocated(self.trace, device) for device in device_names(self.trace)}
