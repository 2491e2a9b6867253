"""Run a captured graph again, operator by operator, leaving the program's state alone."""

from __future__ import annotations

import contextlib
import re
import threading
import warnings
from bisect import bisect_right
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opscope.capture.hooks.describing import describe_call, describe_results
from opscope.capture.hooks.stack import Line
from opscope.check.memory import Region
from opscope.check.rules.nonfinite.flow import Flow, results_of
from opscope.check.rules.nonfinite.sources import Taint
from opscope.check.tools import Tools
from opscope.common.paths import owner
from opscope.log.codes import Role

_MOST_COPIED = 1 << 28  # bytes of one call's inputs, kept on the host until its backward pass
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_PURE = ("aten", "prim", "prims", "profiler")  # others, as collectives, must not run twice

Origins = dict[int, Taint | None]  # of the results that are not finite, by their position


class _Tensor(NamedTuple):
    """An input, which this does not keep alive."""

    region: Region
    copy: torch.Tensor | None
    requires_grad: bool
    version: int


class GraphCall:
    """What it takes to make one call again."""

    def __init__(self, tools: Tools, flow: Flow, graph: Any, args: tuple[Any, ...]) -> None:
        self.graph, self.grad_enabled = graph, torch.is_grad_enabled()
        self.inputs: list[Any] = []
        self.repeatable = True
        self.autocast: dict[str, torch.dtype] = {}
        self._room = _MOST_COPIED
        with tools.contents.quietly():
            self.inputs = [self._remember(tools, flow, value) for value in args]
        layouts = (value.region.layout for value in self.inputs if isinstance(value, _Tensor))
        kinds = {(layout.device.partition(":")[0], layout.dtype) for layout in layouts}
        for device, _ in kinds:
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                self.autocast[device] = torch.get_autocast_dtype(device)
        half_inputs = any(dtype == "float16" for _, dtype in kinds)
        self.is_half = half_inputs or torch.float16 in self.autocast.values()

    def _remember(self, tools: Tools, flow: Flow, value: Any) -> Any:
        """Weights outlast the backward pass unchanged. Other inputs may not, and are copied."""
        if isinstance(value, (bool, int, float)):
            return value
        operand = tools.source.describe(value) if torch.is_tensor(value) else None
        if not operand or not operand.storage:
            self.repeatable = False
            return None
        copy, size = None, operand.layout.numel * operand.layout.itemsize
        if not isinstance(value, torch.nn.Parameter) and size <= self._room:
            copy, self._room = value.detach().to("cpu", copy=True), self._room - size
            if operand.layout.floating:
                flow.mark_copy(operand, tools.source.describe(copy))
        return _Tensor(
            Region.of(operand, tools.contents), copy, value.requires_grad, _version(value)
        )

    def changed(self, args: tuple[Any, ...]) -> list[Any]:
        """The inputs that the call has written, with None for the others."""
        found = []
        with torch._C.DisableTorchFunction():
            for value, kept in zip(args, self.inputs, strict=True):
                written = isinstance(kept, _Tensor) and _version(value) != kept.version
                self.repeatable &= not (written and kept.copy is None)
                found.append(value if written else None)
        return found

    def release(self) -> None:
        self.inputs, self.repeatable = [], False


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def replay(tools: Tools, flow: Flow, call: GraphCall, gradients: list[Any] | None) -> Origins:
    """Of the outputs and then the inputs, or with `gradients` of the inputs' gradients.

    It is empty if the graph cannot be run again. A thread of its own keeps the graph from the
    program's grad mode, autocast and saved-tensor hooks, even if it stops halfway.
    """
    origins: Origins = {}

    def run() -> None:
        tools.session.engine.mute(True)
        try:
            with contextlib.suppress(Exception):
                origins.update(_Replay(tools, flow, call).origins(gradients))
        finally:
            tools.session.engine.mute(False)

    if call.repeatable:
        devices = {
            torch.device(v.region.layout.device) for v in call.inputs if isinstance(v, _Tensor)
        }
        with contextlib.ExitStack() as stack:
            stack.enter_context(tools.contents.quietly())
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            for device in (device for device in devices if device.type != "cpu"):
                module = torch.get_device_module(device)
                stack.callback(module.set_rng_state, module.get_rng_state(device), device)
            thread = threading.Thread(target=run, name="opscope-replay")
            thread.start()
            thread.join()
    return origins


class _Replay(torch.fx.Interpreter):
    def __init__(self, tools: Tools, flow: Flow, call: GraphCall) -> None:
        super().__init__(call.graph)
        self.tools, self.flow, self.call = tools, flow, call
        self.line = first_line(call.graph)
        self.first_nodes: list[int] = []  # for each statement, its first autograd node's number
        self.lines: list[Line | None] = []

    def origins(self, gradients: list[Any] | None) -> Origins:
        with _Follow(self), torch.autograd.set_multithreading_enabled(False):
            leaves = list(map(self._rebuild, self.call.inputs))
            with contextlib.ExitStack() as stack:
                for device, dtype in self.call.autocast.items():
                    stack.enter_context(torch.autocast(device, dtype))
                stack.enter_context(torch.set_grad_enabled(self.call.grad_enabled))
                # The graph may write an input that was no leaf.
                pairs = zip(leaves, self.call.inputs, strict=True)
                inputs = [
                    v.clone() if getattr(kept, "copy", None) is not None else v for v, kept in pairs
                ]
                outputs = self.run(*inputs)
            results = [*outputs, *inputs]
            if gradients is not None:
                results = _differentiate(outputs, gradients, leaves)
        scanned = self.flow.scan(results)
        return {number: self.flow.taints.get(o.storage) for number, (o, _) in scanned.items()}

    def _rebuild(self, value: Any) -> Any:
        if not isinstance(value, _Tensor):
            return value
        if value.copy is not None:
            tensor = value.copy.to(value.region.layout.device, copy=True)
        elif operand := self.tools.revisit(value.region):
            tensor = self.tools.source.tensor(operand).clone()
        else:
            raise LookupError("an input has been freed")
        return tensor.requires_grad_(value.requires_grad)

    def run_node(self, node: torch.fx.Node) -> Any:
        self.line = _line_of(node) or self.line
        self.first_nodes.append(torch._C._autograd._get_sequence_nr())
        self.lines.append(self.line)
        return super().run_node(node)

    def running_line(self) -> Line | None:
        """In backward, the forward statement."""
        if (node := torch._C._current_autograd_node()) is None:
            return self.line
        return self.lines[max(bisect_right(self.first_nodes, node._sequence_nr()) - 1, 0)]


def _differentiate(outputs: Any, gradients: list[Any], leaves: list[Any]) -> list[Any]:
    pairs = [
        (output, torch.ones_like(output) if gradient is ... else gradient)
        for output, gradient in zip(outputs, gradients, strict=True)
        if gradient is not None and output.requires_grad
    ]
    wanted = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.requires_grad]
    roots, seeds = zip(*pairs, strict=True)
    return list(torch.autograd.grad(roots, wanted, seeds, allow_unused=True))


class _Follow(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, replaying: _Replay) -> None:
        super().__init__()
        self._replay = replaying

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(func, "_schema") or func.namespace not in _PURE:
            raise NotImplementedError(f"{func} may have effects beyond its results")
        flow, call = self._replay.flow, describe_call(func, args, kwargs or {})
        flow.sources.thread.replayed = self._replay.running_line()
        flow.begin(call)
        result = func(*args, **(kwargs or {}))
        call.after, call.outputs = describe_results(call, result) or ((), ())
        results = results_of(call) if call.operator.output_role != Role.EMPTY else []
        if bad := flow.not_finite(results):
            flow.spread(call, results, bad)
        return result


def first_line(graph: Any) -> Line | None:
    steps = (node for node in graph.graph.nodes if node.op != "placeholder")
    return next(filter(None, map(_line_of, steps)), None)


def _line_of(node: torch.fx.Node) -> Line | None:
    """The innermost frame of the user's code, or else of a library."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    file, line = min(reversed(frames), key=lambda frame: owner(frame[0]), default=("", 0))
    return (file, int(line)) if file else None
