// Spares torch work whose result the log does not use: the callbacks of nested operators, which are
// most of the calls, and the boxing of a result that is only the operator's own first argument.
//
// torch's switch for callbacks rebuilds every cache under a global lock, and would blind
// torch.profiler too. So these edit its lists of callbacks in place, while ours is the only one in
// them. With a torch that keeps the lists elsewhere, they do nothing.
#pragma once

#include <ATen/record_function.h>

#include <cstdint>
#include <utility>

namespace opscope {

class Shortcuts {
 public:
  using Callback = at::RecordFunctionCallback::StartCallback;

  // Call it from `ours`, as a top-level operator begins.
  void take(const at::RecordFunction& function, Callback ours, bool needs_outputs) {
    if (!searched_) search(function, ours);
    if (!thread_list_ || !holds_only(*thread_list_, ours)) return;
    thread_list_->callbacks_.set_size(0);
    taken_ = true;
    at::StepCallbacks& own = *list_at(&function, offset_in_function_);
    if (!needs_outputs && holds_only(own, ours)) own.needs_outputs_ = false;
  }

  // Not needed once the callback has been removed, as torch then rebuilds its lists.
  void undo() {
    // If torch has rebuilt the list meanwhile, it either is not empty or needs no inputs.
    if (std::exchange(taken_, false) && thread_list_->empty() && thread_list_->needs_inputs_)
      thread_list_->callbacks_.set_size(1);
  }

 private:
  static constexpr size_t kNowhere = SIZE_MAX;

  static bool holds_only(const at::StepCallbacks& list, Callback ours) {
    return list.callbacks_.size() == 1 && list.callbacks_[0].start_ == ours;
  }

  static at::StepCallbacks* list_at(const void* object, size_t offset) {
    return reinterpret_cast<at::StepCallbacks*>(uintptr_t(object) + offset);
  }

  // A short list points into itself, at our callback. Each candidate is emptied for a
  // moment, and `is_it` tells whether torch noticed.
  template <class Test>
  static size_t find_list(const void* object, size_t size, Callback ours, Test is_it) {
    auto inward = [](const at::StepCallbacks& list) {
      return uintptr_t(list.callbacks_.data()) - uintptr_t(&list);
    };
    at::StepCallbacks model;
    for (size_t offset = 0; offset + sizeof model <= size; offset += alignof(at::StepCallbacks)) {
      at::StepCallbacks& list = *list_at(object, offset);
      if (inward(list) != inward(model) || !holds_only(list, ours)) continue;
      list.callbacks_.set_size(0);
      bool found = is_it();
      list.callbacks_.set_size(1);
      if (found) return offset;
    }
    return kNowhere;
  }

  [[gnu::noinline]] void search(const at::RecordFunction& function, Callback ours) {
    offset_in_function_ =
        find_list(&function, sizeof function, ours, [&] { return !function.isActive(); });
    if (offset_in_function_ == kNowhere) return;  // a profiler or a hook may be there for now
    searched_ = true;
    // The thread's caches follow its registered callbacks, in an object of several kilobytes.
    const void* registered = &at::get_record_function_tls_();
    size_t offset = find_list(registered, 1024, ours, [] {
      return !at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
    });
    if (offset != kNowhere) thread_list_ = list_at(registered, offset);
  }

  at::StepCallbacks* thread_list_ = nullptr;
  size_t offset_in_function_ = 0;
  bool searched_ = false, taken_ = false;
};

}  // namespace opscope
