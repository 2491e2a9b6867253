"""Read the events of a Chrome trace in batches, holding one batch of the file at a time.

    class MyEvent(Event, gc=False):
        args: MyArgs = MyArgs()         # a frozen Struct: undeclared keys cost almost nothing

    file = ChromeTrace(path)
    for events in file.batches(MyEvent):
        begin_ns = file.nanoseconds([event.ts for event in events])
    file.complete, file.metadata        # known once the batches are exhausted

Keep columns, not events: an event's `ts` and `dur` hold the text of its whole batch alive.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Raw, Struct

from opscope.common.errors import OpscopeError
from opscope.common.units import format_bytes
from opscope.formats.files import MAX_VALUE_BYTES, Unpacked, damaged, head_text, not_utf8
from opscope.trace.table import Column

BATCH_BYTES = 2**20
_MAX_NESTING = 200
_MAX_MICROSECONDS = 2**61 // 1000  # so that a time plus a duration stays below NEVER
_EXACT_AS_DOUBLE = 2**43  # below this many microseconds, doubles are under a nanosecond apart

_START = re.compile(r'\s*(?:\[\s*\{.*?"ph"\s*:|\{.*?"(?:traceEvents|schemaVersion)"\s*:)', re.S)
_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = re.compile(rb"\}\s*,\s*\{")
_STRING_OR_NON_NUMBER = re.compile(
    rb'"(?:[^"\\]+|\\.)*"?|-?(?:nan|inf(?:inity)?)\b|N/A', re.I | re.S
)
# Not NUL: zeros stand where a part of the file was lost.
_ESCAPE_OR_CONTROL = re.compile(rb'(\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4})|[\\\1-\x1f]')
_NUMBERS = msgspec.json.Decoder(list[float])


class Event(Struct, gc=False):
    """What every event has. Times stay text until `ChromeTrace.nanoseconds` reads them."""

    ph: str = ""
    cat: str | None = ""
    name: str = ""
    pid: int | str | None = 0
    tid: int | str | None = 0
    ts: Raw = Raw(b"0")
    dur: Raw = Raw(b"0")


E = TypeVar("E", bound=Struct)


def opening_text(path: Path) -> str:
    """The start of the file if it is a Chrome trace, or else an empty string."""
    text = head_text(path, 2**18)
    return text if _START.match(text) else ""


class ChromeTrace:
    """An object with `traceEvents`, or a bare array of events; plain or gzipped; perhaps cut."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.complete = False
        self.metadata: dict[str, Any] = {}  # the keys beside `traceEvents`

    def batches(self, event_type: type[E]) -> Iterator[list[E]]:
        # Not strict, because tools that rewrite a trace turn 7 into 7.0 or "7".
        decoder = msgspec.json.Decoder(list[event_type], strict=False)  # type: ignore[valid-type]
        with Unpacked(self.path) as file:
            pieces = iter(lambda: file.read(BATCH_BYTES), b"")
            header, text = self._header(pieces)
            footer = yield from self._events(pieces, text, decoder)
            self._read_metadata(header, footer)
            self.complete &= not file.truncated

    def nanoseconds(self, microseconds: Sequence[Raw]) -> Column:
        """Exact integers from the `ts` or `dur` of events, be they numbers or strings."""
        text = b",".join(microseconds)
        if b'"' in text:
            text = text.replace(b'"', b"").replace(b"\\t", b"")
        try:
            values = np.array(_NUMBERS.decode(b"[%b]" % text), np.float64)
        except msgspec.MsgspecError:
            raise damaged(self.path, "a time is missing or not a number") from None
        largest = np.abs(values).max(initial=0)
        if len(values) != len(microseconds) or largest > _MAX_MICROSECONDS:
            raise damaged(self.path, "a time is not a number of microseconds")
        if largest >= _EXACT_AS_DOUBLE and b"." in text:
            exact = [round(Decimal(number).scaleb(3)) for number in text.decode().split(",")]
            return np.array(exact, np.int64)
        whole = np.floor(values)
        return whole.astype(np.int64) * 1000 + np.rint((values - whole) * 1000).astype(np.int64)

    def _header(self, pieces: Iterator[bytes]) -> tuple[bytes, bytes]:
        """The text up to and with the bracket that opens the events, and what was read beyond."""
        text = b""
        while more := self._more(pieces, text):
            text = (text + more).removeprefix(codecs.BOM_UTF8).lstrip()
            if text.startswith(b"["):
                return b"", text[1:]
            for key in _EVENTS_KEY.finditer(text):
                positions, depths = self._brackets(text[: key.end()])
                if len(depths) and (positions[-1], depths[-1]) == (key.end() - 1, 2):
                    return text[: key.end()], text[key.end() :]
        raise OpscopeError(
            f"{self.path} has no traceEvents: give a whole trace, as the profiler exported it"
        )

    def _events(self, pieces: Iterator[bytes], text: bytes, decoder: Any) -> Any:
        """Yield batches. Returns the text from the closing bracket on, or None if there is none."""
        while True:
            # Guess where the last whole event ends. Only a right guess can give valid JSON.
            guesses = list(_BETWEEN_EVENTS.finditer(text, max(len(text) - 2**14, 0)))
            cut = guesses[-1].start() + 1 if guesses else 0
            try:
                events = decoder.decode(_as_array(text[:cut])) if cut else None
            except (msgspec.MsgspecError, UnicodeError, RecursionError):
                events = None
            if events is None:
                positions, depths = self._brackets(text)
                closing = positions[depths < 0][:1].tolist()
                ends = closing or (positions[depths == 0][-1:] + 1).tolist()
                cut = ends[0] if ends else 0
                yield self._decode(_as_array(text[:cut]), decoder)
                if closing:
                    footer = text[cut:]
                    while more := self._more(pieces, footer):
                        footer += more
                    return footer
            else:
                yield events
            text = text[cut:]
            more = self._more(pieces, text)
            if not more and not cut:
                self._check_only_cut(b"[" + text.lstrip(b", \t\r\n"))
                return None
            text += more

    def _read_metadata(self, header: bytes, footer: bytes | None) -> None:
        whole = (header or b"[") + (footer or b"]").rstrip(b"\0")
        self.complete = footer is not None and bool(self._brackets(whole)[1][-1] <= 0)
        if not self.complete and footer:
            self._check_only_cut(whole)
        if not self.complete:
            whole = header + b"]}" if header else b"[]"
        value = self._decode(whole, msgspec.json.Decoder())
        if header:
            self.metadata = {key: item for key, item in value.items() if key != "traceEvents"}

    def _more(self, pieces: Iterator[bytes], pending: bytes) -> bytes:
        """As much again as is pending, so that a long value is scanned only a few times."""
        if len(pending) > MAX_VALUE_BYTES:
            raise OpscopeError(
                f"{self.path} has an event or a header above the limit of"
                f" {format_bytes(MAX_VALUE_BYTES)}: check that it is a profiler's trace"
            )
        return b"".join(next(pieces, b"") for _ in range(len(pending) // BATCH_BYTES + 1))

    def _brackets(self, text: bytes) -> tuple[Column, Column]:
        """Where the brackets outside strings are, and the depth after each."""
        codes = np.frombuffer(text.replace(b"\\\\", b"  ").replace(b'\\"', b"  "), np.uint8)
        quoted = np.logical_xor.accumulate(codes == ord('"'))
        braces = codes | 0x20  # which turns [ into { and ] into }
        positions = np.flatnonzero(((braces == ord("{")) | (braces == ord("}"))) & ~quoted)
        depths = np.cumsum(np.where(braces[positions] == ord("{"), 1, -1))
        if depths.max(initial=0) > _MAX_NESTING:
            raise damaged(self.path, f"its JSON is nested more than {_MAX_NESTING} levels deep")
        return positions, depths

    def _decode(self, text: bytes, decoder: Any) -> Any:
        try:
            return decoder.decode(text)
        except (msgspec.MsgspecError, UnicodeError):
            pass
        try:
            return decoder.decode(_repair(text))
        except (msgspec.MsgspecError, UnicodeError) as error:
            if "utf-8" in str(error).lower():
                raise not_utf8(self.path) from None
            # Its positions count from the start of the batch, so they would mislead.
            cause = re.sub(r" \(byte \d+\)|\$\[\d+\]\.?", "", str(error))
            raise damaged(self.path, cause) from None

    def _check_only_cut(self, text: bytes) -> None:
        """Tell a file that stops early from one whose damage hides the end of an event."""
        text = text.rstrip(b"\0")
        text = text[:-32] + re.sub(rb"[-+./\w\\]*$", b"", text[-32:])  # half a number or escape
        try:
            msgspec.json.decode(_repair(text), type=Raw)
        except msgspec.MsgspecError as error:
            if "truncated" not in str(error):
                raise damaged(self.path, "its JSON is malformed") from None


def _as_array(events: bytes) -> bytes:
    return b"[%b]" % events.strip(b", \t\r\n")


def _repair(text: bytes) -> bytes:
    """Repair what profilers are known to write: bare nan, inf and N/A, and unescaped strings."""

    def repair_token(token: re.Match[bytes]) -> bytes:
        if not token[0].startswith(b'"'):
            return b"null"
        return _ESCAPE_OR_CONTROL.sub(lambda m: m[1] or b"\\u%04x" % ord(m[0]), token[0])

    return _STRING_OR_NON_NUMBER.sub(repair_token, text)
