#include "tandem/bench/commands/classify.h"

#include <numeric>

#include "tandem/bench/study/internal/table.h"
#include "tandem/bench/support/rows.h"
#include "tandem/models/data/image.h"
#include "tandem/models/io/checkpoint.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/text.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

constexpr size_t shown_classes = 5;

Json best_classes(const Tensor& probabilities, const std::vector<std::string>& names) {
  const std::vector<float> scores = probabilities.to_vector<float>();
  std::vector<size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t index) { return -scores[index]; });
  order.resize(std::min(shown_classes, order.size()));
  Json predictions = Json::array();
  for (const size_t index : order)
    predictions.push_back({{"class", index}, {"label", names[index]}, {"score", scores[index]}});
  return predictions;
}

void print_row(const Json& row) {
  fmt::print("{} ({}, {})\n", detail::printable(row["image"].get<std::string>()),
             row["workload"].get<std::string>(), row["mode"].get<std::string>());
  Table table({">class", ">score", "label"});
  for (const Json& prediction : row["predictions"]) {
    table.add({prediction["class"].dump(),
               fmt::format("{:.1f}%", 100 * prediction["score"].get<double>()),
               prediction["label"]});
  }
  fmt::print("{}", table.text());
}

}  // namespace

Files files_of(const ClassifyOptions& options, const Session& /*session*/) {
  Files files;
  files.add_model(options.model.name, options.model.weights, options.labels);
  return files;
}

void classify_command(const ClassifyOptions& options, const Session& session) {
  const Execution& execution = session.execution;
  const auto& [name, weights, image_size] = options.model;
  const ModelDescription stored = read_description(weights).value_or(ModelDescription());
  const std::string usual = zoo::find_model(stored.model) != nullptr ? stored.model : "resnet18";
  const zoo::ModelInfo& info = require_model(name.empty() ? usual : name);
  if (!info.is_classifier()) throw UsageError(fmt::format("{} is no classifier", info.name));
  const zoo::ModelSize sizes = detail::model_size(info, weights, image_size);
  const Size2d size = sizes.image;
  const std::vector<std::string> names = class_names(options.labels, weights, sizes.classes);
  const nn::AnyModule model =
      detail::make_model([&] { return info.make(sizes); }, first_weights(weights, execution));

  model.eval();
  const auto predict = [&](const Tensor& images) {
    return softmax(call_model(model, images, execution.is_nhwc()));
  };
  std::vector<Traced<std::decay_t<decltype(predict)>>> predictors;
  for (const Mode mode : execution.modes_or({Mode::eager}))
    predictors.push_back(trace(predict, mode));

  Json rows = Json::array();
  for (const std::string& path : options.images) {
    const Tensor image =
        preprocess_image(load_image(path), sizes.channels, size, info.preprocessing)
            .to(default_device());
    for (const auto& predictor : predictors) {
      const Tensor probabilities =
          predictor(contiguous(execution.is_nhwc() ? transpose(image, {0, 2, 3, 1}) : image));
      if (!all(isfinite(probabilities)).item<bool>())
        fail("{}: the scores for {} are not finite; check the weights", weights, path);
      Json row = settings_row(std::string(info.name), predictor.mode(), session, weights);
      row.update({{"image_size", size_text(size)},
                  {"image", path},
                  {"predictions", best_classes(probabilities, names)}});
      if (!session.json) {
        if (!rows.empty()) fmt::print("\n");
        print_row(row);
      }
      rows.push_back(std::move(row));
    }
  }
  if (session.json) print_json(rows);
}

}  // namespace tandem::bench
