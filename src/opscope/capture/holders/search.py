"""Find the reference paths from the program's names to some objects."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

from opscope.capture import collector
from opscope.capture.holders import roots
from opscope.capture.holders.autograd import Autograd
from opscope.capture.holders.heap import Heap, unnamed_containers
from opscope.capture.holders.objects import Kind, class_file, class_name
from opscope.capture.holders.paths import Describer, Path
from opscope.capture.holders.roots import Root
from opscope.capture.holders.source import Sources
from opscope.capture.holders.statements import add_source_facts
from opscope.capture.holders.walk import Walk
from opscope.capture.live_objects import tracked_objects
from opscope.capture.session import Session
from opscope.log.notes.holders import Holder

# In references followed: from the program's names, and through the whole heap.
WORK, HEAP_WORK = 2_000_000, 40_000_000
RAN_OUT = (
    "A scan for what holds memory stopped at its limit, so a leak may lack its holder,"
    " and one inside a step may be missed."
)
MANY_ITEMS = 16  # that lead to tensors, for a container to be a collection of them
_MAX_FILES = 12
_MAX_DESCRIBED = 4096
_UNNAMED = "(a comprehension's result)"
# Freeing one takes one off the count that starts the garbage collector.
_spare_cells = [CellType() for _ in range(4096)]


def find_holders(
    session: Session, types: tuple[type, ...], is_wanted: Callable[[Any], bool], deep: bool = False
) -> list[tuple[Holder, list[Any]]]:
    """Each path to wanted objects of these types, with the objects. The most come first.

    The libraries' globals and the garbage are searched if nothing else has any, or if `deep`.
    """
    keys: list[int] = []

    def on_match(value: Any) -> None:
        if is_wanted(value):
            keys.append(id(value))

    with (
        collector_undisturbed(),
        session.muted(),
        Autograd(session.engine) as autograd,
        Search(autograd, Sources(), types, on_match) as search,
    ):
        search.walk_users_names()
        if deep or not keys:
            search.walk_other_frames()
        if (deep or not keys) and not session.forked:
            search.walk_heap(is_wanted, lambda: deep or not keys)
        keys = keys[:: len(keys) // _MAX_DESCRIBED + 1]
        search.compare(keys)
        paths: dict[str, Path] = {}
        held = defaultdict(list)
        for key in keys:
            path = search.path(key)
            paths.setdefault(path.text, path)
            held[path.text].append(search.walk.seen[key])
        found = [(search.note(paths[text]), values) for text, values in held.items()]
        if search.walk.ran_out and not found:
            session.caveat(RAN_OUT)
    return sorted(found, key=lambda pair: -len(pair[1]))


@contextlib.contextmanager
def collector_undisturbed() -> Iterator[None]:
    """What a search leaves in Python's free lists would bring the next collection forward."""
    enabled, before = collector.pause(), gc.get_count()[0]
    try:
        yield
    finally:
        if (excess := gc.get_count()[0] - before) > 0:
            del _spare_cells[-excess:]
        if enabled:
            gc.enable()


class Search:
    """One look at the program's objects. Each `walk_` method goes on from where the last ended."""

    def __init__(
        self,
        autograd: Autograd,
        sources: Sources,
        types: tuple[type, ...],
        on_match: Callable[[Any], None],
    ) -> None:
        self._sources = sources
        self.walk = Walk(types, on_match, autograd)
        self._cycles: dict[int, list[Any]] = {}  # by their first object
        self._stacks = roots.running_frames()
        self._locals: list[tuple[bool, roots.Variables]] = []
        self._threads: dict[int, int] = {}  # by the address of a local's value
        self._in_many_threads: set[Root | None] = set()
        for thread, stack in enumerate(self._stacks):
            self._locals += (own := roots.frame_variables(stack))
            self._threads |= {id(value): thread for _, names in own for _, value in names}
        self.in_comprehension = any(map(roots.is_gathering, self._stacks[0]))
        self.in_generator = any(frame.f_code.co_name == "<genexpr>" for frame in self._stacks[0])
        self._young = tracked_objects((0, 1)) if self.in_comprehension else []
        frames = [frame for stack in self._stacks for frame in stack]
        self._frames = [frame for frame in frames if roots.is_users(frame.f_code.co_filename)]
        self._variables: dict[int, Root] = {}
        self._describer = Describer(self.walk, self._variables)

    def __enter__(self) -> Search:
        return self

    def __exit__(self, *_: object) -> None:
        """Nothing of the program's may wait for the collector in one of this object's cycles."""
        frames = self._describer.frames_read
        vars(self.walk).clear()
        vars(self).clear()
        for frame in frames:  # a snapshot of its variables cannot be emptied while the walk has it
            roots.local_values(frame)

    def walk_users_names(self) -> None:
        """The outermost name comes first: it is the one that lasts."""
        walk = self.walk
        outermost_first = [f for stack in self._stacks for f in stack[::-1] if f in self._frames]
        spaces = {id(f.f_globals): (f.f_globals, f.f_code.co_filename) for f in outermost_first}
        if (main := sys.modules.get("__main__")) and not spaces:  # the program has ended
            spaces[id(vars(main))] = vars(main), getattr(main.__loader__, "path", "")
        global_groups = [roots.global_variables(*space) for space in spaces.values()]
        local_groups = [variables for is_users, variables in self._locals if is_users]
        for groups in (global_groups, local_groups):
            walk.allow(WORK // 2)  # so that a large data set among the globals leaves some
            for variables in groups:
                walk.start_from(variables)
                for root, value in variables:
                    self._variables.setdefault(id(value), root)
        done = set(spaces)
        while fresh := [space for key, space in walk.namespaces.items() if key not in done]:
            done.update(walk.namespaces)
            for namespace in fresh:
                walk.start_from(roots.global_variables(namespace))
        self._climb()

    def walk_long_containers(self, keys: list[int]) -> None:
        """Take whole those with many items on the paths to these objects."""
        walk = self.walk
        walk.allow(HEAP_WORK // 2)
        for key, items in walk.tree(keys).items():
            if key and len(items) >= MANY_ITEMS and walk.kind(walk.seen[key]) is Kind.CONTAINER:
                walk.take_whole(walk.seen[key])
        self._climb()

    def walk_comprehension(self) -> None:
        """Its result is known by the name that it is about to be given."""
        names = (
            Root(store.names[-1], frame.f_code.co_filename, store.function)
            for frame in self._frames
            for store in self._sources[frame.f_code.co_filename].stores
            if store.how == "gather" and store.line <= frame.f_lineno <= store.last_line
        )
        root = next(names, Root(_UNNAMED))
        self._start_from([(root, item) for item in unnamed_containers(self._young)])

    def walk_other_frames(self) -> None:
        self.walk.allow(WORK // 2)
        for _, variables in self._locals:
            self.walk.start_from(variables)
        self._climb()

    def walk_heap(self, is_wanted: Callable[[Any], bool], is_lacking: Callable[[], bool]) -> None:
        """Look among the libraries' objects, and then among those that nothing leads to."""
        walk = self.walk
        walk.allow(HEAP_WORK)
        everything = tracked_objects(borrowed=walk.autograd.is_readable)  # for cycles within C++
        heap = Heap(walk)
        walk.allow(WORK)  # even if the heap took all
        walk.spread(heap.lead_walk_to(lambda value: is_wanted(value) or walk.has_graph(value)))
        self._climb()
        if not is_lacking() or not heap.complete:
            return
        own = (walk, self, vars(walk), vars(self), *vars(walk).values(), *vars(self).values())
        heap.reached.update(map(id, own), walk.seen)
        walk.allow(HEAP_WORK // 4)
        for cycle in heap.cycles(everything, is_wanted):
            self._cycles.setdefault(id(cycle[0]), cycle)
        walk.allow(WORK)
        self._start_from([(Root("cycle"), cycle[0]) for cycle in self._cycles.values()])

    def walk_the_rest(self, is_wanted: Callable[[Any], bool]) -> None:
        """After the heap: what only C code holds, such as `atexit`, goes by its owner's class."""
        walk = self.walk
        if walk.ran_out:  # a name may yet lead to them
            return
        rest = [value for value in tracked_objects() if id(value) not in walk.seen]
        classes = dict(zip(map(id, map(type, rest)), map(type, rest), strict=True))
        own = {key for key, cls in classes.items() if class_file(cls) is not None}
        walk.allow(WORK)
        owners = [value for value in rest if id(type(value)) in own]
        self._start_from([(Root(class_name(type(v)), prefix="C code -> "), v) for v in owners])
        wanted = [value for value in rest if issubclass(type(value), walk.types)]
        self._start_from([(Root("C code"), value) for value in filter(is_wanted, wanted)])

    def _start_from(self, variables: roots.Variables) -> None:
        self.walk.start_from(variables)
        self._climb()

    def _climb(self) -> None:
        """Many variables lead to one graph. Those that outlast an iteration take it first."""
        walk = self.walk
        walk.allow(WORK // 2)
        while heads := [head for head in walk.heads if head not in walk.under]:
            walk.heads = []
            walk.climb([head for head in heads if not self._is_passing(walk.chain(head))])
            walk.climb(heads)

    def _is_passing(self, chain: list[Any]) -> bool:
        root = self.walk.roots.get(id(chain[0]))
        if not root or not roots.is_users(root.file):
            return False
        carried = self._sources[root.file].carried.get((root.function, root.name))
        return len(chain) <= 2 and bool(root.function) if carried is None else not carried

    def compare(self, keys: list[int]) -> None:
        """Take these objects for like ones, so that their paths show what collects them."""
        chains = [self.walk.chain(key) for key in keys]
        self._describer.find_forks(chains)
        threads: dict[Root | None, set[int]] = defaultdict(set)
        for start in {id(chain[0]) for chain in chains} & self._threads.keys():
            threads[self.walk.roots.get(start)].add(self._threads[start])
        self._in_many_threads.update(root for root, own in threads.items() if len(own) > 1)

    def path(self, key: int) -> Path:
        chain = self.walk.chain(key)
        if cycle := self._cycles.get(id(chain[0])):
            return self._describer.describe_cycle(cycle, chain)
        root = self.walk.roots.get(id(chain[0]), Root("?"))
        if root not in self._in_many_threads:
            return self._describer.describe(root, chain)
        path = self._describer.describe(
            root._replace(prefix=f"Thread -> {root.function}(): "), chain
        )
        path.via = "thread"
        return path

    def note(self, path: Path) -> Holder:
        root = path.root
        code = path.function.co_filename if path.function else ""
        running = (frame.f_code.co_filename for frame in self._frames)
        files = filter(roots.is_users, dict.fromkeys([code, *path.files, root.file, *running]))
        sources = {file: self._sources[file] for file in list(files)[:_MAX_FILES]}
        is_variable = root.file in sources and len(path.links) <= 2 and path.via != "thread"
        carried = sources[root.file].carried if is_variable else {}
        lasts = carried.get((root.function, root.name), not root.function)
        holder = Holder(
            path.text,
            root.function,
            path.via,
            path.in_graph,
            path.in_array,
            transient=is_variable and not lasts,
            read=root.name == _UNNAMED,
            bounded=path.bounded,
            library_classes=path.library_classes,
        )
        add_source_facts(holder, path, sources)
        return holder
