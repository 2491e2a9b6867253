// A tensor's contents in a few numbers, from one pass over its elements in their logical order, so
// that strides do not matter. It calls no operator and allocates nothing.
#pragma once

#include <c10/core/TensorImpl.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "maps.h"

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define OPSCOPE_VECTORISED [[gnu::target_clones("avx2", "default")]]
#else
#define OPSCOPE_VECTORISED
#endif

namespace opscope {

constexpr int kProjections = 4;

// The statistics leave out elements that are not finite, or so large that they can only be a mask.
struct Fingerprint {
  uint64_t hash = kHashSeed;
  uint64_t nans = 0, infinities = 0;
  double sum = 0, squares = 0;
  // Onto fixed random directions. Those of two tensors are as far apart as the tensors are, on
  // average, so unlike a norm they show a permutation or a sign.
  double projections[kProjections] = {};
};

namespace fingerprints {

constexpr size_t kLanes = 8, kBatch = 1024;
constexpr float kLargest = 1e17f;  // a batch's squares must not overflow

struct Weights {
  Weights() {
    uint64_t state = kHashSeed;
    auto next = [&] { return uint32_t(state = mix(mix(state, 1), 2)); };
    for (uint32_t& multiplier : multipliers) multiplier = next() | 1;
    for (auto& direction : directions)  // uniform, with a variance of 1
      for (float& weight : direction) weight = int32_t(next()) * (1.7320508f / 0x80000000u);
  }
  uint32_t multipliers[kBatch];
  float directions[kProjections][kBatch];
};
inline const Weights g_weights;

struct Sums {
  uint32_t hashes[kLanes];
  float sum, squares, projections[kProjections];
};

// `count` is a multiple of kLanes. `bits` are hashed, and `values` are summed.
OPSCOPE_VECTORISED static void add_up(const void* bits, const float* values, size_t count,
                                      Sums& sums) {
  using Floats = float __attribute__((vector_size(4 * kLanes), aligned(1), may_alias));
  using Words = uint32_t __attribute__((vector_size(4 * kLanes), aligned(1), may_alias));
  Words hashes = {};
  Floats sum = {}, squares = {}, p0 = {}, p1 = {}, p2 = {}, p3 = {};
  for (size_t at = 0; at < count; at += kLanes) {
    Words word = *(const Words*)(static_cast<const uint32_t*>(bits) + at);
    hashes += (word ^ word >> 15) * *(const Words*)(g_weights.multipliers + at);
    Floats value = *(const Floats*)(values + at);
    sum += value;
    squares += value * value;
    p0 += value * *(const Floats*)(g_weights.directions[0] + at);
    p1 += value * *(const Floats*)(g_weights.directions[1] + at);
    p2 += value * *(const Floats*)(g_weights.directions[2] + at);
    p3 += value * *(const Floats*)(g_weights.directions[3] + at);
  }
  sums = {};
  for (size_t lane = 0; lane < kLanes; ++lane) {
    sums.hashes[lane] = hashes[lane];
    sums.sum += sum[lane];
    sums.squares += squares[lane];
    sums.projections[0] += p0[lane];
    sums.projections[1] += p1[lane];
    sums.projections[2] += p2[lane];
    sums.projections[3] += p3[lane];
  }
}

// Takes elements one row at a time, and adds them up a batch at a time.
class Pass {
 public:
  template <class Element>
  void add(const Element* row, int64_t length, int64_t stride) {
    while (length) {
      size_t count = std::min<size_t>(length, kBatch - held_);
      if (std::is_same_v<Element, float> && stride == 1 && count == kBatch) {
        add_batch(row, reinterpret_cast<const float*>(row), kBatch);
      } else {
        hold(row, count, stride);
      }
      row += count * stride;
      length -= count;
    }
  }

  Fingerprint finish(int64_t elements) {
    for (; held_ % kLanes; ++held_) values_[held_] = bits_[held_] = 0;
    if (held_) add_batch(bits_, values_, held_);
    result_.hash = mix(result_.hash, elements);
    return result_;
  }

 private:
  template <class Element>
  void hold(const Element* row, size_t count, int64_t stride) {
    if (std::is_same_v<Element, float> && stride == 1) {
      memcpy(values_ + held_, row, count * sizeof(float));
      memcpy(bits_ + held_, row, count * sizeof(float));
    } else {
      for (size_t at = 0, end = held_; at < count; ++at) {
        Element element = row[at * stride];
        float value = values_[end + at] = static_cast<float>(element);
        // Equal numbers hash alike in all integer types, and in all floats up to 32 bits.
        if constexpr (std::is_integral_v<Element>) {
          bits_[end + at] = fold(int64_t(element));
        } else if constexpr (std::is_same_v<Element, double>) {
          bits_[end + at] = fold(std::bit_cast<uint64_t>(element));
        } else {
          bits_[end + at] = std::bit_cast<uint32_t>(value);
        }
      }
    }
    if ((held_ += count) == kBatch) add_batch(bits_, values_, std::exchange(held_, 0));
  }

  static uint32_t fold(uint64_t bits) { return bits + (bits >> 32) * 0x9e3779b1; }

  void add_batch(const void* bits, const float* values, size_t count) {
    Sums sums;
    add_up(bits, values, count, sums);
    if (!(sums.squares < kLargest * kLargest)) {
      float tamed[kBatch];
      uint32_t nans = 0, infinities = 0;
      for (size_t at = 0; at < count; ++at) {
        float size = std::fabs(values[at]);
        nans += size != size;
        infinities += size == INFINITY;
        tamed[at] = size < kLargest ? values[at] : 0;
      }
      result_.nans += nans;
      result_.infinities += infinities;
      add_up(bits, tamed, count, sums);
    }
    for (size_t lane = 0; lane < kLanes; lane += 2)
      result_.hash = mix(result_.hash, uint64_t{sums.hashes[lane]} << 32 | sums.hashes[lane + 1]);
    result_.sum += sums.sum;
    result_.squares += sums.squares;
    // Batches share their weights, so each gets a random factor of its own.
    uint64_t random = mix(mix(kHashSeed, ++batches_), 1);
    for (int k = 0; k < kProjections; ++k, random >>= 16) {
      double factor = 0.6 + (random >> 1 & 0x7fff) * (0.75 / 0x8000);
      result_.projections[k] += (random & 1 ? factor : -factor) * sums.projections[k];
    }
  }

  Fingerprint result_;
  uint64_t batches_ = 0;
  size_t held_ = 0;
  uint32_t bits_[kBatch];
  float values_[kBatch];
};

struct Dimension {
  int64_t size, stride;
};
using Dimensions = c10::SmallVector<Dimension, 8>;

template <class Element>
void walk(Pass& pass, const Element* data, const Dimension* dimension, const Dimension* last) {
  if (dimension == last) return pass.add(data, last->size, last->stride);
  for (int64_t index = 0; index < dimension->size; ++index)
    walk(pass, data + index * dimension->stride, dimension + 1, last);
}

// The squares of small numbers are denormal, which some processors take a hundred cycles over.
struct WithoutDenormals {
#ifdef __x86_64__
  WithoutDenormals() { _mm_setcsr(saved | 0x8040); }
  ~WithoutDenormals() { _mm_setcsr(saved); }
  unsigned saved = _mm_getcsr();
#endif
};

template <class Element>
Fingerprint of(const void* data, const Dimensions& dimensions) {
  [[maybe_unused]] WithoutDenormals guard;
  Pass pass;
  walk(pass, static_cast<const Element*>(data), dimensions.begin(), dimensions.end() - 1);
  int64_t elements = 1;
  for (const Dimension& dimension : dimensions) elements *= dimension.size;
  return pass.finish(elements);
}

}  // namespace fingerprints

inline Fingerprint fingerprint(double number) {
  return fingerprints::of<double>(&number, {{1, 1}});
}

// Of a CPU tensor whose storage has `bytes` at `storage`. None if it has no elements, reaches past
// its storage, or is of a quantised or packed type.
inline std::optional<Fingerprint> fingerprint(const c10::TensorImpl* tensor, const void* storage,
                                              uint64_t bytes) {
  using namespace fingerprints;
  using Type = c10::ScalarType;
  Type type = tensor->dtype().toScalarType();
  int64_t parts = c10::isComplexType(type) ? 2 : 1, last = tensor->storage_offset_default();
  auto sizes = tensor->sizes_default(), strides = tensor->strides_default();
  Dimensions dimensions;
  auto append = [&](Dimension next) {
    if (next.size == 1) return;
    if (!dimensions.empty() && dimensions.back().stride == next.size * next.stride) {
      dimensions.back() = {dimensions.back().size * next.size, next.stride};
    } else {
      dimensions.push_back(next);
    }
  };
  for (size_t at = 0; at < sizes.size(); ++at) {
    if (!sizes[at] || strides[at] < 0) return std::nullopt;
    append({sizes[at], strides[at] * parts});
    last += (sizes[at] - 1) * strides[at];
  }
  append({parts, 1});
  if (dimensions.empty()) dimensions.push_back({1, 1});
  size_t itemsize = tensor->dtype().itemsize();
  if ((last + 1) * itemsize > bytes) return std::nullopt;
  auto* data = static_cast<const char*>(storage) + tensor->storage_offset_default() * itemsize;
  switch (type) {
    case Type::Float:
    case Type::ComplexFloat:
      return of<float>(data, dimensions);
    case Type::Double:
    case Type::ComplexDouble:
      return of<double>(data, dimensions);
    case Type::Half:
      return of<c10::Half>(data, dimensions);
    case Type::BFloat16:
      return of<c10::BFloat16>(data, dimensions);
    case Type::Long:
      return of<int64_t>(data, dimensions);
    case Type::Int:
      return of<int32_t>(data, dimensions);
    case Type::Short:
      return of<int16_t>(data, dimensions);
    case Type::Char:
      return of<int8_t>(data, dimensions);
    case Type::Byte:
    case Type::Bool:
      return of<uint8_t>(data, dimensions);
    default:
      return std::nullopt;
  }
}

}  // namespace opscope
