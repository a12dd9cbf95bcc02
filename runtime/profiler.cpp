#include "tandem/runtime/profiler.h"

#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {

using detail::context;

Profiler::Profiler()
    : origin_(std::chrono::steady_clock::now()),
      profiler_before_(context.profiler),
      scope_before_(context.scope) {
  if (is_tracing())
    fail("Profiler: a trace runs no kernels; profile the call of the traced function");
  std::array<double, 65> costs;
  for (double& cost : costs) {
    const double start = now();
    cost = now() - start;
  }
  std::ranges::sort(costs);
  clock_cost_ = costs[costs.size() / 2];
  context.profiler = this;
  context.scope = &scope_;
}

Profiler::~Profiler() {
  context.profiler = profiler_before_;
  context.scope = scope_before_;
}

void Profiler::add_kernel_time(double start) {
  kernel_ += std::max(now() - start - clock_cost_, 0.0);
  clock_reads_ += 2;
}

void Profiler::finish(const char* op, const std::string& scope, double start, double end,
                      Work work) {
  const double kernel = std::exchange(kernel_, 0);
  const double total = end - start - ((1 + std::exchange(clock_reads_, 0)) * clock_cost_);
  events_.push_back({op, scope, start, std::max(total, kernel), kernel, work});
}

void set_dispatch_delay(double seconds) {
  if (!(seconds >= 0) || seconds > 1) fail("set_dispatch_delay: got {} s; use 0 to 1", seconds);
  context.dispatch_delay =
      std::chrono::round<std::chrono::nanoseconds>(std::chrono::duration<double>(seconds));
}

double dispatch_delay() { return std::chrono::duration<double>(context.dispatch_delay).count(); }

}  // namespace tandem
