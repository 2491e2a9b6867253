"""What an engine does, and which one to use."""

from __future__ import annotations

import importlib.util
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from opscope.capture import roles
from opscope.capture.faults import say_once
from opscope.common.errors import OpscopeError
from opscope.common.features import own_features
from opscope.log import contract

_FEATURES = {
    "allocations": "the life of each tensor's memory",
    "stacks": "the Python stack and module of each event",
    "operators": "each top-level operator, forward and backward",
    "accesses": "the tensors that each operator reads and writes",
    "workspaces": "memory that operators use and free inside themselves",
    "all_threads": "threads that were running before the start, and those started from C++",
    "red_zones": "guard bytes around CPU blocks, for the checker",
    "direct_stacks": "stacks read without taking the GIL",
}
_PYTHON_FEATURES = ("allocations", "stacks", "operators", "accesses")


class Block(NamedTuple):
    """The fields of the plain tuples by which engines describe a live block."""

    serial: int
    address: int
    size: int
    time: int
    site: int
    category: int
    module: int
    device: int
    origin: int


class Engine(Protocol):
    """Labels and modules are numbers from `LogFiles`. Between recordings, calls do nothing."""

    def start(
        self,
        folder: bytes,
        quota_bytes: int,
        spare_bytes: int,
        clock_offset: int,
        inherited: list[int] | None,
        serve: Callable[[str], None],
        /,
    ) -> None:
        """`inherited` is the parent's `polled_addresses` after a fork. `serve` takes requests."""

    def stop(self) -> None: ...

    def record_operators(self, on: bool, /) -> None: ...

    def mute(self, on: bool, /) -> None:
        """Calls nest. A muted thread's operators and CPU allocations are opscope's own."""

    def tag(self, tensor: Any, category: int, module: int, earlier: bool, /) -> int | None:
        """Register the tensor's block if it is new, and give it a category unless that is 0.

        Gives the module that the block had until now, or None if the tensor has no block.
        """

    def block_of(self, tensor: Any, /) -> tuple[int, ...] | None: ...

    def live_blocks(self) -> list[tuple[int, ...]]: ...

    def polled_addresses(self) -> list[int]: ...

    def name_module(self, address: int, module: int, /) -> None:
        """Module 0 forgets the address."""

    def set_scope(self, label: int, /) -> None: ...

    def mark(self, label: int, /) -> None: ...

    def site(self) -> int:
        """That of the operator in flight on this thread, or else of the caller."""

    def now(self) -> int: ...

    def take_levels(self) -> list[tuple[int, int, int]]:
        """For each device: its number, its level, and its peak since the last call."""

    def fail(self, errno: int, /) -> None:
        """Stop writing, warn once, and count the events that follow as dropped."""

    # For device adapters. Streams are the allocator's handles, and devices are the log's numbers.

    def device_number(self, name: str, /) -> int: ...

    def reporter(self) -> object | None:
        """The capsule of native/device_events.h. Without one, the next two are not offered."""

    def seed_from(self, take_snapshot: Callable[[], list[tuple[int, ...]]], /) -> None:
        """Add what was live before reports began. A row is a device, then an `Extent`'s fields."""

    def reserving_devices(self) -> bytes | None:
        """Those on which a reporting allocator holds segments."""

    def collect_sightings(self, device_type: str, /) -> None:
        """Such devices' blocks will come from a history, and be joined to the storages seen."""

    def take_sightings(self) -> list[tuple[int, ...]] | None:
        """Each is a device, then the fields of a `placing.Sighting`."""

    def place_alloc(
        self,
        device: int,
        origin: int,
        address: int,
        size: int,
        stream: int,
        time: int,
        site: int,
        /,
    ) -> int:
        """Log a block or a segment at a time in the past, and give its serial."""

    def place_free(self, serial: int, time: int, site: int, /) -> None: ...

    def site_of(self, stack: tuple[tuple[str, int, str], ...], /) -> int:
        """Frames are a file, a line and a function, innermost first."""

    def out_of_memory(self, device: int, size: int, device_free: int, stream: int, /) -> None: ...


class Loaded(NamedTuple):
    name: str
    engine: Engine
    features: list[dict[str, Any]]


def require_torch() -> None:
    if not importlib.util.find_spec("torch"):
        raise OpscopeError("recording needs PyTorch in this environment: pip install torch")


def load(choice: str = "auto") -> Loaded:
    if choice == "python":
        return _python("the Python engine was chosen")
    native = _native()
    if isinstance(native, Loaded):
        return native
    if choice == "native":
        raise OpscopeError(f"the native engine is unavailable: {native}")
    say_once(
        "using the Python engine, which is slower and misses operators' workspaces and threads"
        f" already running. The native one is unavailable: {native}"
    )
    return _python(native)


@cache
def _native() -> Loaded | str:
    import torch

    from opscope.capture.native.build import BuildError, load_extension

    source = Path(__file__).parent / "native" / "engine.cpp"
    try:
        flags = contract.compiler_flags()
        module: Any = load_extension("_opscope_engine", source, "the native engine", flags)
    except BuildError as error:
        return str(error)
    try:
        module_call = torch.nn.Module._wrapped_call_impl.__code__
        graph_call = torch.fx.graph_module._WrappedCall.__call__.__code__
        set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
    except AttributeError as error:
        return f"this torch is not one that it knows ({error}); upgrade opscope"
    main_thread = threading.main_thread().ident
    direct_stacks = module.set_up(
        module_call, graph_call, set_eval_frame, _impl_address, main_thread
    )
    module.wrap_detach(torch._C.TensorBase.detach_, torch._C._VariableFunctions.detach_)
    for operator, rules in roles.RULES.items():
        for argument, role in rules.roles.items():
            module.add_role_rule(operator, argument, role, rules.only_if)
    missing = {} if direct_stacks else {"direct_stacks": "this Python's frames are not known"}
    return Loaded("native", module, own_features("native engine", _FEATURES, missing))


def _impl_address(tensor: Any) -> int:
    import torch

    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase._cdata.__get__(tensor)  # type: ignore[attr-defined]


@cache
def _python(why: str) -> Loaded:
    from opscope.capture.fallback.engine import PythonEngine

    lacking = (name for name in _FEATURES if name not in _PYTHON_FEATURES)
    missing = dict.fromkeys(lacking, f"needs the native engine: {why}")
    return Loaded("python", PythonEngine(), own_features("Python engine", _FEATURES, missing))
