#include "tandem/runtime/internal/host.h"

#include <omp.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <vector>

#include "tandem/runtime/settings.h"

namespace tandem::detail {
namespace {

// Lowers `limit` to the file's first number, over its second if it has one. "max" and -1 are none.
void tighten(double& limit, const std::filesystem::path& file, double divisor = 1) {
  std::ifstream numbers(file);
  double amount = 0;
  if (!(numbers >> amount) || amount <= 0) return;
  if (double second = 0; numbers >> second) divisor = second;
  limit = std::min(limit, amount / divisor);
}

void tighten(ContainerLimits& limits, const std::filesystem::path& group) {
  tighten(limits.cpus, group / "cpu.max");
  if (double period = 0; std::ifstream(group / "cpu.cfs_period_us") >> period)
    tighten(limits.cpus, group / "cpu.cfs_quota_us", period);
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"})
    tighten(limits.memory_bytes, group / name);
}

int allowed_cores() {
  static const int cores = omp_get_num_procs();
  return cores;
}

// Counted as the library loads, before any thread has pinned itself.
[[maybe_unused]] const int cores_at_load = allowed_cores();

}  // namespace

std::string system_fact(const char* file, std::string_view key) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(key)) return line.substr(std::min(line.find(':') + 2, line.size()));
  }
  return "";
}

std::string cpu_name() {
  const std::string name = system_fact("/proc/cpuinfo", "model name");
  return name.empty() ? "unknown CPU" : name;
}

// A container may see its own group at the top of the mount, under a path that is the host's. So
// every level is tried, and a missing one says nothing.
ContainerLimits container_limits(const std::filesystem::path& root) {
  ContainerLimits limits;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    std::filesystem::path group = root / "sys/fs/cgroup" / controllers;
    tighten(limits, group);
    for (const std::filesystem::path& name : std::filesystem::path(path).relative_path())
      tighten(limits, group /= name);
  }
  return limits;
}

size_t usable_memory_bytes() {
  const auto machine = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return static_cast<size_t>(std::min(machine, container_limits().memory_bytes));
}

int default_threads() {
  static const int threads = [] {
    const char* given = std::getenv("OMP_NUM_THREADS");
    const auto asked = static_cast<double>(given == nullptr ? 0 : std::strtol(given, nullptr, 10));
    const double wanted =
        asked > 0 ? asked : std::min<double>(allowed_cores(), std::ceil(container_limits().cpus));
    return static_cast<int>(
        std::min<double>(wanted, std::min(omp_get_thread_limit(), max_threads)));
  }();
  return threads;
}

void move_to_openmp_place([[maybe_unused]] int number) {
#ifdef __linux__
  if (omp_get_num_places() == 0) return;
  const int place = number % omp_get_num_places();
  std::vector<int> cores(omp_get_place_num_procs(place));
  omp_get_place_proc_ids(place, cores.data());
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int core : cores) CPU_SET(core, &set);
  sched_setaffinity(0, sizeof(set), &set);
#endif
}

}  // namespace tandem::detail
