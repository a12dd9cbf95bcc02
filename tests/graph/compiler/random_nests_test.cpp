// Seeded programs of every dtype, with awkward sizes and values, through the loop compiler.
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <deque>
#include <random>

#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/prepare.h"
#include "tandem/tests/support/checks.h"

namespace {

// It makes the same choices on each run.
class Author {
 public:
  /// An exact program reduces only small whole numbers, so no order of summing changes a bit.
  Author(unsigned seed, bool is_exact) : random_(seed * 2654435761U + 1), is_exact_(is_exact) {
    constexpr std::array sizes{1, 2, 3, 3, 4, 4, 5, 7, 8, 9, 13, 16, 17, 24, 31, 33, 50, 70};
    for (int64_t& side : sides_) side = sizes[draw(sizes.size())];
    dtype_ = draw(3) == 0 ? td::f64 : td::f32;
    is_large_ = draw(24) == 0;
  }

  Tensors inputs() {
    constexpr std::array<double, 8> awkward{0,     -0., HUGE_VAL, -HUGE_VAL, not_a_number,
                                            1e-42, 3e7, -1e30};
    Tensors all;
    for (int i = 0; i < 3; ++i) {
      const Shape shape = any_shape();
      Values list(td::Spec(td::f32, shape).numel());
      const bool is_awkward = draw(4) == 0;
      for (double& x : list)
        x = is_awkward && draw(8) == 0 ? awkward[draw(8)]
                                       : std::normal_distribution(0., 2.)(random_);
      const Tensor input = td::cast(td::tensor(list, shape), dtype_);
      all.push_back(draw(5) == 0 ? td::transpose(input) : input);
    }
    return all;
  }

  Tensors run(Tensors values, int depth = 0) {
    const size_t given = values.size();
    for (int64_t left = 2 + draw(depth == 0 ? 20 : 8); left > 0; --left) {
      const Tensor a = pick(values);
      const Tensor b = pick(values);
      if (depth < 2 && !is_large_ && draw(12) == 0) {
        for (const Tensor& result : control({a, b, pick(values)}, depth)) values.push_back(result);
      } else {
        values.push_back(draw(2) == 0 ? pointwise(a, b) : reshaping(a, b));
      }
      if (values.back().rank() > 4 || values.back().numel() > (is_large_ ? 200'000 : 8000))
        values.back() = a;
    }
    Tensors results{values.back()};
    std::copy_if(values.begin() + static_cast<ptrdiff_t>(given), values.end(),
                 std::back_inserter(results), [&](const Tensor&) { return draw(5) == 0; });
    return results;
  }

 private:
  int64_t draw(size_t count) { return static_cast<int64_t>(random_() % count); }
  int axis(const Tensor& x) {
    return static_cast<int>(is_large_ && draw(3) != 0 ? x.rank() - 1 : draw(x.rank()));
  }
  Tensor pick(const Tensors& values) {
    return values[values.size() - 1 - draw(draw(2) == 0 ? values.size() : 2)];
  }

  Shape any_shape() {
    if (is_large_) {
      Shape shape{3, 1 + (11000 / sides_[0]), sides_[0]};
      if (sides_[1] < 5) shape.insert(static_cast<int>(sides_[1]) - 1, 1);
      return shape;
    }
    Shape shape;
    for (int64_t rank = draw(4); rank > 0 && td::Spec(td::f32, shape).numel() < 100; --rank)
      shape.push_back(sides_[draw(3)]);
    return shape;
  }

  // A view of `x` that broadcasts to `shape`.
  Tensor along(Tensor x, const Shape& shape) {
    while (x.rank() > shape.size()) x = td::squeeze(td::slice(x, 0, x.size(0) - 1, x.size(0)), 0);
    for (int own = 0; own < x.rank(); ++own) {
      const int64_t wanted = shape[own + shape.size() - x.rank()];
      const int64_t length = x.size(own) >= wanted ? wanted : 1;
      const int64_t begin = draw(x.size(own) - length + 1);
      if (length != x.size(own)) x = td::slice(x, own, begin, begin + length);
    }
    return x;
  }

  Tensor like(const Tensor& x, const Tensor& model) {
    return td::broadcast_to(td::cast(along(x, model.shape()), model.dtype()), model.shape());
  }
  Tensor real(const Tensor& x) { return td::is_float(x.dtype()) ? x : td::cast(x, dtype_); }
  Tensor summable(const Tensor& x) const {
    return is_exact_ && td::is_float(x.dtype()) ? td::floor(td::clip(x, -8, 8)) : x;
  }

  Tensor pointwise(const Tensor& first, const Tensor& second) {
    static constexpr td::Op users =
        td::elementwise_op<2>("mine", [](auto x, auto y) { return x - (y * 3); });
    constexpr std::array<Tensor (*)(const Tensor&), 17> unary{
        td::sqrt,    td::rsqrt, td::exp,  td::expm1,    td::log,   td::log1p,
        td::sin,     td::cos,   td::tan,  td::erf,      td::floor, td::tanh,
        td::sigmoid, td::relu,  td::gelu, td::softplus, td::isnan};
    const Tensor a = first.dtype() == td::boolean && draw(2) == 0 ? real(first) : first;
    const Tensor b = along(second, a.shape());
    if (a.dtype() == td::boolean) {
      if (draw(3) == 0) return draw(2) == 0 ? a < like(b, a) : a <= like(b, a);
      return draw(2) == 0 ? td::where(a, b, like(first, b))
                          : td::logical_or(td::logical_not(a), a == td::cast(b, td::boolean));
    }
    switch (draw(20)) {
      case 0: return a + b;
      case 1: return a - b;
      case 2: return a * b;
      case 3: return a / b;
      case 4: return a / (draw(2) == 0 ? 16 : 3);
      case 5: return draw(2) == 0 ? td::maximum(a, b) : td::minimum(b, a);
      case 6: return draw(2) == 0 ? td::clip(a, 0, 2) : td::maximum(1, a);
      case 7: return draw(2) == 0 ? a < b : a >= b;
      case 8: return td::where(draw(2) == 0 ? a == b : a != 1, b, a);
      case 9: return td::cast(a, td::all_dtypes[draw(td::all_dtypes.size())]);
      case 10: return td::cast(a, dtype_);
      case 11: return td::multiply_add(a, b, a);
      case 12: return draw(2) == 0 ? -a : td::abs(a);
      case 13: return draw(2) == 0 ? td::square(a) : td::sign(a);
      case 14: return draw(2) == 0 ? td::pow(a, b) : td::fmod(a, b);
      case 15:
        return draw(2) == 0 ? td::atan2(a, b) : td::apply(users, {real(a), like(b, real(a))});
      default: return unary[draw(unary.size())](a);
    }
  }

  Tensor reduced(const Tensor& x) {
    const td::Axes axes = !is_large_ && draw(5) == 0 ? td::Axes() : td::Axes(axis(x));
    const bool keeps = draw(is_large_ ? 4 : 2) != 0;
    switch (draw(6)) {
      case 0: return td::max(x, axes, keeps) + 0;  // Either zero may be the largest.
      case 1: return td::min(x, axes, keeps) + 0;
      case 2: return td::mean(summable(x), axes, keeps);
      case 3: return is_exact_ ? td::any(x, axes, keeps) : td::var(x, axes, keeps);
      default: return td::sum(summable(x), axes, keeps);
    }
  }

  // Each element and its neighbour along `at`, with an edge of zeros or of the other end.
  Tensor stencil(const Tensor& x, int at) {
    const int64_t length = x.size(at);
    if (length == 1) return x;
    const Tensor inner = td::slice(x, at, 1, length) - td::slice(x, at, 0, length - 1);
    const Tensor edge = td::slice(x, at, 0, 1);
    const Tensor whole = td::concat({inner, draw(2) == 0 ? edge : td::zeros_like(edge)}, at);
    return draw(3) == 0 ? whole : whole * 0.5 + (draw(2) == 0 ? x : td::ones_like(x));
  }

  Tensor reshaping(const Tensor& a, const Tensor& b) {
    if (a.rank() == 0) return td::stack({a, like(b, a), a});
    const int at = axis(a);
    const int64_t begin = draw(a.size(at));
    switch (draw(14)) {
      case 0: return td::swapaxes(a, at, -1);
      case 1: return td::slice(a, at, begin, begin + 1 + draw(a.size(at) - begin), 1 + draw(2));
      case 2: return is_large_ ? a : td::flatten(a, at);
      case 3: return td::concat({td::slice(like(b, a), at, begin, a.size(at)), a}, at);
      case 4: return td::stack({a, like(b, a)}, static_cast<int>(draw(a.rank() + 1)));
      case 5: return is_large_ ? a : real(td::expand_dims(a, 0)) - td::expand_dims(a, 1);
      case 6:
        return is_exact_      ? a
               : draw(2) == 0 ? td::softmax(real(a), at)
                              : td::log_softmax(real(a), at);
      case 7: {
        const Tensor left = summable(td::cast(a, dtype_));
        const Tensor right = td::broadcast_to(td::cast(along(b, {sides_[1], a.size(-1)}), dtype_),
                                              {sides_[1], a.size(-1)});
        return td::matmul(left, td::transpose(summable(right))) + 1;
      }
      case 8: {
        const Tensor x = real(a);
        td::Tape tape;
        tape.watch(x);
        const Tensor part = td::slice(x, at, begin, a.size(at));
        return tape.vjp({part, td::slice(x, at, 0, 1)},
                        {like(b, part), like(b, td::slice(x, at, 0, 1))}, {x})[0];
      }
      case 9: return stencil(real(a), at);
      case 10: return stencil(stencil(real(a), at), axis(a));
      default: return reduced(a);
    }
  }

  // A body is written once, and an eager loop runs it again.
  Tensors control(const Tensors& start, int depth) {
    const auto seed = random_();
    const auto body = [&](const Tensors& carries, const Tensor& item, unsigned variant = 0) {
      Author own = *this;
      own.random_.seed(seed + variant);
      Tensors values = carries;
      values.insert(values.begin(), {start[2], item});
      Tensors made = own.run(values, depth + 1);
      made.insert(made.end(), carries.begin(), carries.end());
      return std::pair{
          Tensors{own.like(made[0], start[0]), own.like(made[own.draw(made.size())], start[1])},
          made[own.draw(made.size())]};
    };
    const Tensors carries{start[0], start[1]};
    const Tensor flag = td::reshape(along(start[2], {}), {}) > 0;
    switch (draw(3)) {
      case 0: {
        const Tensor xs = start[2].rank() == 0 ? td::stack({start[2], start[2]}) : start[2];
        auto [last, ys] =
            td::scan([&](const Tensors& own, const Tensor& x) { return body(own, x); }, carries,
                     td::slice(xs, 0, 0, 5));
        last.push_back(ys);
        return last;
      }
      case 1:
        return td::cond(
            flag, [&] { return body(carries, flag).first; },
            [&] { return body(carries, flag, 1).first; });
      default: {
        using State = std::pair<Tensors, Tensor>;
        return td::while_loop([](const State& own) { return own.second < 3; },
                              [&](const State& own) {
                                return State{body(own.first, own.second).first, own.second + 1};
                              },
                              State{carries, td::cast(flag, td::i64) * (1 + draw(3))})
            .first;
      }
    }
  }

  std::mt19937 random_;
  bool is_exact_;
  bool is_large_;
  td::DType dtype_;
  std::array<int64_t, 3> sides_{};
};

// Empty if they have the same bits. Any NaN is like any other.
std::string difference(const Tensors& actual, const Tensors& expected) {
  const auto is_same = [](double x, double y) {
    return std::isnan(x) ? std::isnan(y) : std::bit_cast<uint64_t>(x) == std::bit_cast<uint64_t>(y);
  };
  for (size_t i = 0; i < expected.size(); ++i) {
    if (actual[i].shape() != expected[i].shape() || actual[i].dtype() != expected[i].dtype() ||
        !std::ranges::equal(values(actual[i]), values(expected[i]), is_same))
      return "result " + std::to_string(i) + " is " + to_string(actual[i]) + "\nfor " +
             to_string(expected[i]);
  }
  return "";
}

// Zeros that touch a page that may not be read or written, at one end or the other.
class Guarded {
 public:
  Guarded(int64_t bytes, bool ends_at_guard)
      : bytes_(((bytes + page() - 1) / page() * page()) + (2 * page())),
        pages_(static_cast<std::byte*>(
            mmap(nullptr, bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))),
        data(ends_at_guard ? pages_ + bytes_ - page() - bytes : pages_ + page()) {
    REQUIRE(mprotect(pages_ + page(), bytes_ - (2 * page()), PROT_READ | PROT_WRITE) == 0);
  }
  ~Guarded() { munmap(pages_, bytes_); }
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;

 private:
  static int64_t page() { return sysconf(_SC_PAGESIZE); }
  int64_t bytes_;
  std::byte* pages_;

 public:
  std::byte* const data;
};

// Gives how many kernels it ran.
int run_between_guards(const td::Graph& graph) {
  const td::detail::Override<bool> generated(td::detail::context.generates_code, true);
  int count = 0;
  for (const td::Node& node : graph.nodes) {
    if (std::string(node.op->name) != "fused") continue;
    const std::vector<td::Spec> inputs = graph.specs_of(node.inputs);
    const std::vector<td::Spec> outputs = graph.specs_of(node.outputs);
    const td::KernelPtr kernel =
        td::detail::prepare_kernel({*node.op, inputs, node.attrs}, outputs);
    for (const bool ends_at_guard : {false, true}) {
      std::deque<Guarded> blocks;
      std::vector<void*> pointers;
      for (const auto* specs : {&inputs, &outputs}) {
        for (const td::Spec& spec : *specs) {
          const int64_t bytes = td::memory_extent(spec) * td::size_of(spec.dtype());
          pointers.push_back(blocks.emplace_back(bytes, ends_at_guard).data);
        }
      }
      kernel->run({pointers.data(), pointers.data() + inputs.size(),
                   blocks.emplace_back(kernel->workspace_bytes, ends_at_guard).data});
    }
    ++count;
  }
  return count;
}

unsigned number_from(const char* name, unsigned usual) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoul(text) : usual;
}

}  // namespace

TEST_CASE("machine code gives the interpreter's bits, and eager's, and stays in bounds") {
  const unsigned first = number_from("TANDEM_FIRST_PROGRAM", 0);
  const unsigned count = number_from("TANDEM_RANDOM_PROGRAMS", 600);
  unsigned kernels = 0;
  for (unsigned seed = first; seed < first + count; ++seed) {
    const bool is_exact = seed % 2 == 0;
    Author author(seed, is_exact);
    const Tensors inputs = author.inputs();
    const auto program = [&](const Tensors& x) { return Author(author).run(x); };
    td::Graph graph;
    td::TraceOptions options = keeping(graph, true);
    options.fuse_epilogues = seed % 4 < 2;
    INFO("seed ", seed);
    const Tensors generated = td::trace(program, options)(inputs);
    options.generate_code = false;
    CHECK_MESSAGE(difference(generated, td::trace(program, options)(inputs)) == "",
                  to_string(graph));
    if (is_exact) CHECK_MESSAGE(difference(generated, program(inputs)) == "", to_string(graph));
    kernels += run_between_guards(graph);
  }
  CHECK(kernels > count / 2);
}
