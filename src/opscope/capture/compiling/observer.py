"""Hear of each compilation, and of each file of code that it generates or loads."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from opscope.capture import patches
from opscope.capture.compiling.statements import Statement, of_fx_code, of_graph, of_inductor_code
from opscope.capture.faults import contained
from opscope.capture.session import Session
from opscope.common.secrets import mask_text
from opscope.log.notes.compiling import Compilation, GeneratedCode

_GRAPHS_KEPT = 256  # until their backward has been compiled

_described: dict[str, GeneratedCode] = {}  # by file: compiled code outlives a recording


def attach(session: Session) -> None:
    if session.forked:  # a worker seldom compiles, and should not log its parent's code again
        _described.clear()
    compiler = _Compiler(session)
    if "torch._dynamo" in sys.modules:
        compiler.watch()
        return
    for backend in backend_classes():
        patches.after(session, backend, "__init__", lambda *_, **__: compiler.watch())


def backend_classes() -> list[type]:
    """Each call of `torch.compile` makes an instance of one, which it calls with each graph."""
    names = ("_TorchCompileInductorWrapper", "_TorchCompileWrapper")
    return [vars(torch)[name] for name in names if name in vars(torch)]


def _inductor_cache() -> Any:
    """None until something has imported it."""
    return getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)


class _Compiler:
    def __init__(self, session: Session) -> None:
        self._session, self._watching = session, False
        self._bytes_left = session.files.quota_bytes  # a limit, as notes are never dropped
        self._functions: dict[str, tuple[str, int, str]] = {}  # by the number of Dynamo's frame
        self._graphs: dict[str, list[Statement]] = {}  # by compile id
        self._watching_loads = False
        self._loaded: set[str] = set()  # Inductor's files, since the last compilation ended
        self._new_fx_modules: weakref.WeakSet[torch.fx.GraphModule] = weakref.WeakSet()

    def watch(self) -> None:
        if self._watching or torch.compiler.is_compiling():
            return
        self._watching, session = True, self._session
        metrics = import_module("torch._dynamo.utils").CompilationMetrics
        patches.replace(session, metrics, "create", self._noting_compilations)
        patches.replace(
            session, torch._TorchCompileInductorWrapper, "__call__", self._keeping_graphs
        )
        patches.after(session, torch.fx.GraphModule, "recompile", self._on_fx_code)
        for code in _described.values():
            self._write(code)
        if cache := _inductor_cache():
            self._watch_loads()
            if not session.forked:
                self._loaded = cache.linemaps.keys() - _described.keys()
                self._describe_inductor_code([])

    def _noting_compilations(self, create: Callable[..., Any]) -> Callable[..., Any]:
        def create_and_note(*args: Any, **kwargs: Any) -> Any:
            metrics = create(*args, **kwargs)
            self._on_compilation(metrics)
            return metrics

        return create_and_note

    def _keeping_graphs(self, compile_graph: Callable[..., Any]) -> Callable[..., Any]:
        def keep_and_compile(backend: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            self._keep_graph(module)
            return compile_graph(backend, module, *args, **kwargs)

        return keep_and_compile

    @contained
    def _keep_graph(self, module: torch.fx.GraphModule) -> None:
        self._watch_loads()
        compile_id = str(torch._guards.CompileContext.current_compile_id())
        self._graphs.setdefault(compile_id, []).extend(of_graph(module))  # DDP splits a graph
        if len(self._graphs) > _GRAPHS_KEPT:
            del self._graphs[next(iter(self._graphs))]

    @contained
    def _on_compilation(self, metrics: Any) -> None:
        compile_id = str(metrics.compile_id)
        self._describe_inductor_code(self._graphs.get(compile_id, []))
        while self._new_fx_modules:
            self._describe(of_fx_code(self._new_fx_modules.pop()))
        frame = compile_id.partition("/")[0]
        if metrics.co_filename:
            self._functions[frame] = metrics.co_filename, metrics.co_firstlineno, metrics.co_name
        if frame in self._functions and not metrics.is_runtime:
            reason = mask_text(metrics.recompile_reason or "")
            compilation = Compilation(
                self._functions[frame],
                duration_ns=1000 * (metrics.duration_us or 0),
                reason=reason,
                backward=metrics.is_forward is False,
                gave_up=bool(reason and metrics.fail_type and not metrics.co_filename),
            )
            self._write(compilation, site=None)

    def _on_fx_code(self, module: torch.fx.GraphModule) -> None:
        """Most that a compilation makes are gone by its end. Others get their code when run."""
        if torch._guards.CompileContext.try_get():
            self._new_fx_modules.add(module)
        else:
            self._describe(of_fx_code(module))

    def _watch_loads(self) -> None:
        if not self._watching_loads:
            self._watching_loads = True
            cache = import_module("torch._inductor.codecache").PyCodeCache
            patches.after(self._session, cache, "load_by_key_path", self._on_load)

    def _on_load(self, key: str, path: str, *_: Any, **__: Any) -> None:
        self._loaded.add(path)

    def _describe_inductor_code(self, graph: list[Statement]) -> None:
        while self._loaded:
            file = self._loaded.pop()
            if (line_map := _inductor_cache().linemaps.get(file)) and Path(file).is_file():
                source = Path(file).read_text(encoding="utf-8")
                traces = dict(zip(*line_map, strict=True))
                self._describe(of_inductor_code(file, source, traces, graph))

    def _describe(self, code: GeneratedCode) -> None:
        if code.lines and code != _described.get(code.file):
            _described[code.file] = code
            self._write(code)

    def _write(self, note: Compilation | GeneratedCode, site: int | None = 0) -> None:
        self._bytes_left -= len(repr(note))
        if self._bytes_left > 0:
            self._session.write_note(note, site)
