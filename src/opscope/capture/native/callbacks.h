// Adds and removes a global RecordFunction callback, so that an unused one costs nothing.
#pragma once

#include <ATen/record_function.h>

namespace opscope {

// Call it with the GIL held: torch does not guard changes to its callbacks.
class GlobalCallback {
 public:
  GlobalCallback(at::RecordFunctionCallback::StartCallback start,
                 at::RecordFunctionCallback::EndCallback end, at::RecordScope scope,
                 bool needs_values)
      : callback_(start, end) {
    callback_.scopes({scope}).needsInputs(needs_values).needsOutputs(needs_values);
  }

  void enable(bool on) {
    if (on && !handle_) handle_ = at::addGlobalCallback(callback_);
    if (!on && handle_) at::removeCallback(std::exchange(handle_, 0));
  }

 private:
  at::RecordFunctionCallback callback_;
  at::CallbackHandle handle_ = 0;
};

}  // namespace opscope
