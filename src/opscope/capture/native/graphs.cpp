#include "graphs.h"

#if __has_include(<torch/csrc/autograd/node.h>)
#include <torch/csrc/autograd/node.h>
#else
#include <torch/csrc/autograd/function.h>
#endif
#include <torch/csrc/autograd/variable.h>

namespace opscope::graphs {

uint64_t depth_behind(const at::Tensor& tensor) {
  // `topological_nr()` would also mark the node as having a parent.
  struct Exposed : torch::autograd::Node {
    using torch::autograd::Node::topological_nr_;
  };
  auto* node = tensor.defined() ? torch::autograd::impl::grad_fn_unsafe(tensor) : nullptr;
  return node ? node->*&Exposed::topological_nr_ : 0;
}

}  // namespace opscope::graphs
