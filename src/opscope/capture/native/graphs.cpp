#include "graphs.h"

#if __has_include(<torch/csrc/autograd/node.h>)
#include <torch/csrc/autograd/node.h>
#else
#include <torch/csrc/autograd/function.h>
#endif
#include <torch/csrc/autograd/variable.h>

namespace torch::autograd {
using NodePointer = decltype(AutogradMeta::grad_fn_);  // shared, or intrusive in newer releases
TORCH_API PyObject* functionToPyObject(const NodePointer& node);  // its header needs pybind11
}  // namespace torch::autograd

namespace opscope::graphs {

static torch::autograd::NodePointer read_once(const c10::TensorImpl* tensor) {
  auto* meta = static_cast<torch::autograd::AutogradMeta*>(tensor->autograd_meta());
  torch::autograd::Node* node = meta ? meta->grad_fn_.get() : nullptr;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return node ? node->getptr() : torch::autograd::NodePointer();
}

PyObject* node_of(const c10::TensorImpl* tensor) {
  return torch::autograd::functionToPyObject(read_once(tensor));
}

std::shared_ptr<void> hold_node(const c10::TensorImpl* tensor) {
  return std::make_shared<torch::autograd::NodePointer>(read_once(tensor));
}

uint64_t depth_behind(const at::Tensor& tensor) {
  // `topological_nr()` would also mark the node as having a parent.
  struct Exposed : torch::autograd::Node {
    using torch::autograd::Node::topological_nr_;
  };
  auto* node = tensor.defined() ? torch::autograd::impl::grad_fn_unsafe(tensor) : nullptr;
  return node ? node->*&Exposed::topological_nr_ : 0;
}

}  // namespace opscope::graphs
