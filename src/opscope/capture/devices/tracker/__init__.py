"""Follows a caching allocator through a C++ callback, which hears each change as it happens."""

from __future__ import annotations

import zlib
from functools import cache
from pathlib import Path
from typing import Any

from opscope.capture.devices.common import DriverTotals, extents, observe_ooms
from opscope.capture.native.build import BuildError, load_extension
from opscope.capture.session import Session
from opscope.log.notes.devices import Attached

FOLDER = Path(__file__).parent
_EVENTS_HEADER = FOLDER.parents[1] / "native" / "device_events.h"
NEEDS_NATIVE = "the tracker needs the native engine"


def is_declared_in(header: Path) -> bool:
    return header.is_file() and b"attachAllocatorTraceTracker" in header.read_bytes()


@cache
def build(vendor: str, *flags: str, why_no_build: str = "") -> Any:
    """The extension, or why there is none."""
    # A build is keyed by its flags and its own folder, and this header lies outside that folder.
    defines = f"-DOPSCOPE_{vendor}", f"-DOPSCOPE_EVENTS={zlib.crc32(_EVENTS_HEADER.read_bytes())}"
    try:
        source, what = FOLDER / "tracker.cpp", f"the {vendor} tracker"
        return load_extension("_opscope_tracker", source, what, [*defines, *flags], why_no_build)
    except BuildError as error:
        return f"the tracker is unavailable: {error}"


def follow(session: Session, extension: Any, type: str, runtime: Any, native: Any) -> None:
    """`runtime` is a module like `torch.cuda`, and `native` one like `torch._C`."""
    engine = session.engine

    def live_already() -> list[tuple[int, ...]]:
        return [
            (engine.device_number(f"{type}:{segment['device']}"), *extent)
            for segment in runtime.memory_snapshot()
            for extent in extents(segment)
        ]

    extension.attach(engine.reporter())
    engine.seed_from(live_already)
    session.write_note(Attached(type), site=0)
    observe_ooms(session, type, native)
    driver = DriverTotals(session, runtime, type, lambda: engine.reserving_devices() or b"")
    session.on_stop.append(driver.finish)
