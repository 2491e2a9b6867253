"""What a process learns about itself after it has started."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

_MOST_RANKS = 2**24


@dataclass
class Features:
    """More rows of the negotiated table of features, as when a device comes into use."""

    KIND: ClassVar[str] = "features"
    rows: list[dict[str, Any]]


@dataclass
class Caveat:
    """A sentence for the report, on what the recording lacks."""

    KIND: ClassVar[str] = "caveat"
    text: str


@dataclass
class RecordsValues:
    """The process logs fingerprints of its values."""

    KIND: ClassVar[str] = "values"


@dataclass
class ValuesLeftOut:
    """Some tensors on a device got no fingerprint."""

    KIND: ClassVar[str] = "values_left_out"
    device: str
    reason: str


@dataclass(frozen=True)
class Rank:
    """The process's place in a distributed job. Its last such note counts."""

    KIND: ClassVar[str] = "rank"
    rank: int | None = None
    world_size: int | None = None
    family: str = ""  # an id that a rank's main process shares with its workers
    worker: bool = False
    joined: bool = False  # torch.distributed gave the rank, and not a launcher's variables
    restarts: int = 0
    spawned: int | None = None  # its index under torch.multiprocessing.spawn

    def __post_init__(self) -> None:
        for number in (self.rank, self.world_size, self.spawned):
            if not 0 <= (number or 0) <= _MOST_RANKS:
                raise ValueError(f"{number} is not a rank")


@dataclass
class Ended:
    """A recorded parent saw the process fail. The reader adds this from the parent's file."""

    KIND: ClassVar[str] = "ended"
    stopped: bool = False  # the parent had signalled it
