"""The parts of a snapshot that opscope reads, with the types that they must have."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta, Struct

MAX_TEXT = 1000  # characters that are kept of a name

Size = Annotated[int, Meta(ge=0, le=2**56)]
Address = Annotated[int, Meta(ge=0, le=2**62)]
Stream = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
PoolId = tuple[Annotated[int, Meta(ge=0, lt=2**30)], Annotated[int, Meta(ge=0, lt=2**32)]]
Microseconds = Annotated[int, Meta(ge=0, le=2**51)]


class Entry(Struct, gc=False):
    """One action of the allocator."""

    action: str
    size: Size
    addr: Address = 0
    stream: Stream = 0
    time_us: Microseconds | None = None
    device_free: Size | None = None
    pool_id: PoolId | None = None  # only recent releases give it
    user_metadata: Any = ""
    frames: Any = None  # checked once for each distinct stack


class OldAllocation(Struct, gc=False):
    real_size: Size
    frames: Any = None


class Block(Struct, gc=False):
    size: Size
    state: str
    address: Address | None = None
    requested_size: Size | None = None
    frames: Any = None
    history: Any = None  # old snapshots: OldAllocations, the current one first


class Segment(Struct, gc=False):
    address: Address
    total_size: Size
    blocks: Any  # checked after they have been counted
    device: Annotated[int, Meta(ge=0, le=4095)] = 0
    stream: Stream = 0
    is_expandable: bool = False
    segment_pool_id: PoolId = (0, 0)
    frames: Any = None


class StackFrame(Struct, gc=False):
    filename: str = ""
    line: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = 0
    name: str = ""


class Annotation(Struct, gc=False):
    name: str
    stage: str
    time_us: Microseconds


class Inconsistent(Exception):
    """The message says how the snapshot contradicts its layout or itself."""


def as_list(value: Any) -> Any:
    if not isinstance(value, list):
        raise Inconsistent(f"it has {type(value).__name__} in place of a list")
    return value
