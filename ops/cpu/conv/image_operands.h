// The large images that a convolution's epilogue and reduction read beside its output.
#pragma once

#include "tandem/ops/cpu/gemm/gemm.h"

namespace tandem::cpu_backend {

class ImageOperands {
 public:
  explicit ImageOperands(const KernelRequest& request) {
    const Spec& output = request.outputs[0];
    for (size_t i = 2; i < request.inputs.size() && Upcoming::pays_for(output.numel()); ++i) {
      const Spec& input = request.inputs[i];
      if (input.shape() == output.shape() && input.dtype() == output.dtype() &&
          input.strides()[1] == 1)
        operands_.push_back({i, pixel_pitch(input)});
    }
  }

  /// Adds some of their pixels, so that the arithmetic hides the wait for them. A tile fetches for
  /// itself what it adds in registers.
  template <class T>
  void look_ahead(const Buffers& buffers, const Finish<T>& finish, Range pixels, Range channels,
                  Lookahead& ahead) const {
    for (auto own = operands_.begin(); own != operands_.end(); ++own) {
      const T* first = buffers.in<T>(own->input);
      const auto is_same = [&](const Operand& other) {
        return buffers.in<T>(other.input) == first;
      };
      if (first == finish.addend || first == finish.skip ||
          std::any_of(operands_.begin(), own, is_same))
        continue;
      ahead.add(first + (pixels.begin * own->pitch) + channels.begin, pixels.size, channels.size,
                own->pitch);
    }
  }

 private:
  struct Operand {
    size_t input;
    int64_t pitch;
  };

  std::vector<Operand> operands_;
};

}  // namespace tandem::cpu_backend
