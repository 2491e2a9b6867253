"""Read the analyses' options from `[tool.opscope]` in the nearest pyproject.toml."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import msgspec

from opscope.analysis.options import Options
from opscope.analysis.passes import DECLARED, KINDS, THRESHOLDS
from opscope.common.errors import OpscopeError
from opscope.common.units import parse_bytes

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def load_options(**overrides: Any) -> Options:
    """Those of the project around the working folder, with `overrides` on top."""
    candidates = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    file = next((candidate for candidate in candidates if candidate.is_file()), None)
    table = _read_table(file) if file else {}
    _convert(table, f"[tool.opscope] of {file}")
    return _convert(table | overrides, "the options")


def _read_table(file: Path) -> dict[str, Any]:
    try:
        tools = tomllib.loads(file.read_text("utf-8-sig")).get("tool", {})
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise OpscopeError(f"{file} is not valid TOML in UTF-8: {error}") from None
    table = tools.get("opscope", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise OpscopeError(f"tool.opscope of {file} must be a table: write [tool.opscope]")
    return {key.replace("-", "_"): value for key, value in table.items()}


def _convert(values: dict[str, Any], source: str) -> Options:
    values = dict(values)
    for key in filter(_is_size, values):
        try:
            values[key] = parse_bytes(values[key])
        except OpscopeError as error:
            raise OpscopeError(f"in {source}, `{key}`: {error}") from None
    suppress = values.pop("suppress", ())
    if unknown := sorted(values.keys() - THRESHOLDS.keys()):
        known = ", ".join([*THRESHOLDS, "suppress"])
        raise OpscopeError(f"in {source}: unknown field `{unknown[0]}`; the keys are {known}")
    try:
        options = msgspec.convert({"thresholds": values, "suppress": suppress}, Options)
        for declared in DECLARED:
            options.of(declared)
    except msgspec.ValidationError as error:
        raise OpscopeError(f"in {source}: {str(error).replace('$.', '')}") from None
    for rule in options.suppress:
        if rule.kind not in ("*", *KINDS):
            kinds = ", ".join(KINDS)
            raise OpscopeError(f"in {source}: unknown kind {rule.kind!r}; choose from {kinds}")
    return options


def _is_size(key: str) -> bool:
    return key in THRESHOLDS and THRESHOLDS[key].type.__metadata__[0].title == "SIZE"
