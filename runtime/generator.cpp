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
  std::atomic<uint64_t> edition = 1;
} shared;

struct ThreadGenerator {
  Generator generator;
  bool follows = gettid() != getpid();
  uint64_t edition = 0;
};

constinit thread_local ThreadGenerator* of_this_thread = nullptr;

// The main thread's stays for static destructors. A later destructor of another gets a new one.
struct FreeGeneratorAtThreadExit : detail::Pinned {
  ~FreeGeneratorAtThreadExit() {
    if (gettid() != getpid()) delete std::exchange(of_this_thread, nullptr);
  }
};

ThreadGenerator& own_generator() {
  if (of_this_thread != nullptr) return *of_this_thread;
  static thread_local const FreeGeneratorAtThreadExit cleanup;
  const detail::TracerScope outside_any_trace(nullptr);  // Its first use may be inside one.
  const DeviceScope on_host(cpu());
  return *(of_this_thread = new ThreadGenerator{Generator()});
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
  if (gettid() != getpid()) return;
  const std::scoped_lock lock(detail::mutex_across_forks<SharedSeed>());
  shared.seed = seed;
  shared.followers = 0;
  ++shared.edition;
}

bool detail::is_default_generator(const Variable& variable) {
  return of_this_thread != nullptr && variable.id() == of_this_thread->generator.state().id();
}

}  // namespace tandem
