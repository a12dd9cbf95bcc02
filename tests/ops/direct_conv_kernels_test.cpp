// The sliding-window convolution against the GEMM core in f64, which the op table holds to loops.
#include <random>

#include "tandem/tests/support/checks.h"

namespace {

TEST_CASE("depthwise, grouped and shallow convolutions match f64 in any geometry") {
  std::mt19937 random(5);
  const auto one_of = [&](std::initializer_list<int64_t> values) {
    return values.begin()[random() % values.size()];
  };
  for (int trial = 0; trial < 240; ++trial) {
    const int64_t kind = trial % 3;
    const int64_t groups = kind == 0   ? one_of({1, 3, 5, 12, 16, 24, 58, 700})
                           : kind == 1 ? one_of({2, 5, 9})
                                       : 1;
    const int64_t inputs = kind == 0 ? 1 : kind == 1 ? one_of({2, 4, 8, 16}) : one_of({1, 3, 16});
    const int64_t outputs = kind == 0   ? 1
                            : kind == 1 ? one_of({inputs, inputs, 16})
                                        : one_of({8, 20, 33});
    const int64_t height = one_of({1, 3, 5});
    const int64_t width = kind == 1 ? 3 : one_of({2, 3, 3, 5, 7, 7, 11});
    const td::ConvOptions options{
        .stride = {one_of({1, 2}), one_of({1, 1, 2, 2, 3})},
        .padding = {one_of({0, 1, 6}), one_of({0, 1, 3, 9}), one_of({0, 2}), one_of({0, 1, 3})},
        .dilation = {one_of({1, 2}), one_of({1, 1, 1, 2})},
        .groups = groups};
    const td::Shape image{
        one_of({1, 2}), groups * inputs, (2 * height) + one_of({0, 3}),
        (width * options.dilation.width) + one_of({0, 5, 8, groups < 9 ? 600 : 23})};
    const std::vector in{td::randn(image), td::randn({groups * outputs, inputs, height, width}),
                         td::randn({groups * outputs})};
    INFO(trial, image, in[1].shape());
    const auto layer = [&](const std::vector<Tensor>& x) {
      return td::silu(td::conv2d(x[0], x[1], x[2], options));
    };
    td::set_num_threads(static_cast<int>(one_of({1, 2, 3})));
    const Tensor found = layer(in);
    const Tensor exact =
        layer({td::cast(in[0], td::f64), td::cast(in[1], td::f64), td::cast(in[2], td::f64)});
    CHECK(relative_error(found, exact) <= 1e-5);
    CHECK(relative_error(td::trace(layer)(in), found) == 0);
  }
}

TEST_CASE("a NaN reaches only its own group and window") {
  for (const int64_t inputs : {1, 2, 4, 8, 16}) {
    const td::ConvOptions options{.padding = 1, .groups = 48 / inputs};
    const Tensor x = td::where(td::rand({1, 48, 9, 21}) < 0.002, NAN, 1.0F);
    const Tensor weight = td::randn({48, inputs, 3, 3});
    const Tensor exact = td::conv2d(td::cast(x, td::f64), td::cast(weight, td::f64), {}, options);
    CHECK(td::all(td::isnan(td::conv2d(x, weight, {}, options)) == td::isnan(exact)).item<bool>());
  }
}

}  // namespace
