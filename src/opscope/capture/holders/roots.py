"""The names from which a walk starts: globals, and the locals of running frames."""

from __future__ import annotations

import dis
import inspect
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from opscope.capture.collector import other_threads
from opscope.common.paths import Owner, owner

_GATHERS = ("LIST_APPEND", "MAP_ADD", "SET_ADD")
_PACKAGE = __name__.partition(".")[0] + "."


class Root(NamedTuple):
    name: str
    file: str = ""
    function: str = ""  # "" for a global
    prefix: str = ""  # what to put before the name, to say where it is


Variables = list[tuple[Root, Any]]


def is_users(file: object) -> bool:
    return isinstance(file, str) and owner(file) == Owner.USER


def is_ours(namespace: dict[str, Any]) -> bool:
    name = namespace.get("__name__")
    return isinstance(name, str) and name.startswith(_PACKAGE)


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        if not is_ours(frame.f_globals):
            yield frame
        frame = frame.f_back


def running_frames() -> list[list[FrameType]]:
    """Each thread's, innermost first, and this thread's before the rest."""
    stacks = [list(_callers(sys._getframe(1)))]
    # A hook written in Python copies `f_locals` back into its frame, whatever was done to it.
    if not any(inspect.isfunction(hook) for hook in (threading.gettrace(), threading.getprofile())):
        stacks += [
            [frame for frame in stack if not is_ours(frame.f_globals)]
            for stack in other_threads().values()
        ]
    return stacks


def is_setting_up() -> bool:
    """Whether an optimizer is making its state, or a model is cloning its layers."""
    codes = [frame.f_code for frame in _callers(sys._getframe(1))]
    in_libraries = {code.co_name for code in codes if not is_users(code.co_filename)}
    constructs = any(code.co_name == "__init__" for code in codes)
    return "_init_group" in in_libraries or (constructs and "deepcopy" in in_libraries)


def is_called_by_user() -> bool:
    """Whether the user's own code called the last operator, past the frames of a dispatch mode."""
    for frame in _callers(sys._getframe(1)):
        code = frame.f_code
        if is_users(code.co_filename):
            return True
        if "dispatch" not in code.co_name and "_dynamo" not in code.co_filename:
            break
    return False


def is_gathering(frame: FrameType) -> bool:
    """Whether it seems to be in a comprehension, whose result has no name until it is whole."""
    code, start = frame.f_code, max(frame.f_lasti, 0)
    if code.co_name in ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>"):
        return True
    # From Python 3.12 they are inlined, so one that has yet to begin must be passed over.
    unopened = 0
    for opcode in code.co_code[start : start + 400 : 2]:
        name = dis.opname[opcode]
        if name in _GATHERS and not unopened:
            return True
        unopened = max(unopened + (name == "GET_ITER") - (name == "END_FOR"), 0)
    return False


def local_values(frame: FrameType, hooked: bool = False) -> dict[str, Any]:
    """Before Python 3.13, `f_locals` leaves a snapshot that would keep the values alive."""
    code = frame.f_code
    snapshot = frame.f_locals
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}  # a module's are its globals
    values = dict(snapshot)
    # Its holders are the frame, the variable and the argument, unless the program kept `locals()`.
    if type(snapshot) is dict and not hooked and sys.getrefcount(snapshot) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return values


def frame_variables(stack: list[FrameType]) -> list[tuple[bool, Variables]]:
    """For each frame, outermost first: whether it is the user's, and its locals."""
    found: list[tuple[bool, Variables]] = []
    given: set[int] = set()
    for frame in stack:
        # A frame that its callee was given may be stopped in a debugger, which needs the snapshot.
        values = local_values(frame, hooked=id(frame) in given)
        given.update(map(id, values.values()))
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        prefix = "" if is_users(file) else f"{function}(): "
        variables = [(Root(name, file, function, prefix), value) for name, value in values.items()]
        found.append((not prefix, variables))
    return found[::-1]


def global_variables(namespace: dict[str, Any], running: str | None = None) -> Variables:
    """Unless code of the file `running` is using them, the names begin with their module's."""
    module, file = namespace.get("__name__"), running or namespace.get("__file__")
    qualified = running is None
    prefix = f"{module}." if qualified and type(module) is str and module != "__main__" else ""
    variables = [
        (Root(name, file if isinstance(file, str) else "", "", prefix), value)
        for name, value in list(namespace.items())
        if type(name) is str and not (name.startswith("__") and name.endswith("__"))
    ]
    # A notebook gives a cell's result more names, such as `_` and `_12`.
    return sorted(variables, key=lambda variable: variable[0].name.startswith("_"))
