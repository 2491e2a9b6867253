// Compares Python's objects with the last census: which containers are longer, and which types more
// common. It remembers addresses only, so it keeps nothing alive.
#pragma once

#include <algorithm>

#include "python.h"

namespace opscope::census {

struct Length {
  PyObject* container;
  Py_ssize_t items;
  PyObject* first;  // tells it from an earlier container that had its address
  auto operator<=>(const Length&) const = default;
};

struct Census {
  std::vector<Length> lengths;  // in order of address
  FlatMap<int64_t> instances;   // by type
};

inline Census g_last;
inline PyTypeObject* g_deque = nullptr;

inline Py_ssize_t length_of(PyObject* object) {
  if (PyDict_Check(object)) return PyDict_GET_SIZE(object);
  if (PyList_Check(object) || PyByteArray_CheckExact(object)) return Py_SIZE(object);
  if (PySet_CheckExact(object)) return PySet_GET_SIZE(object);
  return PyObject_TypeCheck(object, g_deque) ? Py_SIZE(object) : 0;
}

inline void traverse(PyObject* object, visitproc visit, void* context) {
  if (PyObject_IS_GC(object) && Py_TYPE(object)->tp_traverse)
    Py_TYPE(object)->tp_traverse(object, visit, context);
}

inline PyObject* first_item(PyObject* container) {
  PyObject* first = PyList_Check(container) ? PyList_GET_ITEM(container, 0) : nullptr;
  Py_ssize_t position = 0;
  if (PyDict_Check(container)) PyDict_Next(container, &position, &first, nullptr);
  return first;
}

inline void measure(Census& census, PyObject* object) {
  Py_ssize_t items = length_of(object);
  if (items > 0) census.lengths.push_back({object, items, first_item(object)});
}

// A long list or dict may be a queue or a heap, whose first item changes.
inline bool is_longer(const Length& now, const Length& before) {
  constexpr Py_ssize_t kLong = 256;
  if (now.container != before.container || now.items <= before.items) return false;
  return now.first == before.first || before.items >= kLong;
}

// The collector does not list a dict of strings and arrays, so it is found through its holder.
inline int measure_if_unlisted(PyObject* object, void* census) {
  if (PyDict_Check(object) ? !PyObject_GC_IsTracked(object) : PyByteArray_CheckExact(object))
    measure(*static_cast<Census*>(census), object);
  return 0;
}

inline void append(PyObject* list, PyObject* row) {
  if (row) PyList_Append(list, row);
  Py_XDECREF(row);
}

inline uint64_t type_of(PyObject* object) { return reinterpret_cast<uint64_t>(Py_TYPE(object)); }

// Takes a list of objects and the deque type. Gives the containers that are longer, each with its
// length and how much it has gained; and an instance of each type that is a good deal more common,
// with how many there are and how many more.
inline PyObject* take(Thread&, PyObject* args) {
  PyObject* objects;
  if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &objects, &PyType_Type, &g_deque))
    return nullptr;
  Census now;
  FlatMap<PyObject*> examples;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(objects); ++i) {
    PyObject* object = PyList_GET_ITEM(objects, i);
    if (!now.instances[type_of(object)]++) examples[type_of(object)] = object;
    measure(now, object);
    traverse(object, measure_if_unlisted, &now);
  }
  std::sort(now.lengths.begin(), now.lengths.end());
  now.lengths.erase(std::unique(now.lengths.begin(), now.lengths.end()), now.lengths.end());
  now.lengths.shrink_to_fit();

  PyObject *longer = PyList_New(0), *commoner = PyList_New(0);
  auto before = g_last.lengths.begin(), end = g_last.lengths.end();
  for (const Length& length : now.lengths) {
    while (before != end && before->container < length.container) ++before;
    if (!longer || before == end || !is_longer(length, *before)) continue;
    Py_ssize_t added = length.items - before->items;
    append(longer, Py_BuildValue("Onn", length.container, length.items, added));
  }
  examples.for_each([&](PyObject* example) {
    long long count = now.instances[type_of(example)];
    long long added = count - g_last.instances[type_of(example)];
    if (commoner && !g_last.lengths.empty() && added > 1 && 8 * added > count)
      append(commoner, Py_BuildValue("OLL", example, count, added));
  });
  g_last = std::move(now);
  return Py_BuildValue("NN", longer, commoner);
}

inline PyObject* forget(PyObject*, PyObject*) {
  g_last = {};
  Py_RETURN_NONE;
}

// The addresses of some of a container's items, evenly spread. Reading the items in Python would
// write to their reference counts, and so copy their pages in a forked child.
inline PyObject* item_addresses(PyObject*, PyObject* args) {
  struct Sample {
    Py_ssize_t stride = 1, seen = 0;
    std::vector<PyObject*> items;
  } sample;
  PyObject* container;
  if (!PyArg_ParseTuple(args, "On", &container, &sample.stride)) return nullptr;
  auto visit = [](PyObject* item, void* context) {
    auto& sample = *static_cast<Sample*>(context);
    if (++sample.seen % sample.stride == 0) sample.items.push_back(item);
    return 0;
  };
  traverse(container, visit, &sample);
  return list_of(sample.items, PyLong_FromVoidPtr);
}

inline PyMethodDef g_methods[] = {
    {"take_census", while_recording<take>, METH_VARARGS},
    {"forget_census", forget, METH_NOARGS},
    {"item_addresses", item_addresses, METH_VARARGS},
    {},
};

}  // namespace opscope::census
