#include "tandem/bench/workloads/workloads.h"

#include <fmt/ranges.h>

#include "tandem/bench/support/rows.h"
#include "tandem/bench/workloads/loops.h"
#include "tandem/bench/workloads/steps.h"
#include "tandem/models/recipes/internal/onnx_files.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

constexpr auto straight_workloads = std::to_array<WorkloadInfo>({
    {"add", "N", "one add; to train, with its backward pass", add_workload},
    {"chain", "N", "eight cheap elementwise ops on --batch elements", chain_workload},
    {"lstm", "Nx32x16", "an LSTM cell of width 32, unrolled over 32 steps", lstm_workload,
     lstm_model},
    {"dqn", "Nx64", "one update of a deep Q-network, with a gather", dqn_workload, dqn_model},
    {"dqn-sliced", "Nx64", "the same update, slicing row by row", dqn_workload, dqn_model},
    {"gpt-tiny", "Nx128", "a small GPT-2: one decoded token, or a step on sequences", gpt_workload,
     gpt_model},
});

Tensor model_images(const zoo::ModelInfo& info, const zoo::ModelSize& size,
                    const WorkloadOptions& options, const Execution& execution,
                    const Generator& generator) {
  const auto shape_for = [&](int64_t batch, Size2d image) {
    return execution.is_nhwc() ? Shape{batch, image.height, image.width, size.channels}
                               : Shape{batch, size.channels, image.height, image.width};
  };
  if (options.inputs.empty()) {
    const int64_t batch = batch_of(options);
    const Size2d image = size.image;
    // Drawn as NCHW, so that both formats get the same pictures from one seed.
    const Tensor noise = randn({batch, size.channels, image.height, image.width}, f32, generator);
    return execution.is_nhwc() ? contiguous(transpose(noise, {0, 2, 3, 1})) : noise;
  }
  Tensor images = load_float_input(options.inputs[0]);
  const Size2d usual = size.image;
  // Grey images are often stored with no channel axis, or flat.
  if (size.channels == 1 && (images.rank() == 2 || images.rank() == 3) &&
      images.numel() / images.size(0) == usual.height * usual.width) {
    images = reshape(images, shape_for(images.size(0), usual));
  }
  const int height_axis = execution.is_nhwc() ? 1 : 2;
  if (images.rank() != 4 ||
      images.shape() !=
          shape_for(images.size(0), options.model.image_size.value_or(Size2d(
                                        images.size(height_axis), images.size(height_axis + 1))))) {
    fail(
        "{}: holds {}, but {} takes {} input such as {}; reshape it, or change --data-format or "
        "--image-size",
        options.inputs[0], images.spec(), info.name, execution.data_format, shape_for(1, usual));
  }
  require_batch(options, images.size(0));
  return images;
}

Workload model_workload(const zoo::ModelInfo& info, const WorkloadOptions& options,
                        const Execution& execution) {
  zoo::ModelSize size = detail::model_size(info, options.model.weights, options.model.image_size);
  // Not the stream that the weights come from.
  const Tensor images = model_images(info, size, options, execution, Generator(~execution.seed));
  const Shape& shape = images.shape();
  const Size2d image =
      execution.is_nhwc() ? Size2d(shape[1], shape[2]) : Size2d(shape[2], shape[3]);
  size.image = image;
  const nn::AnyModule model = detail::make_model([&] { return info.make(size); },
                                                 first_weights(options.model.weights, execution));
  const Forward forward = [model, is_nhwc = execution.is_nhwc()](const Tensor& x) {
    return call_model(model, x, is_nhwc);
  };
  const Step raw_outputs = [model, is_nhwc = execution.is_nhwc()](const TensorList& inputs) {
    TensorList outputs;
    for (const Tensor& output :
         model.outputs(is_nhwc ? transpose(inputs[0], {0, 3, 1, 2}) : inputs[0]))
      outputs.push_back(cast(output, f32));
    return outputs;
  };
  model.train(options.trains());
  if (!info.is_classifier()) require_at_most_inputs(options, 1);
  Workload workload =
      info.is_classifier()
          ? classifier_workload(model, forward, images, {shape[0]}, size.classes, options)
          : network_workload(model.state(), raw_outputs, {images}, options);
  workload.options.name = info.name;
  workload.options.settings["image_size"] = size_text(image);
  return workload;
}

}  // namespace

std::span<const WorkloadInfo> other_workloads() {
  static const std::vector<WorkloadInfo> all = [] {
    std::vector both(straight_workloads.begin(), straight_workloads.end());
    both.insert(both.end(), loop_workloads().begin(), loop_workloads().end());
    return both;
  }();
  return all;
}

Workload make_workload(const WorkloadOptions& options, const Session& session) {
  const Execution& execution = session.execution;
  const std::span<const WorkloadInfo> others = other_workloads();
  const auto other = std::ranges::find(others, options.model.name, &WorkloadInfo::name);
  if (other != others.end() && options.model.image_size)
    throw UsageError(fmt::format("{} takes no images; leave out --image-size", other->name));
  if (!options.dims.empty() && !detail::is_model_file(options.model.name))
    throw UsageError("--dim is for an ONNX file");
  Workload workload = other != others.end() ? other->make(options, execution)
                      : is_model_folder(options.model.name)
                          ? language_model_workload(options, execution)
                      : detail::is_model_file(options.model.name)
                          ? onnx_workload(options, execution)
                          : model_workload(require_model(options.model.name), options, execution);
  StudyOptions& study = workload.options;
  if (study.name.empty()) study.name = options.model.name;
  if (options.trains()) study.task = options.task;
  study.modes = execution.modes_or({Mode::eager, Mode::graph});
  study.profile = false;
  study.measure = {.warmup = session.timing.warmup,
                   .samples = session.timing.iters,
                   .feeds_from_host = session.timing.feed == "host"};
  for (Tensor& input : workload.subject.inputs) input = input.to(default_device());
  study.settings.merge(settings_of(session, options.model.weights));
  study.settings["trace_scope"] = options.trace_scope;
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
