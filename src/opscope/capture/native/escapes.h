// Notes when a block's pointer leaves torch, after which it can be used without an operator.
//
// The C function behind each of torch's methods is swapped, and the Python object stays the same,
// so TorchDynamo, pickle, `__torch_function__` and names bound earlier notice nothing.
#pragma once

#include <bit>
#include <utility>

#include "tensors.h"

namespace opscope::escapes {

constexpr uint64_t kNotedInFull = 16;  // for each pair of sites. Then only each doubling is.
constexpr size_t kMaxExits = 8;

// A function by which a pointer leaves.
struct Exit {
  PyMethodDef* method = nullptr;
  PyCFunction original = nullptr;
  bool bound = false;  // the tensor is `self`, and not the first argument
};

struct Tally {
  uint64_t count = 0;
  uint64_t serial = 0;  // of the latest block
};

inline Exit g_exits[kMaxExits];
inline SharedMap<Tally> g_tallies;  // by the sites of the allocation and of the escape
inline std::atomic<int64_t> g_notes_left{0};

inline void note(Thread& thread, const Exit& exit, c10::TensorImpl* tensor) {
  c10::StorageImpl* storage = plain_storage(tensor);
  if (!storage) return;
  auto address = reinterpret_cast<uint64_t>(storage_address(storage));
  auto block =
      thread.recording.blocks.find(block_key(address, device_number(thread, storage->device())));
  if (!block) return;
  uint32_t site = current_site(thread, Context::kLocked);
  uint64_t key = mix(mix(mix(kHashSeed, block->site), site), &exit - g_exits) | 1;
  uint64_t count = g_tallies.with(key, [&](auto& map) -> uint64_t {
    Tally& tally = map[key];
    return std::exchange(tally.serial, block->serial) == block->serial ? 0 : ++tally.count;
  });
  // The first of each pair is always noted: those take no more room than the sites themselves.
  bool sampled = count <= kNotedInFull || std::has_single_bit(count);
  if (!count || !sampled || (count > 1 && --g_notes_left < 0)) return;
  thread.recording.log.define(
      "[\"note\",\"escaped\"," + json_numbers(std::array<uint64_t, 2>{thread.now(), site}) +
      ",{\"serial\":" + std::to_string(block->serial) + ",\"count\":" + std::to_string(count) +
      ",\"through\":" + json_text(exit.method->ml_name) +
      ",\"allocation_site\":" + std::to_string(block->site) + "}]\n");
}

inline void observe(const Exit& exit, PyObject* self, PyObject* args) {
  Thread* thread = t_muted ? nullptr : current_thread();
  if (!thread) return;
  PyObject* object = exit.bound ? self : args;
  if (!exit.bound && PyTuple_Check(args) && PyTuple_GET_SIZE(args))
    object = PyTuple_GET_ITEM(args, 0);
  if (!PyObject_TypeCheck(object, g_tensor_base)) return;
  c10::TensorImpl* tensor;
  parse_tensor(object, &tensor);
  try {
    note(*thread, exit, tensor);
  } catch (const std::exception&) {  // the program's call goes on
  }
}

template <size_t Index>
PyObject* observed(PyObject* self, PyObject* args) {
  observe(g_exits[Index], self, args);
  return g_exits[Index].original(self, args);
}

template <size_t Index>
PyObject* observed_with_keywords(PyObject* self, PyObject* args, PyObject* keywords) {
  observe(g_exits[Index], self, args);
  auto* original = reinterpret_cast<void (*)()>(g_exits[Index].original);
  return reinterpret_cast<PyCFunctionWithKeywords>(original)(self, args, keywords);
}

template <size_t... Index>
PyCFunction replacement(size_t index, int flags, std::index_sequence<Index...>) {
  using Any = void (*)();
  Any plain[] = {reinterpret_cast<Any>(observed<Index>)...};
  Any keywords[] = {reinterpret_cast<Any>(observed_with_keywords<Index>)...};
  return reinterpret_cast<PyCFunction>(flags & METH_KEYWORDS ? keywords[index] : plain[index]);
}

inline PyObject* unwatch_escapes(PyObject*, PyObject*) {
  for (Exit& exit : g_exits)
    if (exit.method) exit.method->ml_meth = exit.original;
  Py_RETURN_NONE;
}

// Takes torch's functions, any tensor, and how many notes may be written beyond the first ones.
inline PyObject* watch_escapes(PyObject*, PyObject* args) {
  PyObject* functions;
  c10::TensorImpl* sample;  // parsing it finds `g_tensor_base`
  long long notes;
  if (!PyArg_ParseTuple(args, "O!O&L", &PyList_Type, &functions, parse_tensor, &sample, &notes))
    return nullptr;
  Py_DECREF(unwatch_escapes(nullptr, nullptr));
  g_tallies.clear();
  g_notes_left = notes;
  size_t count = g_tensor_base ? std::min<size_t>(PyList_GET_SIZE(functions), kMaxExits) : 0;
  for (size_t index = 0; index < count; ++index) {
    PyObject* function = PyList_GET_ITEM(functions, index);
    bool bound = Py_IS_TYPE(function, &PyMethodDescr_Type);
    if (!bound && !PyCFunction_Check(function)) continue;
    PyMethodDef* method = bound ? reinterpret_cast<PyMethodDescrObject*>(function)->d_method
                                : reinterpret_cast<PyCFunctionObject*>(function)->m_ml;
    if (method->ml_flags & METH_FASTCALL) continue;
    g_exits[index] = {method, method->ml_meth, bound};
    method->ml_meth = replacement(index, method->ml_flags, std::make_index_sequence<kMaxExits>());
  }
  Py_RETURN_NONE;
}

// For `gc.callbacks`, with a scope's label bound first. What the collector frees gets that scope,
// since the line that happens to be running has no part in it. A callback in Python could swallow
// a KeyboardInterrupt, or be compiled by TorchDynamo.
inline PyObject* on_collection(Thread& thread, PyObject* args) {
  static thread_local std::optional<uint32_t> outer;
  unsigned label;
  const char* phase;
  PyObject* info;
  if (!PyArg_ParseTuple(args, "IsO", &label, &phase, &info)) return nullptr;
  if (std::string_view(phase) == "start") {
    outer = std::exchange(thread.scope, label);
  } else if (outer) {
    thread.scope = *std::exchange(outer, std::nullopt);
  }
  Py_RETURN_NONE;
}

inline PyMethodDef g_methods[] = {
    {"on_collection", while_recording<on_collection>, METH_VARARGS},
    {"watch_escapes", watch_escapes, METH_VARARGS},
    {"unwatch_escapes", unwatch_escapes, METH_NOARGS},
    {},
};

}  // namespace opscope::escapes
