// Describes tensors and other arguments to Python, as the types of capture/hooks/calls.py.
//
// A tensor's own Python object is made only on request: once it has one, torch can no longer give
// it another class, as `nn.Parameter(x)` does with the result of `x.detach()`.
#pragma once

#include <dlfcn.h>

#include "tensors.h"

namespace opscope::operands {

inline PyTypeObject* g_operand_type = nullptr;
inline PyObject* g_make_layout = nullptr;
inline FlatMap<PyObject*> g_layouts;  // this and the rest of the file need the GIL
constexpr size_t kMostLayouts = 1 << 16;

// Null unless the tensor's elements lie at addresses that can be compared with others'.
inline c10::StorageImpl* addressable_storage(const c10::TensorImpl* tensor) {
  c10::Device device = device_of(tensor);
  bool flat = device.is_cpu() || device.is_cuda() || device.is_xpu() || device.is_privateuseone();
  return flat && !tensor->is_python_dispatch() ? plain_storage(tensor) : nullptr;
}

inline bool is_opaque(const c10::TensorImpl* tensor) {
  if (addressable_storage(tensor)) return false;
  return tensor->is_python_dispatch() || tensor->is_nested() ||
         tensor->has_symbolic_sizes_strides() || tensor->numel_default();
}

inline PyObject* integers(c10::IntArrayRef values) {
  PyObject* tuple = PyTuple_New(values.size());
  for (size_t i = 0; tuple && i < values.size(); ++i)
    PyTuple_SET_ITEM(tuple, i, PyLong_FromLongLong(values[i]));
  return tuple;
}

inline PyObject* layout(const c10::TensorImpl* tensor) {
  c10::ScalarType type = tensor->dtype().toScalarType();
  c10::IntArrayRef sizes = tensor->sizes_default(), strides = tensor->strides_default();
  uint64_t key = mix(kHashSeed, std::hash<c10::Device>{}(device_of(tensor)) << 16 | int(type));
  for (size_t dim = 0; dim < sizes.size(); ++dim) key = mix(mix(key, sizes[dim]), strides[dim]);
  if (PyObject** known = g_layouts.find(key | 1)) return Py_NewRef(*known);
  PyObject* made = PyObject_CallFunction(
      g_make_layout, "snsNN", c10::toString(type), Py_ssize_t(tensor->dtype().itemsize()),
      device_of(tensor).str().c_str(), integers(sizes), integers(strides));
  if (g_layouts.size() > kMostLayouts) {
    g_layouts.for_each([](PyObject* old) { Py_DECREF(old); });
    g_layouts.clear();
  }
  if (made) Py_XSETREF(g_layouts[key | 1], Py_NewRef(made));
  return made;
}

// Also inspects the block's red zones: every block that an operator touches passes through here.
inline PyObject* describe(const c10::TensorImpl* tensor, size_t index, uint8_t role) {
  c10::StorageImpl* storage = addressable_storage(tensor);
  int64_t size = 0, offset = 0;
  if (storage) {
    size = storage->sym_nbytes().maybe_as_int().value_or(0);
    int64_t item = tensor->dtype().itemsize(), extent = item;
    offset = tensor->storage_offset_default() * item;
    c10::IntArrayRef sizes = tensor->sizes_default(), strides = tensor->strides_default();
    for (size_t dim = 0; dim < sizes.size(); ++dim)
      extent += (sizes[dim] - 1) * strides[dim] * item;
    if (!tensor->numel_default() || offset + extent > size) storage = nullptr;
  }
  const void* base = storage ? storage_address(storage) : nullptr;
  if (storage && storage->device_type() == c10::kCPU) redzones::inspect(base);
  PyObject* shape = storage ? layout(tensor) : Py_NewRef(Py_None);
  if (!shape) return nullptr;
  auto number = [](const void* pointer) { return PyLong_FromVoidPtr(const_cast<void*>(pointer)); };
  PyObject* fields[] = {PyLong_FromLong(index),
                        PyLong_FromLong(role),
                        number(tensor),
                        number(storage),
                        number(base),
                        PyLong_FromLongLong(size),
                        number(storage ? static_cast<const char*>(base) + offset : nullptr),
                        shape,
                        PyBool_FromLong(storage && !storage->resizable()),
                        PyBool_FromLong(!storage && is_opaque(tensor)),
                        Py_NewRef(Py_None)};
  PyObject* operand = g_operand_type->tp_alloc(g_operand_type, std::size(fields));
  for (size_t i = 0; operand && i < std::size(fields); ++i) PyTuple_SET_ITEM(operand, i, fields[i]);
  return operand;
}

inline PyObject* describe_impl(PyObject*, PyObject* impl) {
  return describe(static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(impl)), 0, kRead);
}

template <class Impl>
bool has_python_object(Impl* tensor) {
  if constexpr (requires { tensor->pyobj_slot()->load_pyobj(); }) {
    return tensor->pyobj_slot()->load_pyobj();
  } else {
    return tensor->is_python_dispatch();
  }
}

// Takes the address of a TensorImpl, and whether to give a detached stand-in for one that has no
// Python object yet.
inline PyObject* tensor_at(PyObject*, PyObject* args) {
  unsigned long long address;
  int stand_in;
  if (!PyArg_ParseTuple(args, "Kp", &address, &stand_in)) return nullptr;
  using Wrap = PyObject* (*)(const at::TensorBase&);
  static auto wrap = [] {  // its header would double the time that the build takes
    void* library = dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Wrap>(dlsym(library, "_Z16THPVariable_WrapRKN2at10TensorBaseE"));
  }();
  if (!wrap) return PyErr_Format(PyExc_RuntimeError, "this torch does not export THPVariable_Wrap");
  auto* tensor = reinterpret_cast<c10::TensorImpl*>(address);
  try {
    if (!stand_in || has_python_object(tensor) || is_opaque(tensor))
      return wrap(at::TensorBase(
          c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(tensor)));
    c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
    return wrap(at::TensorBase(tensor->shallow_copy_and_detach(tensor->version_counter(), true)));
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

// A number or a list of them as itself, and anything else as None.
inline PyObject* scalar(const c10::IValue& value) {
  if (value.isBool()) return PyBool_FromLong(value.toBool());
  if (value.isInt()) return PyLong_FromLongLong(value.toInt());
  if (value.isDouble()) return PyFloat_FromDouble(value.toDouble());
  if (!value.isList()) Py_RETURN_NONE;
  return list_of(value.toListRef(), scalar);
}

}  // namespace opscope::operands
