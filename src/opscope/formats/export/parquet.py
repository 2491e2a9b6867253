"""The SQL tables, one Parquet file each."""

from __future__ import annotations

from pathlib import Path

from opscope.formats.export.job import Job
from opscope.trace.sql import table_names
from opscope.trace.sql.database import connect, explained


def write(job: Job, path: Path) -> None:
    path.mkdir()
    with (
        explained("cannot write Parquet"),
        connect(job.trace, table_names(), files=True) as database,
    ):
        for name in table_names():
            rows = database.sql(f"FROM {name} ORDER BY id")
            rows.write_parquet(str(path / f"{name}.parquet"), compression="zstd")
