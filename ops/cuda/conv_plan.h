// A convolution, or one of its gradients, as an execution plan of cuDNN's graph API.
#pragma once

#include <cudnn_graph.h>

#include "tandem/ops/conv.h"
#include "tandem/ops/internal/attributes.h"

namespace tandem::cuda_backend {

void check(cudnnStatus_t status, const char* call);

using Descriptor = std::shared_ptr<void>;

/// What cuDNN's precompiled engines can do to a forward convolution: add a residual, add a bias,
/// which they must, and take a ReLU.
struct ConvEpilogue {
  enum class Relu : uint8_t { none, keeps_nan, may_drop_nan };

  bool has_residual = false;
  Relu relu = Relu::none;
};

/// The three tensors of the forward pass, all dense in one memory order.
struct ConvProblem {
  /// From a call of one of the three ops.
  explicit ConvProblem(const KernelRequest& request);

  /// Which of x, w and y each of the op's two inputs and its output is.
  std::array<size_t, 3> roles() const;
  Spec spec(size_t role) const;

  const Op* op;
  ConvAttrs attrs;
  Settings settings;
  DType dtype;
  Device device;
  Dims order;
  std::array<Shape, 3> shapes;
  std::optional<ConvEpilogue> epilogue = {};
};

/// What to plan for: the GPU of a handle or, with no handle, one described in cuDNN's JSON.
struct PlanTarget {
  cudnnHandle_t handle;
  std::string_view device_json = {};
};

class ConvPlan {
 public:
  /// Takes the heuristics' first engine that obeys the settings and the two limits, so the choice
  /// follows from the shapes. Throws if there is none. An epilogue gets no fallback engine, and if
  /// it must keep NaN, only one that is the first anyway.
  ConvPlan(const ConvProblem& problem, const PlanTarget& target, int64_t alignment,
           int64_t max_workspace_bytes);

  int64_t workspace_bytes() const { return workspace_bytes_; }

  /// The addresses are those of x, w and y, and then of any bias and residual.
  void run(cudnnHandle_t handle, std::span<const void* const> addresses, void* workspace) const;

 private:
  std::vector<Descriptor> parts_;  // What the plan was made from.
  Descriptor plan_;
  int64_t workspace_bytes_ = 0;
};

}  // namespace tandem::cuda_backend
