// What the engine asks of autograd's graph. graphs.cpp answers, and is compiled beside the rest:
// autograd's headers alone take as long as all of it.
#pragma once

#include <cstdint>

namespace at {
class Tensor;
}

namespace opscope::graphs {

// The longest path from the node that made this tensor to a leaf. It is 0 without a node.
uint64_t depth_behind(const at::Tensor& tensor);

}  // namespace opscope::graphs
