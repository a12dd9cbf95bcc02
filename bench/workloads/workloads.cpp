#include "tandem/bench/workloads/workloads.h"

#include <fmt/ranges.h>

#include "tandem/bench/rows.h"
#include "tandem/bench/workloads/detectors.h"
#include "tandem/bench/workloads/onnx.h"
#include "tandem/bench/workloads/steps.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

constexpr auto others = std::to_array<WorkloadInfo>({
    {"add", "N", "one add; to train, with its backward pass", add_workload},
    {"chain", "N", "eight cheap elementwise ops on --batch elements", chain_workload},
    {"lstm", "Nx32x16", "an LSTM cell of width 32, unrolled over 32 steps", lstm_workload,
     lstm_model},
    {"dqn", "Nx64", "one update of a deep Q-network, with a gather", dqn_workload, dqn_model},
    {"dqn-sliced", "Nx64", "the same update, slicing row by row", dqn_workload, dqn_model},
    {"gpt-tiny", "Nx128", "a small GPT-2: one decoded token, or a step on sequences", gpt_workload,
     gpt_model},
});

Tensor model_images(const zoo::ModelInfo& info, const zoo::ModelSize& size, const Flags& flags,
                    const Generator& generator) {
  const auto shape_for = [&](int64_t batch, Size2d image) {
    return flags.is_nhwc() ? Shape{batch, image.height, image.width, size.channels}
                           : Shape{batch, size.channels, image.height, image.width};
  };
  if (flags.inputs.empty()) {
    const int64_t batch = batch_of(flags);
    const Size2d image = size.image;
    // Drawn as NCHW, so that both formats get the same pictures from one seed.
    const Tensor noise = randn({batch, size.channels, image.height, image.width}, f32, generator);
    return flags.is_nhwc() ? contiguous(transpose(noise, {0, 2, 3, 1})) : noise;
  }
  Tensor images = load_float_input(flags.inputs[0]);
  const Size2d usual = size.image;
  // Grey images are often stored with no channel axis, or flat.
  if (size.channels == 1 && (images.rank() == 2 || images.rank() == 3) &&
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

Workload model_workload(const zoo::ModelInfo& info, const Flags& flags) {
  zoo::ModelSize size = model_size(info, flags);
  // Not the stream that the weights come from.
  const Tensor images = model_images(info, size, flags, Generator(~flags.seed));
  const Shape& shape = images.shape();
  const Size2d image = flags.is_nhwc() ? Size2d(shape[1], shape[2]) : Size2d(shape[2], shape[3]);
  size.image = image;
  const nn::AnyModule model = make_model([&] { return info.make(size); }, flags);
  const Forward forward = [model, is_nhwc = flags.is_nhwc()](const Tensor& x) {
    return call_model(model, x, is_nhwc);
  };
  const Step raw_outputs = [model, is_nhwc = flags.is_nhwc()](const TensorList& inputs) {
    TensorList outputs;
    for (const Tensor& output :
         model.outputs(is_nhwc ? transpose(inputs[0], {0, 3, 1, 2}) : inputs[0]))
      outputs.push_back(cast(output, f32));
    return outputs;
  };
  model.train(flags.trains());
  if (!info.is_classifier()) require_at_most_inputs(flags, 1);
  Workload workload =
      info.is_classifier()
          ? classifier_workload(model, forward, images, {shape[0]}, size.classes, flags)
          : network_workload(model.state(), raw_outputs, {images}, flags);
  workload.options.name = info.name;
  workload.options.settings["image_size"] = size_text(image);
  return workload;
}

}  // namespace

std::span<const WorkloadInfo> other_workloads() { return others; }

Workload make_workload(const Flags& flags) {
  const auto* other = std::ranges::find(others, flags.workload, &WorkloadInfo::name);
  if (other != others.end() && flags.image_size)
    throw UsageError(fmt::format("{} takes no images; leave out --image-size", other->name));
  if (!flags.dims.empty() && !is_model_file(flags.workload))
    throw UsageError("--dim is for an ONNX file");
  Workload workload = other != others.end() ? other->make(flags)
                      : is_model_file(flags.workload)
                          ? onnx_workload(flags)
                          : model_workload(require_model(flags.workload), flags);
  StudyOptions& options = workload.options;
  if (options.name.empty()) options.name = flags.workload;
  if (flags.trains()) options.task = flags.task;
  options.modes = flags.modes_or({Mode::eager, Mode::graph});
  options.profile = false;
  options.measure = {
      .warmup = flags.warmup, .samples = flags.iters, .feeds_from_host = flags.feed == "host"};
  for (Tensor& input : workload.subject.inputs) input = input.to(default_device());
  options.settings.merge(settings_of(flags));
  return workload;
}

std::map<size_t, std::string> match_files(const char* flag, const std::vector<std::string>& files,
                                          const std::vector<std::string>& names) {
  const std::string listed = fmt::format("{}", fmt::join(names, ", "));
  if (files.size() > names.size())
    throw UsageError(fmt::format("{} is given {} times, for [{}]", flag, files.size(), listed));
  std::map<size_t, std::string> matched;
  std::vector<std::string> unnamed;
  for (const std::string& file : files) {
    const auto named = std::ranges::find_if(
        names, [&](const std::string& name) { return file.starts_with(name + "="); });
    if (named != names.end()) {
      if (!matched.emplace(named - names.begin(), file.substr(named->size() + 1)).second)
        throw UsageError(fmt::format("{} names {} twice", flag, *named));
    } else if (file.find('=') < file.find('/')) {
      throw UsageError(
          fmt::format("{} {} names none of [{}]; write a file with = in its name as ./FILE", flag,
                      file, listed));
    } else {
      unnamed.push_back(file);
    }
  }
  size_t place = 0;
  for (const std::string& file : unnamed) {
    while (!matched.emplace(place, file).second) ++place;
  }
  return matched;
}

}  // namespace tandem::bench
