"""Histories from real GPUs and NPUs, played through the adapters."""

import json

import pytest
import support

from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.formats.registry import read
from opscope.trace.model import BEFORE, NEVER

CORPUS = support.SHARED / "corpus"
FILES = (
    *("npu_expandable.pkl", "npu_two_devices.pkl"),
    *("cuda_windows_training.pickle", "cuda_small_from_start.pickle"),
)
pytestmark = support.needs_shared


@pytest.fixture(scope="module")
def replayed(test_device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")
    files = [CORPUS / "torch-snapshot" / file for file in FILES]
    return folder, test_device.run("replay.py", folder, *files)


@pytest.mark.parametrize("way", ["tracker", "history", "python"])
@pytest.mark.parametrize("file", FILES)
def test_a_replayed_history_gives_the_known_figures(replayed, file, way):
    folder, reserved = replayed
    manifest = json.loads((CORPUS / "manifest.json").read_text())
    (expected,) = [item["expect"] for item in manifest if item["path"].endswith(file)]
    trace = read(folder / f"{file}.{way}")
    devices = summarise(trace, Options()).devices
    assert (trace.blocks.alloc_ns != BEFORE).sum() == expected["allocations"]
    assert (trace.blocks.free_ns != NEVER).sum() == expected["frees"]
    assert not [caveat for caveat in trace.caveats if "missed" in caveat]
    for name, peak in expected["peak_allocated_bytes"].items():
        index = int(name.partition(":")[2])
        device, (most, last) = devices[f"npu:{index}"], reserved[file][index]
        held = trace.segments.take(trace.segments.device == trace.strings.find(f"npu:{index}"))
        assert (device.peak_allocated_bytes, device.peak_reserved_bytes) == (peak, most)
        assert held.size[held.free_ns == NEVER].sum() == last
