"""What to record and where. `opscope run` hands these to its program through the environment."""

from __future__ import annotations

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from opscope.common.errors import OpscopeError
from opscope.log import contract

VARIABLE = "OPSCOPE_SETTINGS"
LEVELS = ("ops", "memory")
ENGINES = ("auto", "native", "python")
CHECK_RULES = (
    *("undeclared_write", "undeclared_alias", "overlap", "saved_tensor_modified"),
    *("out_of_bounds", "uninitialized_read", "nonfinite"),
)
MIN_SIZE = 2**20


@dataclass
class Settings:
    path: str
    level: str = "ops"
    engine: str = "auto"
    max_size: int | None = None  # bytes for each process
    steps: str | None = None  # those that get full detail; see `parse_steps`
    job: str | None = None
    check: list[str] = field(default_factory=list)  # the rules to apply
    check_ops: list[str] = field(default_factory=list)  # globs; none means every operator
    check_steps: str | None = None
    strict: bool = False
    watch: list[str] = field(default_factory=list)  # windows, as FIRST[:N],LAST
    watch_dump: int = 0  # bytes of watched contents that may be saved

    def __post_init__(self) -> None:
        choices = [("level", self.level, LEVELS), ("engine", self.engine, ENGINES)]
        for what, value, known in choices + [("rule", rule, CHECK_RULES) for rule in self.check]:
            if value not in known:
                raise OpscopeError(f"unknown {what} {value!r}: choose from {', '.join(known)}")
        if self.max_size is not None and self.max_size < MIN_SIZE:
            raise OpscopeError("the size limit is too small: give at least 1MiB")
        for steps in (self.steps, self.check_steps):
            if steps is not None:
                parse_steps(steps)
        for window in self.watch:
            parse_window(window)

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def parse_steps(text: str) -> list[range]:
    """Read step numbers such as `3`, `10-12,100` or `50-`. Steps count from 0."""
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)(?:(-)(\d*))?\s*", part)
        if not match or (match[3] and int(match[3]) < int(match[1])):
            raise OpscopeError(f"{text!r} is not a list of steps: write it like 3 or 10-12,50-")
        last = int(match[3] or 2**62) if match[2] else int(match[1])
        ranges.append(range(int(match[1]), last + 1))
    return ranges


def parse_window(text: str) -> tuple[str, int | None, str]:
    """Read `FIRST[:N],LAST` into the two operator globs and the index of the output."""
    match = re.fullmatch(r"\s*([^,]+?)(?:(?<!:):(\d+))?\s*,\s*([^,\s]+)\s*", text)
    if not match:
        raise OpscopeError(
            f"{text!r} is not a watch window: write FIRST[:N],LAST, like aten::addmm,aten::relu"
        )
    return match[1], int(match[2]) if match[2] else None, match[3]


def create_recording(path: str | os.PathLike[str], job: str | None = None) -> str:
    """Make the folder of a new recording, or join one of the same job. Gives its absolute path."""
    folder = Path(path).absolute()
    header = json.dumps({"format": "opscope", "version": contract.VERSION, "job": job})
    try:
        folder.mkdir(parents=True, exist_ok=True)
        taken = any(folder.iterdir())
        if not taken:
            # Hosts of one job may all do this at once. They write the same bytes, in one call.
            file = os.open(folder / contract.HEADER, os.O_WRONLY | os.O_CREAT, 0o666)
            with open(file, "w") as stream:
                stream.write(header)
        elif job is not None and (folder / contract.HEADER).is_file():
            taken = (folder / contract.HEADER).read_text() not in (header, "")
    except OSError as error:
        raise OpscopeError(
            f"cannot record to {path}: {error.strerror}; choose another folder"
        ) from None
    if taken:
        raise OpscopeError(f"{path} is not empty: choose a new folder, or remove that one")
    return str(folder)
