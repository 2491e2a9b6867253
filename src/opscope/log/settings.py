"""What to record and where. `opscope run` hands these to its program through the environment.

Each field of `Settings` is a flag of `opscope run` and `%%opscope`, and a keyword of `record`.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opscope.common.errors import OpscopeError
from opscope.common.units import parse_bytes
from opscope.log import contract
from opscope.log.notes.checks import RULES

if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace

VARIABLE = "OPSCOPE_SETTINGS"
STANDBY_VARIABLE = "OPSCOPE_STANDBY"  # with a pid added, the path of the code that wakes it
LEVELS = ("ops", "memory")
ENGINES = ("auto", "native", "python")
CHECK_RULES = tuple(RULES)
MIN_SIZE = 2**20


def _option(
    default: Any, help: str, convert: Callable[[Any], Any] | None = None, **flag: Any
) -> Any:
    """`convert` takes a flag's or a keyword's value, or its own result. `flag` goes to argparse."""
    return field(default=default, metadata={"convert": convert, "flag": {"help": help, **flag}})


def _names(value: str | Sequence[str]) -> list[str]:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else list(value)


def _rules(value: bool | str | Sequence[str]) -> list[str]:
    rules = list(CHECK_RULES) if value is True else _names(value or ())
    for rule in rules:
        _require_choice("rule", rule, CHECK_RULES)
    return rules


def _windows(value: str | Sequence[str]) -> list[str]:
    windows = [value] if isinstance(value, str) else list(value)
    for window in windows:
        parse_window(window)
    return windows


def _steps(text: str) -> str:
    parse_steps(text)
    return text


def _size_limit(value: int | str) -> int:
    size = parse_bytes(value)
    if size < MIN_SIZE:
        raise OpscopeError("the size limit is too small: give at least 1MiB")
    return size


def _require_choice(what: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise OpscopeError(f"unknown {what} {value!r}: choose from {', '.join(choices)}")


@dataclass
class Settings:
    path: str
    level: str = _option("ops", "memory: allocations only, for long jobs", choices=LEVELS)
    engine: str = _option("auto", "auto: native if it can be compiled", choices=ENGINES)
    max_size: int | None = _option(
        None,
        "disk for each process; beyond it old detail goes (default: 1GiB, or 5%% of what is free"
        " if that is less)",
        _size_limit,
        metavar="SIZE",
    )
    steps: str | None = _option(
        None, "record operators only in these steps, such as 3,10-12", _steps, metavar="LIST"
    )
    job: str | None = _option(None, "let several hosts write into one DIR", metavar="ID")
    values: bool = _option(
        False, "log fingerprints of the values, for `opscope diff` to compare", action="store_true"
    )
    # Once it is converted, this lists the rules to apply, whichever option asked for them.
    check: Sequence[str] = _option(
        (), "check each operator on its real inputs", _rules, action="store_true"
    )
    check_rules: Sequence[str] = _option(
        (), f"only these of: {', '.join(CHECK_RULES)}", _rules, metavar="RULE,..."
    )
    check_ops: Sequence[str] = _option((), "check only these operators", _names, metavar="GLOB,...")
    check_steps: str | None = _option(None, "check only these steps", _steps, metavar="LIST")
    strict: bool = _option(False, "raise an exception at the faulty operator", action="store_true")
    watch: Sequence[str] = _option(
        (),
        "watch operator FIRST's outputs until operator LAST ends",
        _windows,
        metavar="FIRST[:N],LAST",
        action="append",
    )
    watch_dump: int = _option(
        0, "save this much of the watched contents", parse_bytes, metavar="SIZE"
    )

    def __post_init__(self) -> None:
        for option in _OPTIONS:
            value, convert = getattr(self, option.name), option.metadata["convert"]
            if choices := option.metadata["flag"].get("choices"):
                _require_choice(option.name, value, choices)
            elif convert and value is not None:
                setattr(self, option.name, convert(value))
        implied = bool(self.strict or self.check_ops or self.check_steps)
        self.check = self.check_rules or self.check or _rules(implied)

    def to_json(self) -> str:
        return json.dumps(asdict(self))


_OPTIONS = [option for option in fields(Settings) if option.metadata]


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="DIR", help="a new or empty folder to record to")
    parser.add_argument("-q", "--quiet", action="store_true", help="print no report")
    for option in _OPTIONS:
        flag = "--" + option.name.replace("_", "-")
        parser.add_argument(flag, default=None, **option.metadata["flag"])


def given_options(args: Namespace) -> dict[str, Any]:
    """The flags that were given, as keywords of `Settings`."""
    values = {option.name: getattr(args, option.name) for option in _OPTIONS}
    return {name: value for name, value in values.items() if value is not None}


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
