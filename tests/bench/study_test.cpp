#include "tandem/bench/study/internal/statistics.h"
#include "tandem/tests/support/checks.h"

using namespace td::bench;

TEST_CASE("a summary has the median, mean, spread and tail") {
  const Summary summary = summarise(Values{4, 1, 2, 9});
  CHECK(relative_error(Values{summary.median, summary.mean, summary.stddev, summary.p99},
                       {3, 4, 3.5590260840104371, 9}) <= 1e-12);
}

TEST_CASE("a difference inside the noise is no difference") {
  const Values base(8, 1);
  CHECK(compare(base, Values{0.5, 0.6, 0.5, 0.4, 0.5, 0.5, 0.7, 0.5}).is_significant());
  CHECK(compare(base, Values(8, 1.1)).is_significant());
  CHECK_FALSE(compare(base, Values{0.8, 1.3, 0.9, 0.7, 1.2, 0.9, 0.8, 1.1}).is_significant());
  CHECK_FALSE(compare(base, Values(8, 0.99)).is_significant());
  CHECK_FALSE(compare(Values(5, 1), Values(5, 0.5)).is_significant());
}

TEST_CASE("warm-up has settled once times stop falling") {
  CHECK_FALSE(has_settled(Values{9, 5, 3, 2}));
  CHECK(has_settled(Values{9, 5, 2, 2, 2, 2}));
}

TEST_CASE("a measurement checks its outputs") {
  const auto unequal = [](const Tensor& x) { return x * (td::is_tracing() ? 2 : 1); };
  check_error([&] { td::study("unequal", unequal, td::ones({2})); },
              {"replay mode differs from eager by 1"});
  check_error([&] { td::study({.modes = {td::Mode::graph}}, unequal, td::full({2}, inf)); },
              {"NaN or infinity"});
}

TEST_CASE("a study times a training step in each mode from one state, and puts the state back") {
  const Variable w{td::ones({3})};
  const auto step = [&](const Tensor& x, float rate) { w.assign(w - rate * td::dropout(x, 0.5)); };
  const td::Study result = td::study({.name = "a \"step\"", .measure = {.warmup = 1, .samples = 2}},
                                     step, td::ones({3}), 0.5F);
  CHECK(same(w, {1, 1, 1}));
  REQUIRE(result.runs.size() == 4);
  for (const Measurement& run : result.runs) CHECK(run.max_rel_error == 0);
  const Profile profile = result.profile.value_or(Profile());
  double saved = 0;
  for (const auto& [cause, seconds] : profile.savings) saved += seconds;
  CHECK(profile.savings.size() == 6);
  CHECK(std::abs(saved - (profile.eager_s - profile.graph_s)) < 1e-12);
  CHECK(result.json().find(R"("workload": "a \"step\"")") != std::string::npos);
  CHECK(result.text().find("random_uniform") != std::string::npos);
}
