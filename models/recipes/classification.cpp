// The problem of training a classifier of pictures, from the zoo or an ONNX file.
#include <cmath>

#include "tandem/graph/trace.h"
#include "tandem/models/data/idx.h"
#include "tandem/models/data/image_folder.h"
#include "tandem/models/io/weights.h"
#include "tandem/models/recipes/internal/onnx_files.h"
#include "tandem/models/recipes/internal/problem.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/create.h"
#include "tandem/ops/random.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::detail {
namespace {

constexpr int64_t idx_classes = 10;

DatasetPtr with(const DatasetPtr& data, const SampleTransform& transform) {
  return data ? transformed(data, transform) : nullptr;
}

LabeledSplit synthetic_images(const zoo::ModelSize& size, const Recipe& recipe) {
  const auto draw = [size](const Generator& random) -> Sample {
    return {randn({size.channels, size.image.height, size.image.width}, f32, random),
            randint(0, size.classes, {}, random)};
  };
  return {{synthetic_samples(recipe, draw), nullptr}, {}};
}

// Whether the model has weights already, so that the data must take its size.
bool has_weights(const Recipe& recipe) {
  return !first_weights(recipe).path.empty() || is_model_file(recipe.model);
}

// This and the next settle what `size` leaves open, from what the data has.
LabeledSplit idx_images(const zoo::ModelInfo& info, zoo::ModelSize& size, const Recipe& recipe) {
  if (recipe.resume_from.empty()) size.classes = recipe.classes.value_or(idx_classes);
  const DatasetSplit data = load_idx_folder(recipe.data, size.classes);
  const Shape own = data.training->sample(0, Generator()).input.shape();
  if (!recipe.image_size && !has_weights(recipe)) size.image = {own[1], own[2]};
  const auto fits = [&](const DatasetPtr& part) {
    return !part || part->sample(0, Generator()).input.shape() ==
                        Shape{size.channels, size.image.height, size.image.width};
  };
  if (fits(data.training) && fits(data.held_out) && info.preprocessing == zoo::Preprocessing())
    return {data, {}};
  const SampleTransform as_picture =
      [resize = preprocess_samples(size.channels, size.image, info.preprocessing)](
          const Sample& sample, const Generator& random) {
        const Tensor grey = transpose(cast(multiply_add(sample.input, 255, 0.5), u8), {1, 2, 0});
        return resize({broadcast_to(grey, {grey.size(0), grey.size(1), 3}), sample.target}, random);
      };
  return {{with(data.training, as_picture), with(data.held_out, as_picture)}, {}};
}

LabeledSplit folder_images(const zoo::ModelInfo& info, zoo::ModelSize& size, const Recipe& recipe) {
  if (recipe.classes)
    throw RecipeError("the class folders give the classes; leave out Recipe::classes");
  auto [data, names] = load_image_folders(recipe.data);
  if (names.size() < 2)
    fail("{}: has only the class {}; give the folder that holds all classes' folders", recipe.data,
         names[0]);
  size.classes = std::ssize(names);
  if (!has_weights(recipe)) size.channels = 3;
  const SampleTransform resize = preprocess_samples(size.channels, size.image, info.preprocessing);
  return {{with(data.training, resize), with(data.held_out, resize)}, std::move(names)};
}

void set_memory_order(DatasetSplit& data, const zoo::ModelSize& size, const Recipe& recipe) {
  if (size.channels == 1) return;
  const SampleTransform lay_out = [order = recipe.channels_last ? Dims{1, 2, 0} : Dims{0, 1, 2}](
                                      const Sample& sample, const Generator&) -> Sample {
    return {with_memory_order(sample.input, order), sample.target};
  };
  data = {with(data.training, lay_out), with(data.held_out, lay_out)};
}

// A head of zeros starts with even odds, so its first gradients do not disturb the rest.
nn::AnyModule with_new_head(const zoo::ModelInfo& info, const zoo::ModelSize& size,
                            const FirstWeights& weights) {
  const nn::AnyModule model =
      make_model([&] { return info.make(size); }, {"", weights.seed, weights.dtype});
  load_weights(model, weights.path, {.except = {std::string(info.head)}});
  for (const auto& [name, variable] : model.state()) {
    if (nn::is_within(name, info.head)) variable.assign(full_like(variable.spec(), 0));
  }
  return model;
}

LabeledSplit labelled_images(const zoo::ModelInfo& info, zoo::ModelSize& size,
                             const Recipe& recipe) {
  LabeledSplit images = is_synthetic(recipe)         ? synthetic_images(size, recipe)
                        : is_idx_folder(recipe.data) ? idx_images(info, size, recipe)
                                                     : folder_images(info, size, recipe);
  hold_out_and_augment(images.data, recipe);
  set_memory_order(images.data, size, recipe);
  return images;
}

DatasetPtr in_whole_batches(const DatasetPtr& data, int64_t batch, uint64_t seed) {
  const int64_t spare = data ? data->size() % batch : 0;
  if (spare == 0) return data;
  if (spare == data->size())
    fail("{} samples do not fill the model's fixed batch of {}", spare, batch);
  warn(fmt::format("the model's batch is fixed at {}, so {} sample(s) are left out", batch, spare));
  return random_split(data, static_cast<double>(spare) / static_cast<double>(data->size()), seed)
      .training;
}

}  // namespace

Problem image_problem(const zoo::ModelInfo& info, const Recipe& recipe) {
  const FirstWeights weights = first_weights(recipe);
  const zoo::ModelSize stored = model_size(info, weights.path, recipe.image_size);
  zoo::ModelSize size = stored;
  size.classes = recipe.classes.value_or(size.classes);
  auto [data, names] = labelled_images(info, size, recipe);

  bool needs_head = false;
  if (!weights.path.empty()) {
    const auto known = read_description(weights.path).value_or(ModelDescription()).class_names;
    needs_head =
        size.classes != stored.classes || (!known.empty() && !names.empty() && known != names);
    if (needs_head && !recipe.resume_from.empty()) {
      fail(
          "{}: was trained on other classes than {} has; pass it as Recipe::weights to fine-tune "
          "it",
          weights.path, recipe.data);
    }
    if (needs_head) {
      note(recipe, "{} has other classes, so the layer '{}' is new, for {}", weights.path,
           info.head, size.classes);
    }
  }
  return {data, zoo::describe(info, size, names),
          [=, &info] {
            return needs_head ? with_new_head(info, size, weights)
                              : make_model([&] { return info.make(size); }, weights);
          },
          needs_head};
}

// The file has one input, of images or of flat square grey ones, and gives logits.
Problem onnx_problem(const Recipe& recipe, std::optional<int64_t> asked_batch) {
  const OnnxModel model =
      load_model_file(recipe.model, first_weights(recipe), recipe.channels_last);
  const auto refuse = [&] {
    fail(
        "{}: fit needs one f32 input, [batch,channels,height,width] or [batch,pixels], and a first "
        "output [batch,classes]; train other models with the library",
        recipe.model);
  };
  if (model.inputs().size() != 1 || model.inputs()[0].dtype != f32) refuse();
  const std::optional<std::vector<OnnxDim>>& declared = model.inputs()[0].shape;
  const std::optional<int64_t> fixed_batch =
      declared && !declared->empty() ? declared->front().size : std::nullopt;
  // Each rank takes the fixed size.
  const int64_t ranks = ranks_of(recipe);
  if (fixed_batch && asked_batch && *asked_batch != *fixed_batch * ranks)
    fail("{}: its batch is fixed at {}; leave out Recipe::batch", recipe.model, *fixed_batch);
  Shape shape = input_shapes(
      model, recipe.model,
      {fixed_batch ? fixed_batch : recipe.batch, recipe.image_size, recipe.dims, TensorList(1)})[0];
  const Graph graph = graph_of(model, stand_in(shape));
  const Shape& logits = graph.values[graph.results[0]].shape();
  if (logits.size() != 2 || (shape.size() != 2 && shape.size() != 4)) refuse();
  const int64_t side = std::llround(std::sqrt(shape[1]));
  const zoo::ModelSize own =
      shape.size() == 4         ? zoo::ModelSize{shape[1], {shape[2], shape[3]}, logits[1]}
      : side * side == shape[1] ? zoo::ModelSize{1, side, logits[1]}
                                : zoo::ModelSize{1, {1, shape[1]}, logits[1]};
  const zoo::ModelInfo info{.name = recipe.model, .size = own};
  zoo::ModelSize size = own;
  auto [data, names] = labelled_images(info, size, recipe);
  if (size.classes > own.classes)
    fail("{}: gives {} classes, but {} has {}", recipe.model, own.classes, recipe.data,
         size.classes);
  shape.erase(0);
  const SampleTransform as_declared = [shape](const Sample& sample, const Generator&) -> Sample {
    return {reshape(sample.input, shape), sample.target};
  };
  Problem problem{{with(data.training, as_declared), with(data.held_out, as_declared)},
                  {std::filesystem::path(recipe.model).filename().string()},
                  [model] { return model.to(default_device()); }};
  if (fixed_batch) problem.batch = *fixed_batch * ranks;
  for (DatasetPtr* part : {&problem.data.training, &problem.data.held_out})
    *part = in_whole_batches(*part, problem.batch.value_or(1), recipe.seed.value_or(0));
  return problem;
}

}  // namespace tandem::detail
