"""What `opscope.load` gives: a trace to query, and its report."""

from __future__ import annotations

import json
import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

from opscope.api.config import load_options
from opscope.api.jobs import Job, open_path
from opscope.api.loading import load_trace
from opscope.api.reporting import JobAnalysis, TraceAnalysis, analyse
from opscope.report.json import to_json
from opscope.trace import model

if TYPE_CHECKING:
    from opscope.trace.sql import Rows, Source


class _Fields(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Report(_Fields):
    """What `report --json` prints. Keys are attributes too: `report.findings[0].location.line`."""

    def __init__(self, analysis: TraceAnalysis | JobAnalysis) -> None:
        super().__init__(json.loads(to_json(analysis.report), object_hook=_Fields))
        self._analysis = analysis

    def __repr__(self) -> str:
        from opscope.report.terminal import report_text

        return report_text(self._analysis.report)

    def _repr_html_(self) -> str:
        from opscope.report.html import NOTEBOOK_BLOCKS, notebook_output

        return notebook_output(self._analysis.report, self._analysis.overviews(NOTEBOOK_BLOCKS))


class Trace:
    """Each SQL table is an attribute, such as `trace.ops` or `trace.blocks`."""

    def __init__(self, opened: Job | model.Trace) -> None:
        self._opened = opened
        self._path = os.path.abspath(opened.path)  # the working folder may change

    @cached_property
    def _tables(self) -> Source:
        """A job's ranks are joined, and a long log is read again, only if tables are asked for."""
        from opscope.api.tables import tables_of

        trace = self._opened.whole if isinstance(self._opened, Job) else self._opened
        if trace is None or trace.folded_spans():
            trace = load_trace(self._path, fold=True)
        return tables_of(trace)

    def report(self, **thresholds: Any) -> Report:
        """Run the analyses. `thresholds` override those of `[tool.opscope]`."""
        return Report(analyse(self._opened, load_options(**thresholds)))

    def sql(self, query: str) -> Rows:
        from opscope.trace import sql

        return sql.query(self._tables, query)

    def __getattr__(self, name: str) -> Rows:
        from opscope.trace import sql

        if name not in sql.table_names():
            raise AttributeError(
                f"no table {name!r}: the tables are {', '.join(sql.table_names())}"
            )
        return sql.table(self._tables, name)

    def __dir__(self) -> list[str]:
        from opscope.trace import sql

        return ["report", "sql", *sql.table_names()]

    def __repr__(self) -> str:
        trace = self._opened
        if isinstance(trace, Job):
            return f"<opscope trace {trace.path!r} of a distributed job>"
        return (
            f"<opscope trace {trace.path!r}: {trace.op_count()} ops, {trace.block_count()} blocks>"
        )

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()


def load(path: str | os.PathLike[str]) -> Trace:
    """Open a recording, or any file or folder that `opscope report` reads."""
    return Trace(open_path(path))
