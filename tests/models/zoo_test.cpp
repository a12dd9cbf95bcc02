#include "tandem/tests/support/checks.h"

namespace {

using td::zoo::DenseNet;
using td::zoo::DenseNetOptions;

struct Counts {
  int64_t total = 0, trainable = 0, variables = 0;
};

Counts counts_of(const td::nn::AnyModule& model) {
  Counts counts;
  for (const auto& [name, variable] : model.state()) {
    counts.total += variable.spec().numel();
    counts.trainable += variable.trainable() ? variable.spec().numel() : 0;
    ++counts.variables;
  }
  return counts;
}

Counts counts_of(const std::string& name) {
  const td::zoo::ModelInfo& info = *td::zoo::find_model(name);
  return counts_of(info.make(info.size));
}

std::vector<Shape> output_shapes(const td::nn::AnyModule& model, const Shape& input) {
  const td::Graph graph =
      td::graph_of([&](const Tensor& x) { return model.outputs(x); }, td::zeros(input));
  std::vector<Shape> shapes;
  shapes.reserve(graph.results.size());
  for (const td::ValueId result : graph.results) shapes.push_back(graph.values[result].shape());
  return shapes;
}

// The inference outputs, then the loss of a step, and the first weight after it.
Tensors infer_and_train(const td::nn::AnyModule& model, const Tensor& images, td::Mode mode) {
  model.eval();
  Tensors results = td::trace([&](const Tensor& x) { return model.outputs(x); }, mode)(images);
  model.train();
  const td::nn::SGD sgd(model.parameters(), 1e-4);
  td::manual_seed(1);
  results.push_back(td::trace(
      [&](const Tensor& x) {
        td::Tape tape;
        Tensor loss = td::zeros({});
        for (const Tensor& output : model.outputs(x)) loss += td::mean(td::square(output - 1));
        sgd.minimize(tape, loss);
        return loss;
      },
      mode)(images));
  results.push_back(model.parameters()[0]);
  return results;
}

}  // namespace

TEST_CASE("zoo models have their published numbers of parameters") {
  const td::nn::ShapesOnly shapes_only;
  const std::map<std::string, std::pair<int64_t, int64_t>> published{
      {"vgg16", {138'357'544, 138'357'544}},           {"vgg19", {143'667'240, 143'667'240}},
      {"resnet50", {25'636'712, 25'583'592}},          {"resnet50-tf", {25'636'712, 25'583'592}},
      {"resnet152", {60'419'944, 60'268'520}},         {"mobilenet", {4'253'864, 4'231'976}},
      {"densenet121", {8'062'504, 7'978'856}},         {"densenet121-tf", {8'062'504, 7'978'856}},
      {"densenet169", {14'307'880, 14'149'480}},       {"densenet201", {20'242'984, 20'013'928}},
      {"xception", {22'910'480, 22'855'952}},          {"inceptionv3", {23'851'784, 23'817'352}},
      {"inceptionresnetv2", {55'873'736, 55'813'192}}, {"nasnetmobile", {5'326'716, 5'289'978}},
      {"nasnetlarge", {88'949'818, 88'753'150}},       {"yolov3", {62'001'757, 61'949'149}},
      {"yolov3-tiny", {8'858'734, 8'852'366}}};
  const std::map<std::string, int64_t> only_trainable{{"mlp", 101'770},
                                                      {"cnn", 421'866},
                                                      {"resnet18", 11'689'512},
                                                      {"resnet50-v1.5", 25'557'032},
                                                      {"densenet161", 28'681'000}};
  CHECK(published.size() + only_trainable.size() == td::zoo::models().size());
  for (const auto& entry : published) {
    const Counts counts = counts_of(entry.first);
    CHECK_MESSAGE((std::pair(counts.total, counts.trainable) == entry.second), entry.first);
  }
  for (const auto& entry : only_trainable)
    CHECK_MESSAGE(counts_of(entry.first).trainable == entry.second, entry.first);
  CHECK(counts_of("resnet50-tf").variables == 320);
  CHECK(counts_of("densenet121-tf").variables == 606);
  CHECK(counts_of(td::zoo::yolov3(20)).total == 61'678'657);
}

TEST_CASE("zoo models have torchvision's names, a head, and outputs of the right shape") {
  const td::nn::ShapesOnly shapes_only;
  const auto has = [](const td::nn::AnyModule& model, const std::string& name) {
    return std::ranges::count(model.state(), name, &td::nn::NamedVariable::name) == 1;
  };
  CHECK(has(td::zoo::resnet50_v1_5(), "layer2.0.downsample.1.running_var"));
  CHECK(has(td::zoo::vgg16(), "features.28.bias"));
  CHECK(has(td::zoo::densenet161(), "features.denseblock3.denselayer36.conv2.weight"));
  CHECK(has(td::zoo::densenet161(), "features.transition1.norm.bias"));
  for (const td::zoo::ModelInfo& info : td::zoo::models()) {
    if (!info.is_classifier()) continue;
    INFO(info.name);
    const auto [channels, image, classes] = info.size;
    const td::nn::AnyModule model = info.make(info.size);
    CHECK(has(model, std::string(info.head) + ".weight"));
    CHECK(output_shapes(model, {2, channels, image.height, image.width}) ==
          std::vector{Shape{2, classes}});
  }
  CHECK(output_shapes(td::zoo::yolov3(), {1, 3, 416, 320}) ==
        std::vector<Shape>{{1, 255, 13, 10}, {1, 255, 26, 20}, {1, 255, 52, 40}});
  check_error([] { output_shapes(td::zoo::yolov3_tiny(), {1, 3, 100, 96}); }, {"multiples of 32"});
  using enum td::zoo::ResNetOptions::Top;
  CHECK(output_shapes(td::zoo::ResNet({.top = feature_map}), {2, 3, 224, 224})[0] ==
        Shape{2, 2048, 1, 1});
  CHECK(output_shapes(td::zoo::ResNet({.top = maximum}), {2, 3, 224, 224})[0] == Shape{2, 2048});
}

TEST_CASE("one model of each family runs and trains alike in every mode") {
  for (const std::string name :
       {"vgg16", "resnet50-tf", "mobilenet", "densenet121", "xception", "inceptionv3",
        "inceptionresnetv2", "nasnetmobile", "yolov3-tiny"}) {
    INFO(name);
    const int64_t side = name.starts_with("inception") ? 107 : name == "vgg16" ? 32 : 64;
    const td::nn::AnyModule model = td::zoo::find_model(name)->make({3, side, 5});
    const Tensor images = td::randn({2, 3, side, side});
    const Tensors eager = infer_and_train(model.clone(), images, td::Mode::eager);
    CHECK(relative_error(eager.back(), model.parameters()[0]) > 0);
    for (const td::Mode mode : {td::Mode::async, td::Mode::replay, td::Mode::graph}) {
      const Tensors results = infer_and_train(model.clone(), images, mode);
      for (size_t i = 0; i < eager.size(); ++i)
        CHECK(relative_error(results[i], eager[i]) <= (mode == td::Mode::graph ? 1e-4 : 0));
    }
  }
}

TEST_CASE("DenseNet takes the eager example's arguments") {
  DenseNetOptions options{.depth_of_model = 7,
                          .growth_rate = 2,
                          .num_of_blocks = 3,
                          .output_classes = 10,
                          .num_layers_in_each_block = -1};
  const Tensor images = td::rand({2, 3, 32, 32});
  CHECK(DenseNet(options)(images).shape() == Shape{2, 10});
  CHECK(counts_of(DenseNet(options)).variables == 1 + (2 * 5) + 4 + 2);  // Its blocks are empty.
  options.bottleneck = false;
  options.dropout_rate = 0.5;
  const DenseNet plain(options);
  CHECK(counts_of(plain).variables == 17 + (3 * 5));
  CHECK(relative_error(plain(images), plain(images)) > 0);

  double squares = 0;
  for (const auto& [name, variable] : plain.state()) {
    if (name.find("conv") == std::string::npos) continue;
    for (const double weight : values(variable)) squares += weight * weight;
  }
  CHECK(plain.regularization_loss().item<double>() == doctest::Approx(1e-4 * squares).scale(0));

  options = {.growth_rate = 2,
             .num_layers_in_each_block = std::vector<int64_t>{1, 2, 2, 1},
             .data_format = td::zoo::DataFormat::channels_last,
             .pool_initial = true,
             .include_top = false};
  CHECK(DenseNet(options)(td::rand({2, 32, 32, 3})).shape() == Shape{2, 1, 1, 5});
  check_error([] { DenseNet({.num_of_blocks = 3}); }, {"each of 3 blocks"});
  check_error([] { DenseNet({.num_layers_in_each_block = -1}); }, {"3 blocks", "4 and 121"});
  check_error([] { DenseNet({.compression = 0}); }, {"compression is 0"});
}
