"""A NaN or an infinity that does harm, reported where it began.

Having one is often harmless: torch's own gradient formulas divide by zero and mask the result, a
sampler rejects a wild proposal, and a table marks what is missing. So `flow` follows each one, and
this module decides from what the program does with it.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from opscope.capture import patches
from opscope.capture.faults import contained
from opscope.capture.hooks.calls import WRITES, Call, Operand, Operator, Screen
from opscope.capture.hooks.delivery import describe_call
from opscope.capture.hooks.stack import calling_frame, user_line
from opscope.capture.tensors import tensors_in
from opscope.check.contents import is_finite
from opscope.check.journal import at_call, at_line
from opscope.check.memory import Region
from opscope.check.rules import EXPORT, Rule, Stages, names
from opscope.check.rules.nonfinite.compiled import CompiledGraphs
from opscope.check.rules.nonfinite.flow import (
    Birth,
    Carried,
    Flow,
    Scanned,
    Source,
    Spread,
    results_of,
)
from opscope.check.syntax import Use, gives_up_on_nan, use_of_result
from opscope.check.tools import Tools
from opscope.common.paths import Owner, owner
from opscope.log.codes import Role
from opscope.log.notes.checks import Place, Sent

_ENTRIES = ("aten::lift_fresh", "aten::set_")
_TO_PYTHON = names("item _local_scalar_dense")
_LOSS_SCALING = "_amp_foreach_non_finite_check_and_unscale_"
_TESTS = names("isnan isinf isfinite isposinf isneginf")
_COMPARISONS = names("""
    gt ge lt le eq ne greater greater_equal less less_equal not_equal isclose allclose equal
""")
_CHOICES = names("argmax argmin")
_RANKINGS = names("max min topk sort kthvalue median mode")  # values, with their indices
_DIVISORS = {"div": 1, "true_divide": 1, "rsqrt": 0, "reciprocal": 0}  # the argument's position
_NEGLIGIBLE = 1e-6
_MOST_WEIGHTS_KEPT = 8
_MOST_BATCHES = 256  # that one worker logs
_MOST_SKIPPED = 4  # losses in a row; with more, training has in effect stopped


class _Harm(NamedTuple):
    """One that counts only if nothing shows otherwise by the end of the recording."""

    source: Source
    text: str
    place: Place | None
    if_it_dies: bool = False
    times: int = 1


class Nonfinite(Rule):
    follows_data = True

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._flow = Flow(tools)
        self._carried = self._flow.carried
        self._graphs = CompiledGraphs(tools, self._flow, self._leave_graph)
        self._strict = tools.session.settings.strict
        self._unmasked: dict[Source, _Harm] = {}  # NaNs that got out of sight, as in a file
        self._stops: dict[tuple[int, Operator], _Harm] = {}  # tests that have not passed since
        self._spoiled: dict[Source, list[Region]] = {}  # weights, while that is its only harm
        self._attention: object = None  # while one of those two waits for finite values
        self._batches = 0
        self._differentiated = False
        self.node_begins = self._note_backward
        self._earlier_error = getattr(sys, "last_value", None)
        tools.around_fetch(self._fetch)
        _observe_saving()
        for method in () if tools.source.native else ("tolist", "numpy"):
            patches.after(tools.session, torch.Tensor, method, self._note_export)

    def activate(self, on: bool) -> None:
        self._graphs.activate(on)
        _active[:] = [self] if on else []

    def screen(self, operator: Operator) -> Screen:
        if operator.base_name in _ENTRIES:
            return Screen.DELIVER
        return Screen.NOTHING if operator.output_role == Role.EMPTY else Screen.FINITE

    def stages(self, operator: Operator) -> Stages:
        if operator.collective:
            return self._begin_collective, self._end_collective
        computes = operator.custom or operator.namespace == "aten"
        if operator.output_role == Role.EMPTY or not computes:
            return None, None
        if operator.base_name in _ENTRIES:
            return None, self._flow.note_entry
        return self._flow.begin if Role.UPDATE in operator.roles else None, self._end

    def finish(self) -> None:
        for source in list(self._spoiled):
            self._withdraw_if_restored(source, freed_too=False)
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        died = isinstance(error, Exception) and error is not self._earlier_error
        for harm in self._stops.values():
            skips = harm.source.recovered and harm.times <= _MOST_SKIPPED
            if died or not (harm.if_it_dies or skips):
                self._report(harm.source, harm.text, harm.place)
        for harm in self._unmasked.values():
            if not _was_removed(harm.source, nan=True):
                self._report(harm.source, harm.text, harm.place)
        # A worker's receiver answers for what it holds.
        for source, nan in [] if torch.utils.data.get_worker_info() else self._left_over():
            suspect = source.birth is Birth.MADE and source.noticeable and not source.half
            if suspect and (nan or source.value == "inf") and not _was_removed(source, nan):
                self._report(source, "nothing removed it", None, "error" if nan else "warning")
        self._flow.close()
        self._attention = None

    def _left_over(self) -> list[tuple[Source, bool]]:
        """Each with whether it is a NaN.

        A program that rejects NaNs drops much else along with them, and so does one that computes
        a value only for its gradient. In any other, what was dropped may have left unseen.
        """
        alive = [(each.source, each.nan) for each in filter(None, list(self._carried.values()))]
        sources = self._flow.sources
        if any(source.tested_at for source in sources):
            return alive
        return alive + [
            (source, True)
            for source in sources
            if source.value == "NaN" or source.became_nan
            if not (source.compiled or (source.differentiable and self._differentiated))
        ]

    def _note_backward(self) -> None:
        self._differentiated = True

    def _end(self, call: Call) -> None:
        results = results_of(call)
        bad = self._flow.not_finite(results)
        carriers = [o for o in call.inputs if self._carried.get(o.storage)] if self._carried else []
        if (bad or carriers) and self._graphs.is_running():
            return  # it reuses its buffers unseen, so only what it returns can be followed
        if call.operator.short_name == _LOSS_SCALING:
            self._skip_step(call, carriers)
        elif bad:
            if carried := self._flow.spread(call, results, bad):
                self._pass_on(call, carried, bad)
        else:
            met = [self._consume(call, operand, bool(results)) for operand in carriers]
            if (self._stops or self._spoiled) and not any(met):
                self._go_on(call)
            if call.operator.writes:
                self._overwrite(call, results)
        if bool(self._stops or self._spoiled) != bool(self._attention):
            self._attention = None if self._attention else self.tools.source.attend()

    def _begin_collective(self, call: Call) -> None:
        """The ranks that receive a NaN stay quiet, so the one that sends it must not."""
        sent = (o for o in call.inputs if o.role != Role.WRITE and self._carried.get(o.storage))
        is_wait = call.operator.short_name == "wait_tensor"
        bad = [] if is_wait else self._flow.not_finite(o for o in sent if o.layout.floating)
        carried = call.state[self] = self._flow.inherited(bad)
        if carried and _is_wrong(carried) and not carried.source.half:
            harm = _Harm(carried.source, "it was sent to other ranks", at_call("sent", call))
            self._unmasked.setdefault(carried.source, harm)

    def _end_collective(self, call: Call) -> None:
        """Its results cannot be scanned yet. They hold what was sent, or what others send."""
        carried = call.state.get(self)
        written = [o for o in call.after if o.role == Role.WRITE]
        for operand in (*written, *(o for o in call.outputs if o.role == Role.OUTPUT)):
            if operand.storage and carried:
                self._flow.mark(operand, carried)
            elif operand.storage and operand.whole:
                self._flow.unmark(operand)

    def _note_export(self, tensor: torch.Tensor, **_: Any) -> None:
        """A dispatch mode does not see the operator with which an export ends."""
        if _active and self._carried and not self.tools.session.engine.thread.muted:  # type: ignore[attr-defined]
            call = describe_call(torch.ops.aten.resolve_neg.default, (tensor,), {})
            call.site = self.tools.session.engine.site()
            with self.contents.quietly():
                self._end(call)

    def _overwrite(self, call: Call, results: list[Operand]) -> None:
        for operand in results:
            if operand.whole and operand.storage in self._carried:
                self._flow.unmark(operand)
        if call.operator.short_name == "copy_" and len(call.after) == 2:
            copy, given = call.after
            if copy.storage and given.storage and copy.layout.dtype == "uint8":  # as by `deepcopy`
                self._flow.mark_copy(given, copy)

    def _skip_step(self, call: Call, carriers: list[Operand]) -> None:
        for operand in carriers:
            if not (carried := self._carried.get(operand.storage)):
                continue
            if carried.source.backward:
                carried.source.forgiven = True
            elif carried.nan and math.isnan(self.contents.extremes(operand)[0]):
                harm = "it reached the gradients, so that loss scaling skipped the step"
                self._unmasked.setdefault(carried.source, _Harm(carried.source, harm, None))

    def _pass_on(self, call: Call, carried: Carried, bad: Scanned) -> None:
        """The operator's results are not finite."""
        source = carried.source
        if source.reported and source not in self._spoiled and not self._strict:
            return
        leaves = [o for o, _ in bad if o.role in WRITES and self._is_weight(call, o)]
        written = [o for o in leaves if self._is_weight(call, o, torch.nn.Parameter)]
        if leaves and not written and carried.nan and carried.spread:  # maybe a sampler's position
            harm = _Harm(source, "it reached a parameter", at_call("reached", call))
            self._unmasked.setdefault(source, harm)
        # A write through `.data`, or a checkpoint's own tensor, shows only when it is used.
        if not written and (source.backward or source.birth is Birth.ENTERED):
            given = (o for o in call.after if o.storage and o.layout.floating)
            weights = (o for o in given if self._is_weight(call, o, torch.nn.Parameter))
            written = [operand for operand, _ in self._flow.not_finite(weights)]
        self._reach_weights(carried, written, at_call("reached", call))
        if call.operator.short_name in _RANKINGS and len(call.outputs) > 1 and _is_wrong(carried):
            harm = _Harm(source, "it decided an index", at_call("read", call))
            self._unmasked.setdefault(source, harm)
        self._raise_early(carried)

    def _leave_graph(self, carried: Carried, weights: list[Operand], place: Place | None) -> None:
        self._reach_weights(carried, weights, place)
        self._raise_early(carried)

    def _reach_weights(self, carried: Carried, weights: list[Operand], place: Place | None) -> None:
        source = carried.source
        is_mask = source.value == "-inf" and not (carried.nan or source.backward)
        is_placeholder = source.birth is Birth.WRITTEN and not carried.spread
        if not weights or is_mask or is_placeholder or source.recovered:
            return
        if not source.reported or self._strict:
            as_it_entered = not carried.spread or weights[0].storage not in self._carried
            if source.birth is Birth.ENTERED and as_it_entered:
                source.problem = "nonfinite.checkpoint"
            self._report(source, "it reached a parameter", place)
            self._spoiled[source] = []
        if (kept := self._spoiled.get(source)) is not None:
            room = _MOST_WEIGHTS_KEPT - len(kept)
            kept += [Region.of(operand, self.contents) for operand in weights[:room]]

    def _consume(self, call: Call, operand: Operand, gave_floats: bool) -> bool:
        """The operator's results are all finite. Gives whether it met a value that is not."""
        name, carried = call.operator.short_name, self._carried.get(operand.storage)
        if not carried or not operand.layout.floating or operand.role == Role.VIEW:
            return False
        converts = bool(call.outputs) and call.outputs[0].role == Role.OUTPUT
        if call.operator.views and not converts and name not in (EXPORT, "detach"):
            return False
        source = carried.source
        found = (0, 0) if operand.role == Role.WRITE else self._flow.range_before(call, operand)
        if is_finite(found):
            if gave_floats:  # it was overwritten, or the program picks the finite part
                source.removed |= {True, False}
            return False
        carried = carried._replace(nan=math.isnan(found[0]))
        if call.failed:
            self._stop(call, carried, f"it made {call.operator.name} fail")
        elif name == "detach":
            self._raise_early(carried._replace(nan=False))
        elif name in _TO_PYTHON or name == EXPORT:
            self._read(call, operand, carried)
        elif name in _TESTS or name in _COMPARISONS:
            if owner(calling_frame().f_code.co_filename) == Owner.RUNTIME:
                self._stop(call, carried, "torch refused it as an argument")
            else:
                with_itself = len(call.inputs) == 2 and call.inputs[0].impl == call.inputs[1].impl
                self._reject(call, operand, carried, name in _TESTS or with_itself)
        elif source.overflowed_at and _DIVISORS.get(name.rstrip("_")) == operand.position:
            if not self._loses_values(call, source):
                source.removed.add(False)
            elif not source.backward:
                harm = "dividing by it turned real values into zeros"
                self._report(source, harm, at_call("divided", call))
        elif gave_floats or not carried.nan:
            source.removed |= {carried.nan, False}
        elif _is_wrong(carried) and name in _CHOICES:
            self._report(source, "it decided an index", at_call("read", call))
        elif _is_wrong(carried):
            harm = f"it decided the result of {call.operator.name}"
            self._unmasked.setdefault(source, _Harm(source, harm, at_call("read", call)))
        return True

    def _read(self, call: Call, operand: Operand, carried: Carried) -> None:
        """The value leaves torch, by `item()`, `tolist()`, `numpy()` or printing."""
        source, is_number = carried.source, call.operator.short_name != EXPORT
        if source.half or (source.reported and source not in self._spoiled and not self._strict):
            return
        if source.birth is Birth.MADE:
            harmful = carried.nan or is_number
        elif is_number and carried.spread and self._is_loss(call, operand):
            harmful = True
        elif not _is_wrong(carried):
            harmful = False
        else:  # a mean over missing values rightly lacks some of its elements, but not all
            lost = self.contents.count_not_finite(operand) == operand.layout.numel
            harmful = lost or carried.spread == Spread.THROUGH_A_MODEL
        if not harmful:
            return
        use = use_of_result(calling_frame())
        if use is Use.OTHER:
            self._report(source, "the program read it as a number", at_call("read", call))
        else:
            self._reject(call, operand, carried, use is Use.TESTED)

    def _reject(self, call: Call, operand: Operand, carried: Carried, is_test: bool) -> None:
        """`is_test` says that the program asks whether it is finite, and is no mere comparison."""
        source = carried.source
        source.removed |= {carried.nan, False}
        source.tested_at.add(call.site)
        if is_test and self._is_loss(call, operand):
            earlier = self._stops.get((call.site, call.operator))
            if earlier and not earlier.if_it_dies:
                return
            skipped = earlier.times if earlier else 0
            final = skipped >= _MOST_SKIPPED or gives_up_on_nan(calling_frame())
            self._stop(call, carried, "it reached the loss, and training stopped", not final)
        elif is_test:
            self._stop(call, carried, "the program found it and failed", if_it_dies=True)

    def _stop(self, call: Call, carried: Carried, text: str, if_it_dies: bool = False) -> None:
        """The program may end over this, unless the same call is later given finite values."""
        key, place = (call.site, call.operator), at_call("found", call)
        times = self._stops[key].times + 1 if key in self._stops else 1
        if not carried.source.half:
            harmless = if_it_dies or not carried.spread
            self._stops[key] = _Harm(carried.source, text, place, harmless, times)

    def _go_on(self, call: Call) -> None:
        if harm := self._stops.pop((call.site, call.operator), None):
            harm.source.recovered |= harm.source not in self._spoiled
        for source in list(self._spoiled):
            if any(call.site in each.tested_at for each in source.successors()):
                self._withdraw_if_restored(source, freed_too=True)

    def _withdraw_if_restored(self, source: Source, freed_too: bool) -> None:
        """As when a sampler that works in place goes back to its last position."""
        if not any(each.tested_at for each in source.successors()):
            return
        weights = [self.tools.revisit(region) for region in self._spoiled[source]]
        if (freed_too or all(weights)) and not self._flow.not_finite(filter(None, weights)):
            del self._spoiled[source]
            source.recovered, source.reported = True, False
            self.journal.withdraw(source)

    def _loses_values(self, call: Call, source: Source) -> bool:
        """Whether a quotient would have been far from zero, had its divisor not overflowed."""
        dividend = call.inputs[0]
        if len(call.inputs) < 2 or not (dividend.storage and dividend.layout.floating):
            return True
        largest = max(map(abs, self._flow.range_before(call, dividend)))
        return largest > _NEGLIGIBLE * math.sqrt(source.overflowed_at)  # a norm is such a root

    def _raise_early(self, carried: Carried) -> None:
        """Strict mode cannot wait for harm: it stops at a forward NaN, and at a spoiled `.grad`."""
        source = carried.source
        if not self._strict or source.half:
            return
        node = torch._C._current_autograd_node()
        if node is None and carried.nan and source.noticeable and source.birth is Birth.MADE:
            self._report(source, "strict mode allows none", None)
        elif node is not None and node.name().endswith("AccumulateGrad"):
            self._report(source, "it reached a gradient", None)

    def _is_weight(self, call: Call, operand: Operand, kind: type = torch.Tensor) -> bool:
        if call.outer and call.outer.operator is call.operator:  # a DTensor's, on its shard
            wholes = (o for o in call.outer.inputs if o.opaque and o.position == operand.position)
            if any(self._is_weight(call.outer, whole, kind) for whole in wholes):
                return True
        tensor = self.tools.tensor(call, operand)
        with torch._C.DisableTorchFunction():
            return tensor.requires_grad and tensor.is_leaf and isinstance(tensor, kind)

    def _is_loss(self, call: Call, operand: Operand) -> bool:
        with torch._C.DisableTorchFunction():
            return operand.layout.numel == 1 and self.tools.tensor(call, operand).requires_grad

    def _report(
        self, source: Source, harm: str, where: Place | None, severity: str = "error"
    ) -> None:
        self._spoiled.pop(source, None)
        if source.forgiven or (source.reported and not self._strict):
            return
        source.reported = True
        became = ", which later became NaN" if source.became_nan else ""
        step = {} if source.birth is Birth.MADE else {"step": self.tools.session.step}
        self.journal.report(
            source,
            source.problem,
            source.op,
            f"{source.origin}{became}, and {harm}.",
            [*source.places, *source.became_nan, where],
            source.evidence | step,
            severity,
            batch=source.batch,
        )

    def _fetch(self, fetcher: Any, index: Any, fetch: Callable[[], Any]) -> Any:
        batch = fetch()
        if _active and self._batches < _MOST_BATCHES:
            self._note_batch(batch, index)
        return batch

    @contained
    def _note_batch(self, batch: Any, samples: Any) -> None:
        """Learn the number of the sample, and in a worker log what the receiver cannot know."""
        for operand, found in self._flow.scan(tensors_in(batch, attributes=True)).values():
            if not (carried := self._flow.carried_by(operand, found, None)):
                continue
            source, index = carried.source, self.contents.first_not_finite(operand, carried.nan)
            stacked = isinstance(samples, list) and operand.layout.shape[:1] == (len(samples),)
            if index and stacked and isinstance(samples[index[0]], int):
                source.evidence["sample"] = samples[index[0]]
            if torch.utils.data.get_worker_info():
                self._batches += 1
                name, places = self._flow.batch_name(operand), list(filter(None, source.places))
                facts = source.problem, source.op, source.origin, places, source.evidence
                self.journal.write(Sent(name, *facts))

    def note_saved(self, storage: Any) -> None:
        carried = self._carried.get(getattr(storage, "_untyped_storage", storage)._cdata)
        if carried and carried.nan and carried.spread == Spread.THROUGH_A_MODEL:
            harm = _Harm(carried.source, "it was saved", at_line("saved", user_line()))
            self._unmasked.setdefault(carried.source, harm)


def _is_wrong(carried: Carried) -> bool:
    """Whether it is a NaN in a value that the program meant to compute."""
    return carried.nan and carried.spread > 0 and carried.source.birth is not Birth.WRITTEN


def _was_removed(source: Source, nan: bool) -> bool:
    return any(nan in each.removed for each in source.successors())


_active: list[Nonfinite] = []


@cache
def _observe_saving() -> None:
    """torch asks each tagger in turn where a storage is, until one answers. This one never does."""

    @contained
    def tag(storage: Any) -> None:
        for rule in _active:
            rule.note_saved(storage)

    torch.serialization.register_package(1 - sys.maxsize, tag, lambda storage, location: None)
