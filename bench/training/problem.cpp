#include "tandem/bench/training/problem.h"

#include <cmath>

#include "tandem/bench/terminal.h"
#include "tandem/bench/training/recipe.h"
#include "tandem/bench/workloads/onnx.h"
#include "tandem/bench/workloads/workloads.h"
#include "tandem/models/data/idx.h"
#include "tandem/models/data/image_folder.h"
#include "tandem/models/io/internal/file.h"
#include "tandem/runtime/internal/hash.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

constexpr int64_t idx_classes = 10;
constexpr uint64_t max_text_bytes = uint64_t{1} << 30U;

// Each sample follows from the seed and its index, so it is the same in every epoch.
class Synthetic final : public Dataset {
 public:
  Synthetic(const Flags& flags, std::function<Sample(const Generator&)> draw)
      : size_(flags.fit.samples), seed_(flags.seed), draw_(std::move(draw)) {}

  int64_t size() const override { return size_; }
  Sample sample(int64_t index, const Generator& /*random*/) const override {
    return draw_(Generator(detail::hash_mix(~seed_, index)));
  }

 private:
  int64_t size_;
  uint64_t seed_;
  std::function<Sample(const Generator&)> draw_;
};

bool is_synthetic(const Flags& flags) { return flags.fit.data == "synthetic"; }

void hold_out(DatasetSplit& data, const Flags& flags) {
  if (!flags.fit.validation_split) return;
  if (data.held_out)
    throw UsageError(
        fmt::format("{} has held-out data; leave out --validation-split", flags.fit.data));
  data = random_split(data.training, *flags.fit.validation_split, flags.seed);
}

// The file that the first weights come from, if any.
Flags starting_from(Flags flags) {
  flags.weights = flags.fit.resume.value_or(flags.weights);
  return flags;
}

// Windows of bytes, each with the bytes that follow its own as the target.
DatasetPtr text_windows(const std::string& path, int64_t length) {
  detail::InputFile file(path);
  if (std::cmp_less_equal(file.remaining(), length) || file.remaining() > max_text_bytes)
    file.fail("has {} bytes; a text needs {} to {}", file.remaining(), length + 1, max_text_bytes);
  const int64_t used = (static_cast<int64_t>(file.remaining()) - 1) / length * length;
  const Tensor bytes = file.read_tensor(Spec(u8, {used + 1}), "the text");
  return std::make_shared<TensorDataset>(reshape(slice(bytes, 0, 0, used), {-1, length}),
                                         reshape(slice(bytes, 0, 1, used + 1), {-1, length}));
}

Problem language_problem(const Flags& flags) {
  if (flags.image_size || flags.fit.classes || !flags.fit.augment.empty())
    throw UsageError("gpt-tiny takes no images; leave out --image-size, --classes and --augment");
  static constexpr zoo::GptOptions size;
  const auto draw = [](const Generator& random) -> Sample {
    const Tensor tokens = randint(0, size.vocab_size, {size.max_positions + 1}, random);
    return {slice(tokens, 0, 0, -1), slice(tokens, 0, 1, size.max_positions + 1)};
  };
  DatasetSplit data{is_synthetic(flags) ? std::make_shared<Synthetic>(flags, draw)
                                        : text_windows(flags.fit.data, size.max_positions),
                    nullptr};
  hold_out(data, flags);
  return {data, {flags.workload}, [flags = starting_from(flags)] {
            return make_model([] { return zoo::Gpt(); }, flags);
          }};
}

DatasetPtr with(const DatasetPtr& data, const SampleTransform& transform) {
  return data ? transformed(data, transform) : nullptr;
}

LabeledSplit synthetic_images(const zoo::ModelSize& size, const Flags& flags) {
  const auto draw = [size](const Generator& random) -> Sample {
    return {randn({size.channels, size.image.height, size.image.width}, f32, random),
            randint(0, size.classes, {}, random)};
  };
  return {{std::make_shared<Synthetic>(flags, draw), nullptr}, {}};
}

// This and the next settle what `size` leaves open, from what the data has.
LabeledSplit idx_images(const zoo::ModelInfo& info, zoo::ModelSize& size, const Flags& flags) {
  if (!flags.fit.resume) size.classes = flags.fit.classes.value_or(idx_classes);
  const DatasetSplit data = load_idx_folder(flags.fit.data, size.classes);
  const Shape own = data.training->sample(0, Generator()).input.shape();
  if (!flags.image_size && flags.weights.empty()) size.image = {own[1], own[2]};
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

LabeledSplit folder_images(const zoo::ModelInfo& info, zoo::ModelSize& size, const Flags& flags) {
  if (flags.fit.classes)
    throw UsageError("the class folders give the classes; leave out --classes");
  auto [data, names] = load_image_folders(flags.fit.data);
  if (names.size() < 2)
    fail("{}: has only the class {}; give the folder that holds all classes' folders",
         flags.fit.data, names[0]);
  size.classes = std::ssize(names);
  if (flags.weights.empty()) size.channels = 3;
  const SampleTransform resize = preprocess_samples(size.channels, size.image, info.preprocessing);
  return {{with(data.training, resize), with(data.held_out, resize)}, std::move(names)};
}

void augment_and_lay_out(DatasetSplit& data, const zoo::ModelSize& size, const Flags& flags) {
  for (const std::string& name : items_of(flags.fit.augment)) {
    if (name != "flip" && name != "shift")
      throw UsageError(
          fmt::format("--augment has {}; use flip, shift or both, with a comma", name));
    data.training = with(data.training, name == "flip" ? random_flip() : random_shift());
  }
  if (size.channels == 1) return;
  const SampleTransform lay_out = [order = flags.is_nhwc() ? Dims{1, 2, 0} : Dims{0, 1, 2}](
                                      const Sample& sample, const Generator&) -> Sample {
    return {with_memory_order(sample.input, order), sample.target};
  };
  data = {with(data.training, lay_out), with(data.held_out, lay_out)};
}

// A head of zeros starts with even odds, so its first gradients do not disturb the rest.
nn::AnyModule with_new_head(const zoo::ModelInfo& info, const zoo::ModelSize& size, Flags flags) {
  const std::string weights = std::exchange(flags.weights, "");
  const nn::AnyModule model = make_model([&] { return info.make(size); }, flags);
  load_weights(model, weights, {.except = {std::string(info.head)}});
  for (const auto& [name, variable] : model.state()) {
    if (nn::is_within(name, info.head)) variable.assign(full_like(variable.spec(), 0));
  }
  return model;
}

LabeledSplit labelled_images(const zoo::ModelInfo& info, zoo::ModelSize& size, const Flags& flags) {
  LabeledSplit images = is_synthetic(flags)             ? synthetic_images(size, flags)
                        : is_idx_folder(flags.fit.data) ? idx_images(info, size, flags)
                                                        : folder_images(info, size, flags);
  hold_out(images.data, flags);
  augment_and_lay_out(images.data, size, flags);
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

// The file has one input, of images or of flat square grey ones, and gives logits.
Problem onnx_problem(Flags flags) {
  const OnnxModel model = load_model_file(flags);
  const auto refuse = [&] {
    fail(
        "{}: fit needs one f32 input, [batch,channels,height,width] or [batch,pixels], and a first "
        "output [batch,classes]; train other models with the library",
        flags.workload);
  };
  if (model.inputs().size() != 1 || model.inputs()[0].dtype != f32) refuse();
  const std::optional<std::vector<OnnxDim>>& declared = model.inputs()[0].shape;
  const std::optional<int64_t> fixed_batch =
      declared && !declared->empty() ? declared->front().size : std::nullopt;
  // Each rank takes the fixed size.
  const int64_t ranks = flags.ranks();
  if (fixed_batch && flags.given.contains("--batch") && flags.batch != *fixed_batch * ranks)
    fail("{}: its batch is fixed at {}; leave out --batch", flags.workload, *fixed_batch);
  if (fixed_batch) flags.batch = fixed_batch;
  Shape shape = input_shapes(model, flags, TensorList(1))[0];
  const Graph graph = graph_of(model, detail::stand_in(shape));
  const Shape& logits = graph.values[graph.results[0]].shape();
  if (logits.size() != 2 || (shape.size() != 2 && shape.size() != 4)) refuse();
  const int64_t side = std::llround(std::sqrt(shape[1]));
  const zoo::ModelSize own =
      shape.size() == 4         ? zoo::ModelSize{shape[1], {shape[2], shape[3]}, logits[1]}
      : side * side == shape[1] ? zoo::ModelSize{1, side, logits[1]}
                                : zoo::ModelSize{1, {1, shape[1]}, logits[1]};
  // As with --weights, the data must take the model's size.
  Flags fixed = flags;
  fixed.weights = flags.workload;
  const zoo::ModelInfo info{.name = flags.workload, .size = own};
  zoo::ModelSize size = own;
  auto [data, names] = labelled_images(info, size, fixed);
  if (size.classes > own.classes)
    fail("{}: gives {} classes, but {} has {}", flags.workload, own.classes, flags.fit.data,
         size.classes);
  shape.erase(0);
  const SampleTransform as_declared = [shape](const Sample& sample, const Generator&) -> Sample {
    return {reshape(sample.input, shape), sample.target};
  };
  Problem problem{{with(data.training, as_declared), with(data.held_out, as_declared)},
                  {std::filesystem::path(flags.workload).filename().string()},
                  [model] { return model.to(default_device()); }};
  if (fixed_batch) problem.batch = *fixed_batch * ranks;
  for (DatasetPtr* part : {&problem.data.training, &problem.data.held_out})
    *part = in_whole_batches(*part, problem.batch.value_or(1), flags.seed);
  return problem;
}

Problem image_problem(const zoo::ModelInfo& info, const Flags& flags) {
  const zoo::ModelSize stored = model_size(info, flags);
  zoo::ModelSize size = stored;
  size.classes = flags.fit.classes.value_or(size.classes);
  auto [data, names] = labelled_images(info, size, flags);

  bool needs_head = false;
  if (!flags.weights.empty()) {
    const auto known = read_description(flags.weights).value_or(ModelDescription()).class_names;
    needs_head =
        size.classes != stored.classes || (!known.empty() && !names.empty() && known != names);
    if (needs_head && flags.fit.resume) {
      fail("{}: was trained on other classes than {} has; pass it as --weights to fine-tune it",
           flags.weights, flags.fit.data);
    }
    if (needs_head) {
      note("{} has other classes, so the layer '{}' is new, for {}", flags.weights, info.head,
           size.classes);
    }
  }
  return {data, zoo::describe(info, size, names),
          [=, &info] {
            return needs_head ? with_new_head(info, size, flags)
                              : make_model([&] { return info.make(size); }, flags);
          },
          needs_head};
}

}  // namespace

DatasetPtr synthetic_samples(const Flags& flags, std::function<Sample(const Generator&)> draw) {
  return std::make_shared<Synthetic>(flags, std::move(draw));
}

Problem make_problem(const Flags& flags) {
  if (flags.given.contains("--samples") && !is_synthetic(flags))
    throw UsageError("--samples is for --data synthetic");
  if (const zoo::ModelInfo* info = zoo::find_model(flags.workload);
      info != nullptr && !info->is_classifier())
    return detection_problem(*info, starting_from(flags));
  for (const char* flag : {"--loss", "--anchors", "--labels"}) {
    if (flags.given.contains(flag))
      throw UsageError(fmt::format("{} is for yolov3 and yolov3-tiny", flag));
  }
  if (flags.workload == "gpt-tiny") return language_problem(flags);
  if (is_model_file(flags.workload)) return onnx_problem(starting_from(flags));
  return image_problem(require_model(flags.workload), starting_from(flags));
}

}  // namespace tandem::bench
