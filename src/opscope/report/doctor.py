"""The feature table in the terminal."""

from __future__ import annotations

from itertools import groupby
from typing import Any

from rich.console import RenderableType

from opscope.report.console import columns, open_console, print_sections, text


def print_doctor(result: dict[str, Any]) -> None:
    console = open_console()
    versions = f"opscope {result['opscope']}, Python {result['python']}"
    if not result["torch"]:
        console.print(f"{versions}, no torch: files can be read, and recording needs PyTorch")
        return
    sections: list[list[RenderableType]] = [[text(f"{versions}, torch {result['torch']}")]]
    for provider, rows in groupby(result["features"], lambda row: row["provider"]):
        table = columns("lllw")
        for row in rows:
            usable = text("  yes", "green") if row["usable"] else text("  no", "red")
            why = row["message"] if row["usable"] and row["message"] else row["reason"]
            table.add_row(usable, text(row["name"]), text(row["version"], "dim"), text(why))
        sections.append([text(provider, "bold"), table])
    print_sections(console, sections)
