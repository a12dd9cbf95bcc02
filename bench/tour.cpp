#include <fmt/format.h>

#include "tandem/bench/commands.h"
#include "tandem/bench/timing.h"

namespace tandem::bench {
namespace {

struct Stop {
  const char* workload;
  const char* task;
  int64_t batch;
};

// From work that is all dispatch, through work that is all memory traffic, to arithmetic.
constexpr auto stops = std::to_array<Stop>({{"chain", "infer", 16},
                                            {"chain", "infer", 1 << 22},
                                            {"mlp", "infer", 1},
                                            {"mlp", "train", 32},
                                            {"cnn", "infer", 1},
                                            {"cnn", "train", 128},
                                            {"resnet18", "infer", 1},
                                            {"resnet50-v1.5", "infer", 1},
                                            {"resnet18", "train", 8}});

}  // namespace

void tour(const Flags& flags) {
  std::vector<Timing> timings;
  for (const Stop& stop : stops) {
    fmt::print(stderr, "[{}/{}] {}, {}, batch {}\n", timings.size() + 1, stops.size(),
               stop.workload, stop.task, stop.batch);
    Flags settings = flags;
    settings.workload = stop.workload;
    settings.task = stop.task;
    settings.batch = stop.batch;
    timings.push_back(time_workload(settings));
  }
  print_timings(timings, flags.json);
  if (flags.json) return;
  fmt::print(
      "\nBoth modes run the same kernels. A graph saves dispatch on small work, and passes over\n"
      "memory on large work; it cannot save arithmetic. The error is its largest difference from\n"
      "eager, relative to the largest value. Next: `bench list`, `bench run --help`.\n");
}

}  // namespace tandem::bench
