#include "tandem/tests/support/checks.h"

TEST_CASE("a read is a snapshot, and a clone is independent") {
  const Variable v{td::tensor({1.F, 2.F})};
  const Tensor before = v;
  const Variable clone = v.clone();
  CHECK(clone.value().data() == before.data());
  v.assign_slice(0, 1, td::tensor({5.F}));
  clone.assign(clone * 3);
  CHECK(same(before, {1, 2}));
  CHECK(same(v, {1, 5}));
  CHECK(same(v[1], {5}));
  CHECK(same(v[td::tensor({1, 0})], {5, 1}));
  CHECK(same(clone, {3, 6}));
  CHECK(v.version() == 1);
  CHECK(v.id() != clone.id());
}

TEST_CASE("assign keeps the spec") {
  const Variable v{td::transpose(td::zeros({2, 3}))};
  v.assign(td::tensor({1.F, 2.F, 3.F, 4.F, 5.F, 6.F}, {3, 2}));
  CHECK(v.value().strides() == td::Strides{1, 3});
  CHECK(same(v, {1, 2, 3, 4, 5, 6}));
  check_error([&] { v.assign(td::zeros({2, 3})); },
              {"assign:", "f32[3,2]", "f32[2,3]", "reshape or cast"});
  check_error([&] { v.assign_slice(0, 0, td::zeros({1, 3})); },
              {"assign_slice:", "f32[1,3]", "must match"});
  check_error([&] { v.assign_slice(0, 3, td::zeros({1, 2})); }, {"offset 3", "0 to 2"});
  CHECK(same(v, {1, 2, 3, 4, 5, 6}));
}

TEST_CASE("assign_slice writes in place when no snapshot shares the buffer") {
  for (const td::Mode mode : modes) {
    const Variable cache{td::zeros({4, 2})};
    const void* buffer = cache.value().data();
    const auto write = td::trace(
        [&](const Tensor& at, const Tensor& row) {
          cache.assign_slice(0, at, row);
          cache.assign_slice(0, at + 2, -row);
          return td::matmul(td::ones({1, 4}), td::abs(cache)) + td::matmul(td::ones({1, 4}), cache);
        },
        mode);
    CHECK(same(write(td::tensor({0}), td::tensor({1.F, 2.F}, {1, 2})), {2, 4}));
    CHECK(same(write(td::tensor({1}), td::tensor({3.F, 4.F}, {1, 2})), {8, 12}));
    CHECK(same(cache, {1, 2, 3, 4, -1, -2, -3, -4}));
    // Queued reads count as snapshots, and replay reuses nothing.
    if (mode == td::Mode::eager || mode == td::Mode::graph) CHECK(cache.value().data() == buffer);
    CHECK(write.stats().traces <= 1);
  }
}

TEST_CASE("a Variable can take a slice of itself") {
  for (const td::Mode mode : modes) {
    const Variable v{td::tensor({1.F, 2.F, 3.F, 4.F})};
    td::trace([&] { v.assign_slice(0, 1, td::slice(v, 0, 0, 3)); }, mode)();
    CHECK(same(v, {1, 1, 2, 3}));
  }
}
