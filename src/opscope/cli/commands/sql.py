"""Query the operators, blocks and kernels of a trace with SQL."""

from __future__ import annotations

import argparse
import sys

from opscope.cli.progress import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH")
    parser.add_argument(
        "query",
        metavar="QUERY",
        help="DuckDB SQL; `SHOW TABLES` lists the tables and `DESCRIBE ops` the columns of one",
    )
    parser.add_argument("--json", action="store_true", help="print a list with one object a row")


def run(args: argparse.Namespace) -> int:
    from opscope.api.loading import load_trace
    from opscope.api.tables import tables_of
    from opscope.report.rows import json_lines
    from opscope.trace.sql import query
    from opscope.trace.sql.result import text_lines

    with progress(f"Querying {args.path}"):
        trace = load_trace(args.path, fold=True)
        rows = query(tables_of(trace), args.query)
    lines = json_lines(rows) if args.json else text_lines(rows.columns, rows)
    sys.stdout.writelines(f"{line}\n" for line in lines)
    if not trace.complete:
        print("opscope: the input is incomplete: rows may be missing", file=sys.stderr)
    return 0
