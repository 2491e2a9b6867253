"""Match a reference path against the source, to find the statements that may make the reference.

A score only chooses among lines. No verdict depends on it.
"""

from __future__ import annotations

import re

from opscope.capture.holders.paths import ANY, Link, Path
from opscope.capture.holders.source import ATTRIBUTE, INSTANCE, Source, Statement, Symbol
from opscope.log.notes.holders import Holder, Read, Store

_MAX_LINES = 6  # of stores, and of reads
_CERTAIN = 20
_COLLECTS = re.compile(r"add|append|update|log|push|record|store|register|track|info|debug|submit")


def add_source_facts(holder: Holder, path: Path, sources: dict[str, Source]) -> None:
    named = [link for link in path.links if link.name]
    containers = _containers(path) or named[-1:]
    names, container_names = [link.name for link in named], [link.name for link in containers]
    stores, reads = [], []
    for file, source in sources.items():
        aliases = _aliases(source, file, path, containers[-1:])
        lines = {line for symbol in aliases for line in source.reads.get(symbol, {}).items()}
        reads += [Read(file, line, by_key) for line, by_key in sorted(lines)]
        outer_aliases = _aliases(source, file, path, containers + named[-1:])
        holder.exported |= bool(outer_aliases & source.exported)
        instances = {(INSTANCE, name) for name in path.classes}  # of a subclass of a container
        holder.bounded |= bool((aliases | instances) & source.bounded)
        other_names = {name for _, name in aliases}
        other_names.update(*(source.items_named.get(name, ()) for name in container_names))
        is_elsewhere = bool(path.root.function) and file != path.root.file
        for store in source.stores:
            if is_elsewhere and store.names == (path.root.name,):
                continue  # another function's variable
            score = max(_score(store, path, names, container_names, other_names), 0)
            if score or (store.how == "assign" and store.names[-1] in container_names):
                where = store.last_line, store.function, store.loop
                stores.append(Store(file, store.line, store.how, score, *where))
    stores.sort(key=lambda store: -store.score)
    holder.stores = _definition(path, sources) or stores[:_MAX_LINES]
    holder.reads = sorted(reads, key=lambda read: read.by_key)[:_MAX_LINES]
    holder.read |= bool(reads)


def _containers(path: Path) -> list[Link]:
    found, last_named = [], None
    for link in [*path.links, Link(ANY)] if path.ends_in_container else path.links:
        last_named = link if link.name else last_named
        if link.text == ANY and last_named:
            found.append(last_named)
    return found


def _aliases(source: Source, file: str, path: Path, links: list[Link]) -> set[Symbol]:
    root, symbols = path.root, set[Symbol]()
    for link in links:
        any_scope = source.symbols.get(link.name, set())
        if link is not path.links[0]:
            is_attribute = link.text.startswith((".", "["))
            symbols |= {(ATTRIBUTE, link.name)} if is_attribute else any_scope
        elif file == root.file:
            # A variable that is shared with an inner function may have been found in either.
            own = root.function, link.name
            symbols |= any_scope if root.function and own not in any_scope else {own}
        elif not root.function:  # a global, as another module imports it
            symbols |= {("", link.name), (ATTRIBUTE, link.name)}
    return source.aliases(symbols)


def _definition(path: Path, sources: dict[str, Source]) -> list[Store]:
    """A cache's decorator, or the `return` of a pack hook."""
    code = path.function
    if not code or code.co_filename not in sources:
        return []
    source, line = sources[code.co_filename], None
    if path.via == "cache":
        line = source.decorators.get(code.co_firstlineno, code.co_firstlineno)
    elif path.via == "pack_hook":
        line = source.pack_hook_line(code.co_name, code.co_firstlineno)
    return [] if line is None else [Store(code.co_filename, line, path.via, _CERTAIN)]


def _score(
    store: Statement, path: Path, names: list[str], containers: list[str], aliases: set[str]
) -> int:
    root = path.root
    if store.how == "create_graph":
        in_graph = path.in_graph or path.via == "cycle"
        return 16 if in_graph and "grad" in names and store.method == "backward" else 0
    if store.how == "retain_graph":
        return int(path.in_graph)
    if path.via == "hook":
        return _hook_score(store, path, names)
    if path.via == "task" and path.function and store.method == path.function.co_name:
        return 14
    if path.via == "thread":
        return 14 * (store.how == "call" and root.function in store.mentions)
    if store.how == "call" and store.method in names and path.via != "cycle":
        # The holder itself is called: a metric, or a library's registry such as `finalize`.
        owner = next(iter(path.library_classes), "torch.")
        return 0 if path.users_container or owner.startswith("torch.") else 6
    if store.how == "assign" and store.names[-1] == root.name and "state" in names[1:2]:
        return 8 * ("torch.optim.optimizer.Optimizer" in path.library_classes)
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


def _feeding_score(store: Statement, path: Path, is_container: bool) -> int:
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


def _hook_score(store: Statement, path: Path, names: list[str]) -> int:
    if not (store.method.startswith("register") and store.method.endswith("hook")):
        return 0
    kind = next((name for name in names if name.endswith("_hooks")), "").strip("_")[:-1]
    named = bool(path.function and path.function.co_name in store.mentions)
    return 8 + 2 * store.method.endswith(kind) + 3 * named
