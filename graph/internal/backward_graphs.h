// The backward graph of a trace that ran under a tape, compiled for each set of results that turn
// out to have a gradient. Passing zeros for the others would turn an infinite slope into NaN.
#pragma once

#include <memory>
#include <vector>

#include "tandem/autodiff/internal/recorded_calls.h"
#include "tandem/graph/internal/executable.h"
#include "tandem/runtime/internal/float_mode.h"
#include "tandem/runtime/internal/threads.h"

namespace tandem::detail {

class BackwardGraphs {
 public:
  /// `graph` is laid out as TracedCall::backward is.
  BackwardGraphs(Graph graph, TraceOptions options)
      : graph_(std::move(graph)), options_(std::move(options)) {}

  /// `saved` holds the other arguments. An upstream gradient may be undefined, and so is a result
  /// that is not wanted or that no given one reaches.
  TensorList run(TensorSpan saved, std::span<const Tensor> upstreams, const Flags& wanted);

 private:
  struct Compiled {
    std::shared_ptr<const Executable> executable;
    std::vector<size_t> positions;  // Of its results, among the whole graph's.
  };
  struct Use {
    Flags is_given, wanted;
    Settings settings;
    FloatMode mode;

    friend bool operator==(const Use&, const Use&) = default;
  };

  std::shared_ptr<const Compiled> compiled_for(const Use& use);

  Graph graph_;
  TraceOptions options_;
  FreedByFork<> mutex_;
  std::vector<std::pair<Use, std::shared_ptr<const Compiled>>> compiled_;
};

}  // namespace tandem::detail
