// A PrivateUse1 device in host memory. Python allocates for it, and the CPU's kernels compute.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <Python.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
PyObject* g_allocator = nullptr;
thread_local c10::StreamId t_stream = 0;

// A copy to the host that does not block arrives only once an event is found to have happened.
std::vector<std::pair<at::Tensor, at::Tensor>> g_on_their_way;
std::mutex g_mutex;
bool g_busy = false;

bool deliver() {
  std::lock_guard guard(g_mutex);
  for (auto& [from, to] : std::exchange(g_on_their_way, {})) to.copy_(from);
  return true;
}

size_t call(const char* method, size_t argument) {
  if (!Py_IsInitialized()) return 0;
  PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyObject* result = PyObject_CallMethod(g_allocator, method, "K", argument);
  if (!result) PyErr_Print();
  size_t number = result && result != Py_None ? PyLong_AsSize_t(result) : 0;
  Py_XDECREF(result);
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(gil);
  return number;
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = size ? reinterpret_cast<void*>(call("allocate", size)) : nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, data || !size, "NPU out of memory");
    return {data, data, [](void* data) { call("free", reinterpret_cast<size_t>(data)); }, kDevice};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} g_memory;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const override {
    return c10::Stream(c10::Stream::UNSAFE, kDevice, t_stream);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return c10::Stream(c10::Stream::UNSAFE, kDevice, std::exchange(t_stream, stream.id()));
  }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  bool queryEvent(void*) const override { return !g_busy && deliver(); }
  void synchronizeEvent(void*) const override { deliver(); }
  void block(void*, const c10::Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// It counts as CUDA's does: a seed, and an offset that each draw advances.
struct Generator final : c10::GeneratorImpl {
  Generator() : GeneratorImpl(kDevice, kKeys) {}
  void set_current_seed(uint64_t seed) override { seed_ = seed, offset_ = 0; }
  void set_offset(uint64_t offset) override { offset_ = offset; }
  uint64_t get_offset() const override { return offset_; }
  uint64_t current_seed() const override { return seed_; }
  uint64_t seed() override { return seed_; }
  void set_state(const c10::TensorImpl&) override {}
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return {}; }
  GeneratorImpl* clone_impl() const override { return new Generator; }
  uint64_t seed_ = 0, offset_ = 0;
};
at::Generator g_generator = at::make_generator<Generator>();

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return g_generator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

template <class T>
using Maybe = std::optional<T>;

at::Tensor empty(at::IntArrayRef size, Maybe<at::ScalarType> type, Maybe<at::Layout>,
                 Maybe<at::Device>, Maybe<bool>, Maybe<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &g_memory, kKeys, c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Maybe<at::ScalarType> type,
                         Maybe<at::Layout>, Maybe<at::Device>, Maybe<bool>) {
  return at::detail::empty_strided_generic(size, stride, &g_memory, kKeys,
                                           c10::dtype_or_default(type));
}

at::Tensor on_host(const at::Tensor& tensor) {
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.dtype());
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (non_blocking && to.is_cpu()) {
    std::lock_guard guard(g_mutex);
    g_on_their_way.emplace_back(on_host(from).clone(), to);
  } else {
    on_host(to).copy_(on_host(from));
  }
  return to;
}

at::Tensor& uniform(at::Tensor& tensor, double low, double high, Maybe<at::Generator>) {
  g_generator.set_offset(g_generator.get_offset() + 4);
  uint64_t seed = g_generator.current_seed() * 1000003 + g_generator.get_offset();
  on_host(tensor).uniform_(low, high, at::detail::createCPUGenerator(seed));
  return tensor;
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes()) {
    to.unsafeGetTensorImpl()->set_storage_keep_dtype(
        at::detail::empty_generic(from.sizes(), &g_memory, kKeys, to.scalar_type(), {}).storage());
    to.unsafeGetTensorImpl()->set_sizes_contiguous(from.sizes());
  }
  return copy_from(from, to, false);
}

void on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::native::cpu_fallback(op, stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("uniform_", uniform);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<on_the_cpu>());
}

PyObject* install(PyObject*, PyObject* allocator) {
  g_allocator = Py_NewRef(allocator);
  c10::SetAllocator(kType, &g_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  Py_RETURN_NONE;
}

PyObject* seed(PyObject*, PyObject* number) {
  g_generator.set_current_seed(PyLong_AsSize_t(number));
  Py_RETURN_NONE;
}

PyObject* set_busy(PyObject*, PyObject* busy) {
  g_busy = busy == Py_True;
  Py_RETURN_NONE;
}

PyObject* set_stream(PyObject*, PyObject* number) {
  t_stream = PyLong_AsLong(number);
  Py_RETURN_NONE;
}

PyMethodDef g_methods[] = {{"install", install, METH_O},
                           {"seed", seed, METH_O},
                           {"set_busy", set_busy, METH_O},
                           {"set_stream", set_stream, METH_O},
                           {}};
PyModuleDef g_module = {PyModuleDef_HEAD_INIT, "_test_device", nullptr, -1, g_methods};

}  // namespace

extern "C" __attribute__((visibility("default"))) PyObject* PyInit__test_device() {
  return PyModule_Create(&g_module);
}
