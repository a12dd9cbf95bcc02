// The backward graph of a trace that ran under a tape, compiled for each set of results that turn
// out to have a gradient. Passing zeros for the others would turn an infinite slope into NaN.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "tandem/graph/internal/executable.h"

namespace tandem::detail {

class BackwardGraphs {
 public:
  /// The last arguments of `graph` are the gradients of the forward graph's results.
  BackwardGraphs(Graph graph, TraceOptions options, std::shared_ptr<PreludeStore> store)
      : graph_(std::move(graph)), options_(std::move(options)), store_(std::move(store)) {}

  /// `saved` holds the other arguments. An upstream gradient may be undefined.
  std::vector<Tensor> run(TensorList saved, std::span<const Tensor> upstreams);

 private:
  const Executable& compiled_for(const std::vector<bool>& is_given);

  Graph graph_;
  TraceOptions options_;
  std::shared_ptr<PreludeStore> store_;
  std::mutex mutex_;
  std::map<std::vector<bool>, std::shared_ptr<const Executable>> compiled_;
};

}  // namespace tandem::detail
