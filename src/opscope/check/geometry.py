"""Whether strided views share memory, exactly. Nothing here touches the memory itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, TypeVar

from opscope.capture.hooks.calls import Layout

_MOST_PAIRS = 12  # views in a cluster; more are sorted by their runs
_SOLVER_WORK = 100_000


class View(Protocol):
    @property
    def address(self) -> int: ...

    @property
    def layout(self) -> Layout: ...


class Span(NamedTuple):
    """A view that outlives its call, and holds no tensor."""

    address: int
    layout: Layout


V = TypeVar("V", bound=View)


def byte_span(address: int, size: int, device: str) -> Span:
    return Span(address, Layout("uint8", 1, device, (size,), (1,)))


def identity(view: View) -> tuple[Any, ...]:
    """Equal for views that visit the same elements in the same order, whatever their shapes."""
    return view.address, _order(view.layout)


@lru_cache(maxsize=4096)
def _order(layout: Layout) -> tuple[Any, ...]:
    dims: list[tuple[int, int]] = []
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        if dims and dims[-1][1] == size * stride and size > 1:
            dims[-1] = dims[-1][0] * size, stride
        elif size > 1:
            dims.append((size, stride))
    return layout.device, layout.itemsize, *dims


def overlaps(a: View, b: View) -> bool:
    first, second, distance = a.layout, b.layout, b.address - a.address
    if not -second.extent < distance < first.extent or first.device != second.device:
        return False
    return (first.dense and second.dense) or _interleaved_overlap(first, second, distance)


@lru_cache(maxsize=4096)
def _interleaved_overlap(first: Layout, second: Layout, distance: int) -> bool:
    import numpy as np

    def array(address: int, layout: Layout) -> Any:
        interface = {
            "version": 3,
            "data": (address, True),
            "typestr": f"|V{layout.itemsize}",
            "shape": layout.shape,
            "strides": tuple(stride * layout.itemsize for stride in layout.strides),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    spans = Span(2**56, first), Span(2**56 + distance, second)
    try:
        return bool(np.shares_memory(array(*spans[0]), array(*spans[1]), _SOLVER_WORK))  # type: ignore[arg-type]
    except (RuntimeError, ValueError):  # too hard for its solver, or too many dimensions
        return _clash_by_runs(spans, 2) is not None


def repeats(layout: Layout) -> bool:
    """Whether two of its elements are at one address, as after `expand` or `unfold`."""
    return layout.may_repeat and _repeats(layout)


@lru_cache(maxsize=4096)
def _repeats(layout: Layout) -> bool:
    if copies(layout) > 1 or layout.numel * layout.itemsize > layout.extent:
        return True
    starts, length = _runs(layout)
    return bool((starts[1:] - starts[:-1] < length).any())


def copies(layout: Layout) -> int:
    """How many times broadcasting shows each element."""
    count = 1
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        count *= 1 if stride else size
    return count


def _runs(layout: Layout) -> tuple[Any, int]:
    """The sorted offsets of its stretches of adjacent bytes, and the length that they all have."""
    import numpy as np

    starts, length = np.zeros(1, np.int64), layout.itemsize
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        step = stride * layout.itemsize
        if step == length and len(starts) == 1:
            length *= size
        elif step and size > 1:
            starts = np.add.outer(np.arange(size) * step, starts).ravel()
    return np.sort(starts), length


def first_clash(written: Sequence[V], read: Sequence[V] = ()) -> tuple[V, V] | None:
    """Two views that share memory, of which the first is written. Views that are read may share."""
    views = [*written, *read]
    for cluster in _clusters(views):
        cluster.sort()
        writers = sum(number < len(written) for number in cluster)
        members = [views[number] for number in cluster]
        if writers and len(members) > _MOST_PAIRS:
            if pair := _clash_by_runs(members, writers):
                return members[pair[0]], members[pair[1]]
            continue
        for first, second in combinations(range(len(members)) if writers else (), 2):
            if first < writers and overlaps(members[first], members[second]):
                return members[first], members[second]
    return None


def _clusters(views: Sequence[View]) -> Iterator[list[int]]:
    """Groups of two or more views whose extents chain together."""
    cluster: list[int] = []
    reach = "", 0
    for device, address, number in sorted(
        (view.layout.device, view.address, number) for number, view in enumerate(views)
    ):
        if (device, address) >= reach:
            if len(cluster) > 1:
                yield cluster
            cluster = []
        cluster.append(number)
        reach = max(reach, (device, address + views[number].layout.extent))
    if len(cluster) > 1:
        yield cluster


def _clash_by_runs(views: Sequence[View], writers: int) -> tuple[int, int] | None:
    """One sort of every stretch of bytes, so that thousands of interleaved views stay cheap."""
    import numpy as np

    known: dict[Layout, tuple[Any, Any]] = {}
    for view in views:
        if view.layout not in known:
            known[view.layout] = _disjoint_runs(view.layout)
    starts = np.concatenate([known[view.layout][0] + view.address for view in views])
    ends = np.concatenate([known[view.layout][1] + view.address for view in views])
    owners = np.repeat(np.arange(len(views)), [len(known[view.layout][0]) for view in views])
    order = np.argsort(starts, kind="stable")
    starts, ends, owners = starts[order], ends[order], owners[order]
    writes = owners < writers
    # A written run clashes with any run that reaches into it, and a read one with a written one.
    reach = np.maximum.accumulate(ends)[:-1]
    written_reach = np.maximum.accumulate(np.where(writes, ends, 0))[:-1]
    (clashes,) = np.nonzero(starts[1:] < np.where(writes[1:], reach, written_reach))
    if not len(clashes):
        return None
    later = clashes[0] + 1
    earlier = np.argmax((ends[:later] > starts[later]) & (writes[:later] | writes[later]))
    first, second = sorted((int(owners[earlier]), int(owners[later])))
    return first, second


def _disjoint_runs(layout: Layout) -> tuple[Any, Any]:
    import numpy as np

    starts, length = _runs(layout)
    apart = starts[1:] - starts[:-1] >= length
    return starts[np.append(True, apart)], starts[np.append(apart, True)] + length
