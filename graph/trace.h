// td::trace: the same callable, run as a graph. docs/tracing.md has the rules.
#pragma once

#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>

#include "tandem/graph/flatten.h"
#include "tandem/graph/options.h"
#include "tandem/graph/trace_stats.h"

namespace tandem {
namespace detail {

/// The user's function, on flat arguments and results.
struct FlatFunction {
  void* function;
  Flat (*call)(void* function, Flat arguments);

  Flat operator()(Flat arguments) const { return call(function, std::move(arguments)); }
};

class TraceCache;
std::shared_ptr<TraceCache> make_trace_cache(TraceOptions options);
Flat call_traced(TraceCache& cache, FlatFunction function, Flat arguments);
TraceStats stats_of(TraceCache& cache);

}  // namespace detail

/// Copies share the function and its traces. Many threads may call one; a trace that writes
/// Variables takes one call at a time.
template <class Function>
class Traced {
 public:
  Traced(Function function, Mode mode, TraceOptions options)
      : function_(std::make_shared<Function>(std::move(function))),
        mode_(mode),
        cache_(detail::make_trace_cache(std::move(options))) {}

  template <class... Args>
  auto operator()(const Args&... args) const {
    using Result = std::decay_t<std::invoke_result_t<Function&, Args&...>>;
    detail::Flat arguments;
    arguments.items.reserve(sizeof...(Args));
    arguments.tensors.reserve(sizeof...(Args));
    [[maybe_unused]] int position = 0;
    (detail::flatten_into(arguments, position++, args), ...);
    const detail::FlatFunction function{function_.get(), call_flat<Result, Args...>};
    [[maybe_unused]] detail::Flat results =
        mode_ == Mode::eager ? function(std::move(arguments))
                             : detail::call_traced(*cache_, function, std::move(arguments));
    if constexpr (!std::is_void_v<Result>) return detail::Unflattener(results).next<Result>();
  }

  Mode mode() const { return mode_; }
  TraceStats stats() const { return detail::stats_of(*cache_); }

 private:
  template <class Result, class... Args>
  static detail::Flat call_flat(void* function, detail::Flat flat) {
    [[maybe_unused]] detail::Unflattener reader(flat);
    std::tuple<Args...> arguments{reader.next<Args>()...};
    detail::Flat results;
    if constexpr (std::is_void_v<Result>) {
      std::apply(*static_cast<Function*>(function), arguments);
    } else {
      detail::flatten_into<Result>(results, 0,
                                   std::apply(*static_cast<Function*>(function), arguments));
    }
    return results;
  }

  std::shared_ptr<Function> function_;
  Mode mode_;
  std::shared_ptr<detail::TraceCache> cache_;
};

/// Copies `function`, and takes its signature from each call: tensors, Variables, numbers, and
/// vectors or tuples of them. The body runs once per signature. A new number retraces, and captures
/// other than Variables are constants, so pass a changing rate as a Tensor or a Variable.
template <class Function>
Traced<Function> trace(Function function, Mode mode = Mode::graph, TraceOptions options = {}) {
  return {std::move(function), mode, std::move(options)};
}

template <class Function>
Traced<Function> trace(Function function, TraceOptions options) {
  return {std::move(function), Mode::graph, std::move(options)};
}

}  // namespace tandem
