"""The table of profiling features that CANN publishes, negotiated as torch_npu would want them."""

from __future__ import annotations

import ctypes
import struct

from opscope.capture.devices.common import Rows
from opscope.common.features import Feature, negotiate

_LIBRARY = "libmsprofiler.so"
_CALLS = ("aclprofGetSupportedFeaturesV2", "aclprofGetSupportedFeatures")
_WANTED = dict.fromkeys(("ATTR", "MemoryAccess", "AICORE_SHAPE"), "1")
_RECORD = struct.Struct("8x 64s 8x 16s 16s 16s 16s 128s")  # the gaps are vtable pointers
_MOST_RECORDS = 4096


def features(expected: bool) -> Rows:
    """With no CANN there are no rows, unless it was `expected`."""
    offered, problem = [], ""
    try:
        offered = _read_table(ctypes.CDLL(_LIBRARY))
    except OSError as error:
        if not expected:
            return []
        problem = f"{error}; source CANN's set_env.sh"
    except ValueError as error:
        problem = str(error)
    missing = dict.fromkeys(_WANTED, problem) if problem else None
    return negotiate("CANN profiler", offered, _WANTED, "PTA", "master", missing)


def _read_table(library: ctypes.CDLL) -> list[Feature]:
    name = next((name for name in _CALLS if hasattr(library, name)), None)
    if not name:
        raise ValueError("this CANN has no feature table")
    count, records = ctypes.c_size_t(), ctypes.c_void_p()  # the records stay CANN's
    if status := getattr(library, name)(ctypes.byref(count), ctypes.byref(records)):
        raise ValueError(f"{name} failed with status {status}")
    if count.value > _MOST_RECORDS:
        raise ValueError(f"{name} claims {count.value} features")
    table = ctypes.string_at(records, count.value * _RECORD.size) if records else b""
    return [feature for fields in _RECORD.iter_unpack(table) if (feature := _feature(fields))]


def _feature(fields: tuple[bytes, ...]) -> Feature | None:
    if not all(b"\0" in field for field in fields):
        return None
    name, compatibility, version, *rest = (
        field.partition(b"\0")[0].decode(errors="replace") for field in fields
    )
    return Feature(name, version, compatibility, *rest)
