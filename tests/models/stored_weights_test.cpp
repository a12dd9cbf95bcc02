// Linear and Embedding layers whose weights are stored in 16, 8 or 4 bits.
#include "tandem/tests/support/checks.h"

namespace {

namespace nn = td::nn;

struct Tied : nn::Module<Tied> {
  Tied() { head.weight = table.weight; }
  void members(nn::Members& m) {
    m("table", table);
    m("mix", mix);
    m("norm", norm);
    m("head", head);
  }
  Tensor forward(const Tensor& ids) const { return head(norm(mix(table(ids)))); }

  nn::Embedding table{48, 64};
  nn::Linear mix{64, 64};
  nn::LayerNorm norm{64};
  nn::Linear head{64, 48};
};

Tensor some_ids() { return td::tensor(std::vector{0, 47, 5}, {1, 3}); }

}  // namespace

TEST_CASE("a quantised module stays near its source, keeps ties, and leaves the source alone") {
  const Tied model;
  const Tensor exact = model(some_ids());
  for (const auto& [format, allowed] : {std::pair{td::q8, 0.03}, {td::q4, 0.3}}) {
    const Tied small = model.with_weights_dtype(format);
    CHECK(small.head.weight.id() == small.table.weight.id());
    CHECK(small.mix.weight.spec().bytes() == 64 * (format == td::q8 ? 64 : 32));
    CHECK(small.parameters().size() == 4);  // The biases and the norm.
    const Tensor found = small(some_ids());
    CHECK(relative_error(found, exact) > 0);
    CHECK(relative_error(found, exact) <= allowed);
    for (const td::Mode mode : modes)
      CHECK(relative_error(td::trace(small, mode)(some_ids()), found) <= 1e-6);
    const Tied plain = small.with_weights_dtype(td::f32);
    CHECK(plain.head.weight.id() == plain.table.weight.id());
    CHECK(relative_error(plain.mix.weight, small.mix.weight_values()) == 0);
    CHECK(plain.parameters().size() == 6);
  }
  CHECK(relative_error(model(some_ids()), exact) == 0);
}

TEST_CASE("quantised weights save and load, and are not taken for another format") {
  const ScratchFolder folder;
  for (const td::Quantization format : {td::q8, td::q4}) {
    const Tied saved = Tied().with_weights_dtype(format);
    td::save_weights(saved, folder / "small.safetensors");
    const Tied loaded = Tied().with_weights_dtype(format);
    const auto traced = td::trace(loaded);
    traced(some_ids());
    td::load_weights(loaded, folder / "small.safetensors");
    CHECK(relative_error(loaded(some_ids()), saved(some_ids())) == 0);
    CHECK(relative_error(traced(some_ids()), saved(some_ids())) <= 1e-6);
    for (const Tied& other :
         {Tied(), Tied().with_weights_dtype(format == td::q8 ? td::q4 : td::q8)})
      check_error([&] { td::load_weights(other, folder / "small.safetensors"); }, {"mix.weight"});
  }
}

TEST_CASE("a change of format keeps a weight frozen, and tied to a plain member") {
  const Tied model;
  model.freeze("mix");
  Tied again = model.with_weights_dtype(td::q8).with_weights_dtype(td::f32);
  again.mix.set_weight(again.mix.weight, td::bf16);
  CHECK_FALSE(again.mix.weight.trainable());
  CHECK(again.head.weight.trainable());

  struct Shared : nn::Module<Shared> {
    void members(nn::Members& m) {
      m("table", table);
      m("head", head);
    }
    nn::Embedding table{4, 8};
    Variable head = table.weight;
  };
  const Shared small = Shared().with_weights_dtype(td::q8);
  CHECK(small.head.id() == small.table.weight.id());
}

TEST_CASE("a layer with a 16-bit weight computes in its own dtype, and still trains") {
  nn::Linear layer(8, 4, {.bias = false});
  const Tensor rounded = td::cast(layer.weight, td::bf16);
  layer.set_weight(layer.weight, td::bf16);
  CHECK(layer.weight.dtype() == td::bf16);
  const Tensor x = td::randn({3, 8});
  td::Tape tape;
  const Tensor y = layer(x);
  CHECK(y.dtype() == td::f32);
  CHECK(relative_error(y, td::linear(x, td::cast(rounded, td::f32))) <= 1e-6);
  CHECK(relative_error(tape.gradient(td::sum(y), layer.weight), td::matmul(td::ones({4, 3}), x)) <=
        0x1p-8);
  check_error([&] { layer.set_weight(td::ones({8, 4}), td::q8); }, {"set_weight", "its shape"});
  check_error([&] { layer.set_weight(rounded, td::i8); }, {"cannot be stored as i8"});
}
