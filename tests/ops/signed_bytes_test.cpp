// i8 differs from u8 only where a sign matters, so each op is checked against i32's on every value.
#include "tandem/tests/support/checks.h"

TEST_CASE("i8 gives what i32 gives, wrapped, in every mode") {
  const auto results = [](const Tensor& a, const Tensor& b) {
    const Tensor places = td::zeros(a.shape(), td::i64);
    return Tensors{a + b,
                   a - b,
                   a * b,
                   -a,
                   td::abs(a),
                   td::sign(a),
                   td::square(a),
                   td::maximum(a, b),
                   td::clip(a, -3, 5),
                   td::multiply_add(a, b, -7),
                   td::truncate_divide(a, b),
                   td::fmod(a, b),
                   td::where(a < b, a, b),
                   a <= b,
                   a / 4,
                   td::cast(a, td::u8),
                   td::cast(a, td::i64),
                   td::cast(a, td::bf16),
                   td::cast(a, td::f64),
                   td::sum(a, 0),
                   td::mean(a, 0),
                   td::var(a, 0),
                   td::max(a, 0),
                   td::min(a, 0),
                   td::argmax(a, 0),
                   td::cumsum(a, 0),
                   td::topk(a, 2, 0).indices,
                   td::scatter_add(a, places, b, 0)};
  };
  std::vector<int> all;
  for (int value = -128; value < 128; ++value) all.push_back(value);
  // The first is small enough for the loop compiler.
  for (const int64_t step : {5, 1}) {
    const Tensor b = td::slice(td::tensor(all), 0, 0, 256, step);
    const Tensor a = td::broadcast_to(td::tensor(all, {256, 1}), {256, b.numel()});
    const Tensors expected = results(a, td::broadcast_to(b, a.shape()));
    for (const td::Mode mode : modes) {
      const Tensors found = td::trace(results, mode)(
          td::cast(a, td::i8), td::cast(td::broadcast_to(b, a.shape()), td::i8));
      for (size_t i = 0; i < found.size(); ++i) {
        INFO("result ", i);
        const Tensor wanted =
            expected[i].dtype() == td::i32 ? td::cast(expected[i], td::i8) : expected[i];
        CHECK(found[i].dtype() == wanted.dtype());
        CHECK(same(found[i], values(wanted)));
      }
    }
  }
}
