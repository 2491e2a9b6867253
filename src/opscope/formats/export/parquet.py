"""The SQL tables, one Parquet file each."""

from __future__ import annotations

import glob
from pathlib import Path

from opscope.common.errors import OpscopeError
from opscope.formats.export.common import Export
from opscope.trace.model import Trace
from opscope.trace.sql import table_names
from opscope.trace.sql.database import Source, connect, explained


def may_replace(folder: Path) -> bool:
    """Whether each file there with a table's name has that table's columns, or its older ones."""
    with connect(Source(Trace("")), (), empty=table_names(), files=True) as database:
        for name in table_names():
            if (file := folder / f"{name}.parquet").exists():
                try:
                    with explained():
                        columns = database.read_parquet(glob.escape(str(file))).columns
                except OpscopeError:
                    return False
                if len(columns) < 2 or not set(columns) <= set(database.table(name).columns):
                    return False
    return True


def write(export: Export, path: Path) -> None:
    path.mkdir()
    with (
        explained("cannot write Parquet"),
        connect(Source(export.trace, export.batches), table_names(), files=True) as database,
    ):
        for name in table_names():
            rows = database.sql(f"FROM {name}" if export.batches else f"FROM {name} ORDER BY id")
            rows.write_parquet(str(path / f"{name}.parquet"), compression="zstd")
