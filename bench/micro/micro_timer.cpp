#include "tandem/bench/micro/micro_timer.h"

#include <benchmark/benchmark.h>
#include <linux/perf_event.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <string>

#include "tandem/bench/study/internal/statistics.h"

namespace tandem::bench {
namespace {

constexpr int64_t prepared_batch = 256;  // Small enough that what setup makes stays in the cache.

// Google Benchmark's own counters need libpfm, which its packages are built without.
class InstructionCounter {
 public:
  InstructionCounter() {
    perf_event_attr event{};
    event.type = PERF_TYPE_HARDWARE;
    event.size = sizeof(event);
    event.config = PERF_COUNT_HW_INSTRUCTIONS;
    event.exclude_kernel = 1;
    event.exclude_hv = 1;
    file_ = static_cast<int>(syscall(SYS_perf_event_open, &event, 0, -1, -1, 0));
  }
  ~InstructionCounter() {
    if (file_ >= 0) close(file_);
  }
  InstructionCounter(const InstructionCounter&) = delete;
  InstructionCounter& operator=(const InstructionCounter&) = delete;

  /// Always 0 where there is no counter.
  int64_t count() const {
    int64_t value = 0;
    return file_ >= 0 && read(file_, &value, sizeof(value)) == sizeof(value) ? value : 0;
  }

 private:
  int file_;
};

// Calls `between()` at each end of every timed stretch.
void run_batch(const MicroCase& work, int64_t count, const auto& between) {
  if (work.setup) work.setup(count);
  between();
  work.repeat(count);
  between();
  if (work.cleanup) work.cleanup();
}

void run_case(benchmark::State& state, const MicroCase& work) {
  const int64_t batch = work.setup ? prepared_batch : state.max_iterations;
  while (state.KeepRunningBatch(batch)) {
    std::chrono::steady_clock::time_point previous;
    std::chrono::steady_clock::time_point latest;
    run_batch(work, batch,
              [&] { previous = std::exchange(latest, std::chrono::steady_clock::now()); });
    state.SetIterationTime(std::chrono::duration<double>(latest - previous).count());
  }
}

// Counted apart from the timing, because an open counter slows a virtual machine.
std::optional<double> count_instructions(const MicroCase& work, double seconds) {
  const InstructionCounter counter;
  const int64_t count = work.setup || seconds < 1e-5 ? prepared_batch : 1;
  int64_t previous = 0;
  int64_t latest = 0;
  run_batch(work, count, [&] { previous = std::exchange(latest, counter.count()); });
  if (latest == 0) return std::nullopt;
  return static_cast<double>(latest - previous) / static_cast<double>(count);
}

class Collector final : public benchmark::BenchmarkReporter {
 public:
  explicit Collector(size_t cases) : samples(cases) {}
  bool ReportContext(const Context& /*context*/) override { return true; }
  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      samples[std::stoul(run.run_name.function_name)].push_back(
          run.real_accumulated_time / static_cast<double>(run.iterations));
    }
  }

  std::vector<std::vector<double>> samples;
};

}  // namespace

std::vector<MicroTime> time_cases(const std::vector<MicroCase>& cases, int repetitions,
                                  double seconds_each) {
  for (size_t i = 0; i < cases.size(); ++i) {
    run_batch(cases[i], 2, [] {});  // Traces, and fills the caches.
    benchmark::RegisterBenchmark(std::to_string(i).c_str(), run_case, cases[i])
        ->UseManualTime()
        ->MinTime(seconds_each);  // NOLINT(readability-redundant-string-cstr)
  }
  Collector collector(cases.size());
  for (int repetition = 0; repetition < repetitions; ++repetition)
    benchmark::RunSpecifiedBenchmarks(&collector, "all");
  benchmark::ClearRegisteredBenchmarks();

  std::vector<MicroTime> times;
  for (size_t i = 0; i < cases.size(); ++i) {
    const Summary summary = summarise(collector.samples[i]);
    times.push_back({summary.median, summary.stddev, count_instructions(cases[i], summary.median)});
  }
  return times;
}

}  // namespace tandem::bench
