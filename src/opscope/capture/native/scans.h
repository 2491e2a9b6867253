// Passes over the contents of a CPU tensor, for the checker. check/contents.py has their twins in
// torch operators, for other devices. Each takes the address of a TensorImpl that the caller holds.
#pragma once

#include "fingerprint.h"

namespace opscope::scans {

inline PyObject* digest(PyObject*, PyObject* impl) {
  auto* tensor = static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(impl));
  return PyLong_FromUnsignedLongLong(fingerprints::hash_of(tensor));
}

inline PyObject* extremes(PyObject*, PyObject* impl) {
  auto [low, high] = fingerprints::range_of(static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(impl)));
  return Py_BuildValue("dd", low, high);
}

// How many elements hold a pattern that repeats every two bytes. Elements of one or two bytes would
// match by chance, so they count only in runs of eight bytes.
inline PyObject* count_pattern(PyObject*, PyObject* args) {
  unsigned long long impl, count = 0;
  unsigned short pair;
  if (!PyArg_ParseTuple(args, "KH", &impl, &pair)) return nullptr;
  auto* tensor = reinterpret_cast<c10::TensorImpl*>(impl);
  size_t item = tensor->dtype().itemsize();
  uint64_t pattern = pair * 0x0001000100010001ull, shifted = pattern << 8 | pattern >> 56;
  for_each_batch(tensor, Order::kMemory, kMostBatchBytes, [&](const char* data, size_t size) {
    if (item == 4) {
      for (size_t at = 0; at < size; at += 4) count += !memcmp(data + at, &pattern, 4);
      return;
    }
    for (size_t at = 0; at + 8 <= size; at += std::max<size_t>(item, 8)) {
      if (!memcmp(data + at, &pattern, 8) || (item == 1 && !memcmp(data + at, &shifted, 8)))
        count += std::max<size_t>(8 / item, 1);
    }
  });
  return PyLong_FromUnsignedLongLong(count);
}

// A copy of part of a CPU block that no tensor reaches, or None once the block has been freed.
inline PyObject* read_block(Thread& thread, PyObject* args) {
  unsigned long long address, serial, offset, size;
  if (!PyArg_ParseTuple(args, "KKKK", &address, &serial, &offset, &size)) return nullptr;
  PyObject* copy = PyByteArray_FromStringAndSize(nullptr, size);
  if (!copy) return nullptr;
  uint64_t key = block_key(address, 0);
  bool live = thread.recording.blocks.with(key, [&](auto& map) {  // a free waits for this lock
    Block* block = map.find(key);
    if (!block || block->serial != serial || block->polled || offset + size > block->size)
      return false;
    memcpy(PyByteArray_AS_STRING(copy), reinterpret_cast<char*>(address + offset), size);
    return true;
  });
  if (!live) Py_SETREF(copy, Py_NewRef(Py_None));
  return copy;
}

}  // namespace opscope::scans
