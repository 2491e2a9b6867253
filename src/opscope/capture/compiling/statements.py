"""Find the statement and the module behind each line of the code that `torch.compile` generates."""

from __future__ import annotations

import linecache
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from opscope.log.notes.compiling import GeneratedCode

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)\n *(.*)')
_PLACE = re.compile(r'File ".+", line \d+')
_ASSIGNMENT = re.compile(r"\s+(\w+)(?::.*?)? = ")
_SOURCE_NODES = re.compile(r"# .*Source Nodes: \[(.*?)\]")
_CALLED_MODULE = re.compile(r"L\['(?:self|fn)'\]")  # `fn` is torch's, round a module of its own
_PATH_PART = re.compile(r"\w+")
_NOT_IN_PATHS = {"L", "G", "_modules", "_orig_mod", "getattr"}


class Statement(NamedTuple):
    """What a node of an FX graph came from."""

    node: str
    trace: str  # formatted as a traceback is
    module: str


def of_graph(module: Any) -> list[Statement]:
    return [
        Statement(node.name, node.meta.get("stack_trace") or "", _module_path(node.meta))
        for node in module.graph.nodes
        if node.op not in ("placeholder", "output")
    ]


def _module_path(meta: dict[str, Any]) -> str:
    """Dynamo writes an expression, such as `L['self'].layers.0` or `G['nets']['critic']`."""
    modules = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}
    path = list(modules.values())[-1][0] if modules else ""
    parts = [part for part in _PATH_PART.findall(path) if part not in _NOT_IN_PATHS]
    return ".".join(["", *parts[1:]] if _CALLED_MODULE.search(path) else parts)


def of_fx_code(module: Any) -> GeneratedCode:
    """The Python that backends such as `aot_eager` run. It assigns each node to its name."""
    by_name = {statement.node: statement for statement in of_graph(module)}
    forward = getattr(type(module).forward, "__code__", None)
    lines = enumerate(vars(module).get("_code", "").splitlines(), 1)
    assigned = ((line, _ASSIGNMENT.match(text)) for line, text in lines)
    found = [(line, by_name[name[1]]) for line, name in assigned if name and name[1] in by_name]
    known = any(statement.trace or statement.module for _, statement in found)
    return _generated(forward.co_filename, found) if forward and known else _generated("", [])


def of_inductor_code(
    file: str, source: str, traces: dict[int, str | None], graph: Sequence[Statement]
) -> GeneratedCode:
    """`traces` are Inductor's, from each line on, and `graph` is what Dynamo has just captured.

    Inductor's have no modules, and after a cache hit their files and lines are those of whichever
    program filled the cache. So they only choose among Dynamo's statements, by their text.
    """
    by_trace, by_text = defaultdict(list), defaultdict(list)
    for position, statement in enumerate(graph):
        by_trace[statement.trace].append(position)
        by_text[_PLACE.sub("", statement.trace)].append(position)
    is_current = all(trace in by_trace for trace in traces.values() if trace)
    candidates = {
        line: by_trace[trace] if is_current else by_text[_PLACE.sub("", trace)]
        for line, trace in traces.items()
        if trace
    }
    chosen = _choose(candidates, graph, source)
    unknown = Statement("", "", "")
    found = [
        (line, chosen.get(line) or unknown._replace(trace=_if_unchanged(trace or "")))
        for line, trace in sorted(traces.items())
    ]
    return _generated(file, found)


def _choose(
    candidates: dict[int, list[int]], graph: Sequence[Statement], source: str
) -> dict[int, Statement]:
    """Layers share their statements. Some kernels name their nodes, and the rest lie in between."""
    text, starts = source.splitlines(), sorted(candidates)
    named = {}
    for start, end in zip(starts, [*starts[1:], len(text) + 1], strict=False):
        comment = _SOURCE_NODES.search("\n".join(text[start - 1 : end - 1]))
        names = comment[1].split(", ") if comment else []
        if positions := [at for at in candidates[start] if graph[at].node in names]:
            named[start] = positions[-1]

    edges = [len(graph), 0] if "tangents_" in source else [0, len(graph)]  # backward, or forward
    anchors, bounds = list(named), [edges[0], *named.values(), edges[1]]
    chosen = {}
    for start in starts:
        before = bisect_left(anchors, start)
        low, high = sorted(bounds[before : before + 2])
        between = [at for at in candidates[start] if low <= at <= high]
        if positions := [named[start]] if start in named else between or candidates[start]:
            module = _common_module(graph[at].module for at in positions)
            chosen[start] = graph[positions[0]]._replace(module=module)
    return chosen


def _common_module(paths: Iterable[str]) -> str:
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _if_unchanged(trace: str) -> str:
    """A trace from the cache can stand by itself only if the source still reads as it says."""
    frames = _FRAME.findall(trace)
    same = (linecache.getline(file, int(line)).strip() == text for file, line, _, text in frames)
    return trace if all(same) else ""


def _generated(file: str, lines: Iterable[tuple[int, Statement]]) -> GeneratedCode:
    traces: dict[str, int] = {}
    rows: list[tuple[int, int, str]] = []
    for line, statement in lines:
        meaning = traces.setdefault(statement.trace, len(traces)), statement.module
        if not rows or rows[-1][1:] != meaning:
            rows.append((line, *meaning))
    stacks = [
        [(path, int(line), name) for path, line, name, _ in reversed(_FRAME.findall(trace))]
        for trace in traces
    ]
    return GeneratedCode(file, stacks, rows)
