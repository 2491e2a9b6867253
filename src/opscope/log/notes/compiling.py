"""What `torch.compile` did."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar


@dataclass
class Compilation:
    """One compilation of a function, noted as it ends, at the site that called the function."""

    KIND: ClassVar[str] = "compilation"
    function: tuple[str, int, str]  # its file, first line and name
    duration_ns: int
    reason: str = ""  # torch's words for the guard that failed; "" if there was no earlier code
    backward: bool = False  # the backward of a function that was compiled before
    gave_up: bool = False  # torch's limit was reached, so the function runs uncompiled


@dataclass
class GeneratedCode:
    """The statements that the lines of a generated file stand for."""

    KIND: ClassVar[str] = "generated_code"
    file: str
    stacks: list[list[tuple[str, int, str]]]  # of files, lines and functions, innermost first
    # From each line on, in order: an index into `stacks`, and a module's path. One that starts
    # with a dot goes on from the module that was being called.
    lines: list[tuple[int, int, str]]
