"""Show a Trace's arrays to DuckDB as views, without copying them."""

from __future__ import annotations

import itertools
import re
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.trace.model import Trace
from opscope.trace.sql.tables import POOLS, TABLES, Field, Fields
from opscope.trace.table import Pool

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_SORTED_ROWS = 200_000  # joins shuffle rows: a table up to this size is put back in order
_STREAMED = ("ops", "accesses", "blocks", "fingerprints")
_STREAMED_MEMORY = "512MiB"  # beyond it, DuckDB keeps the rows in the temporary folder

# Given the names of some of those, it yields their rows in place of the trace's.
Batches = Callable[[Collection[str]], Iterator[tuple[str, Fields]]]


class Source(NamedTuple):
    trace: Trace
    batches: Batches | None = None


def connect(
    source: Source, names: Sequence[str], empty: Sequence[str] = (), files: bool = False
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
    builder, selects = _Builder(database, source.trace), {}
    if source.batches and (streamed := set(names) & set(_STREAMED)):
        database.execute(f"SET memory_limit = '{_STREAMED_MEMORY}'")
        database.execute("SET preserve_insertion_order = false")
        selects = builder.gather(source.batches(streamed))
    for name in empty:
        builder.store(name, TABLES[name](Trace("")))
    for name in names:
        select = selects.get(name) or builder.select(TABLES[name](source.trace))
        database.execute(f"CREATE VIEW {name} AS {select}")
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
        fields = {"id": Field(np.arange(count, dtype=np.min_scalar_type(count))), **fields}
        # A column with one value for all rows takes no memory, and goes into the query.
        constants = {
            name: f"({field.values[0]})"
            for name, field in _distinct(fields).items()
            if count > 1 and field.values.strides == (0,)
        }
        self._register(source, {n: f for n, f in _distinct(fields).items() if n not in constants})
        order = f" ORDER BY {source}.id" if count <= _SORTED_ROWS else ""
        return self._decode(fields, source, constants) + order

    def gather(self, batches: Iterator[tuple[str, Fields]]) -> dict[str, str]:
        """Store the batches' numbers, and give the query that decodes each table."""
        latest: dict[str, Fields] = {}
        for name, fields in batches:
            self._register("_batch", _distinct(fields))
            if name not in latest:
                columns = ", ".join(f'"{column}" BIGINT' for column in _distinct(fields))
                self._database.execute(f"CREATE TABLE hidden._{name} ({columns})")
            self._database.execute(f"INSERT INTO hidden._{name} FROM _batch")
            self._database.unregister("_batch")
            latest[name] = fields
        return {
            name: self._decode(fields, f"hidden._{name}", {}) for name, fields in latest.items()
        }

    def _register(self, source: str, fields: Fields) -> None:
        arrays = {name: np.ascontiguousarray(field.values) for name, field in fields.items()}
        self._database.register(source, arrays)

    def _decode(self, fields: Fields, source: str, constants: dict[str, str]) -> str:
        joins, operand_of = [], {}
        for name, field in _distinct(fields).items():
            operand = constants.get(name, f'{source}."{name}"')
            if field.pool is not None:
                alias = next(self._names)
                joins.append(f"JOIN {self._pool(field.pool)} {alias} ON {alias}.id = {operand}")
                operand = alias
            operand_of[_identity(field)] = operand
        operands = {name: operand_of[_identity(field)] for name, field in fields.items()}
        columns = ", ".join(
            f'{field.sql.format(operands[name], **operands)} AS "{name}"'
            for name, field in fields.items()
        )
        return f"SELECT {columns} FROM {source} {' '.join(joins)}"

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


def _identity(field: Field) -> tuple[int, int]:
    return id(field.values), id(field.pool)


def _distinct(fields: Fields) -> Fields:
    """The fields of one site share their values, and so a join: the first stands for them."""
    firsts: dict[tuple[int, int], str] = {}
    return {n: f for n, f in fields.items() if firsts.setdefault(_identity(f), n) == n}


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
