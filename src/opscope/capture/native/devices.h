// Takes the events of device allocators.
#pragma once

#include "tensors.h"

namespace opscope::devices {

inline PyMethodDef g_methods[] = {{}};

}  // namespace opscope::devices
