#include "tandem/bench/study/measure.h"
#include "tandem/bench/study/statistics.h"
#include "tandem/tests/support/checks.h"

using namespace td::study;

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
  int instances = 0;
  const auto unequal = [&] {
    return Instance{
        [scale = ++instances](const td::TensorList& x) { return td::TensorList{x[0] * scale}; }};
  };
  check_error([&] { measure(unequal, {td::ones({2})}, {}); },
              {"graph mode differs from eager by 1"});
  check_error([&] { measure(unequal, {td::full({2}, inf)}, {.modes = {td::Mode::graph}}); },
              {"NaN or infinity"});
}
