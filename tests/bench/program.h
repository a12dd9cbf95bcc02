// The program itself, as a user runs it.
#pragma once

#include <nlohmann/json.hpp>
#include <sys/wait.h>

#include "tandem/tests/support/checks.h"

using nlohmann::json;

struct Outcome {
  int status;
  std::string out, err;
};

/// `launcher` goes before the program, and ends with a space.
inline Outcome bench(const ScratchFolder& folder, const std::string& arguments,
                     const std::string& launcher = "") {
  const int status = std::system(
      ("cd '" + folder / "" + "'; " + launcher + "'" BENCH_PROGRAM "' " + arguments + " >out 2>err")
          .c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(folder / "out"),
          read_file(folder / "err")};
}

/// For a row of `bench list`.
inline bool takes_photos(const json& listed) {
  return listed.at("input").get<std::string>().starts_with("Nx3x");
}

inline bool can_train(const json& listed) {
  return listed.at("parameters") > 0 || listed.at("workload") == "add";
}

inline json rows(const ScratchFolder& folder, const std::string& arguments,
                 const std::string& launcher = "") {
  const Outcome outcome = bench(folder, arguments + " --json", launcher);
  REQUIRE_MESSAGE(outcome.status == 0, outcome.err);
  const json report = json::parse(outcome.out);
  CHECK(report.at("schema") == 1);
  CHECK(report.at("machine").at("flushes_denormals") == false);
  return report.at("results");
}
