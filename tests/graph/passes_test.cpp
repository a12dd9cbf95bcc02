// Each rewrite has a case where it fires, and one where it must not.
#include <cmath>

#include "tandem/tests/support/checks.h"

namespace {

// The kernels of `function`'s graph, after checking its results against eager's.
template <class Function, class... Args>
std::string compiled(const Function& function, const Args&... args) {
  td::Graph graph;
  CHECK(relative_error(td::trace(function, keeping(graph))(args...), function(args...)) <= 1e-6);
  return kernels_in(graph);
}

Tensor image() { return td::transpose(td::randn({2, 5, 5, 4}), {0, 3, 1, 2}); }

}  // namespace

TEST_CASE("dead code goes, unless it may fail") {
  CHECK(compiled([](const Tensor& x) { return td::exp(x), td::sum(x); }, image()) == "sum");
  const auto unused_gather =
      td::trace([](const Tensor& x, const Tensor& index) { return td::take(x, index), x; });
  check_error([&] { unused_gather(td::ones({3}), td::tensor({9})); }, {"take", "index 9"});
}

TEST_CASE("equal nodes merge, and nodes that differ in an attribute or a number do not") {
  CHECK(compiled([](const Tensor& x) { return td::sum(x * 2, 1) + td::sum(x * 2, 1); }, image()) ==
        "multiply sum add");
  CHECK(compiled([](const Tensor& x) { return td::sum(x, 2) + td::sum(x, 3); }, image()) ==
        "sum sum add");
  CHECK(same(td::trace([](const Tensor& x) { return td::concat({1 / (x * 0.0), 1 / (x * -0.0)}); })(
                 td::ones({1})),
             {inf, -inf}));
}

TEST_CASE("what depends only on unwritten Variables runs once per version") {
  const Variable w{td::ones({3})};
  const Variable other{td::ones({3})};
  const auto function =
      td::trace([&](const Tensor& x) { return x + td::sum(td::square(w)) + td::sum(other); });
  const auto kernels_for = [&](double expected) {
    const Tensor x = td::zeros({});
    const int64_t before = td::dispatch_counts().kernels;
    const Tensor result = function(x);
    const int64_t kernels = td::dispatch_counts().kernels - before;
    CHECK(same(result, {expected}));
    return kernels;
  };
  CHECK(kernels_for(6) == 4);
  CHECK(kernels_for(6) == 1);
  w.assign(w * 2);
  CHECK(kernels_for(15) == 3);
}

TEST_CASE("batch norm folds into a convolution or a dense layer that only it reads") {
  const td::nn::Conv2d conv(4, 6, 3, {.groups = 2});
  const td::nn::Linear dense(100, 6);
  const td::nn::BatchNorm norm(6);
  for (const auto& [name, variable] : norm.state()) variable.assign(td::rand({6}) + 0.5);
  norm.eval();
  CHECK(compiled([&](const Tensor& x) { return td::relu(norm(conv(x))); }, image()) == "conv2d");
  CHECK(compiled([&](const Tensor& x) { return norm(dense(x)); }, td::randn({3, 100})) == "matmul");
  CHECK(compiled([&](const Tensor& x) { return norm(conv(x)) * conv(x); }, image()) == "conv2d");
  CHECK(compiled([&](const Tensor& x) { return norm(td::relu(conv(x))); }, image()) == "conv2d");
  CHECK(compiled([&](const Tensor& x) { return norm(conv(x)) / td::sum(conv(x)); }, image()) ==
        "conv2d sum fused");
}

TEST_CASE("any short formula joins the product before it, if nothing else reads its parts") {
  static constinit const td::Op bump =
      td::elementwise_op<2>("bump", [](auto a, auto b) { return std::hypot(a, b); });
  const Tensor w = td::randn({4, 4, 3, 3});
  const Tensor bias = td::randn({4, 1, 1});
  const auto conv = [&](const Tensor& x) { return td::conv2d(x, w, {}, {.padding = 1}); };
  const auto kernels = [&](const std::function<Tensor(const Tensor&, const Tensor&)>& formula) {
    return compiled([&](const Tensor& x) { return formula(conv(x), x); }, image());
  };
  using T = const Tensor&;
  for (const td::KernelLibrary library :
       {td::has_onednn() ? td::KernelLibrary::onednn : td::KernelLibrary::builtin,
        td::KernelLibrary::automatic}) {
    td::set_kernel_library(library);
    CHECK(kernels([&](T y, T x) { return td::relu(y + bias + x); }) == "conv2d");
    CHECK(kernels([&](T y, T x) { return td::relu6(y) + x; }) == "conv2d");
    CHECK(kernels([&](T y, T x) { return td::leaky_relu(y + bias) + x; }) == "conv2d");
    CHECK(kernels([&](T y, T x) { return y * td::sigmoid(x) - 1; }) == "conv2d");
    CHECK(kernels([&](T y, T) { return td::silu(td::relu(y) + bias); }) == "conv2d");
    CHECK(kernels([&](T y, T x) { return td::where(y > x, y, bias); }) == "conv2d");
    CHECK(kernels([&](T y, T x) { return td::apply(bump, {y, x}); }) == "conv2d");
    CHECK(kernels([&](T y, T x) { return y + td::transpose(x, {0, 1, 3, 2}); }) == "conv2d");
    const auto gated = [&](T y, T x) {
      const Tensor first = td::exp(y);
      return first * td::tanh(conv(x + 1));
    };
    CHECK(kernels(gated) == "conv2d add conv2d");
    const auto shared = [&](T y, T x) {
      const Tensor other = conv(td::max_pool2d(x, 1));
      return td::concat({y + other, other});
    };
    CHECK(kernels(shared) == "max_pool2d conv2d conv2d concat");

    CHECK(kernels([&](T y, T) { return td::exp(y) / td::sum(y); }) == "conv2d sum fused");
    CHECK(kernels([&](T y, T) { return td::relu(y) / td::sum(td::relu(y)); }) ==
          "conv2d sum divide");
    CHECK(kernels([&](T y, T) { return td::cast(td::exp(y), td::f64); }) == "conv2d cast");

    const td::nn::Linear dense(300, 70);
    for (const Shape& shape : {Shape{3, 50, 300}, {1, 300}, {300}}) {
      CHECK(compiled([&](T x) { return td::gelu(dense(x)); }, td::randn(shape)) == "matmul");
      CHECK(compiled([&](T x) { return td::tanh(dense(x)) * td::exp(dense(x + 1)); },
                     td::randn(shape))
                .ends_with("matmul"));
    }
    CHECK(compiled([](T a, T b) { return td::relu(b + td::matmul(a, a)); }, td::randn({300, 300}),
                   td::randn({300})) == "matmul");
  }
}

TEST_CASE("elementwise ops fuse across broadcasts and dtypes, but not across a reader") {
  const Tensor row = td::randn({5});
  CHECK(compiled(
            [&](const Tensor& x) {
              return td::where(x > row, td::cast(td::tanh(x), td::f16), 2) * 3;
            },
            image()) == "fused");
  CHECK(compiled([](const Tensor& x) { return td::exp(x * 2) / td::sum(td::exp(x * 2)) + 1; },
                 image()) == "fused sum fused");
  const auto long_chain = [](Tensor x) {
    for (int i = 0; i < 45; ++i) x = x * 0.9 + i;
    return x;
  };
  CHECK(compiled(long_chain, image()).starts_with("fused fused fused"));
}

TEST_CASE("an optimizer's update is one pass over each parameter, in its own memory") {
  const Variable w{td::randn({50})};
  const td::nn::Adam adam({w});
  td::Graph graph;
  const auto step =
      td::trace([&](const Tensor& gradient) { adam.step({gradient}); }, keeping(graph));
  const void* buffer = w.value().data();
  for (int i = 0; i < 3; ++i) step(td::randn({50}));
  CHECK(std::ranges::count_if(graph.nodes, [&](const td::Node& node) {
          return graph.values[node.outputs[0]].numel() == 50;
        }) == 1);
  CHECK(w.value().data() == buffer);
}

TEST_CASE("an update that follows a product stays in its Variable's memory") {
  using Update = std::function<Tensor(const Tensor&, const Tensor&)>;
  const Tensor x = td::randn({70, 300});
  for (const Update& update : std::vector<Update>{
           [](const Tensor& w, const Tensor& g) { return w + g; },
           [](const Tensor& w, const Tensor& g) { return w - g; },
           [](const Tensor& w, const Tensor& g) { return td::multiply_add(g, -0.1, w); },
           [](const Tensor& w, const Tensor& g) { return w - (0.1 * g); }}) {
    for (const bool is_turned : {false, true}) {
      const Variable w{td::randn({300, 300})};
      const auto next = [&](const Tensor& rows) {
        const Tensor g = td::matmul(td::swapaxes(rows, 0, 1), rows);
        return update(w, is_turned ? td::swapaxes(td::swapaxes(g, 0, 1), 0, 1) : g);
      };
      const Tensor expected = next(x);
      const void* buffer = w.value().data();
      td::trace([&](const Tensor& rows) { w.assign(next(rows)); })(x);
      CHECK(w.value().data() == buffer);
      CHECK(relative_error(w.value(), expected) <= 1e-6);
    }
  }
}

TEST_CASE("in-place reuse shrinks the arena") {
  const auto function = [](const Tensor& x) { return td::sum(td::exp(x + 1) * 2); };
  const auto arena = [&](bool reuse) {
    const auto traced = td::trace(function, {.fuse_elementwise = false, .reuse_in_place = reuse});
    CHECK(traced(td::full({1024}, -1)).item<float>() == 2048);
    return traced.stats().plan.arena_bytes;
  };
  CHECK(arena(true) == 4096);
  CHECK(arena(false) == 8192);
}

TEST_CASE("a graph prints as text and Graphviz, with its scopes, after each pass") {
  const td::nn::Sequential model{td::nn::Sequential{td::nn::Linear(3, 2)}, td::nn::ReLU()};
  std::vector<std::string> passes;
  td::Graph last;
  const auto function = [&](const Tensor& x) {
    const td::NameScope scope("a \"net\"");
    return td::exp(td::sum(model(x)) * 2);
  };
  td::trace(function, {.on_pass = [&](const std::string& pass, const td::Graph& graph) {
              passes.push_back(pass);
              if (pass != "fuse_loops") last = graph;
            }})(td::ones({1, 3}));
  CHECK(passes.front() == "traced");
  CHECK(passes.back() == "fuse_loops");
  CHECK(td::to_string(last) == R"(%0: f32[1,3] = argument 0
%1: f32[2] = variable 0
%2: f32[2,3] = variable 1
%3: f32[] = constant 2
prelude %4: f32[3,2] = transpose(%2) axes=[1,0]  # a "net"/0/0
%5: f32[1,2] = matmul(%0, %4, %1)  # a "net"/0/0
  epilogue
    t0 = relu(product)
    yield t0
%6: f32[] = sum(%5) axis_mask=3 keepdims=0  # a "net"
%7: f32[] = fused(%6, %3)  # a "net"
    t0 = multiply(in0, in1)
    t1 = exp(t0)
    yield t1
return(%7)
)");
  CHECK(td::to_dot(last).find(
            R"(n5 [label="a \"net\"/0/0\lmatmul\l  epilogue\l    t0 = relu(product)\l)") !=
        std::string::npos);
}

TEST_CASE("a name's control characters are printed as escapes") {
  const auto named = [](const Tensor& x) {
    const td::NameScope scope("a\n\x1b[2J");
    return td::exp(x);
  };
  CHECK(td::to_string(td::graph_of(named, td::ones({1}))).find(R"(# a\n\x1b[2J)") !=
        std::string::npos);
}

TEST_CASE("a convolution with 16-bit weights takes a whole prologue and epilogue") {
  const td::nn::BatchNorm2d before(16);
  const td::nn::BatchNorm2d after(16);
  before.eval();
  after.eval();
  const Variable weight(td::cast(td::randn({16, 16, 1, 1}), td::bf16));
  const auto block = [&](const Tensor& x) {
    const td::Autocast wide(td::f32);
    return td::relu6(after(td::conv2d(td::relu(before(x)), weight)) + x) + x;
  };
  const Tensor x = td::with_memory_order(td::randn({2, 16, 5, 5}), {0, 2, 3, 1});
  CHECK(relative_error(td::trace(block)(x), block(x)) < 1e-6);
}

TEST_CASE("the verifier rejects broken graphs") {
  td::Graph good;
  td::trace([](const Tensor& x) { return td::sum(td::exp(x)); }, keeping(good))(td::ones({3}));
  const auto broken = [&](const std::function<void(td::Graph&)>& damage, const std::string& error) {
    td::Graph graph = good;
    damage(graph);
    check_error([&] { td::verify(graph); }, {error});
  };
  broken([](td::Graph& graph) { std::swap(graph.nodes[0], graph.nodes[1]); },
         "before it is defined");
  broken([](td::Graph& graph) { graph.nodes.push_back(graph.nodes[0]); }, "defined twice");
  broken([](td::Graph& graph) { graph.values[graph.results[0]] = td::Spec(td::f32, {2}); },
         "sum gives f32[]");
  broken([](td::Graph& graph) { graph.nodes[0].in_prelude = true; }, "in the prelude");
}

TEST_CASE("a ReLU and its gradient move to the small side of a max pool, unless others read them") {
  const Tensor x = td::transpose(td::floor(td::randn({2, 7, 7, 3}) * 2), {0, 3, 1, 2});
  for (const bool is_shared : {false, true}) {
    const auto both = [&](const Tensor& input) {
      td::Tape tape;
      tape.watch(input);
      const Tensor y = td::relu(input);
      const Tensor pooled = td::max_pool2d(y, 3, {.stride = 2, .padding = 1});
      const Tensor loss = td::sum(td::cos(pooled + 1)) + (is_shared ? td::sum(y) : td::zeros({}));
      return Tensors{pooled, tape.gradient(loss, input)};
    };
    td::Graph graph;
    const Tensors found = td::trace(both, keeping(graph))(x);
    CHECK(kernels_in(graph).starts_with("max_pool2d") == !is_shared);
    CHECK(kernels_in(graph).ends_with("max_pool2d_gradient") == !is_shared);
    for (const size_t i : {0, 1}) CHECK(relative_error(found[i], both(x)[i]) == 0);
  }
}

TEST_CASE("several max pools in a row, with ReLUs anywhere between, keep their gradients") {
  const Tensor x = td::transpose(td::floor(td::randn({2, 16, 16, 3}) * 2), {0, 3, 1, 2});
  for (unsigned relus = 0; relus < 16; ++relus) {
    const auto gradient = [&](const Tensor& input) {
      td::Tape tape;
      tape.watch(input);
      Tensor y = input;
      for (unsigned place = 0; place < 4; ++place) {
        if (((relus >> place) & 1U) != 0) y = td::relu(y);
        if (place < 3) y = td::max_pool2d(y, 2);
      }
      return tape.gradient(td::sum(td::cos(y + 1)), input);
    };
    CHECK(relative_error(td::trace(gradient)(x), gradient(x)) == 0);
  }
}
