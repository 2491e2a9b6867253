"""Compare what a data set keeps before and after a batch is fetched.

That finds NumPy's writes, which run no operator. But caches, scratch buffers and counters change
too. They differ from data in that they start blank, are replaced before they are read, or change
only once for each sample. So when an array has changed, the next fetches are followed line by
line, to learn what kind of write comes first.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import Subset, get_worker_info

from opscope.capture.faults import contained
from opscope.capture.hooks.calls import Call, Operator
from opscope.capture.hooks.stack import Line, user_line
from opscope.check.journal import at_line
from opscope.check.rules import Rule, Stages, names
from opscope.check.rules.dataset_modified.kept import Kept, find_kept
from opscope.check.rules.dataset_modified.writes import Write, WriteKind, write_at
from opscope.check.tools import Tools
from opscope.check.tripwires import Wire
from opscope.common.paths import Owner, owner
from opscope.log.codes import Role

_KIND = "dataset_modified"
_STORES = names("index_put_ _index_put_impl_ index_copy_ put_")  # they read nothing that they write

# Fetches are compared while there is credit, counted in bytes so that each run checks the same.
_CREDIT_AN_EPOCH = 1 << 30
_EPOCHS_WITH_CREDIT = 4
_CREDIT_A_FETCH = 1 << 20
_COST_OF_AN_ARRAY = 1 << 16
_COST_OF_A_SEARCH = 1 << 22
_MOST_FOLLOWED = 6  # fetches for each path, of new samples and again of known ones
_MOST_REMEMBERED = 1 << 20  # samples


@dataclass(eq=False)
class _History:
    """Of the arrays at one path."""

    blank: bool  # when first seen, every element had the same value
    changes: bool = False
    write: Write | None = None  # the first in a fetch
    followed: Counter[bool] = field(default_factory=Counter)  # by whether samples were known
    reported: weakref.ref[Any] | None = None  # the array
    confirmed: bool = False  # a sample was changed a second time
    harmless: bool = False


@dataclass
class _Dataset:
    sizes: set[int]
    fetcher: weakref.ref[Any] | None = None  # each epoch has a new one
    epochs: int = 0
    credit: int = 0
    loaded: set[int] = field(default_factory=set)
    histories: dict[str, _History] = field(default_factory=dict)


@dataclass
class _Fetch:
    dataset: _Dataset
    samples: list[int]
    kept: list[Kept]
    followed: list[Kept]  # those whose path's first write is yet to be seen
    defined: Line | None
    writes: dict[str, Write] = field(default_factory=dict)
    wire: Wire | None = None
    attention: object = None

    @property
    def repeats(self) -> bool:
        """Whether its samples have been loaded before."""
        return self.dataset.epochs > 1 or self.dataset.loaded.issuperset(self.samples or [-1])


class _Thread(threading.local):
    fetch: _Fetch | None = None


class DatasetModified(Rule):
    follows_data = True

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._datasets: dict[int, _Dataset] = {}  # by address, as one may define its own equality
        self._thread = _Thread()
        self._active = False
        tools.around_fetch(self._fetch)

    def activate(self, on: bool) -> None:
        self._active = on

    def stages(self, operator: Operator) -> Stages:
        return (self._before_write, self._after_write) if operator.writes else (None, None)

    def _fetch(self, fetcher: Any, index: Any, fetch: Callable[[], Any]) -> Any:
        if not self._active or self._thread.fetch:  # the latter: a loader inside a data set
            return fetch()
        self._thread.fetch = current = self._begin(fetcher, index)
        if not current:
            return fetch()
        try:
            batch = fetch()
        finally:
            self._thread.fetch = current.attention = None
            if current.wire:
                current.wire.disarm()
        self._end(current)
        return batch

    @contained
    def _begin(self, fetcher: Any, index: Any) -> _Fetch | None:
        source, samples = _unwrap(fetcher.dataset, index)
        if not (dataset := self._datasets.get(id(source))):
            dataset = _Dataset(_sizes(source))
            with contextlib.suppress(TypeError):  # a plain list, which is then never forgotten
                weakref.finalize(source, self._datasets.pop, id(source), None)
            self._datasets[id(source)] = dataset
        if not dataset.fetcher or dataset.fetcher() is not fetcher:
            dataset.fetcher, dataset.epochs = weakref.ref(fetcher), dataset.epochs + 1
            dataset.credit = (
                _CREDIT_AN_EPOCH if dataset.epochs <= _EPOCHS_WITH_CREDIT else dataset.credit
            )
        dataset.credit += _CREDIT_A_FETCH
        if dataset.credit < 0:
            _remember(dataset, samples)
            return None
        with self.contents.quietly():
            kept = find_kept([source, fetcher.collate_fn], samples, dataset.sizes)
            for each in kept:
                each.before = each.read()
        dataset.credit -= _COST_OF_A_SEARCH + sum(_COST_OF_AN_ARRAY + k.before.nbytes for k in kept)
        for path in {each.path for each in kept} - dataset.histories.keys():
            blank = all(_is_uniform(each.before) for each in kept if each.path == path)
            dataset.histories[path] = _History(blank)
        fetch = _Fetch(dataset, samples, kept, [], _definition(source))
        self._follow(fetch)
        return fetch

    def _follow(self, fetch: _Fetch) -> None:
        histories, repeats = fetch.dataset.histories, fetch.repeats
        paths = {
            path
            for path, history in histories.items()
            if history.changes and not history.harmless
            if history.followed[repeats] < _MOST_FOLLOWED
        }
        fetch.followed = [each for each in fetch.kept if each.path in paths]
        if fetch.followed:
            tripwires = self.tools.tripwires

            def test() -> bool | None:
                self._look_for_writes(tripwires.thread.running)
                return False if fetch.followed else None

            fetch.wire, fetch.attention = tripwires.arm(test), self.tools.source.attend()

    def _before_write(self, call: Call) -> None:
        self._look_for_writes(None)  # so that the operator is not blamed for NumPy's

    def _after_write(self, call: Call) -> None:
        if self._thread.fetch and self._thread.fetch.followed:
            updates = Role.UPDATE in call.operator.roles and call.operator.short_name not in _STORES
            self._look_for_writes(user_line(), updates)

    def _look_for_writes(self, line: Line | None, updates: bool = False) -> None:
        fetch = self._thread.fetch
        if not fetch or not fetch.followed:
            return
        with self.contents.quietly():
            paths = {each.path for each in fetch.followed if each.compare()}
        if paths:
            write = write_at(line)
            write = write._replace(kind=WriteKind.UPDATE) if updates else write
            fetch.writes |= dict.fromkeys(paths, write)
            fetch.followed = [each for each in fetch.followed if each.path not in paths]

    @contained
    def _end(self, fetch: _Fetch) -> None:
        dataset = fetch.dataset
        for path, write in fetch.writes.items():
            history = dataset.histories[path]
            history.followed[fetch.repeats] += 1
            history.write = write if write.line or not history.write else history.write
        with self.contents.quietly():
            changes = [(each, change) for each in fetch.kept if (change := each.compare())]
            for each, (now, changed) in changes:
                self._consider(fetch, each, now, changed)
        changed_paths = {each.path for each, _ in changes}
        known = not dataset.loaded.isdisjoint(fetch.samples)
        for path, history in dataset.histories.items():
            if history.reported and history.reported() is None:  # as when a shard is dropped
                history.harmless = True
            changed_once = known and path not in changed_paths and not history.confirmed
            if history.reported and (history.harmless or changed_once):
                history.reported = None
                self.journal.withdraw(history)
        _remember(dataset, fetch.samples)

    def _consider(self, fetch: _Fetch, kept: Kept, now: Any, changed: Any) -> None:
        history = fetch.dataset.histories[kept.path]
        if not history.changes:
            history.changes = True
            self.tools.tripwires.renew()
            return
        again = _changed_again(fetch, kept, changed)
        write = history.write or write_at(None)
        if write.kind is WriteKind.REPLACE and kept.path in fetch.writes:
            history.harmless |= again or not kept.per_sample
        if write.kind is WriteKind.PATCH and not kept.per_sample:  # it refills a padded buffer
            history.harmless |= not _is_uniform(now[changed])
        if history.harmless or not _loses_data(history, write, kept, again, now, changed):
            return
        # A worker's own memory goes with it at the end of the epoch, unless it persists. And a
        # stream may hold a piece of its data only for a while.
        lasts = bool(fetch.samples) and (not get_worker_info() or kept.is_shared)
        if again or lasts:
            history.confirmed |= again
            history.reported = weakref.ref(kept.array)
            self._report(fetch, history, kept, write.line, int(changed.sum()))

    def _report(
        self, fetch: _Fetch, history: _History, kept: Kept, line: Line | None, count: int
    ) -> None:
        dtype = str(kept.array.dtype).removeprefix("torch.")
        self.journal.report(
            history,
            _KIND,
            None,
            f"Loading a batch changed `{kept.path}` in place. The data set keeps that memory, so"
            " the next epoch reads the changed values and changes them again.",
            [at_line("written", line), at_line("loaded", fetch.defined)],
            {"kept": f"{dtype}{list(kept.array.shape)}", "changed_elements": count},
            severity="warning",
            precise=line is not None,
        )


def _loses_data(
    history: _History, write: Write, kept: Kept, again: bool, now: Any, changed: Any
) -> bool:
    import numpy as np

    if write.kind is WriteKind.REPLACE:
        return False
    if history.blank and (write.direct or not (kept.per_sample and again)):
        return False  # a cache being filled, or a running total
    if write.direct and (not kept.per_sample or (kept.has_rows and now.ndim == 1)):
        return False  # the data set's own state, or a count for each sample
    if np.array_equal(np.sort(now[changed]), np.sort(kept.before[changed])):
        return False  # shuffled
    is_masked = changed.sum() > 1 and _is_uniform(now[changed]) and not _is_uniform(now)
    is_erased = write.kind is WriteKind.PATCH and kept.per_sample and not history.blank
    return write.kind is WriteKind.UPDATE or is_masked or is_erased


def _changed_again(fetch: _Fetch, kept: Kept, changed: Any) -> bool:
    """Whether the memory belongs to a sample that this process has loaded before."""
    owners = {kept.sample}
    if kept.has_rows:
        rows = changed.reshape(len(changed), -1).any(1).nonzero()[0].tolist()
        owners = {kept.rows[row] if kept.rows else row for row in rows}
    if owners.issubset(fetch.samples):
        return not fetch.dataset.loaded.isdisjoint(owners)
    return fetch.repeats


def _is_uniform(values: Any) -> bool:
    first = values.flat[0] if values.size else 0
    return bool((values == first).all() or (values != values).all())


def _remember(dataset: _Dataset, samples: list[int]) -> None:
    if len(dataset.loaded) < _MOST_REMEMBERED:
        dataset.loaded.update(samples)


def _unwrap(dataset: Any, index: Any) -> tuple[Any, list[int]]:
    """The data set inside any subsets, and the numbers of the batch's samples in that one."""
    samples = _integers(index if isinstance(index, list) else [index])
    while type(dataset) is Subset:
        indices, dataset = dataset.indices, dataset.dataset
        samples = _integers([indices[each] for each in samples if each < len(indices)])
    return dataset, samples


def _integers(values: list[Any]) -> list[int]:
    plain = (value for value in values if not torch.is_tensor(value))  # `int` would be an operator
    return [
        int(value)
        for value in plain
        if hasattr(value, "__index__") and not getattr(value, "ndim", 0)
    ]


def _sizes(dataset: Any, depth: int = 0) -> set[int]:
    """Its length, and those of the data sets that it wraps."""
    sizes = set()
    with contextlib.suppress(Exception):  # many have none
        sizes.add(len(dataset))
    for value in list(getattr(dataset, "__dict__", {}).values()) if depth < 4 else ():
        for inner in value[:64] if type(value) in (list, tuple) else [value]:
            if issubclass(type(inner), torch.utils.data.Dataset):
                sizes |= _sizes(inner, depth + 1)
    return sizes


def _definition(dataset: Any) -> Line | None:
    iterable = isinstance(dataset, torch.utils.data.IterableDataset)
    method = getattr(type(dataset), "__iter__" if iterable else "__getitem__", None)
    code = getattr(method, "__code__", None)
    if code and owner(code.co_filename) != Owner.RUNTIME:
        return code.co_filename, code.co_firstlineno
    return user_line()
