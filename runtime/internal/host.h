#pragma once

#include <cstddef>
#include <filesystem>
#include <limits>
#include <string>

namespace tandem::detail {

/// The value on the first `key: value` line of a file such as /proc/meminfo, or "".
std::string system_fact(const char* file, std::string_view key);

std::string cpu_name();

/// The tightest limits of this process's control groups and of those above them.
struct ContainerLimits {
  double cpus = std::numeric_limits<double>::infinity();
  double memory_bytes = std::numeric_limits<double>::infinity();
};
/// Reads /proc and /sys under `root`, in version 1 or 2 of their layout.
ContainerLimits container_limits(const std::filesystem::path& root = "/");

/// The machine's, or the container's if that is less.
size_t usable_memory_bytes();

/// The same on every thread, whichever asks first.
int default_threads();

/// Under OMP_PROC_BIND, OpenMP pins the main thread, and a new thread would share its core. This
/// moves the calling thread to the place that an OpenMP thread of that number would have.
void move_to_openmp_place(int number);

}  // namespace tandem::detail
