// A contraction's bias and epilogue. The commonest steps are applied to sums that are still in
// registers. The interpreter runs any others on each block of the output, while it is in the cache.
#pragma once

#include <cmath>

#include "tandem/ops/cpu/elementwise/interpreter.h"
#include "tandem/ops/internal/fusion.h"

namespace tandem::cpu_backend {

/// What is done to a sum before it is stored, in this order. A null operand leaves its step out.
template <class T>
struct Finish {
  const T* partial = nullptr;  ///< The output, where it holds the sum's earlier terms.
  const T* bias = nullptr;
  const T* centre = nullptr;
  const T* scale = nullptr;
  const T* shift = nullptr;   ///< Only with a scale.
  const T* addend = nullptr;  ///< Laid out like the output, and may be the output.
  bool relu = false;
  const T* slope = nullptr;
  const T* least = nullptr;
  const T* most = nullptr;
  const T* skip = nullptr;  ///< Laid out like the output.

  Finish from_column(int64_t column) const {
    Finish moved = *this;
    for (const T** operand : {&moved.partial, &moved.bias, &moved.centre, &moved.scale,
                              &moved.shift, &moved.addend, &moved.skip}) {
      if (*operand != nullptr) *operand += column;
    }
    return moved;
  }

  /// For one piece of a sum that builds up in `output`. An addend that no scale comes before joins
  /// the first piece, so that it may be the output.
  Finish for_piece(int64_t piece, int64_t pieces, const T* output) const {
    Finish own = piece + 1 == pieces ? *this : Finish();
    own.partial = piece == 0 ? partial : output;
    own.bias = piece == 0 ? bias : nullptr;
    if (scale == nullptr) own.addend = piece == 0 ? addend : nullptr;
    return own;
  }

  /// The result at `column` of the output row that starts at `row_offset`.
  T operator()(T sum, int64_t row_offset, int64_t column) const {
    if (partial != nullptr) sum += partial[row_offset + column];
    if (bias != nullptr) sum += bias[column];
    if (centre != nullptr) sum -= centre[column];
    if (scale != nullptr) sum *= scale[column];
    if (shift != nullptr) sum += shift[column];
    if (addend != nullptr) sum += addend[row_offset + column];
    if (relu && sum <= 0) sum = 0;
    if (slope != nullptr && sum <= 0) sum *= *slope;
    if (least != nullptr && !(sum >= *least) && !std::isnan(sum)) sum = *least;
    if (most != nullptr && !(sum <= *most) && !std::isnan(sum)) sum = *most;
    return skip != nullptr ? sum + skip[row_offset + column] : sum;
  }
};

class Epilogue {
 public:
  enum class InRegisters : uint8_t { bias, all };

  explicit Epilogue(const KernelRequest& request, InRegisters steps = InRegisters::all);

  bool has_bias() const { return bias_ != 0; }

  template <class T>
  Finish<T> in_registers(const Buffers& buffers) const {
    const auto at = [&](int input) { return input != 0 ? buffers.in<T>(input) : nullptr; };
    return {nullptr, at(bias_),  at(centre_), at(scale_), at(shift_), at(addend_),
            relu_,   at(slope_), at(least_),  at(most_),  at(skip_)};
  }

  /// Runs the other steps on some columns of the output's rows that start at these offsets. It
  /// takes at most `max_rows`.
  void finish(const Buffers& buffers, std::span<const int64_t> rows, Range columns) const {
    if (rest_) run_rest(buffers, rows, columns);
  }
  void finish(const Buffers& buffers, Range elements) const {
    finish(buffers, std::array<int64_t, 1>{0}, elements);
  }
  bool has_rest() const { return rest_ != nullptr; }
  static constexpr size_t max_rows = 256;

  /// The tensors that are added in registers, whose place the output may take.
  std::vector<Kernel::Overwrite> overwrites(bool stores_partial_sums) const;

 private:
  void run_rest(const Buffers& buffers, std::span<const int64_t> rows, Range columns) const;

  // Inputs of the call, or 0.
  int bias_ = 0, centre_ = 0, scale_ = 0, shift_ = 0, addend_ = 0;
  int slope_ = 0, least_ = 0, most_ = 0, skip_ = 0;
  bool relu_ = false;
  bool reads_addend_once_ = false, reads_skip_once_ = false;
  std::shared_ptr<const Interpreter> rest_;
};

}  // namespace tandem::cpu_backend
