// The trace cache, and the choice between a graph and running op by op.
#include "tandem/graph/trace.h"

#include <mutex>

#include "tandem/graph/internal/compiled_trace.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {

std::string to_string(Mode mode) { return mode == Mode::eager ? "eager" : "graph"; }

namespace detail {

class TraceCache {
 public:
  explicit TraceCache(TraceOptions options) : options_(std::move(options)) {
    if (options_.max_traces == 0) fail("trace: max_traces is 0; use 1 or more, or Mode::eager");
  }

  Flat call(FlatFunction function, Flat arguments) {
    int tapes = 0;
    for_each_recorder([&](const Recorder&) { ++tapes; });
    // Inside another trace this inlines the function. Nested tapes need to see each of its ops.
    if (is_tracing() || tapes > 1) return function(std::move(arguments));

    std::unique_lock lock(mutex_);
    const std::shared_ptr<const CompiledTrace> trace = find_or_add(
        {arguments, reinterpret_cast<const void*>(function.call), tapes == 1}, function);
    if (!trace->writes_variables()) lock.unlock();
    return trace->hides_a_tracked_tensor() ? function(std::move(arguments)) : trace->run(arguments);
  }

  TraceStats stats() {
    const std::scoped_lock lock(mutex_);
    stats_.cached = std::ssize(traces_);
    if (!traces_.empty()) stats_.plan = traces_.front()->stats();
    return stats_;
  }

 private:
  static constexpr int64_t traces_before_warning = 10;

  const std::shared_ptr<const CompiledTrace>& find_or_add(const CallKey& key,
                                                          FlatFunction function) {
    const auto found =
        std::ranges::find_if(traces_, [&](const auto& trace) { return trace->matches(key); });
    if (found != traces_.end()) {
      ++stats_.hits;
      std::rotate(traces_.begin(), found, found + 1);
      return traces_.front();
    }
    auto trace = std::make_shared<const CompiledTrace>(key, function, options_, preludes_);
    if (!traces_.empty()) stats_.last_retrace_reason = traces_.front()->difference(key);
    if (traces_.size() == options_.max_traces) traces_.pop_back();
    traces_.insert(traces_.begin(), std::move(trace));
    if (++stats_.traces == traces_before_warning) {
      warn(fmt::format("trace: a function has been traced {} times, last because {}", stats_.traces,
                       stats_.last_retrace_reason));
    }
    return traces_.front();
  }

  TraceOptions options_;
  std::recursive_mutex mutex_;  // The function, on_pass and the warning handler may ask for stats.
  std::vector<std::shared_ptr<const CompiledTrace>> traces_;  // The most recently used first.
  std::shared_ptr<PreludeStore> preludes_ = std::make_shared<PreludeStore>();
  TraceStats stats_;
};

std::shared_ptr<TraceCache> make_trace_cache(TraceOptions options) {
  return std::make_shared<TraceCache>(std::move(options));
}

Flat call_traced(TraceCache& cache, FlatFunction function, Flat arguments) {
  return cache.call(function, std::move(arguments));
}

TraceStats stats_of(TraceCache& cache) { return cache.stats(); }

}  // namespace detail
}  // namespace tandem
