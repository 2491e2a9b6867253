// Describes a tensor by its block, layout and offset.
#pragma once

#include <ATen/core/TensorBase.h>

#include "allocator.h"
#include "sightings.h"

namespace opscope {

// `device()` would call into Python for some subclasses.
inline c10::Device device_of(const c10::TensorImpl* tensor) {
  struct Exposed : c10::TensorImpl {
    using c10::TensorImpl::device_default;
  };
  return (tensor->*&Exposed::device_default)();
}

// Null for sparse, oneDNN, nested, meta, fake and wrapper tensors. Asks nothing of Python.
inline c10::StorageImpl* plain_storage(const c10::TensorImpl* tensor) {
  if (tensor->is_nested() || tensor->has_symbolic_sizes_strides()) return nullptr;
  c10::StorageImpl* storage = tensor->unsafe_storage().unsafeGetStorageImpl();
  return storage && storage_address(storage) ? storage : nullptr;
}

[[gnu::noinline]] inline Block register_storage(Thread& thread, c10::StorageImpl* storage,
                                                uint8_t device, bool earlier) {
  Recording& recording = thread.recording;
  Block block{.address = reinterpret_cast<uint64_t>(storage_address(storage)), .device = device};
  block.size = storage->sym_nbytes().maybe_as_int().value_or(0);
  if (!block.size) return {};
  bool passed_through = storage->_mutable_data_ptr_no_checks().get_deleter() == release;
  if (!device && take_over(storage)) {
    // What backward meets for the first time was saved by a forward pass before the recording.
    earlier |= passed_through || thread.backward.node;
    block.origin = recording.forked && passed_through ? kInherited
                   : earlier                          ? kEarlier
                                                      : kAllocated;
    if (!earlier) block.site = current_site(thread, Context::kLocked);
    growth::on_allocation(thread, add_block(thread, block));
    return block;
  }
  block.polled = true;
  block.origin = recording.inherited.count(block.address) ? kInherited
                 : earlier                                ? kEarlier
                 : device                                 ? kObserved
                                                          : kExternal;
  return device ? devices::observe(thread, storage, block) : polled_block(thread, storage, block);
}

// The storage's block, which is registered if this is the first sight of it.
inline Block storage_block(Thread& thread, c10::StorageImpl* storage, bool earlier = false) {
  uint8_t device = device_number(thread, storage->device());
  auto address = reinterpret_cast<uint64_t>(storage_address(storage));
  uint64_t key = block_key(address, device);
  Block block;
  bool known = thread.recording.blocks.with(key, [&](auto& map) {
    const Block* found = map.find(key);
    return found && !found->polled && (block = *found, true);
  });
  return known ? block : register_storage(thread, storage, device, earlier);
}

[[gnu::noinline]] inline uint32_t define_layout(Thread& thread, const c10::TensorImpl* tensor,
                                                bool sized, bool strided) {
  auto type = c10::typeMetaToScalarType(tensor->dtype());
  std::string device = device_of(tensor).str();
  return thread.recording.definitions.intern(
      kLayouts, json_text(c10::toString(type)) + "," + std::to_string(tensor->dtype().itemsize()) +
                    "," + json_text(device) + ",[" +
                    (sized ? json_numbers(tensor->sizes_default()) : "") + "]," +
                    (strided ? "[" + json_numbers(tensor->strides_default()) + "]" : "null"));
}

inline uint32_t find_layout(Thread& thread, const c10::TensorImpl* tensor, bool strided) {
  bool sized = strided || !(tensor->is_nested() || tensor->has_symbolic_sizes_strides());
  uint64_t device = std::hash<c10::Device>{}(device_of(tensor));
  uint64_t key =
      mix(kHashSeed, device << 16 | uint64_t(tensor->dtype().toScalarType()) << 1 | strided);
  if (sized)
    for (int64_t size : tensor->sizes_default()) key = mix(key, size);
  if (strided)
    for (int64_t stride : tensor->strides_default()) key = mix(key, stride);
  if (uint32_t* layout = thread.layouts.find(key | 1)) return *layout;
  uint32_t layout = define_layout(thread, tensor, sized, strided);
  return layout ? thread.layouts[key | 1] = layout : 0;
}

// A subclass such as DTensor. Its memory is that of inner tensors, which nested operators show.
inline bool is_wrapper(const c10::TensorImpl* tensor) {
  return tensor->is_python_dispatch() && tensor->unsafe_storage() && !tensor->is_nested() &&
         !tensor->has_symbolic_sizes_strides();
}

struct Touched {
  Access access;
  uint64_t allocated_at = 0;
  bool opaque = false;
};

[[gnu::hot, gnu::flatten]] inline Touched describe(Thread& thread, const c10::TensorImpl* tensor,
                                                   uint8_t role) {
  c10::StorageImpl* storage = plain_storage(tensor);
  bool strided = storage || is_wrapper(tensor);
  Touched touched{.access = {.layout = find_layout(thread, tensor, strided), .role = role}};
  if (storage) {
    Block block = storage_block(thread, storage);
    touched.access.serial = block.serial;
    touched.access.offset = tensor->storage_offset_default();
    touched.allocated_at = block.time;
  } else {
    touched.opaque =
        tensor->is_nested() || tensor->has_symbolic_sizes_strides() || tensor->numel_default();
  }
  return touched;
}

}  // namespace opscope
