// Walks over the elements of a CPU tensor, a batch at a time. It calls no operator and allocates
// nothing.
#pragma once

#include "tensors.h"

namespace opscope {

// Lets other threads run Python meanwhile, if this one holds the GIL.
class WithoutGil {
 public:
  explicit WithoutGil(bool wanted = true)
      : saved_(wanted && Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr) {
  }
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    if (saved_) PyEval_RestoreThread(saved_);
  }

 private:
  PyThreadState* saved_;
};

enum class Order {
  kLogical,  // so that strides do not matter
  kMemory,   // which is faster, and meets a broadcast element once
};

constexpr size_t kVectorBytes = 32, kMostBatchBytes = 8192;

// Whether the tensor has elements, and all lie in its storage.
inline bool is_readable(const c10::TensorImpl* tensor) {
  c10::StorageImpl* storage = plain_storage(tensor);
  if (!storage || !tensor->numel_default()) return false;
  c10::IntArrayRef sizes = tensor->sizes_default(), strides = tensor->strides_default();
  int64_t reach = tensor->storage_offset_default() + 1, item = tensor->dtype().itemsize();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (strides[dim] < 0) return false;
    reach += (sizes[dim] - 1) * strides[dim];
  }
  return reach * item <= storage->sym_nbytes().maybe_as_int().value_or(0);
}

// Calls `visit(data, bytes)`. Only the last batch has fewer than `batch` bytes, and zeros follow it
// up to a multiple of eight elements and of a vector.
template <class Visit>
void for_each_batch(const c10::TensorImpl* tensor, Order order, int64_t batch, Visit visit) {
  if (!is_readable(tensor) || !device_of(tensor).is_cpu()) return;
  struct Dimension {
    int64_t size, stride, position;  // the stride is in bytes
  };
  c10::SmallVector<Dimension, 8> dims;  // the innermost first
  c10::IntArrayRef sizes = tensor->sizes_default(), strides = tensor->strides_default();
  int64_t item = tensor->dtype().itemsize(), run = item;
  for (size_t dim = sizes.size(); dim--;) {
    if (sizes[dim] == 1 || (order == Order::kMemory && !strides[dim])) continue;
    dims.push_back({sizes[dim], strides[dim] * item, 0});
    for (size_t at = dims.size() - 1; at && order == Order::kMemory; --at)
      if (dims[at].stride < dims[at - 1].stride) std::swap(dims[at], dims[at - 1]);
  }
  Dimension* row = dims.begin();
  for (; row != dims.end() && row->stride == run; ++row) run *= row->size;

  alignas(kVectorBytes) char held[kMostBatchBytes + 2 * kVectorBytes];
  int64_t filled = 0;
  auto add = [&](const char* data, int64_t bytes) {
    for (int64_t count; bytes; data += count, bytes -= count) {
      count = std::min(bytes, batch - filled);
      if (count < batch) memcpy(held + filled, data, count);
      if ((filled += count) == batch) visit(count < batch ? held : data, std::exchange(filled, 0));
    }
  };
  WithoutGil unlocked(tensor->numel_default() * item > 1 << 20);
  const char* data = static_cast<const char*>(storage_address(plain_storage(tensor)));
  data += tensor->storage_offset_default() * item;
  if (row == dims.end()) add(data, run);
  for (Dimension* dim = row; dim != dims.end();) {
    for (int64_t at = 0, size = row->size, stride = row->stride; at < size; ++at) {
      if (run == 4 && filled + 4 < batch) {  // as in a transposed matrix
        memcpy(held + filled, data + at * stride, 4);
        filled += 4;
      } else {
        add(data + at * stride, run);
      }
    }
    for (dim = row + 1; dim != dims.end() && ++dim->position == dim->size; ++dim) {
      data -= dim->stride * (dim->size - 1);
      dim->position = 0;
    }
    if (dim != dims.end()) data += dim->stride;
  }
  memset(held + filled, 0, 2 * kVectorBytes);
  if (filled) visit(held, filled);
}

}  // namespace opscope
