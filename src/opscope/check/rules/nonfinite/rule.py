"""See what each operator does with a NaN or an infinity."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from opscope.capture import patches, saves
from opscope.capture.faults import contained
from opscope.capture.hooks.calls import WRITES, Call, Operand, Operator, Screen
from opscope.capture.hooks.describing import describe_call
from opscope.capture.hooks.stack import calling_frame, user_line
from opscope.capture.tensors import tensors_in
from opscope.check.contents import is_finite
from opscope.check.journal import at_call, at_line
from opscope.check.rules import EXPORT, Rule, Stages, names
from opscope.check.rules.nonfinite.compiled import CompiledGraphs
from opscope.check.rules.nonfinite.flow import Flow, results_of
from opscope.check.rules.nonfinite.harms import Harms
from opscope.check.rules.nonfinite.sources import Scanned, Source, SourceKind, Spread, Taint
from opscope.check.rules.nonfinite.uses import Use, use_of_result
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
_MOST_BATCHES = 256  # that one worker logs


class Nonfinite(Rule):
    follows_data = True

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._flow = Flow(tools)
        self._taints = self._flow.taints
        self._harms = Harms(tools, self._flow)
        self._graphs = CompiledGraphs(tools, self._flow, self._leave_graph)
        self._batches = 0
        self._active = False
        self.node_begins = self._harms.note_backward
        tools.around_fetch(self._fetch)
        saves.observe(tools.session, self._note_saved)
        for method in () if tools.source.native else ("tolist", "numpy"):
            patches.after(tools.session, torch.Tensor, method, self._note_export)

    def activate(self, on: bool) -> None:
        self._graphs.activate(on)
        self._active = on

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
        self._harms.finish()
        self._flow.close()

    def _end(self, call: Call) -> None:
        results = results_of(call)
        bad = self._flow.not_finite(results)
        tainted = [o for o in call.inputs if self._taints.get(o.storage)] if self._taints else []
        if (bad or tainted) and self._graphs.is_running():
            return  # it reuses its buffers unseen, so only what it returns can be followed
        if call.operator.short_name == _LOSS_SCALING:
            self._skip_step(tainted)
        elif bad:
            if taint := self._flow.spread(call, results, bad):
                self._pass_on(call, taint, bad)
        else:
            met = [self._consume(call, operand, bool(results)) for operand in tainted]
            if not any(met):
                self._harms.go_on(call)
            if call.operator.writes:
                self._overwrite(call, results)
        self._harms.attend_while_waiting()

    def _begin_collective(self, call: Call) -> None:
        """The ranks that receive a NaN stay quiet, so the one that sends it must not."""
        sent = (o for o in call.inputs if o.role != Role.WRITE and self._taints.get(o.storage))
        is_wait = call.operator.short_name == "wait_tensor"
        bad = [] if is_wait else self._flow.not_finite(o for o in sent if o.layout.floating)
        taint = call.state[self] = self._flow.inherited(bad)
        if taint and _is_wrong(taint) and not taint.source.half:
            self._harms.report_unless_removed(
                taint.source, "it was sent to other ranks", at_call("sent", call)
            )

    def _end_collective(self, call: Call) -> None:
        """Its results cannot be scanned yet. They hold what was sent, or what others send."""
        taint = call.state.get(self)
        written = [o for o in call.after if o.role == Role.WRITE]
        for operand in (*written, *(o for o in call.outputs if o.role == Role.OUTPUT)):
            if operand.storage and taint:
                self._flow.mark(operand, taint)
            elif operand.storage and operand.whole:
                self._flow.unmark(operand)

    def _note_export(self, tensor: torch.Tensor, **_: Any) -> None:
        """A dispatch mode does not see the operator with which an export ends."""
        if self._active and self._taints and not self.tools.session.engine.thread.muted:  # type: ignore[attr-defined]
            call = describe_call(torch.ops.aten.resolve_neg.default, (tensor,), {})
            call.site = self.tools.session.engine.site()
            with self.contents.quietly():
                self._end(call)

    def _overwrite(self, call: Call, results: list[Operand]) -> None:
        for operand in results:
            if operand.whole and operand.storage in self._taints:
                self._flow.unmark(operand)
        if call.operator.short_name == "copy_" and len(call.after) == 2:
            copy, given = call.after
            if copy.storage and given.storage and copy.layout.dtype == "uint8":  # as by `deepcopy`
                self._flow.mark_copy(given, copy)

    def _skip_step(self, tainted: list[Operand]) -> None:
        for operand in tainted:
            if not (taint := self._taints.get(operand.storage)):
                continue
            if taint.source.backward:
                taint.source.ignored = True
            elif taint.nan and math.isnan(self.contents.extremes(operand)[0]):
                harm = "it reached the gradients, so that loss scaling skipped the step"
                self._harms.report_unless_removed(taint.source, harm, None)

    def _pass_on(self, call: Call, taint: Taint, bad: Scanned) -> None:
        """The operator's results are not finite."""
        source = taint.source
        if self._harms.is_settled(source):
            return
        leaves = [o for o, _ in bad if o.role in WRITES and self._is_weight(call, o)]
        written = [o for o in leaves if self._is_weight(call, o, torch.nn.Parameter)]
        if leaves and not written and taint.nan and taint.spread:  # maybe a sampler's position
            self._harms.report_unless_removed(
                source, "it reached a parameter", at_call("reached", call)
            )
        # A write through `.data`, or a checkpoint's own tensor, shows only when it is used.
        if not written and (source.backward or source.kind is SourceKind.ENTERED):
            given = (o for o in call.after if o.storage and o.layout.floating)
            weights = (o for o in given if self._is_weight(call, o, torch.nn.Parameter))
            written = [operand for operand, _ in self._flow.not_finite(weights)]
        self._harms.reach_weights(taint, written, at_call("reached", call))
        if call.operator.short_name in _RANKINGS and len(call.outputs) > 1 and _is_wrong(taint):
            self._harms.report_unless_removed(source, "it decided an index", at_call("read", call))
        self._harms.raise_early(taint)

    def _leave_graph(self, taint: Taint, weights: list[Operand], place: Place | None) -> None:
        self._harms.reach_weights(taint, weights, place)
        self._harms.raise_early(taint)

    def _consume(self, call: Call, operand: Operand, gave_floats: bool) -> bool:
        """The operator's results are all finite. Gives whether it met a value that is not."""
        name, taint = call.operator.short_name, self._taints.get(operand.storage)
        if not taint or not operand.layout.floating or operand.role == Role.VIEW:
            return False
        converts = bool(call.outputs) and call.outputs[0].role == Role.OUTPUT
        if call.operator.views and not converts and name not in (EXPORT, "detach"):
            return False
        source = taint.source
        found = (0, 0) if operand.role == Role.WRITE else self._flow.range_before(call, operand)
        if is_finite(found):
            if gave_floats:  # it was overwritten, or the program picks the finite part
                source.removed |= {True, False}
            return False
        taint = taint._replace(nan=math.isnan(found[0]))
        if call.failed:
            self._harms.stop(call, taint, f"it made {call.operator.name} fail")
        elif name == "detach":
            self._harms.raise_early(taint._replace(nan=False))
        elif name in _TO_PYTHON or name == EXPORT:
            self._read(call, operand, taint)
        elif name in _TESTS or name in _COMPARISONS:
            if owner(calling_frame().f_code.co_filename) == Owner.RUNTIME:
                self._harms.stop(call, taint, "torch refused it as an argument")
            else:
                with_itself = len(call.inputs) == 2 and call.inputs[0].impl == call.inputs[1].impl
                self._reject(call, operand, taint, name in _TESTS or with_itself)
        elif source.overflowed_at and _DIVISORS.get(name.rstrip("_")) == operand.position:
            if not self._loses_values(call, source):
                source.removed.add(False)
            elif not source.backward:
                harm = "dividing by it turned real values into zeros"
                self._harms.report(source, harm, at_call("divided", call))
        elif gave_floats or not taint.nan:
            source.removed |= {taint.nan, False}
        elif _is_wrong(taint) and name in _CHOICES:
            self._harms.report(source, "it decided an index", at_call("read", call))
        elif _is_wrong(taint):
            harm = f"it decided the result of {call.operator.name}"
            self._harms.report_unless_removed(source, harm, at_call("read", call))
        return True

    def _read(self, call: Call, operand: Operand, taint: Taint) -> None:
        """The value leaves torch, by `item()`, `tolist()`, `numpy()` or printing."""
        source, is_number = taint.source, call.operator.short_name != EXPORT
        if source.half or self._harms.is_settled(source):
            return
        if source.kind is SourceKind.MADE:
            harmful = taint.nan or is_number
        elif is_number and taint.spread and self._is_loss(call, operand):
            harmful = True
        elif not _is_wrong(taint):
            harmful = False
        else:  # a mean over missing values rightly lacks some of its elements, but not all
            lost = self.contents.count_not_finite(operand) == operand.layout.numel
            harmful = lost or taint.spread == Spread.THROUGH_A_MODEL
        if not harmful:
            return
        use = use_of_result(calling_frame())
        if use is Use.OTHER:
            self._harms.report(source, "the program read it as a number", at_call("read", call))
        else:
            self._reject(call, operand, taint, use is Use.TESTED)

    def _reject(self, call: Call, operand: Operand, taint: Taint, is_test: bool) -> None:
        """`is_test` says that the program asks whether it is finite, and is no mere comparison."""
        source = taint.source
        source.removed |= {taint.nan, False}
        source.tested_at.add(call.site)
        if is_test and self._is_loss(call, operand):
            self._harms.found_in_loss(call, taint)
        elif is_test:
            self._harms.stop(call, taint, "the program found it and failed", if_it_dies=True)

    def _loses_values(self, call: Call, source: Source) -> bool:
        """Whether a quotient would have been far from zero, had its divisor not overflowed."""
        dividend = call.inputs[0]
        if len(call.inputs) < 2 or not (dividend.storage and dividend.layout.floating):
            return True
        largest = max(map(abs, self._flow.range_before(call, dividend)))
        return largest > _NEGLIGIBLE * math.sqrt(source.overflowed_at)  # a norm is such a root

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

    def _fetch(self, fetcher: Any, index: Any, fetch: Callable[[], Any]) -> Any:
        batch = fetch()
        if self._active and self._batches < _MOST_BATCHES:
            self._note_batch(batch, index)
        return batch

    @contained
    def _note_batch(self, batch: Any, samples: Any) -> None:
        """Learn the number of the sample, and in a worker log what the receiver cannot know."""
        for operand, found in self._flow.scan(tensors_in(batch, attributes=True)).values():
            if not (taint := self._flow.taint_of(operand, found, None)):
                continue
            source, index = taint.source, self.contents.first_not_finite(operand, taint.nan)
            stacked = isinstance(samples, list) and operand.layout.shape[:1] == (len(samples),)
            if index and stacked and isinstance(samples[index[0]], int):
                source.evidence["sample"] = samples[index[0]]
            if torch.utils.data.get_worker_info():
                self._batches += 1
                name, places = self._flow.batch_name(operand), list(filter(None, source.places))
                facts = source.problem, source.op, source.origin, places, source.evidence
                self.journal.write(Sent(name, *facts))

    def _note_saved(self, storage: torch.UntypedStorage) -> None:
        taint = self._taints.get(storage._cdata) if self._active else None
        if taint and taint.nan and taint.spread == Spread.THROUGH_A_MODEL:
            self._harms.report_unless_removed(
                taint.source, "it was saved", at_line("saved", user_line())
            )


def _is_wrong(taint: Taint) -> bool:
    """Whether it is a NaN in a value that the program meant to compute."""
    return taint.nan and taint.spread > 0 and taint.source.kind is not SourceKind.WRITTEN
