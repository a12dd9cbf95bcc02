// What the loop compiler promises: which programs are one kernel, and what its code may do.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <cfenv>
#include <cmath>
#include <fstream>
#include <sstream>

#include "tandem/tests/support/checks.h"
#include "tandem/tests/support/child.h"

namespace {

using Function = std::function<Tensors(const Tensors&)>;

// Checks it against eager, and gives its count of kernels.
int64_t checked_kernels(const Function& function, const Tensors& inputs, double tolerance = 0) {
  const auto traced = td::trace(function, {.poison_dead_memory = true});
  const Tensors expected = function(inputs);
  const Tensors actual = traced(inputs);
  for (size_t i = 0; i < expected.size(); ++i)
    CHECK(relative_error(actual[i], expected[i]) <= tolerance);
  return traced.stats().plan.kernels;
}

Tensor repeated(int64_t steps, const Tensor& start,
                const std::function<Tensor(const Tensor&)>& step) {
  return td::scan([&](const Tensor& x) { return std::pair{step(x), Tensor()}; }, start, steps)
      .first;
}

// The bytes that no file backs, with these permissions.
int64_t anonymous_bytes(const std::string& permissions) {
  int64_t bytes = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::string range, own, offset, device, inode, path;
    std::istringstream(line) >> range >> own >> offset >> device >> inode >> path;
    if (!own.starts_with(permissions) || !path.empty()) continue;
    bytes +=
        std::stoll(range.substr(range.find('-') + 1), nullptr, 16) - std::stoll(range, nullptr, 16);
  }
  return bytes;
}

// For the rest of this process's life.
bool forbid_executable_pages() {
  std::array<sock_filter, 6> rules{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mprotect, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
      BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, PROT_EXEC, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EACCES),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{rules.size(), rules.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

bool can_generate_code() { return std::string(td::vector_instructions()).starts_with("AVX"); }

}  // namespace

TEST_CASE("a norm and a softmax, written out, are one kernel each") {
  for (const Shape& shape : {Shape{5, 7}, Shape{3, 67, 200}, Shape{20011, 3}, Shape{1, 40000}}) {
    for (const int threads : {1, 2}) {
      td::set_num_threads(threads);
      const Tensors inputs{td::randn(shape) + 3, td::randn({shape.back()})};
      const auto norm = [](const Tensors& x) {
        const Tensor centred = x[0] - td::mean(x[0], -1, true);
        return Tensors{centred * td::rsqrt(td::mean(centred * centred, -1, true) + 1e-5) * x[1]};
      };
      const auto softmax = [](const Tensors& x) {
        const Tensor powers = td::exp(x[0] - td::max(x[0], -1, true));
        return Tensors{powers / td::sum(powers, -1, true)};
      };
      CHECK(checked_kernels(norm, inputs, 1e-6) == 1);
      CHECK(checked_kernels(softmax, inputs, 1e-6) == 1);
      CHECK(checked_kernels(
                [](const Tensors& x) { return Tensors{td::layer_norm(x[0], x[1], x[1])}; }, inputs,
                1e-6) == 1);
      CHECK(checked_kernels(
                [](const Tensors& x) { return Tensors{td::log_softmax(x[0] * x[1], -1)}; }, inputs,
                1e-6) == 1);
    }
  }
  td::set_num_threads(0);
}

TEST_CASE("long formulas on a few thousand elements keep a kernel that has threads") {
  const auto gates = [](const Tensors& x) {
    const Tensor memory = (td::sigmoid(x[0]) * x[1]) + (td::sigmoid(x[1]) * td::tanh(x[0]));
    return Tensors{td::concat({td::tanh(memory) * td::sigmoid(memory), x[0]})};
  };
  td::set_num_threads(2);
  CHECK(checked_kernels(gates, {td::randn({256}), td::randn({256})}, 0) == 1);
  CHECK(checked_kernels(gates, {td::randn({4096}), td::randn({4096})}, 0) == 2);
  td::set_num_threads(0);
}

TEST_CASE("a sum of f32 in a nest still accumulates in 64 bits") {
  for (const int64_t length : {3, 40}) {
    const Tensor x = td::pad(td::tensor({1e8F, 1.F, -1e8F}), {{0, length - 3}});
    CHECK(td::trace([](const Tensor& y) { return td::sum(y * 2) + 1; })(x).item<float>() == 3);
  }
}

TEST_CASE("a stencil in a loop matches a plain loop, for odd and even counts") {
  constexpr int64_t side = 37;
  const Tensor start = td::randn({side, side}, td::f64);
  for (const int64_t steps : {1, 4, 7}) {
    const auto diffuse = [&](const Tensor& u) {
      const auto at = [&](int64_t row, int64_t column) {
        return td::slice(td::slice(u, 0, row, side - 2 + row), 1, column, side - 2 + column);
      };
      return u + td::pad(0.1 * (at(0, 1) + at(2, 1) - at(1, 0) - at(1, 2)), {{1, 1}, {1, 1}});
    };
    Values expected = values(start);
    for (int64_t step = 0; step < steps; ++step) {
      const Values u = expected;
      for (int64_t i = side; i < (side - 1) * side; ++i) {
        if (i % side != 0 && i % side != side - 1)
          expected[i] += 0.1 * (u[i - side] + u[i + side] - u[i - 1] - u[i + 1]);
      }
    }
    const auto traced = td::trace([&](const Tensor& u) { return repeated(steps, u, diffuse); });
    CHECK(relative_error(values(traced(start)), expected) < 1e-15);
    CHECK(traced.stats().plan.kernels == 1);
  }
}

TEST_CASE("a padded tensor may be read by an op whose result is padded again") {
  checked_kernels(
      [](const Tensors& x) { return Tensors{td::pad(td::pad(x[0], {{1, 1}}) + 2, {{1, 1}}) + 1}; },
      {td::randn({300})});
}

TEST_CASE("scalars that share a formula keep their own values, also past its range") {
  Tensors angles;
  for (const float angle : {0.1F, -2.F, 1e9F, 0.F, inf, 3.F, -7e5F, 4.F, 5.F, not_a_number, 6.F})
    angles.push_back(td::tensor(angle));
  const auto each = [](Tensors x) {
    for (Tensor& angle : x) angle = td::tanh(td::sin(angle) * td::cos(angle));
    return x;
  };
  CHECK(checked_kernels(each, angles) == 1);
}

TEST_CASE("no nest holds more products of matrices than have room in the registers" *
          doctest::skip(!can_generate_code())) {
  const Function function = [](const Tensors& x) {
    Tensors products;
    for (size_t i = 1; i < x.size(); ++i) products.push_back(td::matmul(x[0], x[i]));
    return products;
  };
  Tensors inputs;
  for (int i = 0; i < 5; ++i) inputs.push_back(td::randn({32, 32}));
  CHECK(checked_kernels(function, inputs, 1e-6) == 1);
  td::Graph graph;
  td::trace(function, keeping(graph, true))(inputs);
  std::istringstream lines(td::to_string(graph));
  int nests = 0;
  for (std::string line; std::getline(lines, line);)
    nests += line.find("i2 < 32") != std::string::npos ? 1 : 0;
  CHECK(nests == 2);
}

TEST_CASE("a loop's nests are printed") {
  td::Graph graph;
  const auto decay = [](const Tensor& x) {
    return repeated(10, x, [](const Tensor& y) { return y - td::max(y) * 0.5; });
  };
  td::trace(decay, keeping(graph, true)).prepare(Shape{64});
  CHECK(td::to_string(graph).find(R"(
    for n0 < 10:
      for i0 < 64 in vectors:
        tmp1 = reduce maximum(tmp0[i0])
      t0 = multiply(tmp1, 0.5)
      tmp2 = t0
      for i0 < 64 in vectors:
        t1 = subtract(tmp0[i0], tmp2)
        tmp0[i0] = t1
)") != std::string::npos);
}

TEST_CASE("an exception from a user's op passes through generated code") {
  static constexpr td::Op strict = td::elementwise_op<1>("strict", [](auto x) {
    if (x < 0) throw std::domain_error("negative");
    return x;
  });
  const auto traced = td::trace([](const Tensor& x) { return td::apply(strict, {x - 1}) * 2; });
  CHECK_THROWS_AS(traced(td::tensor({0.F})), std::domain_error);
  CHECK(traced(td::tensor({3.F})).item<float>() == 4);
  const auto endless = td::trace([](const Tensor& start) {
    return td::while_loop([](const Tensor& x) { return x < 10; },
                          [](const Tensor& x) { return td::apply(strict, {x - 1}); }, start);
  });
  CHECK_THROWS_AS(endless(td::tensor(3.F)), std::domain_error);
}

TEST_CASE("code is never writable, is shared, and is freed with its last trace" *
          doctest::skip(!can_generate_code())) {
  const auto function = [](const Tensor& x) { return td::sin(x * 17.25) + x; };
  const int64_t before = anonymous_bytes("r-x");
  {
    const auto first = td::trace(function);
    first.prepare(Shape{19});
    const int64_t with_one = anonymous_bytes("r-x");
    CHECK(with_one > before);
    const auto second = td::trace(function);
    second.prepare(Shape{19});
    CHECK(anonymous_bytes("r-x") == with_one);
    CHECK(anonymous_bytes("rwx") == 0);
    td::trace(function, {.generate_code = false}).prepare(Shape{23});
    CHECK(anonymous_bytes("r-x") == with_one);
  }
  CHECK(anonymous_bytes("r-x") == before);
}

TEST_CASE("a host that forbids generated code gets the same bits") {
  if (!holds_in_child(forbid_executable_pages)) {
    MESSAGE("skipped: this system has no seccomp filters");
    return;
  }
  const Tensor weight = td::randn({24, 24});
  const auto function = [&](const Tensor& start) {
    return repeated(5, start,
                    [&](const Tensor& x) { return td::softmax(td::matmul(x, weight), -1); });
  };
  const Tensor x = td::randn({3, 24});
  const Values expected = values(td::trace(function)(x));
  CHECK(holds_in_child([&] {
    const int64_t before = anonymous_bytes("r-x");
    const auto traced = td::trace(function);
    return forbid_executable_pages() && values(traced(x)) == expected &&
           anonymous_bytes("r-x") == before;
  }));
}

TEST_CASE("the smallest f16s round to nearest, whatever the rounding mode") {
  const Tensor x =
      td::tensor({0x1p-26F, 0x1p-25F, 0x1.1p-25F, 0x1.8p-24F, -0x1.4p-23F, 0x1.ffep-15F});
  const Values expected{0, 0, 0x1p-24, 0x1p-23, -0x1p-23, 0x1p-14};
  const auto round = [](const Tensor& y) { return td::cast(td::cast(y, td::f16), td::f32); };
  for (const int mode : {FE_UPWARD, FE_TOWARDZERO, FE_TONEAREST}) {
    std::fesetround(mode);
    CHECK(values(round(x)) == expected);
    CHECK(values(td::trace(round)(x)) == expected);
  }
}

TEST_CASE("a large reduction may take in axes of size 1") {
  const auto sums = [](const Tensors& x) {
    return Tensors{td::sum(x[0], {1, 3}) * 2, td::max(x[1], 1) * 2};
  };
  checked_kernels(sums, {td::randn({8192, 1, 1, 8}), td::randn({40000, 1, 1})}, 1e-7);
}

TEST_CASE("carries that move along a line, or round a ring, keep their order") {
  const auto rotate = [](const Tensors& start) {
    const auto turn = [](Tensors state) {
      std::rotate(state.begin(), state.begin() + 1, state.begin() + 30);
      std::swap(state[30], state[31]);
      state.insert(state.begin() + 32, state[0] + state.back());
      state.pop_back();
      return std::pair{state, Tensor()};
    };
    return td::scan(turn, start, 7).first;
  };
  // The larger has more than the stack may hold.
  for (const int count : {60, 2500})
    CHECK(checked_kernels(rotate, td::split(td::randn({count}), count)) == 1);
}

TEST_CASE("the pieces of an unrolled loop share their code" * doctest::skip(!can_generate_code())) {
  const auto code_for = [](int steps) {
    const auto traced = td::trace([&](Tensor x) {
      for (int step = 0; step < steps; ++step) x = td::tanh(x - td::mean(x)) * 1.5;
      return x;
    });
    const int64_t before = anonymous_bytes("r-x");
    traced.prepare(Shape{20});
    return anonymous_bytes("r-x") - before;
  };
  CHECK(code_for(4000) < 2 * code_for(500));
}
