#include "tandem/bench/workloads.h"

#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

constexpr int64_t default_chain_elements = int64_t{1} << 22;
constexpr int64_t default_training_batch = 16;
constexpr double learning_rate = 1e-3;

Tensor chain(const Tensor& x) {
  Tensor y = x * 1.5F;
  y = y + 0.25F;
  y = relu(y);
  y = y * x;
  y = y - 0.5F;
  y = abs(y);
  y = y * 0.75F;
  return y + x;
}

Tensor load_float_input(const std::string& path) {
  const Tensor input = load_npy(path);
  if (!is_float(input.dtype()) || input.numel() == 0) {
    fail(
        "{}: holds {}, but the input must be floats, and not empty; --input is not preprocessed, "
        "so scale it and save it as float32",
        path, input.spec());
  }
  if (input.dtype() != f32) warn(fmt::format("{}: {} is cast to f32", path, input.spec()));
  return cast(input, f32);
}

void require_at_most_inputs(const Flags& flags, size_t count) {
  if (flags.inputs.size() > count) {
    throw UsageError(fmt::format("{} takes {} --input file(s) with --task {}, not {}",
                                 flags.workload, count, flags.task, flags.inputs.size()));
  }
}

void require_batch(const Flags& flags, int64_t batch) {
  if (flags.batch.value_or(batch) != batch) {
    fail("{}: holds a batch of {}, but --batch is {}; leave --batch out", flags.inputs[0], batch,
         flags.batch.value_or(0));
  }
}

Workload chain_workload(const Flags& flags) {
  if (flags.trains() || !flags.weights.empty() || flags.image_size) {
    throw UsageError(
        "chain has no weights and no images; leave out --task train, --weights and --image-size");
  }
  require_at_most_inputs(flags, 1);
  const Tensor x = flags.inputs.empty() ? randn({flags.batch.value_or(default_chain_elements)}, f32,
                                                Generator(flags.seed))
                                        : load_float_input(flags.inputs[0]);
  require_batch(flags, x.numel());
  return {chain_name, x.numel(), 0, std::nullopt, {x}, [] {
            return study::Instance{
                [](const TensorList& inputs) { return TensorList{chain(inputs[0])}; }};
          }};
}

Tensor model_images(const zoo::ModelInfo& info, const Flags& flags, const Generator& generator) {
  const auto shape_for = [&](int64_t batch, Size2d image) {
    return flags.is_nhwc() ? Shape{batch, image.height, image.width, info.channels}
                           : Shape{batch, info.channels, image.height, image.width};
  };
  if (flags.inputs.empty()) {
    const int64_t batch = flags.batch.value_or(flags.trains() ? default_training_batch : 1);
    const Size2d image = flags.image_size.value_or(info.image);
    // Drawn as NCHW, so that both formats get the same pictures from one seed.
    const Tensor noise = randn({batch, info.channels, image.height, image.width}, f32, generator);
    return flags.is_nhwc() ? contiguous(transpose(noise, {0, 2, 3, 1})) : noise;
  }
  Tensor images = load_float_input(flags.inputs[0]);
  const Size2d usual = flags.image_size.value_or(info.image);
  // Grey images are often stored with no channel axis, or flat.
  if (info.channels == 1 && (images.rank() == 2 || images.rank() == 3) &&
      images.numel() / images.size(0) == usual.height * usual.width) {
    images = reshape(images, shape_for(images.size(0), usual));
  }
  const int height_axis = flags.is_nhwc() ? 1 : 2;
  if (images.rank() != 4 ||
      images.shape() !=
          shape_for(images.size(0), flags.image_size.value_or(Size2d(
                                        images.size(height_axis), images.size(height_axis + 1))))) {
    fail(
        "{}: holds {}, but {} takes {} input such as {}; reshape it, or change --data-format or "
        "--image-size",
        flags.inputs[0], images.spec(), info.name, flags.data_format, shape_for(1, usual));
  }
  require_batch(flags, images.size(0));
  return images;
}

study::Instance inference(const nn::AnyModule& model, bool is_nhwc) {
  model.eval();
  return {
      [=](const TensorList& inputs) { return TensorList{call_model(model, inputs[0], is_nhwc)}; }};
}

study::Instance training(const nn::AnyModule& model, bool is_nhwc) {
  study::Instance instance{
      [=, optimizer = nn::SGD(model.parameters(), learning_rate)](const TensorList& inputs) {
        Tape tape;
        const Tensor loss = cross_entropy(call_model(model, inputs[0], is_nhwc), inputs[1]);
        optimizer.minimize(tape, loss);
        return TensorList{loss};
      }};
  for (const auto& entry : model.state()) instance.state.push_back(entry.variable);
  return instance;
}

Workload model_workload(const zoo::ModelInfo& info, const Flags& flags) {
  require_at_most_inputs(flags, flags.trains() ? 2 : 1);
  const Generator generator(~flags.seed);  // Not the stream that the weights come from.
  TensorList inputs{model_images(info, flags, generator)};
  const Shape shape = inputs[0].shape();
  const Size2d image = flags.is_nhwc() ? Size2d(shape[1], shape[2]) : Size2d(shape[2], shape[3]);
  if (flags.trains())
    inputs.push_back(flags.inputs.size() == 2 ? load_npy(flags.inputs[1])
                                              : randint(0, info.classes, {shape[0]}, generator));
  const nn::AnyModule model = make_model(info, image, flags);
  const auto instance_of = flags.trains() ? training : inference;
  return {std::string(info.name),
          shape[0],
          count_parameters(model),
          image,
          inputs,
          [=, is_nhwc = flags.is_nhwc()] { return instance_of(model.clone(), is_nhwc); }};
}

}  // namespace

Workload make_workload(const Flags& flags) {
  return flags.workload == chain_name ? chain_workload(flags)
                                      : model_workload(require_model(flags.workload), flags);
}

const zoo::ModelInfo& require_model(const std::string& name) {
  if (const zoo::ModelInfo* info = zoo::find_model(name)) return *info;
  std::string names;
  for (const zoo::ModelInfo& info : zoo::models())
    names += fmt::format("{}{}", names.empty() ? "" : ", ", info.name);
  throw UsageError(fmt::format(
      "there is no model '{}'; the models are {}, and `bench list` shows every workload", name,
      names));
}

nn::AnyModule make_model(const zoo::ModelInfo& info, Size2d image, const Flags& flags) {
  manual_seed(flags.seed);
  if (flags.weights.empty()) return info.make(info.classes, image);
  const nn::ShapesOnly shapes_only;
  nn::AnyModule model = info.make(info.classes, image);
  load_weights(model, flags.weights);
  return model;
}

Tensor call_model(const nn::AnyModule& model, const Tensor& images, bool is_nhwc) {
  return is_nhwc ? model(transpose(images, {0, 3, 1, 2})) : model(images);
}

int64_t count_parameters(const nn::AnyModule& model) {
  int64_t count = 0;
  for (const auto& entry : model.state()) count += entry.variable.spec().numel();
  return count;
}

}  // namespace tandem::bench
