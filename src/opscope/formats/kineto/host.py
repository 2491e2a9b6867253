"""What the host was doing at a moment: its operator, stack, module, scope and autograd node."""

from __future__ import annotations

import re
import sys
from functools import cache, lru_cache

import numpy as np

from opscope.formats.kineto.events import Events
from opscope.formats.kineto.paths import Paths
from opscope.formats.nesting import Nesting
from opscope.formats.torch_names import NODE_PREFIX, PROFILER_STEP, annotated_steps
from opscope.trace.columns import Columns, groups, keep, look_up, take
from opscope.trace.lookup import at_rows
from opscope.trace.model import Steps
from opscope.trace.sites import Frame, Site
from opscope.trace.table import Column, Pool

_MODULE_PREFIX = "nn.Module: "
_FRAME = re.compile(r"(.*)\((\d{1,9})\): (.*)")
_OPERATOR = re.compile(r"(?!autograd::|torch::autograd::)\w+::")
_NODE = re.compile(r"autograd::|torch::autograd::|\w+Backward\d*$")
_OLD_ANNOTATION = re.compile(r"(?!autograd::).*#")  # before 2022 they had the operators' category
_MAX_FRAMES = 256
_ROWS_AT_ONCE = 2**19


class Host:
    def __init__(self, events: Events, sites: Pool) -> None:
        self._sites = sites
        self._names, self._stacks = list(events.names), list(events.stacks)
        calls, annotations = events.kinds.pop("operator"), events.kinds.pop("annotation")
        old_annotations = self.named(_OLD_ANNOTATION, calls["name"])
        if old_annotations.any():
            annotations = {
                k: np.append(v, calls[k][old_annotations]) for k, v in annotations.items()
            }
            keep(calls, ~old_annotations)
        self._annotations = annotations
        self._scopes = Paths(take(annotations, ~self.named(PROFILER_STEP, annotations["name"])))
        self._python = Paths(events.kinds.pop("python"))

        self.calls = Nesting(calls)  # operators at every depth, and whatever wraps them
        is_node = self.named(_NODE, calls["name"])
        self._nodes = Nesting(take(_only(calls, "sequence"), is_node))
        self._forward_of_node = self._forward_paths(is_node)
        # Compiled regions and autograd functions are not operators, unless they contain none.
        is_leaf = np.ones(len(is_node) + 1, bool)
        is_leaf[self.calls.parent] = False
        chosen = self.named(_OPERATOR, calls["name"]) | (is_leaf[:-1] & ~is_node)
        rows = self.calls.outermost(np.flatnonzero(chosen))
        self.operators = Nesting(take(_only(calls, "shapes"), rows))
        del calls["shapes"], calls["sequence"], calls["forward"]

    def named(self, pattern: re.Pattern[str], name: Column) -> Column:
        """Which names begin as `pattern` says."""
        matches = np.zeros(len(self._names), bool)
        for number in np.flatnonzero(np.bincount(name)):
            matches[number] = bool(pattern.match(self._names[number]))
        return matches[name]

    def steps(self, start_ns: int) -> tuple[Steps, str]:
        spans = self._annotations
        return annotated_steps(self._names, spans["name"], spans["begin"], spans["end"], start_ns)

    def _forward_paths(self, is_node: Column) -> Columns:
        """A node has the sequence number of the last forward operator that took that number."""
        calls = self.calls.columns
        forward = np.flatnonzero(~is_node & calls["forward"] & (calls["sequence"] >= 0))[::-1]
        row = look_up(calls["sequence"][forward], forward, self._nodes.columns["sequence"])
        python = self._python.at(at_rows(calls["thread"], row, -1), at_rows(calls["begin"], row))
        return {"python": python, "stack": at_rows(calls["stack"], row)}

    def sites_at(self, thread: Column, time: Column) -> Column:
        sites = np.empty(len(time), np.int32)
        for start in range(0, len(time), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            sites[rows] = self._sites_at(thread[rows], time[rows])
        return sites

    def _sites_at(self, thread: Column, time: Column) -> Column:
        node = self._nodes.innermost(thread, time)
        written_stack = np.zeros_like(node)
        if len(self._stacks) > 1:
            written_stack = at_rows(self.calls.columns["stack"], self.calls.innermost(thread, time))
        parts = (
            self._python.at(thread, time),
            written_stack,
            self._scopes.at(thread, time),
            at_rows(self._nodes.columns["name"], node),
            at_rows(self._forward_of_node["python"], node),
            at_rows(self._forward_of_node["stack"], node),
        )
        first, group = groups(*parts)
        rows = zip(*(part[first].tolist() for part in parts), strict=True)
        place = cache(self._place)
        sites = []
        for python, text, scope, node_name, forward_python, forward_text in rows:
            stack, module = place(python, text)
            forward, forward_module = place(forward_python, forward_text)
            scopes = [self._names[name] for name in self._scopes.names(scope, _MAX_FRAMES)]
            label = self._names[node_name].removeprefix(NODE_PREFIX)
            site = Site(stack, module or forward_module, "/".join(scopes[::-1]), label, forward)
            sites.append(self._sites.add(site))
        return np.array(sites, np.int32)[group]

    def _place(self, path: int, text: int) -> tuple[tuple[Frame, ...], str]:
        """A stack, and the path of the module that it is in."""
        names = [self._names[name] for name in self._python.names(path, _MAX_FRAMES)]
        names = names or self._stacks[text].split(";")[:_MAX_FRAMES]
        modules = [n.removeprefix(_MODULE_PREFIX) for n in names if n.startswith(_MODULE_PREFIX)]
        frames = list(filter(None, map(_frame, names)))
        # The profiler strips sys.path from files, which makes Python's own look like the user's.
        scripts = {frame.file for frame in frames if frame.function == "<module>"}
        stack = tuple(f for f in frames if f.file in scripts or not _is_standard(f.file))
        return stack, ".".join(reversed(modules))


def _only(spans: Columns, extra: str) -> Columns:
    return {key: spans[key] for key in ("thread", "begin", "end", "name", extra)}


@lru_cache(maxsize=2**14)
def _frame(name: str) -> Frame | None:
    match = _FRAME.match(name.strip()[:2000])
    return Frame(match[1], int(match[2]), match[3]) if match else None


@lru_cache(maxsize=2**14)
def _is_standard(file: str) -> bool:
    return re.split(r"[/\\]|\.py$", file)[0] in sys.stdlib_module_names
