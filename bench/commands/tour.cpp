#include "tandem/bench/commands/tour.h"

#include <fmt/format.h>

#include "tandem/bench/study/internal/harness.h"
#include "tandem/bench/study/internal/machine.h"
#include "tandem/bench/support/rows.h"
#include "tandem/bench/support/terminal.h"
#include "tandem/bench/workloads/workloads.h"

namespace tandem::bench {
namespace {

struct Stop {
  const char* workload;
  const char* task;
  int64_t batch;
};

// From work that is all dispatch, through work that is all memory traffic, to arithmetic.
constexpr auto stops = std::to_array<Stop>({{"chain", "infer", 16},
                                            {"rollout", "infer", 1000},
                                            {"chain", "infer", 1 << 22},
                                            {"lstm", "infer", 1},
                                            {"dqn-sliced", "train", 200},
                                            {"mlp", "train", 32},
                                            {"cnn", "infer", 1},
                                            {"cnn", "train", 128},
                                            {"resnet18", "infer", 1},
                                            {"resnet50-v1.5", "infer", 1},
                                            {"resnet18", "train", 8}});

}  // namespace

void tour(const Session& session) {
  std::vector<Study> studies;
  Json rows = Json::array();
  for (const Stop& stop : stops) {
    note("[{}/{}] {}, {}, batch {}", studies.size() + 1, stops.size(), stop.workload, stop.task,
         stop.batch);
    const Workload workload = make_workload({{stop.workload}, stop.task, stop.batch}, session);
    for (Json& row : rows_of(studies.emplace_back(run_study(workload.options, workload.subject))))
      rows.push_back(std::move(row));
  }
  if (session.json) {
    print_json(rows);
    return;
  }
  fmt::print("{}\n\n{}", Machine::current().summary(), timing_table(studies));
  fmt::print(
      "\nA graph saves dispatch on small work, runs loops as machine code, and saves passes over\n"
      "memory on large work. The error is its largest difference from eager, relative to the\n"
      "largest value. Next: `bench list`, `bench run --help`.\n");
}

}  // namespace tandem::bench
