// Fingerprints of tensors on a device, made there by ATen's operators, so that no compiler for the
// device is needed.
//
// A tensor costs one copy, on its own stream, into rows of a buffer. A row is a batch of
// fingerprint.h. When the buffer is full, all its rows are reduced at once and the results are sent
// to pinned memory. Once they have arrived, they are joined just as the CPU's batches are.
#pragma once

#include <ATen/Context.h>
#include <ATen/ops/abs.h>
#include <ATen/ops/bitwise_right_shift.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/sub.h>
#include <ATen/ops/sum.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/strides.h>

#include <deque>
#include <future>

#include "allocators.h"
#include "fingerprint.h"

namespace opscope::fingerprints {

// While one is alive, this thread's operators pass by autograd, autocast, modes and observers.
class Unobserved {
 public:
  Unobserved() { ++t_muted; }
  ~Unobserved() { --t_muted; }

 private:
  using Keys = c10::DispatchKeySet;
  static constexpr c10::DispatchKey kFirst = c10::DispatchKey::BackendSelect;
  c10::impl::ForceDispatchKeyGuard keys_{
      Keys(kFirst), (Keys(Keys::FULL) - Keys(Keys::FULL_AFTER, kFirst) - Keys(kFirst)) |
                        Keys(c10::DispatchKey::PythonDispatcher)};
  at::DisableRecordFunctionGuard callbacks_;
};

// It takes a segment of a caching allocator to itself, even if the allocator pads it.
constexpr int64_t kSegmentBytes = 32 << 20, kBufferBytes = kSegmentBytes - 4096;

// The work of one stream. Use it on one thread at a time, `Unobserved`, with that stream current.
class Reducer {
 public:
  using Done = std::function<void(const Fingerprint&)>;

  explicit Reducer(c10::Stream stream) : stream_(stream) {
    auto floats = at::TensorOptions(at::kFloat).device(at::kCPU).pinned_memory(true);
    host_ = at::empty({kMostSent * kResultWords + kWeightWords + kTrialWords}, floats);
    buffer_ = allocate(stream);
    int64_t at = kMostSent * kResultWords;
    memcpy(host_words() + at, &g_weights, sizeof g_weights);
    words(kWeightsAt, {kWeightWords}).copy_(host_.narrow(0, at, kWeightWords), true);
    words(0, {kRows, kWidth}).zero_();
    try_out(host_.narrow(0, at + kWeightWords, kTrialWords));
  }

  const void* address() const { return buffer_.const_data_ptr(); }
  bool is_idle() const { return staged_.empty() && sent_.empty(); }

  // It has a type that `with_number_type` knows.
  void add(const at::Tensor& given, Done done) {
    at::Tensor tensor = given.is_contiguous() ? given.as_strided({given.numel()}, {1}) : given;
    at::ScalarType type = c10::toRealValueType(tensor.scalar_type());
    if (c10::isIntegralType(type, true)) {
      stage(tensor, at::kLong, {.hashed = true});
    } else if (type == at::kDouble) {
      stage(tensor, at::kDouble, {.hashed = true});
    } else {
      return stage(tensor, at::kFloat, {.hashed = true, .summed = true, .done = std::move(done)});
    }
    stage(tensor, at::kFloat, {.summed = true, .done = std::move(done)});
  }

  // Reduces what is staged. It waits only if the device is very far behind.
  void send() {
    if (staged_.empty()) return;
    if (sent_.size() == kMostSent) sent_.front().arrival.synchronize();
    receive();
    reduce();
    int64_t at = batches_++ % kMostSent * kResultWords, count = used_ * kRowResults;
    host_.narrow(0, at, count).copy_(words(kResultsAt, {count}), true);
    sent_.push_back({std::exchange(staged_, {}), std::exchange(used_, 0), host_words() + at,
                     c10::Event(stream_.device_type())});
    sent_.back().arrival.record(stream_);
  }

  // Finishes the fingerprints whose results have arrived.
  void receive() {
    for (; !sent_.empty() && sent_.front().arrival.query(); sent_.pop_front()) {
      const auto& [pieces, rows, results, _] = sent_.front();
      int64_t row = 0;
      for (const Piece& piece : pieces) {
        for (int64_t end = row + piece.rows; row < end; ++row) {
          uint32_t lanes[kLanes];
          memcpy(lanes, results + row * kLanes, sizeof lanes);
          std::array<float, kSums> sums;
          for (int64_t k = 0; k < kSums; ++k) sums[k] = results[(kLanes + k) * rows + row];
          if (piece.hashed) print_.add_hashes(lanes);
          if (piece.summed) print_.add_sums(std::bit_cast<Sums>(sums));
        }
        if (piece.done) piece.done(std::exchange(print_, {}));
      }
    }
  }

 private:
  // In words of four bytes, the buffer has the rows, as many for scratch, the weights and results.
  static constexpr int64_t kRows = 4032, kWidth = kBatch, kSums = sizeof(Sums) / 4;
  static constexpr int64_t kWeightWords = sizeof(Weights) / 4, kRowResults = kLanes + kSums;
  static constexpr int64_t kScratchAt = kRows * kWidth, kWeightsAt = 2 * kScratchAt;
  static constexpr int64_t kResultsAt = kWeightsAt + kWeightWords,
                           kResultWords = kRows * kRowResults;
  static_assert(4 * (kResultsAt + kResultWords) <= kBufferBytes);
  static constexpr int64_t kMostSent = 32, kTrialWords = 2 * kWidth - 5;

  // Rows in a row, of one tensor. Its last piece has `done`.
  struct Piece {
    bool hashed, summed;
    Done done;
    int64_t rows;
  };

  struct Sent {
    std::vector<Piece> pieces;
    int64_t rows;
    const float* results;
    c10::Event arrival;
  };

  // On a thread of its own, since the program may be sending this one's requests to a private pool,
  // as torch.compile does before it captures a graph.
  static at::Tensor allocate(c10::Stream stream) {
    auto allocate = [stream] {
      Unobserved unobserved;
      devices::t_own_segment_bytes = kSegmentBytes;
      // A guard would end by choosing device 0, which could create a context there.
      c10::impl::VirtualGuardImpl devices(stream.device_type());
      devices.setDevice(stream.device());
      devices.exchangeStream(stream);
      return at::empty({kBufferBytes / 4}, at::TensorOptions(at::kFloat).device(stream.device()));
    };
    return std::async(std::launch::async, allocate).get();
  }

  float* host_words() { return host_.mutable_data_ptr<float>(); }

  // A contiguous part of the buffer.
  at::Tensor words(int64_t at, c10::IntArrayRef sizes, at::ScalarType type = at::kFloat) {
    at::Tensor& typed = views_[type];
    if (!typed.defined()) typed = buffer_.view(type);
    return typed.as_strided(sizes, c10::contiguous_strides(sizes), at * 4 / typed.element_size());
  }

  // The first fingerprint is of numbers whose own is known, in case the device computes otherwise.
  void try_out(const at::Tensor& numbers) {
    float* data = numbers.mutable_data_ptr<float>();
    for (int64_t at = 0; at < kTrialWords; ++at)
      data[at] = g_weights.directions[0][at * 7 % kWidth];
    data[3] = NAN, data[40] = -INFINITY, data[1500] = 2 * kLargest;
    add(numbers, [known = of(numbers.unsafeGetTensorImpl())](const Fingerprint& found) {
      double error = std::fabs(found.sum - known.sum) + std::fabs(found.squares - known.squares);
      for (size_t k = 0; k < kProjections; ++k)
        error += std::fabs(found.projections[k] - known.projections[k]);
      if (found.hash != known.hash || found.nonfinite != known.nonfinite || !(error < 0.01))
        throw std::runtime_error("it gave a wrong fingerprint for known numbers");
    });
  }

  // Copies the tensor's numbers into rows, as `number`s.
  void stage(const at::Tensor& tensor, at::ScalarType number, Piece piece) {
    auto type_of = [&](at::ScalarType real) {
      return tensor.is_complex() ? c10::toComplexType(real) : real;
    };
    bool narrows = number == at::kFloat && tensor.scalar_type() == type_of(at::kDouble);
    int64_t width = c10::elementSize(type_of(number)) / 4;  // of an element, in words
    for (int64_t begin = 0, end; begin < tensor.numel(); begin = end) {
      if (used_ == kRows) send();
      int64_t rows = std::min(kRows - used_, narrows ? kRows / 2 : kRows), at = used_ * kWidth;
      end = std::min(tensor.numel(), begin + rows * kWidth / width);
      int64_t count = (end - begin) * width;
      if (narrows) {  // a finite double must not become an infinity
        gather(tensor, begin, end, kScratchAt, tensor.scalar_type());
        at::Tensor doubles = words(kScratchAt, {count}, at::kDouble);
        at::Tensor floats = words(at, {count}).copy_(doubles).nan_to_num_(0, 0, 0);
        floats.add_(doubles.sub_(doubles));
      } else {
        gather(tensor, begin, end, at, type_of(number));
      }
      used_ += rows = (count + kWidth - 1) / kWidth;
      staged_.push_back({piece.hashed, piece.summed, nullptr, rows});
    }
    staged_.back().done = std::move(piece.done);
  }

  // Copies the elements from `begin` to `end`, in their logical order.
  void gather(const at::Tensor& tensor, int64_t begin, int64_t end, int64_t at,
              at::ScalarType type) {
    if (end - begin == tensor.numel())
      return void(words(at, tensor.sizes(), type).copy_(tensor, true));
    int64_t inner = tensor.numel() / tensor.size(0), width = c10::elementSize(type) / 4;
    for (int64_t count; begin < end; begin += count, at += count * width) {
      int64_t index = begin / inner, skipped = begin % inner;
      if (int64_t whole = skipped ? 0 : (end - begin) / inner) {
        gather(tensor.narrow(0, index, whole), 0, count = whole * inner, at, type);
      } else {
        count = std::min(end - begin, inner - skipped);
        gather(tensor.select(0, index), skipped, skipped + count, at, type);
      }
    }
  }

  // The twin of `add_batch`, for each row. It multiplies no matrices, which could round to TF32 and
  // would take a workspace.
  void reduce() {
    at::Tensor bits = words(0, {used_, kWidth}, at::kInt);
    at::Tensor mixed = words(kScratchAt, {used_, kWidth}, at::kInt);
    at::bitwise_right_shift_out(mixed, bits, kHashShift);
    mixed.bitwise_and_(int64_t{UINT32_MAX >> kHashShift}).bitwise_xor_(bits);
    mixed.mul_(words(kWeightsAt, {kWidth}, at::kInt));
    at::Tensor hashes = words(kResultsAt, {used_, kLanes}, at::kInt);
    at::sum_out(hashes, words(kScratchAt, {used_, kWidth / kLanes, kLanes}, at::kInt), 1, false,
                at::kInt);

    at::Tensor values = words(0, {used_, kWidth}), scratch = words(kScratchAt, {used_, kWidth});
    auto sum = [&](const at::Tensor& terms, size_t offset_in_sums) {
      at::Tensor sums = words(kResultsAt + (kLanes + offset_in_sums / 4) * used_, {used_});
      at::sum_out(sums, terms, 1);
    };
    sum(at::sub_out(scratch, values, values).ne_(0), offsetof(Sums, nonfinite));
    values.nan_to_num_(0, 0, 0);
    values.mul_(at::abs_out(scratch, values).lt_(kLargest));
    sum(values, offsetof(Sums, sum));
    sum(at::mul_out(scratch, values, values), offsetof(Sums, squares));
    for (size_t k = 0; k < kProjections; ++k) {
      at::mul_out(scratch, values, words(kWeightsAt + (1 + k) * kWidth, {kWidth}));
      sum(scratch, offsetof(Sums, projections) + 4 * k);
    }
    values.zero_();  // a tensor seldom fills its last row
  }

  c10::Stream stream_;
  at::Tensor buffer_, host_;
  std::map<at::ScalarType, at::Tensor> views_;
  std::vector<Piece> staged_;
  std::deque<Sent> sent_;
  int64_t used_ = 0, batches_ = 0;
  Fingerprint print_;  // of the tensor whose results are arriving
};

}  // namespace opscope::fingerprints
