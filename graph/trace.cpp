// The trace cache, and the choice between a graph and running op by op.
#include "tandem/graph/trace.h"

#include <cstdlib>
#include <mutex>

#include "tandem/graph/internal/compiled_trace.h"
#include "tandem/runtime/async.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/storage.h"

namespace tandem::detail {
namespace {

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

Mode overridden(Mode asked) {
  const std::string_view name = environment("TANDEM_MODE");
  if (name.empty()) return asked;
  if (const std::optional<Mode> mode = parse_mode(name)) return *mode;
  fail("trace: TANDEM_MODE is '{}'; use eager, async, replay or graph, or unset it", name);
}

int listening_tapes() {
  int tapes = 0;
  for_each_recorder([&](const Recorder&) { ++tapes; });
  return tapes;
}

CallKey key_of(FlatFunction function, const Flat& arguments, int tapes) {
  return {arguments, reinterpret_cast<const void*>(function.call), tapes != 0};
}

}  // namespace

class TraceCache {
 public:
  TraceCache(Mode asked, TraceOptions options)
      : mode(overridden(asked)),
        options_(mode == Mode::replay ? options.without_passes() : std::move(options)),
        checks_traces_(!environment("TANDEM_CHECK_TRACES").empty() &&
                       environment("TANDEM_CHECK_TRACES") != "0") {
    if (options_.max_traces == 0) fail("trace: max_traces is 0; use 1 or more, or Mode::eager");
  }

  Flat call(FlatFunction function, Flat&& arguments) {
    if (mode == Mode::async) {
      const AsyncScope queued;
      return function(std::move(arguments));
    }
    const int tapes = listening_tapes();
    // Inside another trace this inlines the function. Nested tapes and a NanCheck need its ops.
    if (mode == Mode::eager || context.tracer != nullptr || tapes > 1 || context.checks_nans)
      return function(std::move(arguments));

    std::unique_lock lock(mutex_);
    const std::shared_ptr<const CompiledTrace> trace =
        find_or_add(key_of(function, arguments, tapes), function, false);
    if (!trace->writes_variables()) lock.unlock();
    return trace->must_run_op_by_op() ? function(std::move(arguments)) : trace->run(arguments);
  }

  void prepare(FlatFunction function, const Flat& arguments) {
    if (!is_traced(mode)) return;
    if (is_tracing())
      fail("prepare: inside a trace, a traced function is inlined; prepare the outer one");
    const std::scoped_lock lock(mutex_);
    find_or_add(key_of(function, arguments, listening_tapes()), function, true)->is_prepared = true;
  }

  TraceStats stats() {
    const std::scoped_lock lock(mutex_);
    stats_.cached = std::ssize(traces_);
    if (!traces_.empty()) stats_.plan = traces_.front()->stats();
    return stats_;
  }

  const Mode mode;

 private:
  static constexpr int64_t traces_before_warning = 10;

  const std::shared_ptr<CompiledTrace>& find_or_add(const CallKey& key, FlatFunction function,
                                                    bool is_preparing) {
    const auto found =
        std::ranges::find_if(traces_, [&](const auto& trace) { return trace->matches(key); });
    if (found == traces_.end()) {
      add(key, function, is_preparing);
      return traces_.front();
    }
    stats_.hits += is_preparing ? 0 : 1;
    if (found != traces_.begin()) std::rotate(traces_.begin(), found, found + 1);
    if (checks_traces_) check(*traces_.front(), key, function);
    return traces_.front();
  }

  void add(const CallKey& key, FlatFunction function, bool is_preparing) {
    const std::string reason = traces_.empty() ? "" : traces_.front()->difference(key);
    if (options_.only_prepared && !is_preparing) {
      fail(
          "trace: this signature was not prepared{}{}; call prepare for it, or turn only_prepared "
          "off",
          reason.empty() ? "" : ": ", reason);
    }
    auto trace =
        std::make_shared<CompiledTrace>(key, TracedCall(function, key.arguments, key.is_taped),
                                        options_, preludes_, checks_traces_);
    const auto is_evictable = [](const auto& cached) { return !cached->is_prepared; };
    if (!is_preparing &&
        std::cmp_greater_equal(std::ranges::count_if(traces_, is_evictable), options_.max_traces)) {
      traces_.erase(std::find_if(traces_.rbegin(), traces_.rend(), is_evictable).base() - 1);
    }
    traces_.insert(traces_.begin(), std::move(trace));
    ++stats_.traces;
    if (is_preparing) return;
    stats_.last_retrace_reason = reason;
    if (++unasked_traces_ == traces_before_warning) {
      warn(fmt::format("trace: a function has been traced {} times, last because {}", stats_.traces,
                       reason));
    }
  }

  static void check(const CompiledTrace& trace, const CallKey& key, FlatFunction function) {
    const std::string change =
        trace.call().change_in(TracedCall(function, key.arguments, key.is_taped));
    if (!change.empty()) {
      fail(
          "trace: a captured value has changed since the function was traced: {}; pass it as an "
          "argument, or keep it in a Variable",
          change);
    }
  }

  TraceOptions options_;
  bool checks_traces_;
  std::recursive_mutex mutex_;  // The function, on_pass and the warning handler may ask for stats.
  std::vector<std::shared_ptr<CompiledTrace>> traces_;  // The most recently used first.
  std::shared_ptr<PreludeStore> preludes_ = std::make_shared<PreludeStore>();
  TraceStats stats_;
  int64_t unasked_traces_ = 0;
};

Tensor stand_in(const Spec& spec) { return make_placeholder(Storage::shapes_only, spec); }

std::vector<Tensor> stand_in(const std::vector<Spec>& specs) {
  std::vector<Tensor> tensors;
  tensors.reserve(specs.size());
  for (const Spec& spec : specs) tensors.push_back(stand_in(spec));
  return tensors;
}

std::shared_ptr<TraceCache> make_trace_cache(Mode mode, TraceOptions options) {
  return std::make_shared<TraceCache>(mode, std::move(options));
}

Flat call_traced(TraceCache& cache, FlatFunction function, Flat&& arguments) {
  return cache.call(function, std::move(arguments));
}

void prepare_trace(TraceCache& cache, FlatFunction function, const Flat& arguments) {
  cache.prepare(function, arguments);
}

Mode mode_of(const TraceCache& cache) { return cache.mode; }

TraceStats stats_of(TraceCache& cache) { return cache.stats(); }

}  // namespace tandem::detail
