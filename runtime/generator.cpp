#include "tandem/runtime/generator.h"

#include <unistd.h>

#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/hash.h"
#include "tandem/runtime/internal/threads.h"

namespace tandem {
namespace {

Tensor initial_state(uint64_t seed) { return tensor({static_cast<int64_t>(seed), int64_t{0}}); }

// What the threads that set no seed of their own draw from.
struct SharedSeed {
  uint64_t seed = 0;
  uint64_t followers = 0;
  bool is_from_main_thread = false;  // Until it is, any thread's seed serves.
  std::atomic<uint64_t> edition = 1;
} shared;

struct ThreadGenerator {
  Generator generator;
  bool follows = gettid() != getpid();
  uint64_t edition = 0;
};

constinit thread_local uint64_t own_state_id = 0;

ThreadGenerator& own_generator() {
  static thread_local ThreadGenerator own = [] {
    const detail::TracerScope outside_any_trace(nullptr);  // Its first use may be inside one.
    const DeviceScope on_host(cpu());
    const Generator generator;
    own_state_id = generator.state().id();
    return ThreadGenerator{generator};
  }();
  return own;
}

uint64_t next_follower_seed(uint64_t& edition) {
  const std::scoped_lock lock(detail::mutex_across_forks<SharedSeed>());
  edition = shared.edition;
  return detail::hash_mix(shared.seed, ++shared.followers);
}

}  // namespace

Generator::Generator(uint64_t seed) : state_(initial_state(seed)) {}

void Generator::seed(uint64_t seed) const { state_.assign(initial_state(seed)); }

const Generator& default_generator() {
  ThreadGenerator& own = own_generator();
  if (own.follows && own.edition != shared.edition.load(std::memory_order_relaxed)) {
    const detail::TracerScope outside_any_trace(nullptr);
    const DeviceScope on_host(cpu());
    own.generator.seed(next_follower_seed(own.edition));
  }
  return own.generator;
}

void manual_seed(uint64_t seed) {
  ThreadGenerator& own = own_generator();
  own.follows = false;
  own.generator.seed(seed);
  const bool is_main = gettid() == getpid();
  const std::scoped_lock lock(detail::mutex_across_forks<SharedSeed>());
  if (shared.is_from_main_thread && !is_main) return;
  shared.seed = seed;
  shared.followers = 0;
  shared.is_from_main_thread = is_main;
  ++shared.edition;
}

bool detail::is_default_generator(const Variable& variable) {
  return variable.id() == own_state_id;
}

}  // namespace tandem
