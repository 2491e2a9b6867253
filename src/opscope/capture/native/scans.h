// Passes over the contents of a CPU tensor, for the checker. check/contents.py has their twins in
// torch operators, for other devices. Each takes the address of a TensorImpl that the caller holds.
#pragma once

#include <cmath>

#include "tensors.h"

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define OPSCOPE_VECTORISED [[gnu::target_clones("avx2", "default")]]
#else
#define OPSCOPE_VECTORISED
#endif

namespace opscope::scans {

constexpr size_t kStripe = 256;  // bytes that one round of the vector loops takes

// Visits the tensor's elements in the order of memory, as pieces of whole elements. Short runs are
// gathered into longer pieces, and a broadcast element is visited once.
template <class Visit>
void for_each_piece(const c10::TensorImpl* tensor, Visit visit) {
  c10::StorageImpl* storage = plain_storage(tensor);
  if (!storage || !tensor->numel_default() || !device_of(tensor).is_cpu()) return;
  int64_t item = tensor->dtype().itemsize(), run = item, extent = item;
  c10::SmallVector<std::array<int64_t, 3>, 8> dims;  // stride in bytes, size, position
  c10::IntArrayRef sizes = tensor->sizes_default(), strides = tensor->strides_default();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 1 || !strides[dim]) continue;
    dims.push_back({strides[dim] * item, sizes[dim], 0});
    extent += strides[dim] * item * (sizes[dim] - 1);
    for (size_t at = dims.size() - 1; at && dims[at][0] < dims[at - 1][0]; --at)
      std::swap(dims[at], dims[at - 1]);
  }
  int64_t offset = tensor->storage_offset_default() * item;
  if (offset + extent > storage->sym_nbytes().maybe_as_int().value_or(0)) return;
  size_t outer = 0;
  for (; outer < dims.size() && dims[outer][0] == run; ++outer) run *= dims[outer][1];

  PyThreadState* released = extent > 1 << 20 && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  const char* data = static_cast<const char*>(storage_address(storage)) + offset;
  char gathered[16 * kStripe];
  size_t filled = 0;
  for (size_t dim = outer;;) {
    if (run >= int64_t(4 * kStripe)) {
      visit(data, run);
    } else {
      if (filled + run > sizeof gathered) visit(gathered, std::exchange(filled, 0));
      run == 4 ? memcpy(gathered + filled, data, 4) : memcpy(gathered + filled, data, run);
      filled += run;
    }
    for (dim = outer; dim < dims.size() && ++dims[dim][2] == dims[dim][1]; ++dim) {
      data -= dims[dim][0] * (dims[dim][1] - 1);
      dims[dim][2] = 0;
    }
    if (dim == dims.size()) break;
    data += dims[dim][0];
  }
  if (filled) visit(gathered, filled);
  if (released) PyEval_RestoreThread(released);
}

using Words = uint32_t __attribute__((vector_size(32), aligned(1), may_alias));
constexpr size_t kVectors = kStripe / sizeof(Words);

// Each round is a bijection of its lane, so a change to one word always shows.
OPSCOPE_VECTORISED inline void hash_stripes(Words* state, const char* data, size_t stripes) {
  Words lanes[kVectors];
  memcpy(lanes, state, kStripe);
  for (auto* words = reinterpret_cast<const Words*>(data); stripes--; words += kVectors) {
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectors; ++i) {
      Words mixed = (lanes[i] ^ words[i]) * 0x9e3779b1u;
      lanes[i] = mixed ^ (mixed >> 15);
    }
  }
  memcpy(state, lanes, kStripe);
}

inline uint64_t digest_of(const c10::TensorImpl* tensor) {
  uint64_t hash = kHashSeed, lanes[kStripe / 8];
  bool striped = false;
  for_each_piece(tensor, [&](const char* data, size_t size) {
    size_t stripes = size < 2 * kStripe ? 0 : size / kStripe;  // folding the lanes takes as long
    if (stripes) {
      if (!std::exchange(striped, true)) memset(lanes, 0x5b, kStripe);
      hash_stripes(reinterpret_cast<Words*>(lanes), data, stripes);
    }
    size_t at = stripes * kStripe;
    for (uint64_t word; at + sizeof word <= size; at += sizeof word) {
      memcpy(&word, data + at, sizeof word);
      hash = mix(hash, word);
    }
    for (; at < size; ++at) hash = mix(hash, uint8_t(data[at]));
  });
  for (size_t i = 0; striped && i < std::size(lanes); ++i) hash = mix(hash, lanes[i]);
  return hash;
}

inline PyObject* digest(PyObject*, PyObject* impl) {
  auto* tensor = static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(impl));
  return PyLong_FromUnsignedLongLong(digest_of(tensor));
}

// Flipping the low bits of negative floats makes them all sort as integers, with NaNs at the ends.
#define OPSCOPE_WIDEN(Int)                                                                   \
  OPSCOPE_VECTORISED inline void widen(const char* data, size_t size, Int& low, Int& high) { \
    using Keys = Int __attribute__((vector_size(32), aligned(1), may_alias));                \
    constexpr Int kLowBits = std::numeric_limits<Int>::max(), kSign = 8 * sizeof(Int) - 1;   \
    Keys lows = Keys{} + low, highs = Keys{} + high;                                         \
    for (; size >= sizeof(Keys); data += sizeof(Keys), size -= sizeof(Keys)) {               \
      Keys keys = *reinterpret_cast<const Keys*>(data);                                      \
      keys ^= (keys >> kSign) & kLowBits;                                                    \
      lows = keys < lows ? keys : lows;                                                      \
      highs = keys > highs ? keys : highs;                                                   \
    }                                                                                        \
    for (size_t i = 0; i < sizeof(Keys) / sizeof(Int); ++i)                                  \
      low = std::min<Int>(low, lows[i]), high = std::max<Int>(high, highs[i]);               \
    for (Int key; size; data += sizeof key, size -= sizeof key) {                            \
      memcpy(&key, data, sizeof key);                                                        \
      key ^= (key >> kSign) & kLowBits;                                                      \
      low = std::min(low, key), high = std::max(high, key);                                  \
    }                                                                                        \
  }
OPSCOPE_WIDEN(int16_t)
OPSCOPE_WIDEN(int32_t)
OPSCOPE_WIDEN(int64_t)

using Range = std::pair<double, double>;

template <class Float, class Int>
Range extremes_as(const c10::TensorImpl* tensor) {
  constexpr Int kMost = std::numeric_limits<Int>::max();
  Int low = kMost, high = -kMost - 1;
  for_each_piece(tensor, [&](const char* data, size_t size) { widen(data, size, low, high); });
  if (low > high) low = high = 0;
  auto value = [](Int key) {
    Float number;
    key ^= key < 0 ? kMost : 0;
    memcpy(&number, &key, sizeof key);
    return double(number);
  };
  bool nan = std::isnan(value(low)) || std::isnan(value(high));
  return {nan ? NAN : value(low), nan ? NAN : value(high)};
}

// The least and the greatest value, or two NaNs if there is one. Zeros for other types.
inline Range range_of(const c10::TensorImpl* tensor) {
  using Type = c10::ScalarType;
  switch (c10::toRealValueType(tensor->dtype().toScalarType())) {
    case Type::Float:
      return extremes_as<float, int32_t>(tensor);
    case Type::Double:
      return extremes_as<double, int64_t>(tensor);
    case Type::Half:
      return extremes_as<c10::Half, int16_t>(tensor);
    case Type::BFloat16:
      return extremes_as<c10::BFloat16, int16_t>(tensor);
    default:
      return {};
  }
}

inline PyObject* extremes(PyObject*, PyObject* impl) {
  auto [low, high] = range_of(static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(impl)));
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
  for_each_piece(tensor, [&](const char* data, size_t size) {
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
