"""Match a holder's path against the source, to find the statements that may feed it."""

from __future__ import annotations

import re
from typing import Any

from opscope.capture.holders.paths import ANY, Link, Path
from opscope.capture.holders.roots import Root
from opscope.capture.holders.source import Source, Store

_MAX_CANDIDATES = 6
_COLLECTS = re.compile(r"add|append|update|log|push|record|store|register|track|info|debug|submit")


def source_evidence(path: Path, root: Root, sources: dict[str, Source]) -> dict[str, Any]:
    names = [link.name for link in path.links if link.name]
    containers = _containers(path) or names[-1:]
    candidates: list[dict[str, Any]] = []
    read = exported = limited = False
    for file, source in sources.items():
        aliases = source.aliases(containers[-1:])
        read |= bool(aliases & source.read)
        exported |= bool(source.aliases(containers + names[-1:]) & source.exported)
        limited |= bool(aliases & source.limited)
        for store in source.stores:
            if (score := _score(store, path, root, names, containers, aliases)) > 0:
                candidates.append(_candidate(file, store, score))
    if path.via == "cache" and (code := path.function) and code.co_filename in sources:
        line = code.co_firstlineno
        line = sources[code.co_filename].decorators.get(line, line)
        candidates = [{"file": code.co_filename, "line": line, "how": "cache", "score": 20}]
    candidates.sort(key=lambda candidate: -candidate["score"])
    return {
        "stores": candidates[:_MAX_CANDIDATES],
        "read": read,
        "exported": exported,
        "bounded": path.bounded or limited,
    }


def _containers(path: Path) -> list[str]:
    found, name = [], ""
    for link in path.links:
        name = link.name or name
        if link.text == ANY and name:
            found.append(name)
    return found


def _candidate(file: str, store: Store, score: int) -> dict[str, Any]:
    return {
        "file": file,
        "line": store.line,
        "last_line": store.last_line,
        "function": store.function,
        "loop": store.loop,
        "how": store.how,
        "score": score,
    }


def _score(
    store: Store, path: Path, root: Root, names: list[str], containers: list[str], aliases: set[str]
) -> int:
    if store.how == "create_graph":
        return 16 if path.in_graph and "grad" in names and store.method == "backward" else 0
    if store.how == "retain_graph":
        return int(path.in_graph)
    if path.via == "hook":
        return _hook_score(store, path, names)
    key = store.names[-1] if store.names else ""
    if key not in names and not (key in aliases and store.how in ("grow", "accumulate")):
        return 0
    if path.via == "cycle":
        score = 6 if store.how in ("assign", "grow") else 0
        score += 2 * (len(store.names) > 1) + 2 * ("self" in store.mentions)
    else:
        score = _feeding_score(store, path, key in containers or key in aliases)
    if len(store.names) == 1 and Link(f".{key}", key) in path.links and key != root.name:
        score -= 3  # a variable that is only spelled like the attribute
    score += len(set(store.names[:-1]) & set(names))
    if store.names[0] == "self" and len(store.names) > 1 and path.classes:
        score += 2 if store.cls in path.classes else -2
    elif store.names[0] == root.name and root.function:
        score += 1 if store.function == root.function else -1
    return score


def _feeding_score(store: Store, path: Path, is_container: bool) -> int:
    if store.how == "call":
        return 2 + 3 * bool(_COLLECTS.search(store.method)) - 2 * store.severed * path.in_graph
    score = {"grow": 7, "gather": 6, "accumulate": 7 if path.in_graph else 5}.get(store.how, 0)
    if store.how == "assign":
        # One variable carries a graph from step to step, while a container is only made here.
        score = 5 if path.in_graph and store.mentions else 1
        score -= 3 * any(link.text == ANY for link in path.links[-3:-1]) * is_container
    score += 3 if is_container else -2
    score -= 5 * (path.in_graph and store.severed)
    return score - 4 * (store.function == "__init__" or not (store.function or store.loop))


def _hook_score(store: Store, path: Path, names: list[str]) -> int:
    if not (store.method.startswith("register") and store.method.endswith("hook")):
        return 0
    kind = next((name for name in names if name.endswith("_hooks")), "").strip("_")[:-1]
    named = bool(path.function and path.function.co_name in store.mentions)
    return 8 + 2 * store.method.endswith(kind) + 3 * named
