#include <cmath>
#include <sstream>

#include "tandem/tests/support/checks.h"

TEST_CASE("a tensor copies host memory and from_buffer borrows it") {
  std::vector<float> host{1, 2, 3, 4};
  const Tensor copied = td::tensor(host, {2, 2});
  const Tensor borrowed = td::from_buffer(host.data(), {2, 2});
  const Variable variable{borrowed};
  CHECK(borrowed.span<float>().data() == host.data());
  CHECK(same(td::matmul(copied, borrowed), {7, 10, 15, 22}));
  host[0] = 0;
  CHECK(same(td::matmul(copied, borrowed), {6, 10, 12, 22}));  // Nothing was cached from it.
  CHECK(same(variable, {1, 2, 3, 4}));
}

TEST_CASE("views share memory, and reshape copies only when it must") {
  const Tensor x = td::randn({4, 6, 2});
  CHECK(td::transpose(x).data() == x.data());
  CHECK(td::broadcast_to(x, {3, 4, 6, 2}).data() == x.data());
  CHECK(td::slice(x, 0, 1, 3).data() == x.span<float>().data() + 12);
  CHECK(td::reshape(td::slice(x, 1, 0, 3), {2, 2, 6}).data() == x.data());
  CHECK(td::reshape(td::transpose(x), {2, 3, 2, 4}).data() == x.data());
  CHECK(td::reshape(td::transpose(x), {12, 4}).data() != x.data());
}

TEST_CASE("elementwise ops and concat keep their inputs' memory order") {
  const Tensor x = td::transpose(td::randn({2, 4, 5, 3}), {0, 3, 1, 2});
  CHECK((td::ones({3, 1, 1}) * x).strides() == x.strides());
  CHECK(td::concat({x, x}, 1).spec().memory_order() == td::Dims{0, 2, 3, 1});
  CHECK(td::pad(x, {{0, 0}, {0, 0}, {1, 1}, {1, 1}}).spec().memory_order() == td::Dims{0, 2, 3, 1});
}

TEST_CASE("dtypes promote by the written rules") {
  const auto of = [](td::DType dtype) { return td::ones({2}, dtype); };
  CHECK((of(td::boolean) + of(td::u8)).dtype() == td::u8);
  CHECK((of(td::u8) + of(td::i32)).dtype() == td::i32);
  CHECK((of(td::u8) + of(td::i8)).dtype() == td::i32);
  CHECK((of(td::i8) - 1).dtype() == td::i8);
  CHECK((of(td::i64) + of(td::f16)).dtype() == td::f16);
  CHECK((of(td::f16) + of(td::bf16)).dtype() == td::f32);
  CHECK((of(td::f32) + td::ones({}, td::f64)).dtype() == td::f64);
  CHECK((of(td::bf16) * 2.5).dtype() == td::bf16);
  CHECK((of(td::u8) + 1).dtype() == td::u8);
  CHECK((of(td::i32) * 2.5).dtype() == td::f32);
  CHECK((of(td::boolean) + 1).dtype() == td::i64);
  CHECK((of(td::i32) / 2).dtype() == td::f32);
  CHECK(td::sum(of(td::u8)).dtype() == td::i64);
  CHECK((td::tensor<int64_t>({1}) + ((int64_t{1} << 60) + 1)).item<int64_t>() ==
        (int64_t{1} << 60) + 2);
}

TEST_CASE("casts saturate floats, wrap integers, and reach every dtype") {
  CHECK(same(td::cast(td::tensor({-1.9F, 1e20F, -inf, not_a_number}), td::i32),
             {-1, 2147483647, -2147483648.0, 0}));
  CHECK(same(td::cast(td::tensor({257, -1}), td::u8), {1, 255}));
  CHECK(same(td::cast(td::tensor({257, -1, 128}), td::i8), {1, -1, -128}));
  CHECK(same(td::cast(td::tensor({-1.9F, 200.F, -200.F}), td::i8), {-1, 127, -128}));
  CHECK(same(td::cast(td::tensor({0.F, 0.1F, not_a_number}), td::boolean), {0, 1, 1}));
  for (const td::DType from : td::all_dtypes) {
    for (const td::DType to : td::all_dtypes)
      CHECK(same(td::cast(td::cast(td::tensor({0, 1}), from), to), {0, 1}));
  }
}

TEST_CASE_TEMPLATE("every 16-bit float survives a round trip, and midpoints round to even", T,
                   td::Half, td::BFloat16) {
  const auto value_of = [](int bits) {
    return static_cast<float>(std::bit_cast<T>(static_cast<uint16_t>(bits)));
  };
  int wrong = 0;
  for (int bits = 0; std::isfinite(value_of(bits)); ++bits) {
    wrong += static_cast<int>(T(value_of(bits)).bits != bits ||
                              T(-value_of(bits)).bits != (bits | 0x8000));
    const float midpoint = (value_of(bits) / 2) + (value_of(bits + 1) / 2);
    if (std::isfinite(midpoint)) wrong += static_cast<int>(T(midpoint).bits != bits + (bits % 2));
  }
  CHECK(wrong == 0);
  CHECK(std::isnan(static_cast<float>(T(not_a_number))));
  CHECK(value_of(std::is_same_v<T, td::Half> ? 0x3c00 : 0x3f80) == 1);
  CHECK(static_cast<float>(td::Half(65520.F)) == inf);
  CHECK(static_cast<float>(td::Half(65519.F)) == 65504);
}

TEST_CASE("tensors print their spec and values") {
  CHECK(to_string(td::tensor({1.5F, 2.F, 3.F, 4.F}, {2, 2})) == "f32[2,2]\n[[1.5, 2],\n [3, 4]]");
  CHECK(to_string(td::tensor({true}, {})) == "bool[] true");
  CHECK(to_string(td::ones({0, 3})) == "f32[0,3] []");
  CHECK(to_string(td::ones({1000}, td::u8)) == "u8[1000] [1, 1, 1, ..., 1, 1, 1]");
  std::ostringstream text;
  text << td::bf16 << ' ' << td::cpu() << ' ' << td::Spec(td::i8, {2, 3});
  CHECK(text.str() == "bf16 cpu i8[2,3]");
}

TEST_CASE("misuse of a tensor is explained") {
  check_error([] { td::tensor({1.F, 2.F}, {3}); }, {"2 values", "[3]"});
  check_error([] { td::ones({2}).item<float>(); }, {"item:", "f32[2]", "to_vector"});
  check_error([] { td::ones({2}).span<double>(); }, {"span:", "f64", "f32[2]"});
  check_error([] { td::transpose(td::ones({2, 2})).span<float>(); }, {"span:", "td::contiguous"});
  check_error([] { td::zeros({2, -1}); }, {"[2,-1]", "negative"});
  check_error([] { td::zeros({1LL << 40, 1LL << 40}); }, {"too large"});
}
