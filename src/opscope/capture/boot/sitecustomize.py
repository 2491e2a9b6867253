"""`opscope run` puts this folder on PYTHONPATH, so every Python that the command starts runs this.

It starts recording once the program has imported torch, which leaves the order of imports, and
so the effect of variables set before them, as the program has it.
"""

from __future__ import annotations

import os
import sys
from importlib import machinery, util

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


class _AfterTorch:
    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> machinery.ModuleSpec | None:
        if name != "torch":
            return None
        # This finder stays: libraries look torch up without importing it.
        finders = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_record(module: object) -> None:
                execute(module)  # type: ignore[arg-type]
                if getattr(module, "__name__", None) == "torch" and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _record()

            spec.loader.exec_module = execute_then_record  # type: ignore[method-assign]
        return spec


def _record() -> None:
    try:
        if "opscope" not in sys.modules:  # it need not be installed in this environment
            spec = util.spec_from_file_location("opscope", os.path.join(_PACKAGE, "__init__.py"))
            assert spec and spec.loader
            sys.modules["opscope"] = util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["opscope"])
        from opscope.capture import lifecycle

        lifecycle.start_from_environment()
    except Exception as error:
        print(f"opscope: not recording, and the program goes on: {error}", file=sys.stderr)


def _stand_by(prefix: str) -> None:
    """`opscope attach` leaves a link to some code, and sends a signal that is otherwise ignored."""
    import signal

    def wake(number: int, frame: object) -> None:
        link = f"{prefix}{os.getpid()}"
        try:
            if os.lstat(link).st_uid == os.geteuid():  # no other user may run code here
                with open(link) as code:
                    exec(code.read(), {})
        except (OSError, RuntimeError):  # the signal was not ours, or no thread can be started
            pass

    signal.signal(signal.SIGURG, wake)


def _run_the_real_sitecustomize() -> None:
    spec = machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if os.environ.get("OPSCOPE_SETTINGS"):
        sys.meta_path.insert(0, _AfterTorch())
    if os.environ.get("OPSCOPE_STANDBY"):
        _stand_by(os.environ["OPSCOPE_STANDBY"])
    _run_the_real_sitecustomize()
