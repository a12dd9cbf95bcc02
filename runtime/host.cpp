#include "tandem/runtime/internal/host.h"

#include <fstream>

namespace tandem::detail {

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

}  // namespace tandem::detail
