"""Ascend NPUs, through torch_npu's tracker or else its history, and CANN's table of features."""

from __future__ import annotations

import ctypes
import struct
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from opscope.capture import engine as engines
from opscope.capture import patches
from opscope.capture.devices import history, tracker
from opscope.capture.devices.common import (
    FEATURES,
    Rows,
    feature_rows,
    note_card,
    on_first_use,
    warn_approximate,
)
from opscope.capture.session import Session
from opscope.common.features import Feature, negotiate

_PROVIDER = "Ascend NPU"
_HEADER = "include/torch_npu/csrc/core/npu/NPUCachingAllocator.h"

_CANN_LIBRARY = "libmsprofiler.so"
_CALLS = ("aclprofGetSupportedFeaturesV2", "aclprofGetSupportedFeatures")
_WANTED = dict.fromkeys(("ATTR", "MemoryAccess", "AICORE_SHAPE"), "1")
_RECORD = struct.Struct("8x 64s 8x 16s 16s 16s 16s 128s")  # the gaps are vtable pointers
_MOST_RECORDS = 4096


def features() -> Rows:
    if reason := _why_unavailable():
        missing = dict.fromkeys(FEATURES, reason)
    else:
        built = _load_tracker(engines.load().engine)
        missing = {"crash_proof": built} if isinstance(built, str) else {}
    rows = feature_rows(_PROVIDER, missing)
    return rows + cann_features(expected=bool(find_spec("torch_npu")))


def _why_unavailable() -> str:
    if not find_spec("torch_npu"):
        return "torch_npu is not installed"
    try:
        return "" if import_module("torch_npu").npu.is_available() else "torch_npu finds no device"
    except Exception as error:  # it raises many kinds when CANN is missing or does not match
        return f"torch_npu did not load: {error}"


def attach(session: Session) -> None:
    if "torch_npu" in sys.modules and hasattr(torch, "npu"):
        _wait_for_use(session, torch.npu)
    elif find_spec("torch_npu"):
        _wait_for_import(session)


def _wait_for_import(session: Session) -> None:
    """torch imports it unless TORCH_DEVICE_BACKEND_AUTOLOAD=0 leaves that to the program."""

    def on_registration(device_type: str, module: Any) -> None:
        if device_type == "npu":
            _wait_for_use(session, module)

    patches.after(session, torch, "_register_device_module", on_registration)


def _wait_for_use(session: Session, runtime: Any) -> None:
    on_first_use(session, runtime, partial(_start, session, runtime))


def _start(session: Session, runtime: Any) -> None:
    for index in range(runtime.device_count()):
        note_card(session, f"npu:{index}", "ASCEND_RT_VISIBLE_DEVICES")
    built, native = _load_tracker(session.engine), sys.modules["torch_npu"]._C
    missing = {"crash_proof": built} if isinstance(built, str) else {}
    try:
        if missing:
            history.follow(session, history.Allocator("npu", runtime, native))
        else:
            tracker.follow(session, built, "npu", runtime, native)
    except (history.Unsupported, RuntimeError) as error:  # as with a pluggable allocator
        missing = warn_approximate(session, "NPU", str(error))
    session.add_features(feature_rows(_PROVIDER, missing) + cann_features(expected=True))


def _load_tracker(engine: engines.Engine) -> Any:
    """The extension, or why there is none. torch_npu's wheel has CANN's headers as well."""
    root = Path(str(sys.modules["torch_npu"].__file__)).parent
    if engine.reporter() is None:
        return tracker.NEEDS_NATIVE
    if not tracker.is_declared_in(root / _HEADER):
        return "this torch_npu has no tracker, so its history is read at steps and in batches"
    api = Path(torch.__file__).parent / "include/torch/csrc/api/include"
    includes = root / "include", root / "include/third_party/acl/inc", api
    version = getattr(sys.modules["torch_npu"], "__version__", "")  # so that each has its own build
    flags = [f"-DOPSCOPE_NPU_VERSION={version}", f"-L{root / 'lib'}", "-ltorch_npu"]
    return tracker.build("NPU", *(f"-I{folder}" for folder in includes), *flags)


def cann_features(expected: bool) -> Rows:
    """Negotiated as torch_npu would want them. With no CANN there are none, unless `expected`."""
    offered, problem = [], ""
    try:
        offered = _read_table(ctypes.CDLL(_CANN_LIBRARY))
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
