"""Find the containers that are longer than at the last census, and weigh their new items."""

from __future__ import annotations

import gc
import itertools
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from types import FrameType, FunctionType, GeneratorType
from typing import Any, NamedTuple

from opscope.capture.holders import find_holders, roots
from opscope.capture.holders.objects import class_file, class_name
from opscope.capture.holders.walk import Walk
from opscope.capture.host import sizes
from opscope.capture.host.lines import Gauge
from opscope.capture.host.sizes import Size, Sizer
from opscope.capture.host.uses import Uses
from opscope.capture.live_objects import tracked_objects
from opscope.capture.session import Session
from opscope.log.notes.holders import Holder
from opscope.log.notes.host import HostHolder, Line

_MAX_WEIGHED = 1024  # containers. Beyond that, a sample stands for the rest.
_SAMPLED_ITEMS = 33
_LEAST_SHARE = 0.05  # of the growth, for a holder to be worth a search
_MAX_HOLDERS, _MAX_WATCHED, _MAX_TYPES = 6, 16, 3
_WALK_WORK = 1_000_000
_TEE_LINK = vars(itertools)["_tee_dataobject"]
_LINKS = (_TEE_LINK, dict, FunctionType, FrameType)


class _Longer(NamedTuple):
    container: Any
    items: int
    added: int
    size: Size  # of what was added


@dataclass
class Growing:
    holder: HostHolder
    containers: list[Any]

    @property
    def can_be_watched(self) -> bool:
        """Watching holds a container until the next line, which must not prolong a tensor."""
        holder = self.holder
        return bool(holder.path and self.containers) and not (holder.tensors or holder.bounded)

    def gauge(self) -> Gauge:
        watched = [[container] for container in self.containers[:_MAX_WATCHED]]
        length = sizes.base_of(self.containers[0]).__len__
        unshared = sys.getrefcount([[]][0])  # plus one for the list that it is in

        def read() -> int | None:
            if not watched or any(sys.getrefcount(box[0]) <= unshared + 1 for box in watched):
                watched.clear()  # the program has let go of one
                return None
            return sum(length(box[0]) for box in watched)

        return Gauge("items", self.holder.path, read)


class Census:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._engine: Any = session.engine
        self._known: dict[int, tuple[int, HostHolder]] = {}  # a container's last length and holder
        self._in_iterators: set[int] = set()
        self.new_objects = self._count = 0  # that the collector tracks

    def take(self, grown: int) -> list[Growing]:
        """`grown` is how far the process's memory has risen since the last census."""
        objects = self._objects()
        longer, growing_types = self._engine.take_census(objects, deque)
        self.new_objects, self._count = len(objects) - self._count, len(objects)
        if not grown:
            return []
        cycles = [value for value in objects if type(value) is itertools.cycle] if longer else []
        self._in_iterators = set(map(id, gc.get_referents(*cycles)))
        growing = self._holders(self._weigh(longer), grown)
        if not self.explains([each.holder for each in growing], grown):
            growing += self._chains(objects, growing_types, grown)
        growing.sort(key=lambda each: -each.holder.numpy - each.holder.python)
        return growing[:_MAX_HOLDERS]

    def explains(self, holders: list[HostHolder], grown: int) -> bool:
        weighed = sum(holder.numpy + holder.python for holder in holders)
        return weighed > 0.7 * grown or any(h.opaque and h.path for h in holders)

    def _objects(self) -> list[Any]:
        stacks = roots.running_frames()
        variables = [v for stack in stacks for _, vs in roots.frame_variables(stack) for v in vs]
        spaces = {id(frame.f_globals): frame.f_globals for stack in stacks for frame in stack}
        if not self._session.forked:
            # The collector lists neither a running function's variables nor what was frozen.
            variables += [v for space in spaces.values() for v in roots.global_variables(space)]
            objects = tracked_objects()
            objects += (value for _, value in variables)
            return objects
        # Listing every object would copy all the pages that it shares with its parent.
        walk = Walk((), lambda _: None)
        walk.allow(_WALK_WORK)
        walk.start_from(variables)
        for space in [*spaces.values(), *walk.namespaces.values()]:
            walk.start_from(roots.global_variables(space))
        objects = list(walk.seen.values())
        vars(walk).clear()
        return objects

    def _weigh(self, longer: list[tuple[Any, int, int]]) -> list[_Longer]:
        longer.sort(key=lambda row: -row[2])
        half = _MAX_WEIGHED // 2
        stride = len(longer[half:]) // half + 1
        sizer = Sizer(self._engine, (row[0] for row in longer))
        weighed = []
        for index, (container, items, added) in enumerate(longer):
            size = Size()
            if index < half or not index % stride:
                times = added * (1 if index < half else stride)
                newest = sizes.newest_items(container, min(added + 1, _SAMPLED_ITEMS))
                size.add(sizer.of_typical(newest), times)
                size.add(sizer.of_slot(container), times)
            weighed.append(_Longer(container, items, added, size))
        return weighed

    def _holders(self, longer: list[_Longer], grown: int) -> list[Growing]:
        """Small containers are looked for only if they matter together, as a dict's lists may."""
        least = _LEAST_SHARE * grown
        # One new item is no pattern, and not worth a search unless it is most of the growth.
        longer = [row for row in longer if row.added > 1 or not least < row.size.bytes < grown / 2]
        large = [row for row in longer if row.size.bytes >= least]
        small = [row for row in longer if row.size.bytes < least]
        sought = large + (small if sum(row.size.bytes for row in small) >= 4 * least else [])
        if sum(row.size.bytes for row in sought) < 0.7 * grown:
            sought += [row for row in small if row.size.opaque and row.added > 1]
        rows = {id(row.container): row for row in sought}
        groups: dict[str, tuple[HostHolder, list[_Longer]]] = {}
        for key, holder in self._describe(rows, 3 * least).items():
            groups.setdefault(holder.path, (holder, []))[1].append(rows[key])
        growing = [self._add_up(holder, members) for holder, members in groups.values()]
        return [g for g in growing if g.holder.numpy + g.holder.python >= least or g.holder.opaque]

    def _describe(self, rows: dict[int, _Longer], least: float) -> dict[int, HostHolder]:
        known = self._known
        found = {
            key: known[key][1]
            for key, row in rows.items()
            if key in known and known[key][0] == row.items - row.added
        }
        # A search goes on to the libraries only if it finds nothing among the user's objects.
        for _ in range(2):
            missing = {key: row for key, row in rows.items() if key not in found}
            sought = [row.size for row in missing.values()]
            if sum(size.bytes for size in sought) < least and not any(s.opaque for s in sought):
                break
            types = tuple({sizes.base_of(row.container) for row in missing.values()})
            results = find_holders(self._session, types, _is_among(missing))
            for note, containers in results:
                is_ours = any(name.startswith("opscope.") for name in note.library_classes)
                holder = HostHolder("") if is_ours else self._holder(note, containers[0])
                found.update(dict.fromkeys(map(id, containers), holder))
            if not results:
                break
        for key, row in rows.items():
            if key not in found:
                path = _name_by_owner(row.container) if row.size.bytes >= least else ""
                found[key] = self._holder(Holder(path), row.container) if path else HostHolder("")
        self._known = {key: (rows[key].items, holder) for key, holder in found.items()}
        return found

    def _holder(self, note: Holder, container: Any) -> HostHolder:
        holder = self._from_note(note, container)
        holder.keyed = issubclass(type(container), dict)
        newest = sizes.newest_items(container, 1)
        holder.weak = bool(newest) and issubclass(type(newest[0][0]), weakref.ref)
        if issubclass(type(container), deque):
            holder.bounded |= vars(deque)["maxlen"].__get__(container) is not None
        return holder

    def _from_note(self, note: Holder, container: Any = None) -> HostHolder:
        items = sizes.newest_items(container, 4) if container is not None else []
        heavy_field = sizes.heavy_field(self._engine, items)
        return HostHolder(
            note.path,
            via="iterator" if id(container) in self._in_iterators else note.via,
            bounded=note.bounded,
            heavy_field=heavy_field,
            stores=[Line(store.file, store.line) for store in note.stores],
            uses=Uses(store.file for store in note.stores).of_path(note.path, heavy_field),
        )

    def _add_up(self, holder: HostHolder, members: list[_Longer]) -> Growing:
        size = Size()
        for member in members:
            size.add(member.size)
        items, added = sum(m.items for m in members), sum(m.added for m in members)
        return Growing(_sized(holder, items, added, size), [m.container for m in members])

    def _chains(
        self, objects: list[Any], growing_types: list[tuple[Any, int, int]], grown: int
    ) -> list[Growing]:
        """Objects that hold each other, in a linked list or a cycle, have no container."""
        # A library's cycles, such as closed figures, are garbage that the collector will get to.
        counts = {
            id(type(one)): (n, added) for one, n, added in growing_types if _may_link(type(one))
        }
        by_type = defaultdict(list)
        for value in itertools.compress(objects, map(counts.__contains__, _type_ids(objects))):
            by_type[id(type(value))].append(value)
        candidates = []
        for key in sorted(counts, key=lambda key: -counts[key][1])[: 4 * _MAX_TYPES]:
            instances, (count, added) = by_type[key], counts[key]
            size = Size()
            size.add(Sizer(self._engine, instances).of_instances(instances[:_SAMPLED_ITEMS]), added)
            if size.bytes >= 4 * _LEAST_SHARE * grown:
                candidates.append((instances, count, added, size))
        candidates.sort(key=lambda candidate: -candidate[3].bytes)
        for instances, count, added, size in candidates[:_MAX_TYPES]:
            is_wanted = _is_among(set(map(id, instances[:8])))
            found = find_holders(self._session, (type(instances[0]),), is_wanted)
            if found:
                note = max((note for note, _ in found), key=lambda note: len(note.path))
                holder = _sized(self._from_note(note), count, added, size)
                if holder.via == "reference":
                    holder.via = "iterator" if type(instances[0]) is _TEE_LINK else "chain"
                return [Growing(holder, [])]
        return []


def _may_link(cls: type) -> bool:
    return class_file(cls) is not None or any(cls is link for link in _LINKS)


def _name_by_owner(container: Any) -> str:
    """Nothing names the iterator of a `for` loop, nor so a generator or a data set made in it."""
    owners = [owner for owner in gc.get_referrers(container) if type(owner) is not tuple]
    spaces = [owner for owner in owners if type(owner) is dict]
    owners += (owner for owner in gc.get_referrers(*spaces) if class_file(type(owner)) is not None)
    for owner in owners:
        if type(owner) is GeneratorType and owner.gi_frame:
            code, variables = owner.gi_code, roots.local_values(owner.gi_frame)
            prefix = f"{code.co_name}(): " if roots.is_users(code.co_filename) else ""
        elif class_file(type(owner)) is not None:
            prefix, variables = f"{class_name(type(owner))}.", sizes.fields(owner)
        else:
            continue
        names = [name for name, value in variables.items() if value is container]
        if prefix and names:
            return prefix + names[0]
    return ""


def _type_ids(objects: list[Any]) -> Iterator[int]:
    """A class's address stands for it, since hashing one may run its metaclass's code."""
    return map(id, map(type, objects))


def _is_among(addresses: Container[int]) -> Callable[[Any], bool]:
    return lambda value: id(value) in addresses


def _sized(holder: HostHolder, items: int, added: int, size: Size) -> HostHolder:
    return replace(
        holder,
        items=items,
        added=added,
        numpy=int(size.numpy),
        python=int(size.python),
        opaque=size.opaque,
        tensors=size.tensors,
    )
