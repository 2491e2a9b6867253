// The native engine's Python module. capture/engine.py says what each function does.
// All but graphs.cpp is one translation unit: torch's headers take most of the time to compile.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "census.h"
#include "devices.h"
#include "escapes.h"
#include "hooks.h"
#include "nodes.h"
#include "operators.h"

namespace opscope {
namespace {

// The child must not write to its parent's files, nor wait for a lock that another thread held.
void after_fork_in_child() {
  if (Recording* recording = g_recording.exchange(nullptr)) recording->log.close_files();
  if (t_thread) t_thread->shortcuts.undo();  // it may have forked inside an operator
  g_main_thread = PyThread_get_thread_ident();
}

PyObject* set_up(PyObject*, PyObject* args) {
  PyObject *module_call, *graph_call, *set_eval_frame, *impl_address;
  if (!PyArg_ParseTuple(args, "O!O!OOk", &PyCode_Type, &module_call, &PyCode_Type, &graph_call,
                        &set_eval_frame, &impl_address, &g_main_thread))
    return nullptr;
  frames::g_module_call = reinterpret_cast<PyCodeObject*>(Py_NewRef(module_call));
  frames::g_graph_call = reinterpret_cast<PyCodeObject*>(Py_NewRef(graph_call));
  g_set_eval_frame = Py_NewRef(set_eval_frame);
  g_impl_address = Py_NewRef(impl_address);
  pthread_key_create(&g_thread_key, delete_thread);
  pthread_atfork(nullptr, nullptr, after_fork_in_child);
  return PyBool_FromLong(!frames::kNeedsGil);
}

PyObject* add_role_rule(PyObject*, PyObject* args) {
  const char *op, *argument, *only_if;
  unsigned char role;
  if (!PyArg_ParseTuple(args, "ssbs", &op, &argument, &role, &only_if)) return nullptr;
  g_role_rules[op].roles[argument] = role;
  g_role_rules[op].only_if = only_if;
  Py_RETURN_NONE;
}

PyObject* start(PyObject*, PyObject* args) {
  const char* folder;
  unsigned long long volume_bytes, spare_bytes, clock_offset;
  PyObject *inherited, *serve;
  if (!PyArg_ParseTuple(args, "yKKKOO", &folder, &volume_bytes, &spare_bytes, &clock_offset,
                        &inherited, &serve))
    return nullptr;
  auto* recording = new Recording(folder, volume_bytes, spare_bytes);
  recording->clock_offset = clock_offset;
  recording->forked = PyList_Check(inherited);
  for (Py_ssize_t i = 0; recording->forked && i < PyList_GET_SIZE(inherited); ++i)
    recording->inherited.insert(PyLong_AsUnsignedLongLong(PyList_GET_ITEM(inherited, i)));
  Py_XSETREF(g_serve, Py_NewRef(serve));
  wrap_allocator();
  watch_code_objects();
  watch_backward_calls();
  forget_forward_sites();
  growth::on_start();
  g_recording = recording;
  g_node_callback.enable(true);
  Py_RETURN_NONE;
}

PyObject* stop(PyObject*, PyObject*) {
  // A forked child has no recording, and keeps the callbacks: torch's lock on them may be held.
  if (Thread* thread = current_thread()) {
    g_node_callback.enable(false);
    g_operator_callback.enable(false);
    Recording& recording = thread->recording;
    poll(*thread, SIZE_MAX);
    g_recording = nullptr;
    unwrap_allocator();
    thread->writer.close_log();
    recording.release_memory();
  }
  Py_RETURN_NONE;
}

PyObject* record_operators(PyObject*, PyObject* on) {
  if (g_recording) g_operator_callback.enable(on == Py_True);
  Py_RETURN_NONE;
}

PyObject* mute(PyObject*, PyObject* on) {
  t_muted += on == Py_True ? 1 : -1;
  Py_RETURN_NONE;
}

PyObject* tag(Thread& thread, PyObject* args) {
  c10::TensorImpl* tensor;
  unsigned category, module;
  int earlier;
  if (!PyArg_ParseTuple(args, "O&IIp", parse_tensor, &tensor, &category, &module, &earlier))
    return nullptr;
  c10::StorageImpl* storage = plain_storage(tensor);
  Block block = storage ? storage_block(thread, storage, earlier) : Block{};
  if (!block.serial) Py_RETURN_NONE;
  if (category) tag_block(thread, block_key(block.address, block.device), category, module);
  return PyLong_FromLong(block.module);
}

PyObject* block_of(Thread& thread, PyObject* args) {
  c10::TensorImpl* tensor;
  if (!PyArg_ParseTuple(args, "O&", parse_tensor, &tensor)) return nullptr;
  c10::StorageImpl* storage = plain_storage(tensor);
  if (!storage) Py_RETURN_NONE;
  auto address = reinterpret_cast<uint64_t>(storage_address(storage));
  auto block =
      thread.recording.blocks.find(block_key(address, device_number(thread, storage->device())));
  return block ? block_tuple(*block) : Py_NewRef(Py_None);
}

PyObject* live_blocks(Thread& thread, PyObject*) {
  poll(thread, SIZE_MAX);
  std::vector<Block> blocks = thread.recording.blocks.values();
  std::erase_if(blocks, [](const Block& block) { return is_segment(block.origin); });
  return list_of(blocks, block_tuple);
}

PyObject* polled_addresses(Thread& thread, PyObject*) {
  std::vector<Block> blocks = thread.recording.blocks.values();
  std::erase_if(blocks, [](const Block& block) { return !block.polled; });
  return list_of(blocks, [](auto& block) { return PyLong_FromUnsignedLongLong(block.address); });
}

PyObject* name_module(Thread& thread, PyObject* args) {
  unsigned long long address;
  unsigned module;
  if (!PyArg_ParseTuple(args, "KI", &address, &module)) return nullptr;
  if (module) {
    thread.recording.modules.put(address, module);
  } else {
    thread.recording.modules.take(address);
  }
  ++thread.recording.module_epoch;
  Py_RETURN_NONE;
}

PyObject* set_scope(Thread& thread, PyObject* args) {
  return PyArg_ParseTuple(args, "I", &thread.scope) ? Py_NewRef(Py_None) : nullptr;
}

PyObject* mark(Thread& thread, PyObject* args) {
  unsigned label;
  if (!PyArg_ParseTuple(args, "I", &label)) return nullptr;
  poll(thread, SIZE_MAX);
  thread.writer.mark(thread.now(), label);
  Py_RETURN_NONE;
}

PyObject* site(Thread& thread, PyObject*) {
  return PyLong_FromLong(thread.op.function ? thread.op.site
                                            : find_site(thread, Context::kOperator));
}

PyObject* now(Thread& thread, PyObject*) { return PyLong_FromUnsignedLongLong(thread.now()); }

PyObject* take_levels(Thread& thread, PyObject*) {
  poll(thread, 1024);
  PyObject* list = PyList_New(0);
  for (int device = 0; list && device < 256; ++device) {
    Level& level = thread.recording.levels[device];
    if (device && !level.peak) continue;
    long long allocated = level.allocated, peak = level.peak.exchange(allocated);
    PyObject* row = Py_BuildValue("iLL", device, allocated, peak);
    if (row) PyList_Append(list, row);
    Py_XDECREF(row);
  }
  return list;
}

PyObject* fail(Thread& thread, PyObject* args) {
  int error;
  if (!PyArg_ParseTuple(args, "i", &error)) return nullptr;
  thread.recording.log.fail(error);
  Py_RETURN_NONE;
}

PyMethodDef g_methods[] = {
    {"set_up", set_up, METH_VARARGS},
    {"add_role_rule", add_role_rule, METH_VARARGS},
    {"start", start, METH_VARARGS},
    {"stop", stop, METH_NOARGS},
    {"record_operators", record_operators, METH_O},
    {"mute", mute, METH_O},
    {"tag", while_recording<tag>, METH_VARARGS},
    {"block_of", while_recording<block_of>, METH_VARARGS},
    {"live_blocks", while_recording<live_blocks>, METH_NOARGS},
    {"polled_addresses", while_recording<polled_addresses>, METH_NOARGS},
    {"name_module", while_recording<name_module>, METH_VARARGS},
    {"set_scope", while_recording<set_scope>, METH_VARARGS},
    {"mark", while_recording<mark>, METH_VARARGS},
    {"site", while_recording<site>, METH_NOARGS},
    {"now", while_recording<now>, METH_NOARGS},
    {"take_levels", while_recording<take_levels>, METH_NOARGS},
    {"fail", while_recording<fail>, METH_VARARGS},
    {},
};

PyModuleDef g_module = {PyModuleDef_HEAD_INIT, "_opscope_engine", nullptr, -1, g_methods};

}  // namespace
}  // namespace opscope

extern "C" __attribute__((visibility("default"))) PyObject* PyInit__opscope_engine() {
  using namespace opscope;
  PyObject* module = PyModule_Create(&g_module);
  for (PyMethodDef* methods : {census::g_methods, devices::g_methods, escapes::g_methods,
                               growth::g_methods, hooks::g_methods, host::g_methods,
                               nodes::g_methods, redzones::g_methods, values::g_methods})
    if (module && PyModule_AddFunctions(module, methods)) Py_CLEAR(module);
  return module;
}
