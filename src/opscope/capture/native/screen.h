// Makes the checker's routine tests of an ordinary CPU operator, so that Python hears only of
// those that need a closer look. `Screen` in capture/hooks/calls.py is the other side.
#pragma once

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>

#include "fingerprint.h"
#include "operands.h"

namespace opscope::screen {

enum Test : uint8_t {
  kDeliver = 1,
  kDeliverInForward = 2,
  kInputsUnchanged = 4,
  kFinite = 8,
  kNoGraph = 16,
  kFreshOutputs = 32,
  kNoOverlap = 64,
};

constexpr size_t kMostOperands = 32;  // they are compared in pairs; Python sorts longer lists

inline std::atomic<uint32_t> g_epoch{0};  // of the observer that screens; 0 if there is none

// While a token for a storage is alive, operators that use it, or that write it, are delivered.
struct Attention {
  SpinLock lock;
  FlatMap<uint32_t> tokens;  // by the StorageImpl's address, plus 1 if it is only for writes
  std::atomic<size_t> to_storages{0}, to_everything{0};
};
inline Attention& g_attention = *new Attention;  // tokens are still dropped while Python exits
constexpr uint64_t kEverything = 2;

inline void count_token(uint64_t key, int change) {
  if (key == kEverything) return void(g_attention.to_everything += change);
  std::lock_guard guard(g_attention.lock);
  if (!(g_attention.tokens[key] += change)) g_attention.tokens.take(key);
  g_attention.to_storages += change;
}

// Takes a storage, or 0 for all, and whether only writes matter.
inline PyObject* attend(PyObject*, PyObject* args) {
  unsigned long long storage;
  int writes_only;
  if (!PyArg_ParseTuple(args, "Kp", &storage, &writes_only)) return nullptr;
  uint64_t key = storage ? storage + writes_only : kEverything;
  PyObject* token = PyCapsule_New(reinterpret_cast<void*>(key), nullptr, [](PyObject* capsule) {
    count_token(reinterpret_cast<uint64_t>(PyCapsule_GetPointer(capsule, nullptr)), -1);
  });
  if (token) count_token(key, 1);
  return token;
}

inline bool is_attended(const c10::StorageImpl* storage, bool written) {
  if (!g_attention.to_storages.load(std::memory_order_relaxed)) return false;
  auto key = reinterpret_cast<uint64_t>(storage);
  std::lock_guard guard(g_attention.lock);
  return g_attention.tokens.find(key) || (written && g_attention.tokens.find(key + 1));
}

// Python tells one thread's writes from another's only if it sees both. So screening ends when two
// threads are first inside operators at once.
inline std::atomic<int> g_running{0}, g_screened{0};
inline std::atomic<bool> g_concurrent{false};

inline void restart(uint32_t epoch) {
  [[maybe_unused]] static int registered =
      pthread_atfork([] { g_attention.lock.lock(); }, [] { g_attention.lock.unlock(); },
                     [] {
                       g_attention.lock.unlock();
                       g_running = g_screened = 0;
                     });
  g_epoch = epoch;
  g_concurrent = false;
}

// The elements of one tensor. It has no storage if there are none.
struct Elements {
  const c10::TensorImpl* tensor = nullptr;
  const c10::StorageImpl* storage = nullptr;
  const char *begin = nullptr, *end = nullptr;
  uint64_t layout = kHashSeed;
  bool may_repeat = false;
  uint8_t role = kOutput;
  uint64_t digest = 0;             // from before the operator, if it only reads them
  fingerprints::Range range = {};  // likewise, if it updates them

  bool is_written() const { return role == kWrite || role == kUpdate; }
  bool meets(const Elements& other) const { return begin < other.end && other.begin < end; }
};

// False unless they are plain CPU memory. It also inspects their block's red zones.
inline bool locate(const c10::TensorImpl* tensor, Elements& found) {
  found.tensor = tensor;
  c10::StorageImpl* storage = operands::addressable_storage(tensor);
  if (!storage) return !operands::is_opaque(tensor);
  if (storage->device_type() != c10::kCPU) return false;
  if (!tensor->numel_default()) return true;
  c10::IntArrayRef sizes = tensor->sizes_default(), strides = tensor->strides_default();
  int64_t reach = 1, item = tensor->dtype().itemsize();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    found.layout = mix(mix(found.layout, sizes[dim]), strides[dim]);
    reach += (sizes[dim] - 1) * strides[dim];
    int64_t below = 1;  // how far the dimensions with smaller strides reach
    for (size_t other = 0; other < sizes.size(); ++other)
      if (std::pair(strides[other], other) < std::pair(strides[dim], dim))
        below += (sizes[other] - 1) * strides[other];
    found.may_repeat |= sizes[dim] > 1 && strides[dim] < below;
  }
  found.storage = storage;
  found.begin = static_cast<const char*>(storage_address(storage));
  redzones::inspect(found.begin);
  found.begin += tensor->storage_offset_default() * item;
  found.end = found.begin + reach * item;
  return true;
}

class Call {
 public:
  using Operands = c10::SmallVector<Elements, 4>;
  Operands inputs;
  bool screened = false;
  bool beside_screened = false;  // another thread is in an operator that Python has not seen

  // For each top-level operator, screened or not.
  void enter() {
    if (g_running++ > 0) g_concurrent = true;
    beside_screened = g_concurrent && g_screened > 0;
  }

  void leave() {
    --g_running;
    g_screened -= screened;
  }

  // Takes tensors with roles. Gives whether the operator can run without Python.
  template <class Inputs>
  bool begin(uint8_t tests, bool in_backward, const Inputs& given) {
    if (tests & (in_backward ? kDeliver : kDeliver | kDeliverInForward)) return false;
    if (g_attention.to_everything || given.size() > kMostOperands) return false;
    for (const auto& input : given) {
      Elements& elements = inputs.emplace_back();
      elements.role = input.role;
      if (!locate(input.tensor.unsafeGetTensorImpl(), elements)) return false;
      if (elements.storage && is_attended(elements.storage, elements.is_written())) return false;
    }
    if (redzones::has_damage()) return false;
    ++g_screened;
    if (g_concurrent) return --g_screened, false;
    tests_ = tests;
    in_backward_ = in_backward;
    sequence_ = at::sequence_number::peek();
    for (Elements& input : inputs) {
      if (is_hashed(input)) input.digest = fingerprints::hash_of(input.tensor);
      if (is_ranged(input)) input.range = fingerprints::range_of(input.tensor);
    }
    return screened = true;
  }

  bool is_hashed(const Elements& input) const {
    return input.storage && input.role == kRead && tests_ & kInputsUnchanged;
  }

  bool is_ranged(const Elements& input) const {
    return input.storage && input.role == kUpdate && tests_ & kFinite;
  }

  // Afterwards, only the inputs that may have changed still have a digest.
  bool passes(const std::vector<c10::IValue>& results) {
    bool sound = true;
    Operands written;
    for (Elements& input : inputs) {
      Elements now;
      now.role = input.role;
      sound &= locate(input.tensor, now);
      if (is_hashed(input)) {
        bool same =
            now.layout == input.layout && fingerprints::hash_of(input.tensor) == input.digest;
        input.digest = same || g_concurrent ? 0 : input.digest;
        sound &= !input.digest;
      }
      if (now.storage && now.is_written()) written.push_back(now);
    }
    bool built_graph = at::sequence_number::peek() != sequence_ && c10::GradMode::is_enabled();
    if (!sound || (built_graph && tests_ & kNoGraph)) return false;
    for (const Elements& target : written) sound &= is_finite(target) && is_apart(target);
    Operands fresh;
    auto test_output = [&](const c10::TensorImpl* tensor) {
      Elements output;
      sound &= locate(tensor, output);
      if (!sound || !output.storage) return;
      sound &= !(tests_ & kNoOverlap && output.may_repeat && !in_backward_);
      auto shares = [&](const Elements& input) { return input.storage == output.storage; };
      if (std::any_of(inputs.begin(), inputs.end(), shares)) {
        sound &= !(tests_ & kFreshOutputs);
        return;
      }
      sound &= is_finite(output) && fresh.size() < kMostOperands;
      for (const Elements& other : fresh) sound &= !output.meets(other);
      fresh.push_back(output);
    };
    for (const c10::IValue& result : results) for_each_tensor(result, test_output);
    bool is_view = written.empty() && fresh.empty() && tests_ & kNoOverlap && !in_backward_;
    return sound && !(is_view && !inputs.empty() && inputs[0].may_repeat) &&
           !redzones::has_damage();
  }

 private:
  bool is_finite(const Elements& result) const {
    return !(tests_ & kFinite) || fingerprints::range_of(result.tensor).is_within(INFINITY);
  }

  bool is_apart(const Elements& target) const {
    if (!(tests_ & kNoOverlap)) return true;
    auto meets = [&](const Elements& input) { return target.meets(input); };
    return !target.may_repeat && std::count_if(inputs.begin(), inputs.end(), meets) <= 1;
  }

  uint8_t tests_ = 0;
  bool in_backward_ = false;
  uint64_t sequence_ = 0;
};

}  // namespace opscope::screen
