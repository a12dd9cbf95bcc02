// Weights as other tools save them.
#include "tandem/tests/support/checks.h"

namespace {

namespace nn = td::nn;
using Named = std::map<std::string, Tensor>;

struct Tied : nn::Module<Tied> {
  Tied() { b.weight = a.weight; }
  void members(nn::Members& m) {
    m("a", a);
    m("b", b);
  }
  nn::Linear a{2, 1, {.bias = false}}, b{2, 1, {.bias = false}};
};

Named tensors_of(const std::vector<nn::NamedVariable>& state, const std::string& prefix = "") {
  Named tensors;
  for (const auto& [name, variable] : state) tensors[prefix + name] = variable;
  return tensors;
}

bool holds(const std::vector<nn::NamedVariable>& state, const Named& wanted) {
  return std::ranges::all_of(state, [&](const nn::NamedVariable& entry) {
    return same(entry.variable, values(wanted.at(entry.name)));
  });
}

}  // namespace

TEST_CASE("a tied weight loads from any of its names, unless they disagree") {
  const ScratchFolder folder;
  const std::string path = folder / "tied";
  const Tensor ones = td::ones({1, 2});
  for (const td::TensorFile& file : std::vector<td::TensorFile>{
           {{{"a.weight", ones}}, {{"b.weight", "a.weight"}}},
           {{{"b.weight", ones}}},
           {{{"module.b.weight", ones}}, {{"module.a.weight", "module.b.weight"}}},
           {{{"a.weight", ones}, {"b.weight", td::cast(ones, td::f16)}}}}) {
    td::save_safetensors(path, file);
    const Tied model;
    td::load_weights(model, path);
    CHECK(same(model.a.weight, {1, 1}));
  }
  const Tied model;
  const Values before = values(model.a.weight);
  td::save_safetensors(path, {{{"a.weight", ones}, {"b.weight", ones * 2}}});
  check_error([&] { td::load_weights(model, path); }, {"'a.weight' and 'b.weight'", "tied"});
  CHECK(same(model.a.weight, before));
  td::load_weights(model, path, {.except = {"a"}});
  CHECK(same(model.a.weight, {2, 2}));

  Tied untied;
  untied.b.weight = untied.a.weight.clone();
  td::save_safetensors(path, {{{"a.weight", ones}}, {{"b.weight", "a.weight"}}});
  td::load_weights(untied, path);
  CHECK(same(untied.b.weight, {1, 1}));
}

TEST_CASE("GPT-2's lm_head is its token embedding") {
  const ScratchFolder folder;
  const std::string path = folder / "gpt";
  constexpr td::zoo::GptOptions size{5, 3, 4, 1, 2};
  const Named source = tensors_of(td::zoo::Gpt(size).state());
  const auto loads = [&](const td::TensorFile& file, const td::LoadOptions& options = {}) {
    td::save_safetensors(path, file);
    const td::zoo::Gpt model(size);
    td::load_weights(model, path, options);
    return holds(model.state(), source);
  };
  Named tensors{{"lm_head.weight", source.at("wte.weight")}};
  for (const auto& [name, tensor] : source) tensors["transformer." + name] = tensor;
  CHECK(loads({tensors}));
  Named untied = tensors;
  untied["lm_head.weight"] = td::zeros({5, 4});
  check_error([&] { loads({untied}); }, {"lm_head.weight", "wte.weight"});
  CHECK(loads({untied}, {.except = {"lm_head"}}));
  tensors.erase("transformer.wte.weight");
  CHECK(loads({tensors, {{"transformer.wte.weight", "lm_head.weight"}}}));
}

TEST_CASE("what PyTorch's wrappers add to names is passed over") {
  const ScratchFolder folder;
  const nn::Sequential source = td::zoo::mlp(3, 1, 2);
  const td::zoo::ModelInfo& info = *td::zoo::find_model("mlp");
  for (const std::string prefix : {"module.", "_orig_mod.", "module._orig_mod."}) {
    td::save_safetensors(folder / "w", {tensors_of(source.state(), prefix)});
    const nn::Sequential model = td::zoo::mlp(3, 1, 2);
    td::load_weights(model, folder / "w");
    CHECK(holds(model.state(), tensors_of(source.state())));
    CHECK(td::zoo::stored_size(info, folder / "w").classes == 3);
    td::load_weights(td::zoo::mlp(7, 1, 2), folder / "w", {.except = {std::string(info.head)}});
  }
  // A model's own names come first.
  const Variable inner(td::zeros({})), outer(td::zeros({})), compiled(td::zeros({}));
  td::save_safetensors(folder / "w", {{{"module.w", td::full({}, 1)},
                                       {"w", td::full({}, 2)},
                                       {"body._orig_mod.w", td::full({}, 3)}}});
  td::load_weights({{"module.w", inner}, {"w", outer}, {"body.w", compiled}}, folder / "w");
  CHECK(same(td::stack({inner, outer, compiled}), {1, 2, 3}));
}

TEST_CASE("shards load through their index") {
  const ScratchFolder folder;
  const std::string first = "m-00001-of-00002.safetensors";
  td::save_safetensors(folder / first, {{{"weight", td::ones({1, 2})}}});
  td::save_safetensors(folder / "b", {{{"bias", td::full({1}, 5)}}});
  const auto index = [&](const std::string& shard) {
    return folder.write("index.json",
                        "\xef\xbb\xbf\r\n"
                        R"({"metadata": {"total_size": 12}, "weight_map": {"weight": ")" +
                            first + R"(", "bias": ")" + shard + "\"}}\r\n");
  };
  const nn::Linear layer(2, 1);
  td::load_weights(layer, index(R"(.\\b)"));
  CHECK(same(layer(td::ones({2})), {7}));
  CHECK(td::load_safetensors(index("b")).tensors.size() == 2);
  check_error([&] { td::load_weights(layer, index("c")); }, {"index.json", "c is missing"});
  check_error([&] { td::load_weights(layer, index("../b")); }, {"no file in its folder"});
  check_error([&] { td::load_weights(layer, index(first)); }, {"'bias'", "lacks it"});
  check_error([&] { td::load_weights(layer, folder / first); }, {"one shard", "index.json"});
  check_error([&] { td::load_weights(layer, folder.write("config.json", "{}")); }, {"no index"});
  check_error([&] { td::load_weights(layer, folder.write("page", "<!DOCTYPE html>")); }, {"text"});
}

TEST_CASE("only a tensor that is needed must have a known dtype and few enough axes") {
  const ScratchFolder folder;
  const std::string header =
      R"({"w":{"dtype":"U8","shape":[],"data_offsets":[3,4]},)"
      R"("codes":{"dtype":"F8_E5M2","shape":[1],"data_offsets":[0,1]},)"
      R"("deep":{"dtype":"U8","shape":[1,1,1,1,1,1,1,1,1],"data_offsets":[1,2]},)"
      R"("bn.num_batches_tracked":{"dtype":"F8_E4M3","shape":[],"data_offsets":[2,3]}})";
  const uint64_t length = header.size();
  const std::string path = folder.write(
      "w", std::string(reinterpret_cast<const char*>(&length), 8) + header + "\1\2\3\4");
  const Variable w(td::zeros({}, td::u8));
  td::load_weights({{"w", w}}, path, {.except = {"codes", "deep"}});
  CHECK(same(w, {4}));
  check_error([&] { td::load_weights({{"codes", w}}, path); }, {"'codes' has dtype F8_E5M2"});
}

TEST_CASE("a checkpoint keeps apart the names that are not UTF-8") {
  const ScratchFolder folder;
  const Variable w(td::ones({}));
  td::save_checkpoint({{"w\xe9", w}}, {}, folder / "c",
                      {"m\xe9", {}, {"caf\xe9", "caf\xe8", "café"}});
  CHECK(td::read_description(folder / "c").value_or(td::ModelDescription()).class_names ==
        std::vector<std::string>{"caf\\xe9", "caf\\xe8", "café"});
  w.assign(td::zeros({}));
  td::load_checkpoint({{"w\xe9", w}}, {}, folder / "c");
  CHECK(same(w, {1}));
}
