"""What `opscope.load` gives: a trace to query, and its report."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, Any

from opscope.analysis import results
from opscope.api.config import load_options
from opscope.api.loading import load_trace
from opscope.api.reporting import report_path, report_trace
from opscope.report.json import to_json
from opscope.trace import model

if TYPE_CHECKING:
    from opscope.trace.sql import Rows


class _Fields(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Report(_Fields):
    """What `report --json` prints. Keys are attributes too: `report.findings[0].location.line`."""

    def __init__(self, report: results.Report, trace: model.Trace) -> None:
        super().__init__(json.loads(to_json(report), object_hook=_Fields))
        self._report, self._trace = report, trace

    def __repr__(self) -> str:
        from opscope.report.terminal import report_text

        return report_text(self._report)

    def _repr_html_(self) -> str:
        from opscope.integrations.notebook.display import report_html

        return report_html(self._trace, self._report)


class Trace:
    """Each SQL table is an attribute, such as `trace.ops` or `trace.blocks`."""

    def __init__(self, trace: model.Trace) -> None:
        self._trace = trace
        self._path = os.path.abspath(trace.path)  # the working folder may change

    def report(self, **thresholds: Any) -> Report:
        """Run the analyses. `thresholds` override those of `[tool.opscope]`."""
        options, trace = load_options(**thresholds), self._trace
        ranked = len({process.rank for process in trace.processes} - {None}) > 1
        if not ranked:
            return Report(report_trace(trace, options), trace)
        report = report_path(self._path, options)  # each rank is analysed alone
        report.source.path = trace.path
        return Report(report, trace)

    def sql(self, query: str) -> Rows:
        from opscope.trace import sql

        return sql.query(self._trace, query)

    def __getattr__(self, name: str) -> Rows:
        from opscope.trace import sql

        if name not in sql.table_names():
            raise AttributeError(
                f"no table {name!r}: the tables are {', '.join(sql.table_names())}"
            )
        return sql.table(self._trace, name)

    def __dir__(self) -> list[str]:
        from opscope.trace import sql

        return ["report", "sql", *sql.table_names()]

    def __repr__(self) -> str:
        trace = self._trace
        return f"<opscope trace {trace.path!r}: {len(trace.ops)} ops, {len(trace.blocks)} blocks>"

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()


def load(path: str | os.PathLike[str]) -> Trace:
    """Open a recording, or any file or folder that `opscope report` reads."""
    return Trace(load_trace(path))
