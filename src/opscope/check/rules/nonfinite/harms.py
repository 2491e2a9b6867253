"""Report the harm that a NaN or an infinity did, or hold it back while the program may recover."""

from __future__ import annotations

import sys
from typing import NamedTuple

import torch
from torch.utils.data._utils import worker

from opscope.capture import patches
from opscope.capture.hooks.calls import Call, Operand, Operator
from opscope.capture.hooks.stack import calling_frame
from opscope.check.journal import at_call
from opscope.check.memory import Region
from opscope.check.rules.nonfinite.flow import Flow
from opscope.check.rules.nonfinite.sources import Source, SourceKind, Taint
from opscope.check.rules.nonfinite.uses import gives_up_on_nan
from opscope.check.tools import Tools
from opscope.log.notes.checks import Place

_MOST_WEIGHTS_KEPT = 8
_MOST_SKIPPED = 4  # losses in a row; with more, training has in effect stopped


class _Harm(NamedTuple):
    """One that counts only if nothing shows otherwise by the end of the recording."""

    source: Source
    text: str
    place: Place | None
    if_it_dies: bool = False
    times: int = 1


class Harms:
    def __init__(self, tools: Tools, flow: Flow) -> None:
        self._tools, self._flow = tools, flow
        self._strict = tools.session.settings.strict
        self._unmasked: dict[Source, _Harm] = {}  # NaNs that got out of sight, as in a file
        self._stops: dict[tuple[int, Operator], _Harm] = {}  # tests that have not passed since
        self._spoiled: dict[Source, list[Region]] = {}  # weights, while that is its only harm
        self._attention: object = None  # while one of those two waits for finite values
        self._differentiated = False
        self._earlier_error = getattr(sys, "last_value", None)
        # torch 2.14 forgets that a process is a worker when its loop ends, before `finish`.
        self._is_worker = worker.get_worker_info() is not None
        patches.after(tools.session, worker.WorkerInfo, "__init__", self._note_worker)

    def _note_worker(self, *_: object, **__: object) -> None:
        self._is_worker = True

    def report(
        self, source: Source, harm: str, where: Place | None, severity: str = "error"
    ) -> None:
        self._spoiled.pop(source, None)
        if source.ignored or (source.reported and not self._strict):
            return
        source.reported = True
        became = ", which later became NaN" if source.became_nan else ""
        step = {} if source.kind is SourceKind.MADE else {"step": self._tools.session.step}
        self._tools.journal.report(
            source,
            source.problem,
            source.op,
            f"{source.origin}{became}, and {harm}.",
            [*source.places, *source.became_nan, where],
            source.evidence | step,
            severity,
            batch=source.batch,
        )

    def is_settled(self, source: Source) -> bool:
        """Whether nothing that the program does with it can change its finding."""
        return source.reported and source not in self._spoiled and not self._strict

    def report_unless_removed(self, source: Source, text: str, place: Place | None) -> None:
        self._unmasked.setdefault(source, _Harm(source, text, place))

    def raise_early(self, taint: Taint) -> None:
        """Strict mode cannot wait for harm: it stops at a forward NaN, and at a spoiled `.grad`."""
        source = taint.source
        if not self._strict or source.half:
            return
        node = torch._C._current_autograd_node()
        if node is None and taint.nan and source.noticeable and source.kind is SourceKind.MADE:
            self.report(source, "strict mode allows none", None)
        elif node is not None and node.name().endswith("AccumulateGrad"):
            self.report(source, "it reached a gradient", None)

    def reach_weights(self, taint: Taint, weights: list[Operand], place: Place | None) -> None:
        source = taint.source
        is_mask = source.value == "-inf" and not (taint.nan or source.backward)
        is_placeholder = source.kind is SourceKind.WRITTEN and not taint.spread
        if not weights or is_mask or is_placeholder or source.recovered:
            return
        if not source.reported or self._strict:
            as_it_entered = not taint.spread or weights[0].storage not in self._flow.taints
            if source.kind is SourceKind.ENTERED and as_it_entered:
                source.problem = "nonfinite.checkpoint"
            self.report(source, "it reached a parameter", place)
            self._spoiled[source] = []
        if (kept := self._spoiled.get(source)) is not None:
            room = _MOST_WEIGHTS_KEPT - len(kept)
            kept += [Region.of(operand, self._tools.contents) for operand in weights[:room]]

    def found_in_loss(self, call: Call, taint: Taint) -> None:
        """The program's own test has failed, and it may skip the step or give up."""
        earlier = self._stops.get((call.site, call.operator))
        if earlier and not earlier.if_it_dies:
            return
        skipped = earlier.times if earlier else 0
        final = skipped >= _MOST_SKIPPED or gives_up_on_nan(calling_frame())
        self.stop(call, taint, "it reached the loss, and training stopped", not final)

    def stop(self, call: Call, taint: Taint, text: str, if_it_dies: bool = False) -> None:
        """The program may end over this, unless the same call is later given finite values."""
        key, place = (call.site, call.operator), at_call("found", call)
        times = self._stops[key].times + 1 if key in self._stops else 1
        if not taint.source.half:
            harmless = if_it_dies or not taint.spread
            self._stops[key] = _Harm(taint.source, text, place, harmless, times)

    def go_on(self, call: Call) -> None:
        """The operator met only finite values."""
        if harm := self._stops.pop((call.site, call.operator), None):
            harm.source.recovered |= harm.source not in self._spoiled
        for source in list(self._spoiled):
            if any(call.site in each.tested_at for each in source.successors()):
                self._withdraw_if_restored(source, freed_too=True)

    def _withdraw_if_restored(self, source: Source, freed_too: bool) -> None:
        """As when a sampler that works in place goes back to its last position."""
        if not any(each.tested_at for each in source.successors()):
            return
        weights = [self._tools.revisit(region) for region in self._spoiled[source]]
        if (freed_too or all(weights)) and not self._flow.not_finite(filter(None, weights)):
            del self._spoiled[source]
            source.recovered, source.reported = True, False
            self._tools.journal.withdraw(source)

    def attend_while_waiting(self) -> None:
        """Only operators with finite values can show a recovery, and those are screened out."""
        if bool(self._stops or self._spoiled) != bool(self._attention):
            self._attention = None if self._attention else self._tools.source.attend()

    def finish(self) -> None:
        for source in list(self._spoiled):
            self._withdraw_if_restored(source, freed_too=False)
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        died = isinstance(error, Exception) and error is not self._earlier_error
        for harm in self._stops.values():
            skips = harm.source.recovered and harm.times <= _MOST_SKIPPED
            if died or not (harm.if_it_dies or skips):
                self.report(harm.source, harm.text, harm.place)
        for harm in self._unmasked.values():
            if not _was_removed(harm.source, nan=True):
                self.report(harm.source, harm.text, harm.place)
        # A worker's receiver answers for what it holds.
        for source, nan in [] if self._is_worker else self._left_over():
            suspect = source.kind is SourceKind.MADE and source.noticeable and not source.half
            if suspect and (nan or source.value == "inf") and not _was_removed(source, nan):
                self.report(source, "nothing removed it", None, "error" if nan else "warning")
        self._attention = None

    def _left_over(self) -> list[tuple[Source, bool]]:
        """Each with whether it is a NaN.

        A program that rejects NaNs drops much else along with them, and so does one that computes
        a value only for its gradient. In any other, what was dropped may have left unseen.
        """
        alive = [(each.source, each.nan) for each in filter(None, list(self._flow.taints.values()))]
        sources = self._flow.sources.all()
        if any(source.tested_at for source in sources):
            return alive
        return alive + [
            (source, True)
            for source in sources
            if source.value == "NaN" or source.became_nan
            if not (source.compiled or (source.differentiable and self._differentiated))
        ]

    def note_backward(self) -> None:
        self._differentiated = True


def _was_removed(source: Source, nan: bool) -> bool:
    return any(nan in each.removed for each in source.successors())
