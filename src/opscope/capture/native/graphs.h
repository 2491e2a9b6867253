// What the engine asks of autograd's graph. graphs.cpp answers, and is compiled beside the rest:
// autograd's headers alone take as long as all of it.
#pragma once

#include <cstdint>
#include <memory>

using PyObject = struct _object;

namespace at {
class Tensor;
}

namespace c10 {
struct TensorImpl;
}

namespace opscope::graphs {

// The longest path from the node that made this tensor to a leaf. It is 0 without a node.
uint64_t depth_behind(const at::Tensor& tensor);

// For the node that made this tensor, if any: Python's object, and a reference that keeps it alive.
PyObject* node_of(const c10::TensorImpl* tensor);
std::shared_ptr<void> hold_node(const c10::TensorImpl* tensor);

}  // namespace opscope::graphs
