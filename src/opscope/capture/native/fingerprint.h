// A tensor's contents in a few numbers: a hash, a range and sums. `--values` takes all of them, and
// the checker the first two. device_fingerprints.h makes the same of a tensor on a device.
#pragma once

#include <bit>
#include <cmath>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "elements.h"

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define OPSCOPE_VECTORISED [[gnu::target_clones("avx2", "default")]]
#else
#define OPSCOPE_VECTORISED
#endif

namespace opscope::fingerprints {

constexpr size_t kLanes = 8, kBatch = 1024, kProjections = 4;
constexpr int kHashShift = 15;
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
alignas(kVectorBytes) inline const Weights g_weights;

// Of one batch.
struct Sums {
  float sum, squares, projections[kProjections], nonfinite;
};

// The sums leave out elements that are not finite, or so large that they can only be a mask.
struct Fingerprint {
  void add_hashes(const uint32_t* lanes) {
    for (size_t lane = 0; lane < kLanes; lane += 2)
      hash = mix(hash, uint64_t{lanes[lane]} << 32 | lanes[lane + 1]);
  }

  void add_sums(const Sums& sums) {
    nonfinite += uint64_t(sums.nonfinite);
    sum += sums.sum;
    squares += sums.squares;
    // Batches share their weights, so each gets a random factor of its own.
    uint64_t random = mix(mix(kHashSeed, ++batches), 1);
    for (size_t k = 0; k < kProjections; ++k, random >>= 16) {
      double factor = 0.6 + (random >> 1 & 0x7fff) * (0.75 / 0x8000);
      projections[k] += (random & 1 ? factor : -factor) * sums.projections[k];
    }
  }

  uint64_t hash = kHashSeed, nonfinite = 0, batches = 0;
  double sum = 0, squares = 0;
  // Onto fixed random directions. Those of two tensors are as far apart as the tensors are, on
  // average, so unlike a norm they show a permutation or a sign.
  double projections[kProjections] = {};
};

template <class Number>
struct Vector {
  using Type [[gnu::vector_size(kVectorBytes), gnu::aligned(1), gnu::may_alias]] = Number;
};

// Each step is a bijection of a word, so a change to one word always shows.
OPSCOPE_VECTORISED static void add_to_hash(const void* data, size_t bytes, Fingerprint& print) {
  using Words = Vector<uint32_t>::Type;
  auto* words = static_cast<const Words*>(data);
  auto* multipliers = reinterpret_cast<const Words*>(g_weights.multipliers);
  for (size_t left = (bytes + kVectorBytes - 1) / kVectorBytes, count; left; left -= count) {
    count = std::min(left, kBatch / kLanes);
    Words hashes = {};
#pragma GCC unroll 4
    for (size_t at = 0; at < count; ++at, ++words)
      hashes += (*words ^ *words >> kHashShift) * multipliers[at];
    uint32_t lanes[kLanes];
    memcpy(lanes, &hashes, sizeof lanes);
    print.add_hashes(lanes);
  }
}

OPSCOPE_VECTORISED static void add_up(const float* values, size_t count, Sums& sums) {
  using Floats = Vector<float>::Type;
  Floats sum = {}, squares = {}, p0 = {}, p1 = {}, p2 = {}, p3 = {};
  for (size_t at = 0; at < count; at += kLanes) {
    Floats value = *(const Floats*)(values + at);
    sum += value;
    squares += value * value;
    p0 += value * *(const Floats*)(g_weights.directions[0] + at);
    p1 += value * *(const Floats*)(g_weights.directions[1] + at);
    p2 += value * *(const Floats*)(g_weights.directions[2] + at);
    p3 += value * *(const Floats*)(g_weights.directions[3] + at);
  }
  for (size_t lane = 0; lane < kLanes; ++lane) {
    sums.sum += sum[lane];
    sums.squares += squares[lane];
    sums.projections[0] += p0[lane];
    sums.projections[1] += p1[lane];
    sums.projections[2] += p2[lane];
    sums.projections[3] += p3[lane];
  }
}

// Flipping the low bits of negative floats makes them all sort as integers, with NaNs at the ends.
template <class Int>
OPSCOPE_VECTORISED static void widen(const Int* bits, size_t count, Int& low, Int& high) {
  using Keys = typename Vector<Int>::Type;
  constexpr Int kLowBits = std::numeric_limits<Int>::max(), kSign = 8 * sizeof(Int) - 1;
  constexpr size_t kKeys = sizeof(Keys) / sizeof(Int);
  Keys lows = Keys{} + low, highs = Keys{} + high;
  for (; count >= kKeys; bits += kKeys, count -= kKeys) {
    Keys keys = *reinterpret_cast<const Keys*>(bits);
    keys ^= (keys >> kSign) & kLowBits;
    lows = keys < lows ? keys : lows;
    highs = keys > highs ? keys : highs;
  }
  Int least = low, most = high;
  for (size_t lane = 0; lane < kKeys; ++lane)
    least = std::min<Int>(least, lows[lane]), most = std::max<Int>(most, highs[lane]);
  for (Int key; count--; least = std::min(least, key), most = std::max(most, key)) {
    memcpy(&key, bits++, sizeof key);
    key ^= (key >> kSign) & kLowBits;
  }
  low = least, high = most;
}

// The least and the greatest value, or two NaNs if there is one.
struct Range {
  bool is_within(double limit) const { return -limit < low && high < limit; }
  double low = 0, high = 0;
};

template <class Float>
class Extremes {
 public:
  void add(const void* data, size_t bytes) {
    widen(static_cast<const Int*>(data), bytes / sizeof(Int), low_, high_);
  }

  Range range() const {
    if (low_ > high_) return {};
    auto value = [](Int key) {
      return double(std::bit_cast<Float>(Int(key < 0 ? key ^ kMost : key)));
    };
    double low = value(low_), high = value(high_);
    return std::isunordered(low, high) ? Range{NAN, NAN} : Range{low, high};
  }

 private:
  using Int = std::conditional_t<sizeof(Float) == 2, int16_t,
                                 std::conditional_t<sizeof(Float) == 4, int32_t, int64_t>>;
  static constexpr Int kMost = std::numeric_limits<Int>::max();
  Int low_ = kMost, high_ = -kMost - 1;
};

// What an element is hashed as. So equal numbers hash alike in all integer types, and in all floats
// up to 32 bits.
template <class Element>
using Hashed = std::conditional_t<std::is_integral_v<Element>, int64_t,
                                  std::conditional_t<sizeof(Element) == 8, double, float>>;

template <class To, class From>
const To* converted(const From* __restrict elements, size_t count, To* __restrict room) {
  if constexpr (std::is_same_v<To, From>) return elements;
  size_t at = 0;
  do {
    for (size_t lane = 0; lane < kLanes; ++lane) room[at + lane] = To(elements[at + lane]);
  } while ((at += kLanes) < count);
  return room;
}

// As `for_each_batch` gives one.
template <class Element>
void add_batch(const void* data, size_t bytes, Fingerprint& print) {
  size_t count = bytes / sizeof(Element);
  Hashed<Element> room[kBatch];
  const auto* numbers = converted(static_cast<const Element*>(data), count, room);
  add_to_hash(numbers, count * sizeof *numbers, print);
  Extremes<Hashed<Element>> extremes;
  if (!std::is_integral_v<Element>) extremes.add(numbers, count * sizeof *numbers);
  float floats[kBatch];
  Sums sums = {};
  if (!std::is_integral_v<Element> && extremes.range().is_within(kLargest)) {
    add_up(converted(numbers, count, floats), count, sums);
  } else {
    uint32_t nonfinite = 0;
    for (size_t at = 0; at < (count + kLanes - 1) / kLanes * kLanes; ++at) {
      nonfinite += !std::isfinite(numbers[at]);
      floats[at] = std::fabs(float(numbers[at])) < kLargest ? float(numbers[at]) : 0;
    }
    sums.nonfinite = nonfinite;
    add_up(floats, count, sums);
  }
  print.add_sums(sums);
}

// The squares of small numbers are denormal, which some processors take a hundred cycles over.
struct WithoutDenormals {
#ifdef __x86_64__
  WithoutDenormals() { _mm_setcsr(saved | 0x8040); }
  ~WithoutDenormals() { _mm_setcsr(saved); }
  unsigned saved = _mm_getcsr();
#endif
};

// Calls `use` with a zero of the type of the tensor's numbers, of which a complex element has two.
// Gives false for a quantised or packed type.
template <class Use>
bool with_number_type(const c10::TensorImpl* tensor, Use use) {
  auto is = [&, type = c10::toRealValueType(tensor->dtype().toScalarType())](auto zero) {
    return type == c10::CppTypeToScalarType<decltype(zero)>::value && (use(zero), true);
  };
  return is(float{}) || is(c10::BFloat16{}) || is(c10::Half{}) || is(int64_t{}) || is(bool{}) ||
         is(double{}) || is(int32_t{}) || is(int16_t{}) || is(int8_t{}) || is(uint8_t{});
}

inline Fingerprint of(double number) {
  Fingerprint print;
  double padded[kLanes] = {number};
  add_batch<double>(padded, sizeof number, print);
  return print;
}

// These three take a CPU tensor.
inline Fingerprint of(const c10::TensorImpl* tensor) {
  [[maybe_unused]] WithoutDenormals guard;
  Fingerprint print;
  with_number_type(tensor, [&]<class Number>(Number) {
    using Element = std::conditional_t<std::is_same_v<Number, bool>, uint8_t, Number>;
    for_each_batch(tensor, Order::kLogical, kBatch * sizeof(Element),
                   [&](const void* data, size_t bytes) { add_batch<Element>(data, bytes, print); });
  });
  return print;
}

// Of the bytes of any type.
inline uint64_t hash_of(const c10::TensorImpl* tensor) {
  Fingerprint print;
  for_each_batch(tensor, Order::kMemory, kMostBatchBytes,
                 [&](const void* data, size_t bytes) { add_to_hash(data, bytes, print); });
  return print.hash;
}

// Zeros unless it holds floats.
inline Range range_of(const c10::TensorImpl* tensor) {
  Range range;
  with_number_type(tensor, [&]<class Number>(Number) {
    if constexpr (!std::is_integral_v<Number>) {
      Extremes<Number> extremes;
      for_each_batch(tensor, Order::kMemory, kMostBatchBytes,
                     [&](const void* data, size_t bytes) { extremes.add(data, bytes); });
      range = extremes.range();
    }
  });
  return range;
}

}  // namespace opscope::fingerprints
