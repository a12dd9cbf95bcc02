#include "tandem/bench/micro/op_samples.h"

#include <cmath>
#include <map>

#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/internal/fused.h"
#include "tandem/ops/internal/statistics.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

using In = const TensorList&;
using Makers = std::map<std::string, std::function<OpSample(int64_t)>>;

// Away from 0, so that every function is defined.
Tensor positive(const Shape& shape) { return rand(shape) + 0.5; }

int64_t side(int64_t elements) { return std::max<int64_t>(std::llround(std::sqrt(elements)), 1); }

Tensor matrix(int64_t elements) { return positive({side(elements), side(elements)}); }

Tensor image(int64_t elements) {
  const int64_t channels = std::min<int64_t>(elements, 16);
  return transpose(positive({1, side(elements / channels), side(elements / channels), channels}),
                   {0, 3, 1, 2});
}

Tensor filters_for(const Tensor& x) { return positive({x.size(1), x.size(1), 3, 3}); }

void add_elementwise(Makers& makers) {
  const auto on_vectors = [&](const char* name, int arity, Tensor (*call)(In),
                              bool has_gradient = true) {
    makers[name] = [=](int64_t n) {
      OpSample sample{{}, call, has_gradient};
      for (int i = 0; i < arity; ++i) sample.inputs.push_back(positive({n}));
      return sample;
    };
  };
  using Unary = std::pair<const char*, Tensor (*)(const Tensor&)>;
  for (const Unary& op : std::initializer_list<Unary>{{"negative", negative},
                                                      {"abs", abs},
                                                      {"sign", sign},
                                                      {"square", square},
                                                      {"sqrt", sqrt},
                                                      {"rsqrt", rsqrt},
                                                      {"exp", exp},
                                                      {"log", log},
                                                      {"log1p", log1p},
                                                      {"sin", sin},
                                                      {"cos", cos},
                                                      {"erf", erf},
                                                      {"floor", floor},
                                                      {"relu", relu},
                                                      {"sigmoid", sigmoid},
                                                      {"tanh", tanh},
                                                      {"stop_gradient", stop_gradient}}) {
    makers[op.first] = [op](int64_t n) {
      return OpSample{{positive({n})}, [op](In x) { return op.second(x[0]); }};
    };
  }
  using Binary = std::pair<const char*, Tensor (*)(const Operand&, const Operand&)>;
  for (const Binary& op : std::initializer_list<Binary>{{"add", add},
                                                        {"subtract", subtract},
                                                        {"multiply", multiply},
                                                        {"divide", divide},
                                                        {"pow", pow},
                                                        {"truncate_divide", truncate_divide},
                                                        {"fmod", fmod},
                                                        {"maximum", maximum},
                                                        {"minimum", minimum},
                                                        {"equal", equal},
                                                        {"not_equal", not_equal},
                                                        {"less", less},
                                                        {"less_equal", less_equal}}) {
    makers[op.first] = [op](int64_t n) {
      return OpSample{{positive({n}), positive({n})}, [op](In x) { return op.second(x[0], x[1]); }};
    };
  }
  on_vectors("multiply_add", 3, [](In x) { return multiply_add(x[0], x[1], x[2]); });
  on_vectors("pow_slope", 2, [](In x) { return apply(ops::pow_slope, {x[0], x[1]}); });
  on_vectors("normalise", 4, [](In x) { return apply(ops::normalise, {x[0], x[1], x[2], x[3]}); });
  on_vectors("relu_gradient", 2, [](In x) { return apply(ops::relu_gradient, {x[0], x[1]}); });
  on_vectors("leaky_relu", 1, [](In x) { return leaky_relu(x[0]); });
  on_vectors("leaky_relu_gradient", 3,
             [](In x) { return apply(ops::leaky_relu_gradient, {x[0], x[1], x[2]}); });
  on_vectors("cast", 1, [](In x) { return cast(x[0], f64); });
  on_vectors("copy", 1, [](In x) { return apply(ops::copy, {x[0]}, {0}); });
  on_vectors("transfer", 1, [](In x) { return apply(ops::transfer, {x[0]}, {cpu().word()}); });
  on_vectors("sum", 1, [](In x) { return sum(x[0]); });
  on_vectors("mean", 1, [](In x) { return mean(x[0]); });
  on_vectors("variance", 1, [](In x) { return var(x[0]); });
  on_vectors("inverse_deviation", 1,
             [](In x) { return detail::inverse_deviation(x[0], {}, 1e-5); });
  on_vectors("sum_squares", 1, [](In x) { return detail::sum_squares(x[0]); });
  on_vectors("max", 1, [](In x) { return max(x[0]); });
  on_vectors("min", 1, [](In x) { return min(x[0]); });
  on_vectors("argmax", 1, [](In x) { return argmax(x[0]); });
  on_vectors("argmin", 1, [](In x) { return argmin(x[0]); });
  on_vectors("cumsum", 1, [](In x) { return apply(ops::cumsum, {x[0]}, {0}); });
  on_vectors("top_indices", 1, [](In x) { return apply(ops::top_indices, {x[0]}, {1, 1}); });
  makers["non_max_suppression"] = [](int64_t n) {
    const Tensor corners = positive({1, n, 2});
    return OpSample{{concat({corners, corners + 0.2}, 2), rand({1, n, 1})},
                    [](In x) { return non_max_suppression(x[0], x[1]); },
                    false};
  };
  on_vectors("softmax", 1, [](In x) { return softmax(x[0]); });
  on_vectors("log_softmax", 1, [](In x) { return log_softmax(x[0]); });
  on_vectors("reshape", 1, [](In x) { return reshape(x[0], {1, -1}); });
  on_vectors("transpose", 1, [](In x) { return transpose(x[0]); });
  on_vectors("broadcast_to", 1, [](In x) { return broadcast_to(x[0], {2, x[0].numel()}); });
  on_vectors("slice", 1, [](In x) { return slice(x[0], 0, x[0].numel() / 2, x[0].numel()); });
  on_vectors("concat", 2, [](In x) { return concat(x); });
  makers["where"] = [](int64_t n) {
    return OpSample{{positive({n}) > 1, positive({n}), positive({n})},
                    [](In x) { return where(x[0], x[1], x[2]); }};
  };
  makers["fused"] = [](int64_t n) {
    const auto program =
        std::make_shared<Program>(Program{2,
                                          {{&ops::multiply, {0, 1}, f32}, {&ops::relu, {2}, f32}},
                                          {3},
                                          Spec(f32, {n}, default_device())});
    // Never freed: a cached kernel is known by its program's address.
    static std::vector<std::shared_ptr<Program>> programs;
    programs.push_back(program);
    return OpSample{{positive({n}), positive({n})},
                    [program](In x) {
                      return apply(ops::fused, {x[0], x[1]}, Attrs::of(FusedAttrs{program.get()}));
                    },
                    false};
  };
}

void add_indexing(Makers& makers) {
  const auto offset = [] { return tensor<int64_t>({0}, {}); };
  makers["gather"] = [](int64_t n) {
    return OpSample{{positive({n}), randint(0, n, {n})},
                    [](In x) { return apply(ops::gather, {x[0], x[1]}, {0}); }};
  };
  makers["scatter_add"] = [](int64_t n) {
    return OpSample{{positive({n}), randint(0, n, {n}), positive({n})},
                    [](In x) { return apply(ops::scatter_add, {x[0], x[1], x[2]}, {0}); }};
  };
  makers["slice_offset"] = [=](int64_t n) {
    return OpSample{{offset()}, [n](In x) { return detail::checked_slice_offset(x[0], 1, n); }};
  };
  makers["slice_at"] = [=](int64_t n) {
    return OpSample{{offset(), positive({n})}, [n](In x) {
                      return apply(ops::slice_at, {x[0], x[1]}, Attrs::of(SliceAtAttrs{0, 1, n}));
                    }};
  };
  makers["sum_slices"] = [=](int64_t n) {
    return OpSample{{reshape(offset(), {1}), positive({n})}, [n](In x) {
                      return apply(ops::sum_slices, {x[0], x[1]}, Attrs::of(SliceAtAttrs{0, 1, n}));
                    }};
  };
  makers["assign_slice"] = [=](int64_t n) {
    return OpSample{{positive({n}), offset(), positive({1})},
                    [](In x) { return apply(ops::assign_slice, {x[0], x[1], x[2]}, {0}); }};
  };
  makers["check_indices"] = [](int64_t n) {
    return OpSample{{randint(0, 10, {n})}, [](In x) {
                      return detail::checked_indices(x[0], {IndexRange::Reader::gather, 10});
                    }};
  };
  for (const Op* op : {&ops::random_uniform, &ops::random_normal}) {
    makers[op->name] = [op](int64_t n) {
      return OpSample{{Generator().state()},
                      [op, n](In x) { return apply(*op, {x[0]}, {static_cast<int64_t>(f32), n}); },
                      false};
    };
  }
}

// The windows are 3x3 with a padding of 1, so every image keeps its size.
void add_networks(Makers& makers) {
  const Window window{3, 1, 1, 1};
  makers["matmul"] = [](int64_t n) {
    return OpSample{{matrix(n), matrix(n)}, [](In x) { return matmul(x[0], x[1]); }};
  };
  const auto on_images = [&](const char* name, const auto& make) {
    makers[name] = [=](int64_t n) { return make(image(n)); };
  };
  on_images("conv2d", [](const Tensor& x) {
    return OpSample{{x, filters_for(x)},
                    [](In in) { return conv2d(in[0], in[1], {}, {.padding = 1}); }};
  });
  on_images("max_pool2d", [](const Tensor& x) {
    return OpSample{{x}, [](In in) { return max_pool2d(in[0], 3, {1, 1}); }};
  });
  on_images("avg_pool2d", [](const Tensor& x) {
    return OpSample{{x}, [](In in) { return avg_pool2d(in[0], 3, {1, 1}); }};
  });
  const auto direct = [](const Op* op, const Attrs& attrs, TensorList inputs) {
    return OpSample{std::move(inputs), [=](In in) {
                      return apply(*op, PoolVector<TensorRef>(in.begin(), in.end()), attrs);
                    }};
  };
  for (const Op* op : {&ops::conv2d_input_gradient, &ops::conv2d_weight_gradient}) {
    on_images(op->name, [=](const Tensor& x) {
      return direct(op, Attrs::of(ConvAttrs{0, window, 1, x.size(2)}),
                    {x, op == &ops::conv2d_input_gradient ? filters_for(x) : x + 1});
    });
  }
  for (const Op* op :
       {&ops::max_pool2d_gradient, &ops::max_pool2d_select, &ops::avg_pool2d_gradient}) {
    on_images(op->name, [=](const Tensor& x) {
      return direct(op, Attrs::of(PoolAttrs{window, 1, x.size(2)}),
                    op == &ops::avg_pool2d_gradient ? TensorList{x} : TensorList{x, x + 1});
    });
  }
  on_images("batch_norm_training", [](const Tensor& x) {
    return OpSample{{x, positive({x.size(1)}), positive({x.size(1)})},
                    [](In in) { return batch_norm_training(in[0], in[1], in[2]).output; }};
  });
  on_images("channel_moments", [](const Tensor& x) {
    return OpSample{{x}, [](In in) { return apply<4>(ops::channel_moments, {in[0]})[1]; }, false};
  });
  on_images("channel_sums", [](const Tensor& x) {
    return OpSample{{x, x + 1, positive({x.size(1)})},
                    [](In in) { return apply<2>(ops::channel_sums, {in[0], in[1], in[2]})[1]; }};
  });
}

}  // namespace

OpSample sample_of(const std::string& op, int64_t elements) {
  Makers makers;
  add_elementwise(makers);
  add_indexing(makers);
  add_networks(makers);
  const auto found = makers.find(op);
  if (found == makers.end()) fail("dispatch: there is no sample call for the op {}", op);
  OpSample sample = found->second(elements);
  sample.has_gradient = sample.has_gradient && is_float(sample.call(sample.inputs).dtype());
  return sample;
}

}  // namespace tandem::bench
