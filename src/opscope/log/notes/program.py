"""Notes on the recorded program: its loops, loaders and shared memory, and how it ended."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from opscope.log.notes import require_counts


@dataclass
class Loops:
    """The loops and comprehensions in one of the user's files, each before those inside it."""

    KIND: ClassVar[str] = "loops"
    file: str
    loops: list[tuple[int, int, int]]  # first line, last line, and iterations or 0 if unknown


@dataclass
class SharedMemory:
    """A block that was sent to or received from another process."""

    KIND: ClassVar[str] = "shared"
    serial: int
    file: str  # the same in every process of a host that maps this memory


@dataclass
class LoaderWait:
    """A DataLoader has just given a batch, or started its workers. Short waits are left out."""

    KIND: ClassVar[str] = "loader_wait"
    duration_ns: int
    thread: int
    last: bool = False  # later waits are not noted

    def __post_init__(self) -> None:
        require_counts(self.duration_ns)


@dataclass
class OptimizerMade:
    """The program has made its first optimizer, so it means to train."""

    KIND: ClassVar[str] = "optimizer_made"


@dataclass
class Pause:
    """opscope has just held the program up, as for a scan. Short pauses are left out."""

    KIND: ClassVar[str] = "pause"
    duration_ns: int
    task: str = ""

    def __post_init__(self) -> None:
        require_counts(self.duration_ns)


@dataclass
class Uncaught:
    """The exception that ended the recorded code."""

    KIND: ClassVar[str] = "exception"
    type: str
    message: str  # with secrets masked
    stack: list[tuple[str, int, str]]  # file, line and function, innermost first


@dataclass
class Detached:
    """The log was closed because `opscope attach` had finished. The program went on."""

    KIND: ClassVar[str] = "detached"


@dataclass
class Exec:
    """The log was closed because the process was about to run another program."""

    KIND: ClassVar[str] = "exec"
