// The problem of training a detector.
#include <cmath>
#include <set>

#include "tandem/models/data/voc.h"
#include "tandem/models/detection/box_augment.h"
#include "tandem/models/io/darknet.h"
#include "tandem/models/nn/init.h"
#include "tandem/models/recipes/internal/problem.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/join.h"
#include "tandem/ops/math.h"
#include "tandem/ops/random.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::detail {
namespace {

constexpr double usual_long_side = 320;
constexpr double usual_held_out = 0.1;
constexpr double published_l2 = 5e-4;
constexpr SuppressionOptions for_precision{.score_threshold = 0.005};

struct BoxData {
  VocFolder pictures;  // Synthetic ones have no files.
  Size2d size;
  DatasetPtr training, validation, test;
};

std::vector<Boxes> objects_in(const AnnotatedImages& pictures) {
  std::vector<Boxes> objects;
  objects.reserve(pictures.size());
  for (const AnnotatedImage& picture : pictures) objects.push_back(picture.objects);
  return objects;
}

// In the proportions of the middle picture.
Size2d usual_size(AnnotatedImages pictures) {
  const auto aspect = [](const AnnotatedImage& picture) {
    return static_cast<double>(picture.size.width) / static_cast<double>(picture.size.height);
  };
  std::ranges::sort(pictures, {}, aspect);
  const double middle = aspect(pictures[pictures.size() / 2]);
  const auto side = [](double share) {
    return 32 * std::max<int64_t>(std::llround(std::min(share, 1.0) * usual_long_side / 32), 1);
  };
  return {side(1 / middle), side(middle)};
}

void hold_out(VocFolder& pictures, const Recipe& recipe) {
  const std::optional<double> asked = recipe.validation_split;
  if (!pictures.validation.empty() && asked)
    fail<RecipeError>("{} has a validation split; leave out Recipe::validation_split", recipe.data);
  const bool has_held_out = !pictures.validation.empty() || !pictures.test.empty();
  const int64_t count = std::ssize(pictures.training);
  const int64_t held =
      std::llround(asked.value_or(has_held_out ? 0 : usual_held_out) * static_cast<double>(count));
  if (held == 0) return;
  if (held == count) throw RecipeError("Recipe::validation_split leaves nothing to train on");
  const AnnotatedImages all = std::exchange(pictures.training, {});
  for (const int64_t index : permutation(count, recipe.seed.value_or(0)))
    (std::ssize(pictures.validation) < held ? pictures.validation : pictures.training)
        .push_back(all[index]);
}

// Data whose classes the weights all know keeps their numbers.
void renumber(VocFolder& pictures, const std::vector<std::string>& known) {
  std::vector<int64_t> numbers;
  for (const std::string& name : pictures.class_names) {
    if (numbers.emplace_back(std::ranges::find(known, name) - known.begin()) == std::ssize(known))
      return;
  }
  for (AnnotatedImages* part : {&pictures.training, &pictures.validation, &pictures.test}) {
    for (AnnotatedImage& picture : *part) {
      for (Box& box : picture.objects) box.label = numbers[box.label];
    }
  }
  pictures.class_names = known;
}

std::vector<std::string> read_labels(const std::string& path) {
  std::vector<std::string> names = read_class_names(path);
  constexpr size_t most = 10000;
  if (names.size() > most)
    fail("{}: has {} names; a detector has at most {} classes", path, names.size(), most);
  if (names.empty() || std::set(names.begin(), names.end()).size() != names.size())
    fail("{}: must name each class once, one on each line", path);
  return names;
}

BoxData voc_data(const Recipe& recipe, const std::vector<std::string>& names,
                 const std::vector<std::string>& known, std::optional<Size2d> size) {
  if (recipe.classes)
    throw RecipeError(
        "the annotations or Recipe::labels give the classes; leave out Recipe::classes");
  BoxData data{load_voc_folder(recipe.data, names)};
  if (names.empty()) renumber(data.pictures, known);
  hold_out(data.pictures, recipe);
  note(recipe, "{} has {} annotated pictures to train on, {} to validate and {} to test",
       recipe.data, data.pictures.training.size(), data.pictures.validation.size(),
       data.pictures.test.size());
  data.size = size.value_or(usual_size(data.pictures.training));
  const auto dataset = [&](const AnnotatedImages& part) {
    return part.empty() ? nullptr : box_dataset(part, data.size);
  };
  data.training = dataset(data.pictures.training);
  data.validation = dataset(data.pictures.validation);
  data.test = dataset(data.pictures.test);
  return data;
}

// Noise, with three boxes.
BoxData synthetic_data(const Recipe& recipe, std::vector<std::string> names,
                       const zoo::ModelSize& usual) {
  const int64_t classes =
      names.empty() ? recipe.classes.value_or(usual.classes) : std::ssize(names);
  while (std::ssize(names) < classes) names.push_back(std::to_string(names.size()));
  const auto draw = [classes, size = usual.image](const Generator& random) -> Sample {
    const Tensor corners = rand({3, 2}, f32, random) * 0.6;
    const Tensor sizes = multiply_add(rand({3, 2}, f32, random), 0.35, 0.05);
    return {transpose(rand({size.height, size.width, 3}, f32, random), {2, 0, 1}),
            concat({corners, corners + sizes, cast(randint(0, classes, {3, 1}, random), f32)}, 1)};
  };
  return {{.class_names = std::move(names)}, usual.image, synthetic_samples(recipe, draw)};
}

DatasetPtr augmented(const DatasetPtr& data, const std::string& list) {
  if (list == "none") return data;
  const BoxAugmentation usual;
  BoxAugmentation amounts{false, false, 0, 0, 0};
  for (const std::string& name : items_of(list)) {
    amounts.flips |= name == "flip";
    amounts.flips_vertically |= name == "vflip";
    if (name == "scale") amounts.scale = usual.scale;
    if (name == "shift") amounts.shift = usual.shift;
    if (name == "color") amounts.color = usual.color;
    if (name == "none")
      throw RecipeError(
          "Recipe::augment has none; use none, or some of flip, vflip, scale, shift and color");
  }
  return transformed(data, augment_boxes(amounts));
}

// All but the last convolution of each level fits any classes.
void start_from(const Detector& detector, const zoo::ModelInfo& info, const Recipe& recipe,
                bool is_same_task) {
  const FirstWeights weights = first_weights(recipe);
  const std::string& path = weights.path;
  const bool is_darknet = is_darknet_file(path);
  if (is_same_task) {
    load_model_weights(detector, path);
    if (is_darknet)
      note(recipe, "{} has this many classes, so all of it is kept, with the anchors {}", path,
           anchors_text(detector.anchors));
  } else if (is_darknet && !darknet_classes(info, path)) {
    note(recipe, "{} gives the first {} convolutions", path,
         load_darknet_weights(detector.state(), path, true));
  } else {
    const auto source =
        make_model([&] { return info.make(model_size(info, path, recipe.image_size)); }, weights)
            .state();
    const std::vector<nn::NamedVariable> state = detector.state();
    for (size_t i = 0; i < state.size(); ++i) {
      const std::string& name = state[i].name;
      if (!name.starts_with("output_") ||
          !(name.ends_with(".1.weight") || name.ends_with(".1.bias")) ||
          std::ranges::count(name, '.') != 2)
        state[i].variable.assign(source[i].variable);
    }
    note(recipe, "{} has other classes, so each level's last convolution is new", path);
  }
}

ScoreFunction loss_of(const nn::AnyModule& model, YoloLoss kind) {
  return [detector = model.as<Detector>(), kind](const Tensor& predictions, const Tensor& targets) {
    Tensor loss = detector.loss(predictions, targets, kind);
    if (kind != YoloLoss::published) return loss;
    for (const Variable& weight : detector.parameters()) {
      if (weight.spec().rank() == 4) loss += sum(square(cast(weight, f32))) * published_l2;
    }
    return loss;
  };
}

void add_precision(TrainedModel& trained, const BoxData& data) {
  const auto precision = [&](const DatasetPtr& part, const AnnotatedImages& pictures,
                             const char* name) -> std::optional<AveragePrecision> {
    if (!part) return std::nullopt;
    AveragePrecision found =
        mean_average_precision(detect_all(trained.model.as<Detector>(), *part, for_precision),
                               objects_in(pictures), std::ssize(data.pictures.class_names));
    if (!found.mean) warn(fmt::format("the {} split has no objects, so it has no mAP", name));
    return found;
  };
  trained.validation_precision = precision(data.validation, data.pictures.validation, "validation");
  trained.test_precision = precision(data.test, data.pictures.test, "test");
}

}  // namespace

Problem detection_problem(const zoo::ModelInfo& info, const Recipe& recipe) {
  const FirstWeights weights = first_weights(recipe);
  const bool resumes = !recipe.resume_from.empty();
  ModelDescription stored = stored_description(weights.path);
  const bool is_darknet = is_darknet_file(weights.path);
  const zoo::ModelSize usual = is_darknet
                                   ? zoo::ModelSize{3, recipe.image_size.value_or(info.size.image),
                                                    darknet_classes(info, weights.path).value_or(0)}
                                   : model_size(info, weights.path, recipe.image_size);
  const std::vector<std::string> given = !recipe.labels.empty() ? read_labels(recipe.labels)
                                         : resumes              ? stored.class_names
                                                                : std::vector<std::string>();
  const bool has_size = recipe.image_size || stored.settings.contains("height");
  const BoxData data =
      is_synthetic(recipe)
          ? synthetic_data(recipe, given,
                           {3, usual.image, usual.classes != 0 ? usual.classes : info.size.classes})
          : voc_data(recipe, given, stored.class_names,
                     has_size ? std::optional(usual.image) : std::nullopt);
  const std::vector<std::string>& names = data.pictures.class_names;
  const zoo::ModelSize size{3, data.size, std::ssize(names)};
  const bool is_same_task = !weights.path.empty() && usual.classes == size.classes &&
                            (stored.class_names.empty() || stored.class_names == names);
  if (resumes && !is_same_task)
    fail("{}: was trained on other classes than {} has; pass it as Recipe::weights to fine-tune it",
         weights.path, recipe.data);

  const FirstWeights fresh{"", weights.seed, weights.dtype};
  const auto make_network = [=, &info]() -> zoo::Yolo {
    return make_model([&] { return info.make(size); }, fresh).as<zoo::Yolo>();
  };
  const size_t levels = [&] {
    const nn::ShapesOnly shapes_only;
    return info.make(size).as<zoo::Yolo>().levels.size();
  }();
  if (!is_same_task) stored.settings.erase("anchors");
  const Anchors anchors =
      chosen_anchors(recipe.anchors, weights.path, stored, levels)
          .value_or(is_same_task && recipe.anchors.empty()
                        ? published_anchors(levels)
                        : fit_anchors(objects_in(data.pictures.training), data.size, levels));

  Problem problem{{augmented(data.training, recipe.augment), data.validation},
                  zoo::describe(info, size, names)};
  problem.description.settings["anchors"] = anchors_text(anchors);
  for (const char* name : {"anchors", "height", "width"}) {
    if (resumes && problem.description.settings[name] != stored.settings[name])
      fail("{}: was trained with the {} {}; to change that, pass it as Recipe::weights",
           weights.path, name, stored.settings[name]);
  }
  problem.make_model = [=, &info]() -> nn::AnyModule {
    const Detector detector(make_network(), size.image, anchors);
    if (recipe.loss != "published") detector.expect_background();
    if (!weights.path.empty()) start_from(detector, info, recipe, is_same_task);
    return detector;
  };
  problem.loss = [kind = recipe.loss == "published" ? YoloLoss::published : YoloLoss::standard](
                     const nn::AnyModule& model) { return loss_of(model, kind); };
  problem.metrics = {};
  problem.add_precision = [data](TrainedModel& trained) { add_precision(trained, data); };
  return problem;
}

}  // namespace tandem::detail
