// What the passes and the kernels save in loops and branches.
#include "tandem/graph/internal/control_ops.h"
#include "tandem/tests/graph/control_support.h"

namespace {

std::string kernels_in_body(const td::Node& node, size_t body = 0) {
  return kernels_in(td::detail::bodies_of(node.attrs)[body]);
}

}  // namespace

TEST_CASE("work that no step changes leaves every loop around it, and bodies are fused") {
  const Program program = [](const Tensors& in) {
    const auto outer = [&](const Tensors& c) {
      const auto inner = [&](const Tensor& x) {
        return std::pair{td::sin(x) * td::sum(c[1]) + td::cumsum(c[0], 0), Tensor()};
      };
      return std::pair{Tensors{td::scan(inner, c[0], 2).first, c[1]}, Tensor()};
    };
    return td::scan(outer, in, 3).first;
  };
  const Tensors inputs{td::randn({4}), td::transpose(td::slice(td::randn({4, 4}), 1, 0, 2))};
  check_modes(program, inputs);
  const td::Graph graph = optimised(program, inputs);
  CHECK(kernels_in(graph) == "copy sum scan");
  const td::Node outer = nodes_named(graph, "scan")[0];
  CHECK(outer.outputs.size() == 1);
  CHECK(kernels_in_body(outer) == "cumsum scan");
  CHECK(kernels_in_body(td::detail::bodies_of(outer.attrs)[0].nodes.back()) == "fused");
}

TEST_CASE("a check or a while_loop stays in a loop that may not run it") {
  const Program program = [](const Tensors& in) {
    const auto step = [&](const Tensor& s) {
      const Tensor endless = td::while_loop([](const Tensor& v) { return v < 0; },
                                            [](const Tensor& v) { return v * 2; }, in[0]);
      return s - td::take(in[1], in[2]) - td::sum(in[1]) - endless;
    };
    return Tensors{td::while_loop([](const Tensor& s) { return s > 0; }, step, in[0])};
  };
  const Tensors inputs{td::tensor(-1.F), td::ones({2}), index_of(9)};
  CHECK(same(check_modes(program, inputs)[0], {-1}));
  CHECK(same(check_modes(program, {td::tensor(4.F), inputs[1], index_of(1)})[0], {-3}));
  CHECK(kernels_in(optimised(program, inputs)) == "sum while_loop");
}

TEST_CASE("dead carries, sequences, captures, ys and results go, through nested bodies too") {
  const Program program = [](const Tensors& in) {
    const auto step = [&](const Tensors& c, const Tensors& x) {
      const Tensors both = td::cond(
          td::sum(c[1]) > 0, [&] { return Tensors{-c[0], c[2] * in[2]}; },
          [&] { return Tensors{c[0] + x[0], x[1]}; });
      return std::pair{Tensors{both[0], td::sin(c[1]), both[1]}, Tensors{both[1], c[1]}};
    };
    td::scan(step, {in[2], in[2], in[2]}, {in[1], in[0]});
    return Tensors{td::scan(step, {in[2], -in[2], in[2]}, {in[0], in[1]}).first[0]};
  };
  const Tensors inputs{td::randn({5, 2}), td::randn({5, 2}), td::randn({2})};
  check_modes(program, inputs);
  const std::vector<td::Node> scans = nodes_named(optimised(program, inputs), "scan");
  REQUIRE(scans.size() == 1);
  CHECK((scans[0].inputs.size() == 3 && scans[0].outputs.size() == 2));
  const td::Node branch = nodes_named(td::detail::bodies_of(scans[0].attrs)[0], "cond")[0];
  CHECK((branch.inputs.size() == 3 && branch.outputs.size() == 1));
}

TEST_CASE("a loop on constants alone is folded") {
  const Program program = [](const Tensors& in) {
    const auto step = [](const Tensors& c) { return std::pair{Tensors{c[0] * c[1], c[1]}, c[0]}; };
    return Tensors{in[0] + td::scan(step, {td::tensor(1.F), td::tensor(2.F)}, 3).second};
  };
  CHECK(same(check_modes(program, {td::ones({})})[0], {2, 3, 5}));
  CHECK(kernels_in(optimised(program, {td::ones({})})) == "add");
}

TEST_CASE("a weight is packed once for all steps") {
  const Tensor weight = td::randn({64, 64});
  const auto kernels = [&](int steps) {
    const auto traced = td::trace(
        [&](const Tensor& x, const Tensor& w) {
          const auto step = [&](const Tensor& h) { return std::pair{td::matmul(h, w), Tensor()}; };
          return td::scan(step, x, steps).first;
        },
        {.fuse_loops = false});
    const Tensor x = td::randn({64, 64});
    const int64_t before = td::dispatch_counts().kernels;
    traced(x, weight);
    return td::dispatch_counts().kernels - before;
  };
  CHECK(kernels(9) - kernels(4) == 5);
}

TEST_CASE("slices assigned in a loop or a branch need no second buffer") {
  const Variable cache(td::zeros({1000, 256}));
  const auto fill = td::trace([&](const Tensor& rows) {
    const auto step = [&](const Tensor& place, const Tensor& row) {
      const Tensor before = td::slice_at(cache, 0, place, 1);
      cache.assign_slice(0, place, before + row);
      td::cond(place > 1, [&] { cache.assign_slice(0, place + 10, before - row); }, [] {});
      return std::pair{place + 1, Tensor()};
    };
    td::scan(step, index_of(0), rows);
  });
  fill(td::ones({4, 256}));
  CHECK(same(td::slice(td::mean(cache, 1), 0, 0, 15),
             {1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, -1, -1, 0}));
  CHECK(fill.stats().plan.arena_bytes < cache.spec().bytes() / 10);
}

TEST_CASE("the verifier looks into bodies") {
  const td::Graph graph = td::graph_of(
      [](const Tensor& x) {
        return td::cond(td::sum(x) > 0, [&] { return -x; }, [&] { return x; });
      },
      td::ones({2}));
  const auto damaged = [&](const std::function<void(td::Graph&)>& damage) {
    td::Graph copy = graph;
    td::detail::edit_bodies(copy.nodes.back(), damage);
    td::verify(copy);
  };
  check_error([&] { damaged([](td::Graph& body) { body.nodes.clear(); }); },
              {"before it is defined"});
  check_error(
      [&] { damaged([](td::Graph& body) { body.arguments.push_back(body.add_value({})); }); },
      {"cond:", "inputs"});
}
