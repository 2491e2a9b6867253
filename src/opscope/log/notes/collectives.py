"""What a rank was doing when it stopped communicating."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

# In the process's folder. It is replaced, so it holds only the latest stall, and the reader adds
# that to the notes.
STALL_FILE = "stall.json"


@dataclass
class WatchingCollectives:
    """From here on, stalls are noticed."""

    KIND: ClassVar[str] = "watching_collectives"


@dataclass
class Collective:
    group: str  # torch's name for it, which is the same on every rank
    sequence: int  # counts the group's collectives, or else its sends and receives
    kind: str  # as in "all_reduce"
    inputs: list[str]  # as in "float32[4160]"
    finished: bool
    point_to_point: bool = False


@dataclass
class Stall:
    """A time in which the process neither began nor finished a collective."""

    KIND: ClassVar[str] = "stall"
    begin_ns: int
    end_ns: int  # when it was last seen to go on
    stack: list[tuple[str, int, str]]  # file, line and function, innermost first
    call: str  # the function of torch.distributed that it was in all the while, if any
    collectives: list[Collective]  # each group's latest, in order; none unless one is unfinished
    members: dict[str, list[int]]  # of the groups among those that do not have every rank
    longest_wait_ns: int  # of its earlier stalls, in a collective
    is_over: bool = False  # it moved on, or what it waited for failed
    group: str = ""  # the name of the group that `call` was given, if any
    is_listed: bool = True  # torch's flight recorder has had a collective, and so is on

    @property
    def is_waiting(self) -> bool:
        return bool(self.call or self.collectives)
