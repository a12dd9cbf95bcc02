// The files that release 1.0 wrote for an imported model. That release read no notes, so a model
// that is loaded without them has its Variables.
#include "tandem/tests/onnx/support.h"

namespace {

Node noted(Node node, const std::string& target, const std::string& arguments) {
  node.torch_call = "%" + node.outputs[0] + " = call_function[target=torch.ops.aten." + target +
                    ".default](args = (%x, " + arguments + "), kwargs = {})";
  return node;
}

// Two merged norms, a layer whose bias was dropped, a buffer and a 0-d parameter.
Document changed_model() {
  Document document = two_norms("b");
  document.initializers.insert(
      document.initializers.end(),
      {{"fc.weight", td::randn({3, 3})}, {"mask", td::randn({3})}, {"gain", td::tensor(0.5F)}});
  document.nodes.insert(document.nodes.end(),
                        {noted({"Gemm", "", {"y", "fc.weight"}, {"p"}, {{"transB", int64_t{1}}}},
                               "linear", "%p_fc_weight, %p_fc_bias"),
                         noted({"Add", "", {"p", "mask"}, {"q"}, {}}, "add", "%b_mask"),
                         noted({"Mul", "", {"q", "gain"}, {"z"}, {}}, "mul", "%p_gain")});
  document.outputs = {open_value("z")};
  document.torch_signature +=
      "p_fc_weight: PARAMETER target='fc.weight'\np_fc_bias: PARAMETER target='fc.bias'\n"
      "p_gain: PARAMETER target='gain'\nb_mask: BUFFER target='mask' persistent=True\n";
  return document;
}

// A weight that is also stored transposed, and a token that is stored once for each sample.
Document tied_model() {
  const Tensor weight = td::randn({4, 3}) / 2;
  const Tensor token = td::randn({1, 3});
  return {.opset = 20,
          .inputs = {open_value("x")},
          .outputs = {open_value("y")},
          .initializers = {{"w", weight},
                           {"val_1", td::transpose(weight)},
                           {"expand", td::concat({token, token})}},
          .nodes = {noted({"MatMul", "", {"x", "val_1"}, {"a"}, {}}, "linear", "%p_w"),
                    {"Tanh", "", {"a"}, {"b"}, {}},
                    noted({"MatMul", "", {"b", "w"}, {"c"}, {}}, "matmul", "%p_w"),
                    {"Add", "", {"c", "expand"}, {"y"}, {}}},
          .torch_signature = "p_w: PARAMETER target='w'\np_token: PARAMETER target='token'\n",
          .folded_from = {{"expand", "['token', 'val_3']"}}};
}

Tensor samples() { return td::tensor({1.F, 2.F, 4.F, 0.F, -3.F, 1.F}, {2, 3}); }

td::FitResult train(const td::nn::AnyModule& model, const td::nn::Optimizer& optimizer,
                    int64_t epochs, const std::string& checkpoint, const std::string& resume = "") {
  const Warnings unheard;
  return td::fit(model, optimizer, td::mse_loss, td::TensorDataset(samples(), -samples()),
                 {.batch = 2,
                  .epochs = epochs,
                  .shuffle = false,
                  .callbacks = {std::make_shared<td::SaveCheckpoints>(checkpoint)},
                  .resume = resume});
}

// To format version 1, in which Adam has one count of steps.
void backdate(const std::string& path) {
  td::TensorFile file = td::load_safetensors(path);
  Tensor count;
  std::erase_if(file.tensors, [&](const auto& entry) {
    const bool is_count =
        entry.first.starts_with("training/optimizer/") && entry.first.ends_with("/step");
    if (is_count) count = td::reshape(entry.second, {});
    return is_count;
  });
  if (count.defined()) file.tensors["training/optimizer/step"] = count;
  file.metadata["tandem.format_version"] = "1";
  td::save_safetensors(path, file);
}

// A model as the release trained it for three steps, and its files.
struct Release {
  explicit Release(const Document& document) : model(load(document)) {
    train(model, td::nn::Adam(model.parameters(), 0.05), 3, checkpoint);
    backdate(checkpoint);
    td::save_weights(model, weights);
  }

  td::OnnxModel model;
  ScratchFolder folder;
  std::string checkpoint = folder / "checkpoint", weights = folder / "weights";
};

Tensor named(const std::vector<td::nn::NamedVariable>& state, const std::string& name) {
  const auto found = std::ranges::find(state, name, &td::nn::NamedVariable::name);
  REQUIRE_MESSAGE(found != state.end(), name);
  return found->variable;
}

struct Wrapper : td::nn::Module<Wrapper> {
  explicit Wrapper(td::OnnxModel own) : body(std::move(own)) {}
  void members(td::nn::Members& m) { m("body", body); }
  Tensor forward(const Tensor& x) const { return body(x); }

  td::OnnxModel body;
};

}  // namespace

TEST_CASE("the release's weights and checkpoints give the outputs that they gave") {
  for (const Document& document : {changed_model(), tied_model()}) {
    const Release release(document);
    for (const std::string& path : {release.weights, release.checkpoint}) {
      const td::OnnxModel model = load_noted(document);
      CHECK(names_in(model) != names_in(release.model));
      train(model, td::nn::SGD(model.parameters(), 0.01), 1, release.folder / "other");
      const auto traced = td::trace(model);
      traced(samples());
      td::load_weights(model, path);
      CHECK(relative_error(model(samples()), release.model(samples())) < 1e-6);
      CHECK(relative_error(traced(samples()), release.model(samples())) < 1e-6);
    }
    td::save_weights(Wrapper(release.model), release.weights);
    const Wrapper wrapper(load_noted(document));
    td::load_weights(wrapper, release.weights);
    CHECK(relative_error(wrapper(samples()), release.model(samples())) < 1e-6);
  }
}

TEST_CASE("resuming the release's run copies a merged weight's moments, and starts a new one's") {
  const Document document = changed_model();
  const Release release(document);
  const td::OnnxModel model = load_noted(document);
  const td::nn::Adam adam(model.parameters());
  const std::string next = release.folder / "next";
  train(model, adam, 3, next, release.checkpoint);
  const auto before = td::load_safetensors(release.checkpoint).tensors;
  const auto after = adam.state(model.state());
  for (const std::string slot : {"/exp_avg", "/exp_avg_sq"}) {
    for (const std::string name : {"a.weight", "b.weight"})
      check_close(named(after, name + slot), before.at("training/optimizer/a.weight" + slot));
    check_close(named(after, "fc.bias" + slot), td::zeros({3}));
  }
  CHECK(train(model, adam, 4, next, release.checkpoint).first_step == 3);
  const auto saved = td::load_safetensors(next).tensors;
  CHECK(saved.at("training/optimizer/b.weight/step").item<int64_t>() == 4);
  CHECK(saved.at("training/optimizer/gain/step").item<int64_t>() == 1);
  CHECK_FALSE(saved.contains("training/optimizer/mask/step"));
  check_close(saved.at("mask"), before.at("mask"));
}

TEST_CASE("resuming the release's run adds up the moments of copies that are now tied") {
  const Document document = tied_model();
  const Release release(document);
  const td::OnnxModel model = load_noted(document);
  const td::nn::Adam adam(model.parameters());
  train(model, adam, 3, release.folder / "next", release.checkpoint);
  const auto before = [stored = td::load_safetensors(release.checkpoint)](const std::string& name) {
    return stored.tensors.at("training/optimizer/" + name + "/exp_avg");
  };
  const auto after = adam.state(model.state());
  check_close(named(after, "w/exp_avg"), before("w") + td::transpose(before("val_1")));
  check_close(named(after, "token/exp_avg"), td::sum(before("expand"), {0}, true));
  CHECK(values(named(after, "token/step")) == Values{3, 3});
}

TEST_CASE("the release's optimizer state is found by index too") {
  const Document document = changed_model();
  const ScratchFolder folder;
  const auto sgd_for = [](const td::OnnxModel& model) {
    std::vector<Variable> parameters = model.parameters();
    parameters.emplace_back(td::zeros({5}));
    return td::nn::SGD(parameters, 0.1, {.momentum = 0.9});
  };
  const td::OnnxModel old = load(document);
  const td::nn::SGD old_sgd = sgd_for(old);
  for (const auto& [name, variable] : old_sgd.state())
    variable.assign(td::rand(variable.shape(), variable.dtype()));
  for (const bool has_names : {false, true}) {
    const auto state_of = [&](const td::nn::SGD& sgd, const td::OnnxModel& model) {
      return has_names ? sgd.state(model.state()) : sgd.state();
    };
    td::save_checkpoint(old.state(), state_of(old_sgd, old), folder / "old", {"m"});
    backdate(folder / "old");
    const td::OnnxModel model = load_noted(document);
    const td::nn::SGD sgd = sgd_for(model);
    td::load_checkpoint(model.state(), state_of(sgd, model), folder / "old");
    check_close(named(sgd.state(model.state()), "b.bias/momentum_buffer"),
                named(old_sgd.state(old.state()), "a.bias/momentum_buffer"));
    check_close(sgd.state().back().variable, old_sgd.state().back().variable);
  }
}

TEST_CASE("a part of the release's weights can be passed over") {
  const Document document = changed_model();
  const Release release(document);
  const td::OnnxModel model = load_noted(document);
  td::load_weights(model, release.weights, {.except = {"a"}});
  check_close(named(model.state(), "a.weight"), td::ones({3}));
  check_close(named(model.state(), "b.weight"), named(release.model.state(), "a.weight"));
}

TEST_CASE("a file that fits neither the model nor the release's is refused, and changes nothing") {
  for (const Document& document : {changed_model(), tied_model()}) {
    const Release release(document);
    const td::OnnxModel model = load_noted(document);
    const Tensor output = model(samples());
    const std::string path = release.folder / "wrong";
    const auto check_refused = [&](const td::TensorFile& file) {
      td::save_safetensors(path, file);
      check_error([&] { td::load_weights(model, path); }, {"do not fit the model"});
    };
    const td::TensorFile right = td::load_safetensors(release.weights);
    for (const auto& [name, tensor] : right.tensors) {
      td::TensorFile wrong = right;
      wrong.tensors[name + "2"] = tensor;
      check_refused(wrong);
      wrong = right;
      wrong.tensors[name] = td::zeros({7});
      check_refused(wrong);
      wrong.tensors.erase(name);
      check_refused(wrong);
    }
    const td::nn::SGD sgd(model.parameters(), 0.1, {.momentum = 0.9});
    check_error([&] { train(model, sgd, 4, path, release.checkpoint); }, {"does not fit this run"});
    check_close(model(samples()), output);
  }
}

TEST_CASE("a clone loads the release's files, and what tied copies differ by is cloned and saved") {
  const Document document = tied_model();
  const Release release(document);
  const Tensor expected = release.model(samples());
  const td::OnnxModel untouched = load_noted(document);
  const td::OnnxModel model = untouched.clone();
  td::load_weights(model, release.weights);
  CHECK(names_in(untouched) == "token w ");
  CHECK(names_in(model) == "expand.offset! token val_1.offset! w ");
  CHECK(relative_error(model.clone()(samples()), expected) < 1e-6);

  const std::string next = release.folder / "next";
  train(model, td::nn::Adam(model.parameters()), 4, next, release.checkpoint);
  const td::OnnxModel resumed = load_noted(document);
  train(resumed, td::nn::Adam(resumed.parameters()), 4, release.folder / "last", next);
  check_close(resumed(samples()), model(samples()));

  td::save_weights(untouched, next);
  td::load_weights(model, next);
  check_close(model(samples()), untouched(samples()));
}

TEST_CASE("the release's name for a tied copy freezes its weight, and such a run resumes") {
  const Document document = tied_model();
  const ScratchFolder folder;
  const td::OnnxModel old = load(document);
  old.freeze("val_1");
  train(old, td::nn::Adam(old.trainable_parameters()), 1, folder / "old");
  backdate(folder / "old");
  const td::OnnxModel model = load_noted(document);
  model.freeze("val_1");
  CHECK(names_in(model) == "token w! ");
  train(model, td::nn::Adam(model.trainable_parameters()), 1, folder / "new", folder / "old");
  CHECK(relative_error(model(samples()), old(samples())) < 1e-6);
}
