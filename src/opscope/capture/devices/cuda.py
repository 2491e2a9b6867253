"""CUDA's caching allocator: through a tracker in C++, or else through its history."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Any

import torch

from opscope.capture import engine as engines
from opscope.capture.devices import history, tracker
from opscope.capture.devices.common import (
    FEATURES,
    Rows,
    feature_rows,
    note_card,
    on_first_use,
    warn,
    warn_approximate,
)
from opscope.capture.session import Session

_PROVIDER = "CUDA"
_DEFAULT_WORKSPACE_KIB = (8320, 32 * 1024, 128 * 1024)  # by the card's generation and maker


def features() -> Rows:
    if not torch.backends.cuda.is_built():
        reason = "this torch was built without CUDA"
    elif not torch.cuda.is_available():
        reason = "torch finds no CUDA device"
    elif not (reason := _why_no_blocks()):
        why = _why_no_tracker(engines.load().engine)
        return feature_rows(_PROVIDER, {"crash_proof": why} if why else {})
    return feature_rows(_PROVIDER, dict.fromkeys(FEATURES, reason))


def attach(session: Session) -> None:
    if torch.backends.cuda.is_built():
        on_first_use(session, torch.cuda, partial(_start, session))


def _start(session: Session) -> None:
    _note_cards(session)
    if why := _why_no_blocks():
        missing = warn_approximate(session, "CUDA", why)
    elif why := _why_no_tracker(session.engine):
        warn(
            session,
            "CUDA memory is read from the allocator's history, which is slower, has no lines for"
            f" frees, and loses the latest ones if the process is killed: {why}",
        )
        options, sizes = {"clear_history": True}, _workspace_sizes()
        history.follow(session, history.Allocator("cuda", torch.cuda, torch._C, options, sizes))
        missing = {"crash_proof": why}
    else:
        tracker.follow(session, load_tracker(), "cuda", torch.cuda, torch._C)
        missing = {}
    session.add_features(feature_rows(_PROVIDER, missing))


def _note_cards(session: Session) -> None:
    """Asking for a card's properties creates no context on it."""
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    uuids = [str(card.uuid) for card in cards]
    for index, (card, uuid) in enumerate(zip(cards, uuids, strict=True)):
        identifies = uuid.strip("0-") and uuids.count(uuid) == 1
        name = f"GPU-{uuid}" if identifies else ""
        note_card(session, f"cuda:{index}", "CUDA_VISIBLE_DEVICES", name, card.total_memory)


def _workspace_sizes() -> tuple[int, ...]:
    if hasattr(torch._C, "_cuda_getCublasWorkspaceSize"):
        return torch._C._cuda_getCublasWorkspaceSize(), torch._C._cuda_getCublasLtWorkspaceSize()
    return tuple(size * 1024 for size in _DEFAULT_WORKSPACE_KIB)


def _why_no_blocks() -> str:
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return f"the {backend} allocator does not report its blocks"
    for variable in ("PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_NO_HIP_MEMORY_CACHING"):
        if os.environ.get(variable) == "1":
            return f"{variable} bypasses the caching allocator"
    return ""


def _why_no_tracker(engine: engines.Engine) -> str:
    if torch.version.hip:
        return "the tracker is not built for ROCm"
    if engine.reporter() is None:
        return tracker.NEEDS_NATIVE
    built = load_tracker()
    return built if isinstance(built, str) else ""


def load_tracker() -> Any:
    """The extension, or why there is none."""
    headers = next((f for f in _header_folders() if (f / "cuda_runtime_api.h").is_file()), None)
    if not headers:  # the wheel's tracker needs none
        why = "it needs CUDA's headers, which were not found; set CUDA_HOME to a toolkit"
        return tracker.build("CUDA", "-lc10_cuda", why_no_build=why)
    return tracker.build("CUDA", f"-I{headers}", f"-I{tracker.FOLDER}", "-lc10_cuda")


def _header_folders() -> list[Path]:
    """The runtime's wheel, which pip installs beside torch, and then toolkits."""
    wheels = Path(torch.__file__).parents[1] / "nvidia"
    major = str(torch.version.cuda).partition(".")[0]
    toolkits = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")]
    roots = [wheels / f"cu{major}", wheels / "cuda_runtime"]
    for toolkit in map(Path, filter(None, [*toolkits, "/usr/local/cuda", "/usr"])):
        roots += [toolkit, *toolkit.glob("targets/*")]
    return [root / "include" for root in roots]
