// The problem of training a detector.
#include <cmath>

#include "tandem/bench/terminal.h"
#include "tandem/bench/training/problem.h"
#include "tandem/bench/training/recipe.h"
#include "tandem/bench/workloads/detectors.h"
#include "tandem/models/data/voc.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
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

void hold_out(VocFolder& pictures, const Flags& flags) {
  const std::optional<double> asked = flags.fit.validation_split;
  if (!pictures.validation.empty() && asked)
    throw UsageError(
        fmt::format("{} has a validation split; leave out --validation-split", flags.fit.data));
  const bool has_held_out = !pictures.validation.empty() || !pictures.test.empty();
  const int64_t count = std::ssize(pictures.training);
  const int64_t held =
      std::llround(asked.value_or(has_held_out ? 0 : usual_held_out) * static_cast<double>(count));
  if (held == 0) return;
  if (held == count) throw UsageError("--validation-split leaves nothing to train on");
  const AnnotatedImages all = std::exchange(pictures.training, {});
  for (const int64_t index : permutation(count, flags.seed))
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

BoxData voc_data(const Flags& flags, const std::vector<std::string>& names,
                 const std::vector<std::string>& known, std::optional<Size2d> size) {
  if (flags.fit.classes)
    throw UsageError("the annotations or --labels give the classes; leave out --classes");
  BoxData data{load_voc_folder(flags.fit.data, names)};
  if (names.empty()) renumber(data.pictures, known);
  hold_out(data.pictures, flags);
  note("{} has {} annotated pictures to train on, {} to validate and {} to test", flags.fit.data,
       data.pictures.training.size(), data.pictures.validation.size(), data.pictures.test.size());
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
BoxData synthetic_data(const Flags& flags, std::vector<std::string> names,
                       const zoo::ModelSize& usual) {
  const int64_t classes =
      names.empty() ? flags.fit.classes.value_or(usual.classes) : std::ssize(names);
  while (std::ssize(names) < classes) names.push_back(std::to_string(names.size()));
  const auto draw = [classes, size = usual.image](const Generator& random) -> Sample {
    const Tensor corners = rand({3, 2}, f32, random) * 0.6;
    const Tensor sizes = multiply_add(rand({3, 2}, f32, random), 0.35, 0.05);
    return {transpose(rand({size.height, size.width, 3}, f32, random), {2, 0, 1}),
            concat({corners, corners + sizes, cast(randint(0, classes, {3, 1}, random), f32)}, 1)};
  };
  return {{.class_names = std::move(names)}, usual.image, synthetic_samples(flags, draw)};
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
    if (!std::set<std::string>{"flip", "vflip", "scale", "shift", "color"}.contains(name))
      throw UsageError(fmt::format(
          "--augment has {}; use none, or some of flip, vflip, scale, shift and color", name));
  }
  return transformed(data, augment_boxes(amounts));
}

// All but the last convolution of each level fits any classes.
void start_from(const Detector& detector, const zoo::ModelInfo& info, const Flags& flags,
                bool is_same_task) {
  const std::string& path = flags.weights;
  const bool is_darknet = is_darknet_file(path);
  if (is_same_task) {
    load_model_weights(detector, path);
    if (is_darknet)
      note("{} has this many classes, so all of it is kept, with the anchors {}", path,
           anchors_text(detector.anchors));
  } else if (is_darknet && !darknet_classes(info, path)) {
    note("{} gives the first {} convolutions", path,
         load_darknet_weights(detector.state(), path, true));
  } else {
    const auto source =
        make_model([&] { return info.make(model_size(info, flags)); }, flags).state();
    const std::vector<nn::NamedVariable> state = detector.state();
    for (size_t i = 0; i < state.size(); ++i) {
      const std::string& name = state[i].name;
      if (!name.starts_with("output_") ||
          !(name.ends_with(".1.weight") || name.ends_with(".1.bias")) ||
          std::ranges::count(name, '.') != 2)
        state[i].variable.assign(source[i].variable);
    }
    note("{} has other classes, so each level's last convolution is new", path);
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

Json precision_of(const nn::AnyModule& model, const BoxData& data) {
  const std::vector<std::string>& names = data.pictures.class_names;
  Json fields = Json::object();
  for (const bool is_test : {false, true}) {
    const DatasetPtr& part = is_test ? data.test : data.validation;
    if (!part) continue;
    const AveragePrecision precision = mean_average_precision(
        detect_all(model.as<Detector>(), *part, for_precision),
        objects_in(is_test ? data.pictures.test : data.pictures.validation), std::ssize(names));
    if (!precision.mean) {
      warn(fmt::format("the {} split has no objects, so it has no mAP",
                       is_test ? "test" : "validation"));
      continue;
    }
    if (!is_test) fields["val_map50"] = *precision.mean;
    fields.update({{"map50", *precision.mean},
                   {"map50_split", is_test ? "test" : "validation"},
                   {"per_class", Json::array()}});
    for (size_t label = 0; label < names.size(); ++label) {
      const auto& [objects, detections, average] = precision.classes[label];
      fields["per_class"].push_back({{"class", label},
                                     {"label", names[label]},
                                     {"objects", objects},
                                     {"detections", detections},
                                     {"ap50", average ? Json(*average) : Json()}});
    }
  }
  return fields;
}

}  // namespace

Problem detection_problem(const zoo::ModelInfo& info, const Flags& flags) {
  ModelDescription stored = stored_description(flags.weights);
  const bool is_darknet = is_darknet_file(flags.weights);
  const zoo::ModelSize usual =
      is_darknet ? zoo::ModelSize{3, flags.image_size.value_or(info.size.image),
                                  darknet_classes(info, flags.weights).value_or(0)}
                 : model_size(info, flags);
  const std::vector<std::string> given = !flags.labels.empty() ? read_labels(flags.labels)
                                         : flags.fit.resume    ? stored.class_names
                                                               : std::vector<std::string>();
  const bool has_size = flags.image_size || stored.settings.contains("height");
  const BoxData data =
      flags.fit.data == "synthetic"
          ? synthetic_data(flags, given,
                           {3, usual.image, usual.classes != 0 ? usual.classes : info.size.classes})
          : voc_data(flags, given, stored.class_names,
                     has_size ? std::optional(usual.image) : std::nullopt);
  const std::vector<std::string>& names = data.pictures.class_names;
  const zoo::ModelSize size{3, data.size, std::ssize(names)};
  const bool is_same_task = !flags.weights.empty() && usual.classes == size.classes &&
                            (stored.class_names.empty() || stored.class_names == names);
  if (flags.fit.resume && !is_same_task)
    fail("{}: was trained on other classes than {} has; pass it as --weights to fine-tune it",
         flags.weights, flags.fit.data);

  Flags fresh = flags;
  fresh.weights = "";
  const auto make_network = [=, &info]() -> zoo::Yolo {
    return make_model([&] { return info.make(size); }, fresh).as<zoo::Yolo>();
  };
  const size_t levels = [&] {
    const nn::ShapesOnly shapes_only;
    return info.make(size).as<zoo::Yolo>().levels.size();
  }();
  if (!is_same_task) stored.settings.erase("anchors");
  const Anchors anchors =
      chosen_anchors(flags, stored, levels)
          .value_or(is_same_task && flags.anchors.empty()
                        ? published_anchors(levels)
                        : fit_anchors(objects_in(data.pictures.training), data.size, levels));

  Problem problem{{augmented(data.training, flags.fit.augment), data.validation},
                  zoo::describe(info, size, names)};
  problem.description.settings["anchors"] = anchors_text(anchors);
  for (const char* name : {"anchors", "height", "width"}) {
    if (flags.fit.resume && problem.description.settings[name] != stored.settings[name])
      fail("{}: was trained with the {} {}; to change that, pass it as --weights", flags.weights,
           name, stored.settings[name]);
  }
  problem.make_model = [=, &info]() -> nn::AnyModule {
    const Detector detector(make_network(), size.image, anchors);
    if (flags.fit.loss != "published") detector.expect_background();
    if (!flags.weights.empty()) start_from(detector, info, flags, is_same_task);
    return detector;
  };
  problem.loss = [kind = flags.fit.loss == "published" ? YoloLoss::published : YoloLoss::standard](
                     const nn::AnyModule& model) { return loss_of(model, kind); };
  problem.metrics = {};
  problem.final_scores = [data](const nn::AnyModule& model) { return precision_of(model, data); };
  return problem;
}

}  // namespace tandem::bench
