// A convolution, or one of its gradients, as an execution plan of cuDNN's graph API.
#pragma once

#include <cudnn_graph.h>

#include "tandem/ops/conv.h"
#include "tandem/ops/internal/attributes.h"

namespace tandem::cuda_backend {

void check(cudnnStatus_t status, const char* call);

using Descriptor = std::shared_ptr<void>;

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
};

/// What to plan for: the GPU of a handle or, with no handle, one described in cuDNN's JSON.
struct PlanTarget {
  cudnnHandle_t handle;
  std::string_view device_json = {};
};

class ConvPlan {
 public:
  /// Takes the heuristics' first engine that obeys the settings and the two limits, so the choice
  /// follows from the shapes. Throws if there is none.
  ConvPlan(const ConvProblem& problem, const PlanTarget& target, int64_t alignment,
           int64_t max_workspace_bytes);

  int64_t workspace_bytes() const { return workspace_bytes_; }

  /// The addresses are those of x, w and y.
  void run(cudnnHandle_t handle, const std::array<const void*, 3>& addresses,
           void* workspace) const;

 private:
  std::vector<Descriptor> parts_;  // What the plan was made from.
  Descriptor plan_;
  int64_t workspace_bytes_ = 0;
};

}  // namespace tandem::cuda_backend
