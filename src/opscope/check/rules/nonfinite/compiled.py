"""Find the statement that made a NaN inside a graph that `torch.compile` has compiled.

Fused kernels run no operator, so only the graph's results and gradients are scanned. If one is not
finite, the graph that Dynamo captured is run again on copies, and followed as eager code is.
"""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opscope.capture import patches
from opscope.capture.compiling.observer import backend_classes
from opscope.capture.faults import contained
from opscope.capture.hooks.calls import Operand
from opscope.check.contents import Range, is_capturing
from opscope.check.graph import is_compiled
from opscope.check.journal import at_line
from opscope.check.rules.nonfinite.flow import Flow
from opscope.check.rules.nonfinite.replay import GraphCall, Origins, first_line, replay
from opscope.check.rules.nonfinite.sources import Spread, Taint
from opscope.check.tools import Tools
from opscope.log.notes.checks import Place

_FOLLOWED = "_opscope_followed"
_MOST_REPLAYS = 4  # for each graph and each way of not being finite; then the last answer stands


class _Thread(threading.local):
    depth = 0


_active: list[CompiledGraphs] = []  # Dynamo's cache, and so each wrapper, outlives a recording


class CompiledGraphs:
    def __init__(
        self,
        tools: Tools,
        flow: Flow,
        on_result: Callable[[Taint, list[Operand], Place | None], None],
    ) -> None:
        """`on_result` is given what a graph passed on, and the weights in which it did."""
        self._tools, self._flow, self._on_result = tools, flow, on_result
        self._thread = _Thread()
        self._replays: Counter[tuple[Any, ...]] = Counter()
        self._origins: dict[tuple[Any, ...], Origins] = {}
        for backend in backend_classes():
            patches.replace(tools.session, backend, "__call__", _wrap_backend)

    def activate(self, on: bool) -> None:
        _active[:] = [self] if on else []

    def is_running(self) -> bool:
        return self._thread.depth > 0 or hasattr(torch._C._current_autograd_node(), _FOLLOWED)

    def run(self, graph: torch.fx.GraphModule, compiled: Any, args: tuple[Any, ...]) -> Any:
        call = self._before(graph, args)
        self._thread.depth += 1
        try:
            outputs = compiled(*args)
        finally:
            self._thread.depth -= 1
        if call and isinstance(outputs, (list, tuple)):
            self._after(call, args, outputs)
        return outputs

    @contained
    def _before(self, graph: torch.fx.GraphModule, args: tuple[Any, ...]) -> GraphCall | None:
        tracing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        return (
            None if tracing or is_capturing() else GraphCall(self._tools, self._flow, graph, args)
        )

    @contained
    def _after(self, call: GraphCall, args: tuple[Any, ...], outputs: Sequence[Any]) -> None:
        changed = call.changed(args)
        unchanged = [value for value, new in zip(args, changed, strict=True) if new is None]
        self._trace(call, [*outputs, *changed], unchanged, None)
        with torch._C.DisableTorchFunction():
            graded = [t if torch.is_tensor(t) and t.requires_grad else None for t in outputs]
            # A view of a result is made again outside the graph's own node.
            bases = [t._base for t in graded if t is not None and t._base is not None]
            for node in {tensor.grad_fn for tensor in (*graded, *bases) if tensor is not None}:
                if node and is_compiled(node) and not hasattr(node, _FOLLOWED):
                    setattr(node, _FOLLOWED, True)
                    slots = [None if t is None else _slot(t, node) for t in graded]
                    node.register_hook(partial(_after_backward, call, slots))

    @contained
    def after_backward(
        self, call: GraphCall, slots: list[Any], results: tuple[Any, ...], given: tuple[Any, ...]
    ) -> None:
        gradients = [given[slot] if isinstance(slot, int) else slot for slot in slots]
        self._trace(call, results, given, gradients)
        call.release()

    def _trace(
        self,
        call: GraphCall,
        results: Sequence[Any],
        given: Sequence[Any],
        gradients: list[Any] | None,
    ) -> None:
        """Give each result that is not finite its source. `gradients` are the outputs' own."""
        if not (bad := self._flow.scan(results)):
            return
        backward, line = gradients is not None, first_line(call.graph)
        inherited = self._flow.inherited(list(self._flow.scan(given).values()))
        origins: Origins = {}
        if not (inherited and inherited.nan and inherited.source.reported):
            kinds = tuple((number, _is_nan(found)) for number, (_, found) in bad.items())
            key = call.graph, backward, kinds, inherited
            if self._replays[key] < _MOST_REPLAYS:
                self._replays[key] += 1
                self._origins[key] = replay(self._tools, self._flow, call, gradients)
            origins = self._origins[key]
        for number, (operand, found) in bad.items():
            nan = _is_nan(found)
            alike = [taint for taint in origins.values() if taint and taint.nan == nan]
            if not backward and number in origins:
                taint = origins[number]
            elif alike:
                taint = alike[0]
            elif inherited:
                taint = Taint(inherited.source, nan, Spread.THROUGH_A_MODEL)
            elif nan or backward:
                taint = self._flow.sources.made_in_graph(line, found, backward, call.is_half)
            else:
                taint = None  # most likely a mask
            self._flow.mark(operand, taint)
            if taint:
                tensor = results[number]
                with torch._C.DisableTorchFunction():
                    is_weight = tensor.requires_grad and tensor.is_leaf
                self._on_result(taint, [operand] if is_weight else [], at_line("reached", line))


def _is_nan(found: Range) -> bool:
    return math.isnan(found[0])


def _slot(output: torch.Tensor, node: Any) -> int | Any:
    """Which of the node's gradients is this output's. `...` if that is not known."""
    return output.output_nr if output.grad_fn is node else ...


def _after_backward(call: GraphCall, slots: list[Any], results: Any, given: Any) -> None:
    for graphs in _active:
        graphs.after_backward(call, slots, results, given)


def _wrap_backend(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    def compile_followed(backend: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = compile_graph(backend, graph, *args, **kwargs)

        def run(*inputs: Any) -> Any:
            return _active[0].run(graph, compiled, inputs) if _active else compiled(*inputs)

        return run if callable(compiled) else compiled

    return compile_followed
