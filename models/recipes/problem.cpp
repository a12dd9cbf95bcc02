#include "tandem/models/recipes/internal/problem.h"

#include "tandem/models/io/internal/file.h"
#include "tandem/models/recipes/internal/onnx_files.h"
#include "tandem/models/train/augment.h"
#include "tandem/models/zoo/gpt.h"
#include "tandem/ops/random.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/internal/hash.h"

namespace tandem::detail {
namespace {

constexpr uint64_t max_text_bytes = uint64_t{1} << 30U;

// Each sample follows from the seed and its index, so it is the same in every epoch.
class Synthetic final : public Dataset {
 public:
  Synthetic(int64_t size, uint64_t seed, std::function<Sample(const Generator&)> draw)
      : size_(size), seed_(seed), draw_(std::move(draw)) {}

  int64_t size() const override { return size_; }
  Sample sample(int64_t index, const Generator& /*random*/) const override {
    return draw_(Generator(hash_mix(~seed_, index)));
  }

 private:
  int64_t size_;
  uint64_t seed_;
  std::function<Sample(const Generator&)> draw_;
};

// Windows of bytes, each with the bytes that follow its own as the target.
DatasetPtr text_windows(const std::string& path, int64_t length) {
  InputFile file(path);
  if (std::cmp_less_equal(file.remaining(), length) || file.remaining() > max_text_bytes)
    file.fail("has {} bytes; a text needs {} to {}", file.remaining(), length + 1, max_text_bytes);
  const int64_t used = (static_cast<int64_t>(file.remaining()) - 1) / length * length;
  const Tensor bytes = file.read_tensor(Spec(u8, {used + 1}), "the text");
  return std::make_shared<TensorDataset>(reshape(slice(bytes, 0, 0, used), {-1, length}),
                                         reshape(slice(bytes, 0, 1, used + 1), {-1, length}));
}

Problem language_problem(const Recipe& recipe) {
  if (recipe.image_size || recipe.classes || !recipe.augment.empty())
    throw RecipeError(
        "gpt-tiny takes no images; leave out Recipe::image_size, Recipe::classes and "
        "Recipe::augment");
  static constexpr zoo::GptOptions size;
  const auto draw = [](const Generator& random) -> Sample {
    const Tensor tokens = randint(0, size.vocab_size, {size.max_positions + 1}, random);
    return {slice(tokens, 0, 0, -1), slice(tokens, 0, 1, size.max_positions + 1)};
  };
  DatasetSplit data{is_synthetic(recipe) ? synthetic_samples(recipe, draw)
                                         : text_windows(recipe.data, size.max_positions),
                    nullptr};
  hold_out_and_augment(data, recipe);
  return {data, {recipe.model}, [weights = first_weights(recipe)] {
            return make_model([] { return zoo::Gpt(); }, weights);
          }};
}

}  // namespace

DatasetPtr synthetic_samples(const Recipe& recipe, std::function<Sample(const Generator&)> draw) {
  return std::make_shared<Synthetic>(recipe.samples.value_or(0), recipe.seed.value_or(0),
                                     std::move(draw));
}

FirstWeights first_weights(const Recipe& recipe) {
  return {recipe.resume_from.empty() ? recipe.weights : recipe.resume_from, recipe.seed.value_or(0),
          recipe.weights_dtype.value_or(f32)};
}

void hold_out_and_augment(DatasetSplit& data, const Recipe& recipe) {
  if (recipe.validation_split) {
    if (data.held_out)
      fail<RecipeError>("{} has held-out data; leave out Recipe::validation_split",
                        recipe.data.empty() ? "the split" : recipe.data);
    data = random_split(data.training, *recipe.validation_split, recipe.seed.value_or(0));
  }
  for (const std::string& name : items_of(recipe.augment)) {
    if (name != "flip" && name != "shift")
      fail<RecipeError>("Recipe::augment has {}; use flip, shift or both, with a comma", name);
    data.training = transformed(data.training, name == "flip" ? random_flip() : random_shift());
  }
}

Problem named_problem(const Recipe& recipe, const Recipe& asked) {
  if (asked.samples && !is_synthetic(recipe))
    throw RecipeError("Recipe::samples is for Recipe::data synthetic");
  if (recipe.data.empty())
    throw RecipeError("Recipe::data is empty; give synthetic, a folder, or a text file");
  const zoo::ModelInfo* info = zoo::find_model(recipe.model);
  if (info != nullptr && !info->is_classifier()) return detection_problem(*info, recipe);
  for (const auto& [name, value] :
       {std::pair("loss", asked.loss), {"anchors", asked.anchors}, {"labels", asked.labels}}) {
    if (!value.empty()) fail<RecipeError>("Recipe::{} is for yolov3 and yolov3-tiny", name);
  }
  if (info != nullptr) return image_problem(*info, recipe);
  if (recipe.model == "gpt-tiny") return language_problem(recipe);
  if (is_model_file(recipe.model)) return onnx_problem(recipe, asked.batch);
  fail<RecipeError>("there is no model '{}'; give an ONNX file, or one of gpt-tiny, {}",
                    recipe.model, model_names());
}

Problem own_problem(const nn::AnyModule& model, const ScoreFunction& loss, DatasetSplit data,
                    const Recipe& recipe) {
  if (!data.training) throw Error("train: the split has no training data");
  hold_out_and_augment(data, recipe);
  const auto with_first_weights = [model, weights = first_weights(recipe)] {
    manual_seed(weights.seed);
    if (!weights.path.empty()) load_model_weights(model, weights.path);
    return weights.dtype == f32 ? model : model.with_weights_dtype(weights.dtype);
  };
  return {.data = data,
          .description = {"custom"},
          .make_model = with_first_weights,
          .loss = [loss](const nn::AnyModule&) { return loss; },
          .metrics = {}};
}

}  // namespace tandem::detail
