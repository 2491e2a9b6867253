// Hands the events of a device's caching allocator to the native engine. It makes no call to the
// device. It is built for CUDA, or with OPSCOPE_XPU or OPSCOPE_NPU for those.

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <c10/core/DeviceType.h>

#include <optional>

#include "../../native/device_events.h"

#if defined(OPSCOPE_XPU)
#include <c10/core/CachingDeviceAllocator.h>
// torch's own declaration comes with SYCL's headers, which need Intel's compiler.
namespace c10::xpu::XPUCachingAllocator {
using CachingDeviceAllocator::TraceEntry;
void attachAllocatorTraceTracker(CachingDeviceAllocator::AllocatorTraceTracker tracker);
}  // namespace c10::xpu::XPUCachingAllocator
namespace caching = c10::xpu::XPUCachingAllocator;
constexpr auto kDeviceType = c10::DeviceType::XPU;
#elif defined(OPSCOPE_NPU)
#include <torch_npu/csrc/core/npu/NPUCachingAllocator.h>
namespace caching = c10_npu::NPUCachingAllocator;
constexpr auto kDeviceType = c10::DeviceType::PrivateUse1;
#else
#include <c10/cuda/CUDACachingAllocator.h>
namespace caching = c10::cuda::CUDACachingAllocator;
constexpr auto kDeviceType = c10::DeviceType::CUDA;
#endif

namespace {

using caching::TraceEntry;
using namespace opscope::devices;

const Reporter* g_reporter = nullptr;

std::optional<Action> translate(TraceEntry::Action action) {
  switch (action) {
    case TraceEntry::ALLOC:
      return Action::kAllocate;
    case TraceEntry::FREE_REQUESTED:
      return Action::kRequestFree;
    case TraceEntry::FREE_COMPLETED:  // when `requested_bytes` falls, and the memory can be reused
      return Action::kFree;
    case TraceEntry::SEGMENT_ALLOC:
      return Action::kReserve;
    case TraceEntry::SEGMENT_MAP:
      return Action::kMap;
    case TraceEntry::SEGMENT_FREE:
    case TraceEntry::SEGMENT_UNMAP:
      return Action::kRelease;
    case TraceEntry::OOM:
      return Action::kOutOfMemory;
    default:
      return std::nullopt;
  }
}

void track(const TraceEntry& entry) {
  if (std::optional<Action> action = translate(entry.action_)) {
    Event event{.action = *action,
                .device_type = static_cast<int8_t>(kDeviceType),
                .device_index = static_cast<int8_t>(entry.device_),
                .address = static_cast<uint64_t>(entry.addr_),
                .size = static_cast<uint64_t>(entry.size_),
                .stream = reinterpret_cast<uint64_t>(entry.stream_),
                .pool = uint64_t{entry.mempool_.first} << 32 | entry.mempool_.second};
    g_reporter->report(&event);
  }
}

// The device must be initialised: until then there is no allocator to attach to. A tracker cannot
// be detached, so the first call serves every recording of the process.
PyObject* attach(PyObject*, PyObject* capsule) {
  if (g_reporter) Py_RETURN_NONE;
  g_reporter = static_cast<const Reporter*>(PyCapsule_GetPointer(capsule, kReporterCapsule));
  if (!g_reporter) return nullptr;
  try {
    caching::attachAllocatorTraceTracker(track);
  } catch (const std::exception& error) {
    g_reporter = nullptr;
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  Py_RETURN_NONE;
}

PyMethodDef g_methods[] = {{"attach", attach, METH_O}, {}};
PyModuleDef g_module = {PyModuleDef_HEAD_INIT, "_opscope_tracker", nullptr, -1, g_methods};

}  // namespace

extern "C" __attribute__((visibility("default"))) PyObject* PyInit__opscope_tracker() {
  return PyModule_Create(&g_module);
}
