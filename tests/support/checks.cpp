#include "tandem/tests/support/checks.h"

#include <cmath>
#include <cstdlib>
#include <fstream>
#include <sstream>

double relative_error(const Values& actual, const Values& expected) {
  if (actual.size() != expected.size()) return HUGE_VAL;
  double difference = 0;
  double magnitude = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::isfinite(actual[i]) && std::isfinite(expected[i])) {
      difference = std::max(difference, std::abs(actual[i] - expected[i]));
      magnitude = std::max(magnitude, std::abs(expected[i]));
    } else if (actual[i] != expected[i] && !(std::isnan(actual[i]) && std::isnan(expected[i]))) {
      return HUGE_VAL;
    }
  }
  return difference == 0 ? 0 : difference / magnitude;
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  return actual.shape() == expected.shape() ? relative_error(values(actual), values(expected))
                                            : HUGE_VAL;
}

void check_error(const std::function<void()>& call, const std::vector<std::string>& parts) {
  std::string message = "(nothing was thrown)";
  try {
    call();
  } catch (const td::Error& error) {
    message = error.what();
  }
  for (const std::string& part : parts) {
    CHECK_MESSAGE(message.find(part) != std::string::npos, "'", part, "' is not in: ", message);
  }
}

std::string kernels_in(const td::Graph& graph) {
  std::string names;
  for (const td::Node& node : graph.nodes) {
    if (node.op->view == nullptr && !node.in_prelude)
      names.append(names.empty() ? "" : " ").append(node.op->name);
  }
  return names;
}

td::TraceOptions keeping(td::Graph& graph, bool sees_nests) {
  return {.poison_dead_memory = true,
          .on_pass = [&graph, sees_nests](const std::string& pass, const td::Graph& latest) {
            if (sees_nests || pass != "fuse_loops") graph = latest;
          }};
}

ScratchFolder::ScratchFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "tandem-XXXXXX";
  REQUIRE(mkdtemp(pattern.data()) != nullptr);
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string ScratchFolder::write(const std::string& name, const std::string& bytes) const {
  std::ofstream(path_ / name, std::ios::binary) << bytes;
  return path_ / name;
}

std::string read_file(const std::filesystem::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}
