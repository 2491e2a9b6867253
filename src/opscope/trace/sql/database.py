"""Show a Trace's arrays to DuckDB as views, without copying them."""

from __future__ import annotations

import re
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from opscope._errors import OpscopeError
from opscope.trace.model import Trace
from opscope.trace.sql.tables import POOLS, TABLES, Fields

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
    database.execute("SET python_enable_replacements = false; SET enable_progress_bar = false")
    database.execute("CREATE SCHEMA hidden")
    tables = {name: TABLES[name](trace) for name in names}
    blank = {name: TABLES[name](Trace("")) for name in empty}
    used = {field.pool for fields in (tables | blank).values() for field in fields.values()}
    for pool in used & set(POOLS):
        _store(database, f"hidden.{pool}", POOLS[pool](trace))
    for name, fields in blank.items():
        _store(database, name, fields)
    for name, fields in tables.items():
        database.execute(f"CREATE VIEW {name} AS {_select(database, f'_{name}', fields)}")
    if not files:
        database.execute("SET enable_external_access = false")
    database.execute("SET lock_configuration = true")
    return database


def _store(database: DuckDBPyConnection, name: str, fields: Fields) -> None:
    database.execute(f"CREATE TABLE {name} AS {_select(database, '_stored', fields)}")
    database.unregister("_stored")


def _select(database: DuckDBPyConnection, source: str, fields: Fields) -> str:
    """Register the fields' arrays as `source`, and give the query that decodes them."""
    count = len(next(iter(fields.values())).values)
    arrays = {"id": np.arange(count, dtype=np.min_scalar_type(count))}
    joins: dict[tuple[int, str], str] = {}
    clauses, operands = [], {}
    for name, (values, _, pool) in fields.items():
        if (id(values), pool) in joins:
            operands[name] = joins[id(values), pool]
            continue
        if count > 1 and values.strides == (0,):  # one value for all rows
            operand = f"({values[0]})"
        else:
            arrays[name], operand = np.ascontiguousarray(values), f'source."{name}"'
        if pool:
            alias = joins[id(values), pool] = f"pool{len(joins)}"
            clauses.append(f"JOIN hidden.{pool} {alias} ON {alias}.id = {operand}")
            operand = alias
        operands[name] = operand
    database.register(source, arrays)
    columns = ", ".join(
        f'{field.sql.format(operands[name], **operands)} AS "{name}"'
        for name, field in fields.items()
    )
    if count <= _SORTED_ROWS:
        clauses.append("ORDER BY source.id")
    return f"SELECT source.id::BIGINT AS id, {columns} FROM {source} source {' '.join(clauses)}"


@contextmanager
def explained() -> Iterator[None]:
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
        raise OpscopeError(f"SQL: {message}") from None
    except RuntimeError as error:
        if isinstance(error.__cause__, KeyboardInterrupt):  # how DuckDB passes on Ctrl-C
            raise KeyboardInterrupt from None
        raise
