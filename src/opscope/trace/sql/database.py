"""Show a Trace's arrays to DuckDB as views, without copying them."""

from __future__ import annotations

import itertools
import re
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.trace.model import Trace
from opscope.trace.sql.tables import POOLS, TABLES, Fields
from opscope.trace.table import Pool

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_SORTED_ROWS = 200_000  # joins shuffle rows: a table up to this size is put back in order


def connect(
    trace: Trace, names: Sequence[str], empty: Sequence[str] = (), files: bool = False
) -> DuckDBPyConnection:
    """A database with the tables `names`, and with only the columns of the tables `empty`."""
    import duckdb

    database = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            # By default, a query that outgrows memory spills into the working directory.
            "temp_directory": str(Path(tempfile.gettempdir(), f"opscope-{uuid.uuid4().hex}")),
        }
    )
    database.execute("SET python_enable_replacements = false")
    # In Jupyter without ipywidgets, DuckDB has no bar, and refuses even to turn it off.
    with suppress(duckdb.InvalidInputException):
        database.execute("SET enable_progress_bar = false")
    database.execute("CREATE SCHEMA hidden")
    builder = _Builder(database, trace)
    for name in empty:
        builder.store(name, TABLES[name](Trace("")))
    for name in names:
        database.execute(f"CREATE VIEW {name} AS {builder.select(TABLES[name](trace))}")
    if not files:
        database.execute("SET enable_external_access = false")
    database.execute("SET lock_configuration = true")
    return database


class _Builder:
    def __init__(self, database: DuckDBPyConnection, trace: Trace) -> None:
        self._database, self._trace = database, trace
        self._pools: dict[str, str] = {}
        self._names = (f"_part{number}" for number in itertools.count())

    def store(self, name: str, fields: Fields) -> None:
        source = next(self._names)
        self._database.execute(f"CREATE TABLE {name} AS {self.select(fields, source)}")
        self._database.unregister(source)

    def select(self, fields: Fields, source: str = "") -> str:
        """Register the fields' arrays, and give the query that decodes them."""
        source = source or next(self._names)
        count = len(next(iter(fields.values())).values)
        arrays = {"id": np.arange(count, dtype=np.min_scalar_type(count))}
        clauses, operands, operand_of = [], {}, dict[tuple[int, int], str]()
        for name, (values, _, pool) in fields.items():
            key = id(values), id(pool)  # the fields of one site share a join
            if key not in operand_of:
                if count > 1 and values.strides == (0,):  # one value for all rows
                    operand = f"({values[0]})"
                else:
                    arrays[name], operand = np.ascontiguousarray(values), f'{source}."{name}"'
                if pool is not None:
                    alias = next(self._names)
                    clauses.append(f"JOIN {self._pool(pool)} {alias} ON {alias}.id = {operand}")
                    operand = alias
                operand_of[key] = operand
            operands[name] = operand_of[key]
        self._database.register(source, arrays)
        columns = ", ".join(
            f'{field.sql.format(operands[name], **operands)} AS "{name}"'
            for name, field in fields.items()
        )
        if count <= _SORTED_ROWS:
            clauses.append(f"ORDER BY {source}.id")
        return f"SELECT {source}.id::BIGINT AS id, {columns} FROM {source} {' '.join(clauses)}"

    def _pool(self, pool: str | Pool | Fields) -> str:
        """The name of a table that holds the pool."""
        if isinstance(pool, str):
            if pool not in self._pools:
                self._pools[pool] = self._pool(POOLS[pool](self._trace))
            return self._pools[pool]
        name = f"hidden.{next(self._names)}"
        if isinstance(pool, dict):
            self.store(name, pool)
            return name
        # As one string: without pandas, some releases take a millisecond for each Python object.
        joined = "\0".join(text.replace("\0", "\\x00") for text in pool)
        self._database.execute(
            f"CREATE TABLE {name} AS SELECT unnest(range(len(texts))) AS id,"
            " nullif(unnest(texts), '') AS text FROM (SELECT string_split(?, chr(0)) AS texts)",
            [joined.encode(errors="backslashreplace").decode()],  # a path may not be Unicode
        )
        return name


@contextmanager
def explained(subject: str = "SQL") -> Iterator[None]:
    """Turn DuckDB's errors, which run to several lines, into one."""
    import duckdb

    try:
        yield
    except duckdb.Error as error:
        message = " ".join(re.split(r"\n+LINE \d+:", str(error))[0].split())
        if isinstance(error, duckdb.PermissionException):
            message += (
                " (queries cannot use files: `opscope export --to parquet` writes the tables)"
            )
        elif missing := re.search(r"Table with name (.*) does not exist", message):
            message = f"there is no table {missing[1]}: choose from {', '.join(TABLES)}"
        raise OpscopeError(f"{subject}: {message}") from None
    except RuntimeError as error:
        if isinstance(error.__cause__, KeyboardInterrupt):  # how DuckDB passes on Ctrl-C
            raise KeyboardInterrupt from None
        raise
