"""The `%%opscope` cell magic. `import opscope` loads this in IPython, so it must stay light."""

from __future__ import annotations

import sys
from typing import Any


def load_ipython_extension(shell: Any) -> None:
    def opscope(line: str, cell: str) -> Any:
        """Record this cell, show its report, and keep the trace in `opscope_trace`.

        It takes the options of `opscope run`, and `--var NAME` for another variable.
        """
        __tracebackhide__ = True
        from opscope.integrations.notebook.cells import record_cell

        return record_cell(shell, line, cell)

    shell.register_magic_function(opscope, "cell")


def register_if_running() -> None:
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    if get_shell and (shell := get_shell()):
        load_ipython_extension(shell)
