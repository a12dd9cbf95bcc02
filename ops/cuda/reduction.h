// Launching a rule of device/reduce.cuh.
#pragma once

#include "tandem/ops/cuda/elementwise.h"
#include "tandem/ops/internal/fused_reduction.h"

namespace tandem::cuda_backend {

struct Rule {
  std::string type;
  int64_t mask;  ///< Of the reduced axes.
  std::array<Int, 4> words = {};
  bool reads_first = false;  ///< It takes each output's first element as a centre.
};

/// Outputs are numbered in the memory order of the first operand. If a few blocks would have all
/// the work, each output is split among many, and a second launch merges their states.
class Reduction {
 public:
  /// The inputs that `call.before` loads broadcast to its layout.
  Reduction(Gpu& gpu, const Rule& rule, const detail::FusedReduction& call,
            std::span<const Spec> inputs, std::span<const Spec> results);
  /// Of the request's first input, with nothing fused.
  Reduction(const KernelRequest& request, const Rule& rule);

  int64_t workspace_bytes() const;
  /// Of the call's outputs and inputs.
  std::vector<Kernel::Overwrite> overwrites() const;

  /// `outputs` are the rule's. Those of `buffers` are used only for what is fused.
  void run(const Buffers& buffers, const std::array<void*, 4>& outputs,
           const std::array<Int, 4>& words) const;
  void run(const Buffers& buffers, const std::array<void*, 4>& outputs) const {
    run(buffers, outputs, rule_.words);
  }

 private:
  struct Layout {
    int64_t threads, columns, blocks;  // A column of threads shares an output, or a few.
    bool threads_are_inner;
  };

  static Layout layout_for(int64_t outputs, int64_t length, bool threads_are_inner);
  bool has_partials() const { return splits_ > 1 || lanes_are_outputs_; }

  Rule rule_;
  int results_;
  std::vector<int> sources_;  // The inputs that it loads.
  std::vector<ReducedOperand> operands_;
  std::optional<Pointwise> after_;
  ReduceParams params_{};
  bool lanes_are_outputs_ = false;
  Layout first_{}, second_{};
  int64_t splits_ = 1;
  std::optional<Function> function_;
};

}  // namespace tandem::cuda_backend
