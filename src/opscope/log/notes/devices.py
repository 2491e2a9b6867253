"""What the device adapters note."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar


@dataclass
class Attached:
    """An adapter began to follow the allocator of one type of device."""

    KIND: ClassVar[str] = "device"
    type: str  # such as "cuda"
    history: bool = False  # its blocks come from the allocator's history, and not as they change
    workspace_sizes: tuple[int, ...] = ()  # with a history: the sizes that cuBLAS's can have


@dataclass
class Card:
    """What a device's name stands for in this process."""

    KIND: ClassVar[str] = "card"
    device: str
    uuid: str  # where the driver gives none, the host's name and the card's index on it
    capacity: int | None = None  # bytes


@dataclass
class DriverTotal:
    """What the driver counted as used when the recording ended."""

    KIND: ClassVar[str] = "driver"
    device: str
    bytes: int
    capacity: int | None = None


@dataclass
class PrivateSegment:
    """A segment that belongs to a MemPool or a CUDA graph."""

    KIND: ClassVar[str] = "pool"
    serial: int
    pool: int


@dataclass
class OomDetail:
    """More about the latest allocation that failed."""

    KIND: ClassVar[str] = "oom_detail"
    pool: int | None = None  # the private pool that was asked
    limit: int | None = None  # the most bytes that the process was allowed to reserve


@dataclass
class Workspace:
    """A block that torch keeps for cuBLAS."""

    KIND: ClassVar[str] = "workspace"
    serial: int


def pool_number(pool_id: tuple[int, int]) -> int:
    """One number for torch's pair, as the CUDA tracker makes it. The default pool is 0."""
    return pool_id[0] << 32 | pool_id[1]
