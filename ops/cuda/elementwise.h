// Programs as device code, which device/lanes.cuh runs.
#pragma once

#include "tandem/ops/cuda/kernels.h"

namespace tandem::cuda_backend {

/// With primitives in place of formulas.
detail::Program in_primitives(const detail::Program& program);

/// One for each load of the program, in order, as they broadcast to its layout.
std::vector<Strides> strides_of_loads(const detail::Program& program, std::span<const Spec> inputs);

/// A load or a store, along the axis of a thread's lanes.
struct LaneAccess {
  DType dtype;
  int64_t step;
};

/// Of a program in primitives, whose first `visited` outputs are not stored. The steps are those of
/// the innermost axis of `loops`. With none visited, the stores are dense, and not among its
/// operands.
std::vector<LaneAccess> accesses_of(const detail::Program& program, size_t visited,
                                    const Loops& loops);

/// How many points a thread takes at once: enough for 16 bytes of the narrowest operand, as far as
/// the innermost axis and the registers allow. With `takes_tail`, it need not divide a lone axis.
int lane_count(const detail::Program& program, std::span<const LaneAccess> accesses,
               const Loops& loops, bool takes_tail);

/// A lambda, which loads, evaluates each primitive's expression and rounds it, and stores.
std::string source_of(const detail::Program& program, size_t visited,
                      std::span<const LaneAccess> accesses, int lanes);

/// The type that holds every index below `count`, and every offset in these operands. A 32-bit one
/// has room for a step past the end.
const char* index_type(int64_t count, std::span<const Spec> operands);

/// A kernel's parameter, for a struct whose array lengths the host knows only when it prepares.
class Parameter {
 public:
  template <class T>
  void append(const T& fields) {
    static_assert(std::is_trivially_copyable_v<T>);
    std::memcpy(bytes_.data() + size_, static_cast<const void*>(&fields), sizeof(T));
    size_ += sizeof(T);
  }
  const void* data() const { return bytes_.data(); }

  static constexpr size_t capacity = 4096 - sizeof(void*);  // A kernel has a second parameter.

 private:
  alignas(8) std::array<std::byte, capacity> bytes_;
  size_t size_ = 0;
};

/// A Program on inputs of these specs, as code and an ElementwiseParams.
class Pointwise {
 public:
  Pointwise(const detail::Program& given, std::span<const Spec> inputs, bool may_have_lanes);

  std::string params_type() const;
  size_t params_bytes() const;
  /// `input(i)` is the address of the program's input i.
  void append_to(Parameter& parameter, const auto& input, void* const* outputs) const {
    parameter.append(space_);
    for (size_t i = 0; i < sources.size(); ++i) {
      Strided strided = strided_[i];
      strided.data = input(sources[i]);
      parameter.append(strided);
    }
    for (size_t i = 0; i < output_count; ++i) parameter.append(outputs[i]);
  }

  std::vector<int> sources;  ///< The inputs that it loads.
  size_t output_count;
  int lanes = 1;
  std::string code;

 private:
  IndexSpace space_;
  std::vector<Strided> strided_;
};

}  // namespace tandem::cuda_backend
