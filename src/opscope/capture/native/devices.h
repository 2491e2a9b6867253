// The module's functions for device adapters. capture/engine.py says what each does.
#pragma once

#include "allocators.h"

namespace opscope::devices {

inline PyObject* reporter(PyObject*, PyObject*) {
  workspaces::find_makers();
  return PyCapsule_New(&g_reporter, kReporterCapsule, nullptr);
}

inline PyObject* number_of_device(Thread& thread, PyObject* args) {
  const char* name;
  if (!PyArg_ParseTuple(args, "s", &name)) return nullptr;
  return PyLong_FromLong(device_number(thread, c10::Device(name)));
}

inline PyObject* seed_from(Thread& thread, PyObject* args) {
  PyObject* take_snapshot;
  if (!PyArg_ParseTuple(args, "O", &take_snapshot)) return nullptr;
  DeviceState& state = thread.recording.devices;
  state.seeding = true;
  PyObject* rows = PyObject_CallNoArgs(take_snapshot);
  std::vector<Segment> blocks;
  for (Py_ssize_t i = 0; rows && i < PyList_Size(rows); ++i) {
    unsigned char device, origin;
    unsigned long long address, size, stream, pool;
    if (!PyArg_ParseTuple(PyList_GET_ITEM(rows, i), "bbKKKK", &device, &origin, &address, &size,
                          &stream, &pool))
      break;
    Block block{.address = address, .size = size, .device = device, .origin = origin};
    block.stream = stream_number(state, stream);
    blocks.push_back({block, pool});
  }
  Py_XDECREF(rows);
  std::lock_guard guard(state.seeding_mutex);
  for (const Segment& block : blocks) seed(thread, block);
  state.seeding = false;
  state.changed_while_seeding.clear();
  return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

inline PyObject* reserving_devices(Thread& thread, PyObject*) {
  DeviceState& state = thread.recording.devices;
  std::vector<uint8_t> devices;
  {
    std::lock_guard guard(state.reserved_mutex);
    for (auto at = state.reserved.begin(); at != state.reserved.end();
         at = state.reserved.upper_bound({devices.back(), UINT64_MAX}))
      devices.push_back(at->first.first);
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<char*>(devices.data()), devices.size());
}

inline PyObject* collect_sightings(Thread& thread, PyObject* args) {
  const char* type;
  if (!PyArg_ParseTuple(args, "s", &type)) return nullptr;
  thread.recording.devices.by_history[uint8_t(c10::Device(type).type())] = true;
  Py_RETURN_NONE;
}

inline PyObject* take_sightings(Thread& thread, PyObject*) {
  DeviceState& state = thread.recording.devices;
  std::vector<Sighting> sightings;
  {
    std::lock_guard guard(state.sightings_mutex);
    sightings.swap(state.sightings);
    // A short history stays in the processor's cache, but each reading lists every live block.
    state.sightings_due = std::max(state.kLeastSightings, 4 * state.placed.size());
  }
  return list_of(sightings, [](const Sighting& sighting) {
    auto& [block, allocated_after] = sighting;
    return Py_BuildValue("bKKKIK", block.device, block.address, block.size, block.time, block.site,
                         allocated_after);
  });
}

inline PyObject* place_alloc(Thread& thread, PyObject* args) {
  unsigned char device, origin;
  unsigned long long address, size, time, stream;
  unsigned site;
  if (!PyArg_ParseTuple(args, "bbKKKKI", &device, &origin, &address, &size, &stream, &time, &site))
    return nullptr;
  DeviceState& state = thread.recording.devices;
  Block block{thread.recording.serials++ & kLow40, address, size, time, site, 0, 0, device, origin};
  block.stream = stream_number(state, stream);
  state.placed.put(block.serial, block);
  thread.writer.alloc(block);
  return PyLong_FromUnsignedLongLong(block.serial);
}

inline PyObject* place_free(Thread& thread, PyObject* args) {
  unsigned long long serial, time;
  unsigned site;
  if (!PyArg_ParseTuple(args, "KKI", &serial, &time, &site)) return nullptr;
  if (thread.recording.devices.placed.take(serial)) thread.writer.free(time, serial, site);
  Py_RETURN_NONE;
}

inline PyObject* site_of(Thread& thread, PyObject* args) {
  PyObject* stack;
  if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &stack)) return nullptr;
  Definitions& definitions = thread.recording.definitions;
  uint32_t parent = 0;
  for (Py_ssize_t i = PyTuple_GET_SIZE(stack); i--;) {
    PyObject *file_name, *function;
    unsigned line;
    if (!PyArg_ParseTuple(PyTuple_GET_ITEM(stack, i), "UIU", &file_name, &line, &function))
      return nullptr;
    uint32_t file = definitions.intern(kStrings, frames::json_unicode(file_name));
    uint32_t name = definitions.intern(kStrings, frames::json_unicode(function));
    parent = definitions.intern(kFrames, json_numbers(std::array{parent, file, line, name}));
  }
  return PyLong_FromLong(definitions.intern(kSites, json_numbers(std::array<uint32_t, 5>{parent})));
}

inline PyObject* out_of_memory(Thread& thread, PyObject* args) {
  unsigned char device;
  unsigned long long size, stream;
  long long device_free;
  if (!PyArg_ParseTuple(args, "bKLK", &device, &size, &device_free, &stream)) return nullptr;
  if (!t_muted)
    on_out_of_memory(thread, device, size, device_free,
                     stream_number(thread.recording.devices, stream), Context::kLocked);
  Py_RETURN_NONE;
}

inline PyMethodDef g_methods[] = {
    {"reporter", reporter, METH_NOARGS},
    {"device_number", while_recording<number_of_device>, METH_VARARGS},
    {"seed_from", while_recording<seed_from>, METH_VARARGS},
    {"reserving_devices", while_recording<reserving_devices>, METH_NOARGS},
    {"collect_sightings", while_recording<collect_sightings>, METH_VARARGS},
    {"take_sightings", while_recording<take_sightings>, METH_NOARGS},
    {"place_alloc", while_recording<place_alloc>, METH_VARARGS},
    {"place_free", while_recording<place_free>, METH_VARARGS},
    {"site_of", while_recording<site_of>, METH_VARARGS},
    {"out_of_memory", while_recording<out_of_memory>, METH_VARARGS},
    {},
};

}  // namespace opscope::devices
