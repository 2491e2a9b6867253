"""The tracker on XPU and NPU, built against torch's TraceEntry and a stand-in for each library."""

import subprocess
import sysconfig
from pathlib import Path

import pytest

from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.api.loading import load_trace

MIB = 2**20
NPU_HEADER = """
#include <c10/core/CachingDeviceAllocator.h>
namespace c10::xpu::XPUCachingAllocator {
using CachingDeviceAllocator::TraceEntry;
void attachAllocatorTraceTracker(CachingDeviceAllocator::AllocatorTraceTracker);
}
namespace c10_npu {
namespace NPUCachingAllocator = c10::xpu::XPUCachingAllocator;
}
"""


@pytest.fixture(scope="module")
def folder(test_device, tmp_path_factory):
    from opscope.capture.devices import npu, tracker, xpu
    from opscope.capture.native.build import torch_flags

    if not tracker.is_declared_in(xpu._HEADER):
        pytest.skip("this torch has no tracker for XPU")
    folder = tmp_path_factory.mktemp("trackers")
    header, library = folder / npu._HEADER, folder / "lib/libc10_xpu.so"
    header.parent.mkdir(parents=True)
    header.write_text(NPU_HEADER)
    library.parent.mkdir()
    source = Path(__file__).with_name("stand_in") / "tracked.cpp.in"
    flags = [*torch_flags(), "-O0", "-fvisibility=default", f"-Wl,-soname,{library.name}"]
    subprocess.run(["c++", "-x", "c++", source, *flags, "-o", library], check=True)
    library.with_name("libtorch_npu.so").symlink_to(library)
    machine = type(test_device)(**test_device.environment | {"LIBRARY_PATH": str(library.parent)})
    machine.run_each((0, "trackers.py", folder, "xpu"), (0, "trackers.py", folder, "npu"))
    return folder


@pytest.mark.parametrize("type", ["xpu", "npu"])
def test_blocks_segments_and_failures_are_logged_as_they_happen(folder, test_device, type):
    trace = load_trace(folder / type)
    report = summarise(trace, Options())
    device = report.devices[f"{type}:0"]
    assert "crash_proof" in trace.features and not device.approximate
    assert (device.peak_allocated_bytes, device.final_allocated_bytes) == (3 * MIB + 1001, 1001)
    assert (device.peak_reserved_bytes, device.capacity_bytes) == (22 * MIB, 64 * MIB)
    assert trace.ooms.size.tolist() == [100 * MIB] and trace.ooms.device_free[0] == 40 * MIB
    (freed,) = trace.blocks.free_site[trace.blocks.size == 3 * MIB]
    lines = [frame.line for frame in trace.sites[freed].stack]
    assert test_device.line("trackers.py", "free_requested") in lines


def test_the_report_says_why_a_device_has_no_tracker(folder):
    caveats = " ".join(load_trace(folder / "untracked").caveats)
    assert "XPU memory is approximate" in caveats and "needs the native engine" in caveats


def test_a_cached_tracker_is_not_reused_once_the_engines_interface_changes(tmp_path, monkeypatch):
    from opscope.capture.devices import tracker

    monkeypatch.setenv("OPSCOPE_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "false")  # a failed build leaves its log under the build's name
    monkeypatch.setattr(tracker, "_EVENTS_HEADER", header := tmp_path / "device_events.h")
    for text in ("old", "new", "new"):
        header.write_text(text)
        tracker.build.__wrapped__("XPU")
    assert len(list(tmp_path.glob("*.log"))) == 2


def test_a_cuda_tracker_that_is_built_already_needs_no_headers(tmp_path, monkeypatch):
    from opscope.capture.devices import cuda, tracker
    from opscope.capture.native import build

    (tmp_path / "tracker.cpp").write_text("""
        #include <Python.h>
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_opscope_tracker", "built", -1};
        PyMODINIT_FUNC PyInit__opscope_tracker() { return PyModule_Create(&module); }
    """)
    (tmp_path / "cuda_runtime_api.h").touch()
    (tmp_path / "libc10_cuda.a").write_bytes(b"!<arch>\n")  # an empty library
    flags = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", f"-L{tmp_path}"]
    monkeypatch.setattr(build, "torch_flags", lambda: flags)
    monkeypatch.setattr(tracker, "FOLDER", tmp_path)
    monkeypatch.setattr(tracker, "build", tracker.build.__wrapped__)
    monkeypatch.setenv("OPSCOPE_CACHE", str(tmp_path / "cache"))

    def load(*header_folders):
        monkeypatch.setattr(cuda, "_header_folders", lambda: header_folders)
        return cuda.load_tracker()

    assert "set CUDA_HOME" in load()
    assert load(tmp_path).__doc__ == "built"
    assert load().__doc__ == "built"
