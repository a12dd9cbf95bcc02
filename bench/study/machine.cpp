#include "tandem/bench/study/internal/machine.h"

#include <fmt/format.h>
#include <sys/utsname.h>

#include <limits>
#include <thread>

#include "tandem/bench/study/internal/table.h"
#include "tandem/runtime/profiler.h"
#include "tandem/runtime/settings.h"

namespace tandem::bench {

Machine Machine::current() {
  utsname names{};
  uname(&names);
  const volatile float smallest = std::numeric_limits<float>::min();
  return {device_name(tandem::cpu()),
          vector_instructions(),
          fmt::format("{} {}", std::string(names.sysname), std::string(names.machine)),
          static_cast<int>(std::thread::hardware_concurrency()),
          num_threads(),
          smallest / 2 == 0,
          default_device().is_cpu() ? "" : device_name(default_device())};
}

std::string Machine::summary() const {
  const std::string delay =
      dispatch_delay() == 0 ? ""
                            : fmt::format("\nEach eager op was given an artificial delay of {}.",
                                          seconds_text(dispatch_delay()));
  return fmt::format("{}{}, {}, {} thread{}{}", gpu.empty() ? "" : gpu + "; host: ", cpu, vectors,
                     threads, threads == 1 ? "" : "s", delay);
}

}  // namespace tandem::bench
