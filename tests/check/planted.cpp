// Custom operators with planted faults, and one without.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

namespace {

using at::Tensor;

Tensor doubled(const Tensor& x, int64_t count) {
  Tensor out = at::empty_like(x);
  for (int64_t i = 0; i < count; ++i) out.data_ptr<float>()[i] = 2 * x.data_ptr<float>()[0];
  return out;
}

Tensor normalised(const Tensor& x) {
  x.data_ptr<float>()[0] /= 2;
  return x.clone();
}

Tensor flattened(const Tensor& x) { return at::from_blob(x.data_ptr(), {x.numel()}); }

std::tuple<Tensor, Tensor> halves(const Tensor& x) {
  Tensor both = x.clone();
  return {both.narrow(0, 0, 5), both.narrow(0, 4, 4)};
}

void fill(const Tensor& x, int64_t count) { std::fill_n(x.data_ptr<float>(), count, 7.0f); }

Tensor logarithm(const Tensor& x) {
  Tensor out = x.clone();
  for (int64_t i = 0; i < x.numel(); ++i)
    out.data_ptr<float>()[i] = std::log(x.data_ptr<float>()[i]);
  return out;
}

// Its result holds the address of a workspace that no Python object reaches.
Tensor workspace(const Tensor& like, bool keep) {
  static Tensor kept;
  kept = keep ? like.clone() : Tensor();
  return like.new_full({}, keep ? int64_t(kept.data_ptr()) : 0, at::kLong);
}

}  // namespace

TORCH_LIBRARY(planted, m) {
  m.def("doubled(Tensor x, int count) -> Tensor", doubled);
  m.def("normalised(Tensor x) -> Tensor", normalised);
  m.def("flattened(Tensor x) -> Tensor", flattened);
  m.def("halves(Tensor x) -> (Tensor, Tensor)", halves);
  m.def("fill(Tensor(a!) x, int count) -> ()", fill);
  m.def("logarithm(Tensor x) -> Tensor", logarithm);
  m.def("workspace(Tensor like, bool keep) -> Tensor", workspace);
}
