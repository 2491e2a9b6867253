"""The feature table in the terminal."""

from __future__ import annotations

from itertools import groupby
from typing import Any

from opscope.report.console import columns, open_console, text


def print_doctor(result: dict[str, Any]) -> None:
    console = open_console()
    versions = f"opscope {result['opscope']}, Python {result['python']}"
    if not result["torch"]:
        console.print(f"{versions}, no torch: files can be read, and recording needs PyTorch")
        return
    console.print(f"{versions}, torch {result['torch']}")
    for provider, rows in groupby(result["features"], lambda row: row["provider"]):
        table = columns("lllw")
        for row in rows:
            usable = text("  yes", "green") if row["usable"] else text("  no", "red")
            why = row["message"] if row["usable"] and row["message"] else row["reason"]
            table.add_row(usable, text(row["name"]), text(row["version"], "dim"), text(why))
        console.print("", text(provider, "bold"), table, sep="\n")
