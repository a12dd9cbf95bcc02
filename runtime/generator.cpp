#include "tandem/runtime/generator.h"

#include "tandem/runtime/internal/context.h"

namespace tandem {
namespace {

Tensor initial_state(uint64_t seed) { return tensor({static_cast<int64_t>(seed), int64_t{0}}); }

}  // namespace

Generator::Generator(uint64_t seed) : state_(initial_state(seed)) {}

void Generator::seed(uint64_t seed) const { state_.assign(initial_state(seed)); }

const Generator& default_generator() {
  static thread_local const Generator generator = [] {
    const detail::TracerScope outside_any_trace(nullptr);  // Its first use may be inside one.
    const DeviceScope on_host(cpu());
    return Generator();
  }();
  return generator;
}

void manual_seed(uint64_t seed) { default_generator().seed(seed); }

}  // namespace tandem
