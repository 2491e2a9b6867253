"""See operators from Python, on this thread and on those that it starts later."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.utils import _python_dispatch as modes

from opscope.capture import patches
from opscope.capture.fallback import guards

Observer = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # runs the operator itself

_installed: list[Interceptor] = []
_patches = contextlib.ExitStack()


class _Mode(modes.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__()
        self.interceptor = interceptor

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the decorator below does that, as older releases need

    @_disable_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.interceptor in _installed and _is_of_interest(func):
            return self.interceptor.observe(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def _is_of_interest(func: Any) -> bool:
    if torch._C._get_tracing_state():  # `jit.trace` would record the questions that observers ask
        return False
    return hasattr(func, "_schema") and func.namespace not in ("prim", "profiler")


class Interceptor:
    def __init__(self, observe: Observer) -> None:
        # torch imports this at a mode's first operator, which a fork could interrupt for good.
        import_module("torch._dynamo")
        self.observe = observe
        self.mode = _Mode(self)  # torch 2.8 frees a mode as it pops it, if nothing else holds it
        guards.allow_for(_Mode)
        if not _installed:
            patches.install(_patches, threading.Thread, "_bootstrap_inner", _intercepting)
        _installed.append(self)
        modes._push_mode(self.mode)

    def remove(self) -> None:
        """Other threads keep their mode, which then only passes operators on."""
        _installed.remove(self)
        if not _installed:
            _patches.close()
        stack = [modes._pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
        for mode in reversed(stack):
            if mode is not self.mode:
                modes._push_mode(mode)


def _intercepting(run: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    def run_intercepted(thread: threading.Thread) -> None:
        inherited = list(_installed)
        for interceptor in inherited:
            modes._push_mode(interceptor.mode)
        try:
            run(thread)
        finally:
            while inherited and torch._C._len_torch_dispatch_stack():
                modes._pop_mode()

    return run_intercepted


def schema_values(schema: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """One value for each argument of the schema, in its order."""
    rest = schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def flatten(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in a value, through lists and tuples however ragged, in order."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from flatten(item)
