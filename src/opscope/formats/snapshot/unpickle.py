"""Load a pickle of plain containers from someone who need not be trusted.

Refusing classes stops code from running, but a few bytes can still make the C unpickler allocate
gigabytes (a huge memo index or length) or hash for ever (nested tuples as a key). So it gets only
pickles that a scan has found harmless. The rest, and cut files, go to the slower Python one.
"""

from __future__ import annotations

import io
import pickle
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from opscope.common.errors import OpscopeError


def _sized(opcode: bytes, lengths: range) -> bytes:
    return opcode + b"(?:%b)" % b"|".join(b"\\x%02x.{%d}" % (n, n) for n in lengths)


_HARMLESS = (
    rb"j....|h.|[\x94(}\]uesaN\x88\x89)]|K.K.\x86|K.|J....|M..|q.|G.{8}|\x95.{8}|\x80.|"
    + _sized(rb"\x8a", range(10))
    + b"|"
    + _sized(rb"\x8c", range(256))
)
_MALFORMED = (pickle.UnpicklingError, ValueError, TypeError, LookupError, AttributeError)


class _NamesAClass(Exception):
    pass


def _refuse(unpickler: object, module: str, name: str) -> NoReturn:
    raise _NamesAClass(f"{module}.{name}"[:100])


def load(data: bytes, path: Path) -> tuple[Any, bool]:
    """The value and whether it is whole. Of a cut file, the last item at each depth is partial."""
    try:
        if _is_harmless(data):
            return _Fast(io.BytesIO(data)).load(), True
        careful = _Careful(_Exact(data))
        try:
            return careful.load(), True
        except EOFError:
            return careful.salvage(), False
    except _NamesAClass as error:
        raise OpscopeError(
            f"{path} is a pickle that names {error}, and loading that could run code: give an"
            " allocator snapshot, which holds only plain data"
        ) from None
    except (*_MALFORMED, EOFError, OverflowError, struct.error):
        raise OpscopeError(f"{path} is a damaged pickle: copy or dump the snapshot again") from None


def _is_harmless(data: bytes) -> bool:
    # A memo index cannot exceed the file's size. Protocols 2 and 3 write them out.
    top = min(len(data) >> 16, 255), len(data) >> 24
    memo = rb"|r..[\x00-\x%02x][\x00-\x%02x]" % (top[0], min(top[1], 255))
    skip = re.compile(b"(?:%b){1,1000}" % (_HARMLESS + memo), re.DOTALL).match
    position = 0
    while True:
        if skipped := skip(data, position):
            position = skipped.end()
        elif data[position : position + 1] == pickle.BINUNICODE:
            position += 5 + int.from_bytes(data[position + 1 : position + 5], "little")
        else:
            return data[position : position + 1] == pickle.STOP


class _Fast(pickle.Unpickler):
    find_class = _refuse


class _Exact(io.BytesIO):
    """Gives all that is asked for or nothing, so that half a number is never taken for one."""

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if size and len(data) < size:
            raise EOFError
        return data

    def readline(self, size: int | None = -1) -> bytes:
        line = super().readline()
        if not line.endswith(b"\n"):
            raise EOFError
        return line


def _list_of_last(count: int) -> Callable[[Any], None]:
    def gather(unpickler: Any) -> None:
        unpickler.stack[-count:] = [unpickler.stack[-count:]]

    return gather


class _Careful(pickle._Unpickler):
    """Reads tuples as lists, which cannot be hashed, and knows only the opcodes of plain data."""

    find_class = _refuse
    stack: list[Any]
    metastack: list[list[Any]]
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    for opcode in pickle.BYTEARRAY8 + pickle.REDUCE + pickle.BUILD + pickle.OBJ + pickle.NEWOBJ:
        del dispatch[opcode]
    dispatch[pickle.TUPLE[0]] = dispatch[pickle.FROZENSET[0]] = dispatch[pickle.LIST[0]]
    dispatch[pickle.TUPLE1[0]] = _list_of_last(1)
    dispatch[pickle.TUPLE2[0]] = _list_of_last(2)
    dispatch[pickle.TUPLE3[0]] = _list_of_last(3)
    dispatch[pickle.FRAME[0]] = lambda self: self.read(8)  # so that a cut frame is still read

    def salvage(self) -> Any:
        """Put the items that were waiting on the stack into their containers."""
        levels = [*self.metastack, self.stack]
        while len(levels) > 1:
            items = levels.pop()
            if levels[-1]:
                _fill(levels[-1][-1], items)
        if not levels[0]:
            return None
        _fill(levels[0][0], levels[0][1:])
        return levels[0][0]


def _fill(container: Any, items: list[Any]) -> None:
    if isinstance(container, list):
        container += items
    elif isinstance(container, dict):
        key = last = None
        for item in items:
            if key is not None:
                container[key], key, last = item, None, item
            elif isinstance(item, str):
                key = item
            elif isinstance(last, list):  # a list of one item is written without a mark
                last.append(item)
                last = item
