#include "tandem/bench/commands/export.h"

#include "tandem/bench/support/terminal.h"
#include "tandem/bench/workloads/workloads.h"
#include "tandem/models/io/darknet.h"
#include "tandem/models/io/internal/file.h"
#include "tandem/models/recipes/internal/onnx_files.h"

namespace tandem::bench {

Files files_of(const ExportOptions& options, const Session& /*session*/) {
  Files files{.outputs = {{"--output", options.output}},
              .overwrites = options.overwrites,
              .remakes_onnx = true,
              .remakes_darknet = !options.model.weights.empty()};
  files.add_model(options.model.name, options.model.weights);
  return files;
}

void export_command(const ExportOptions& options, const Session& session) {
  if (is_darknet_file(options.output)) {
    const Detector detector = make_detector(options.model, "", session.execution);
    save_darknet_weights(detector.state(), options.output);
    note("{} holds only weights; its size is {}x{}, and its anchors are {}", options.output,
         detector.size.height, detector.size.width, detail::anchors_text(detector.anchors));
    return;
  }
  if (options.output.ends_with(".safetensors"))
    throw UsageError(
        "export writes ONNX or Darknet files; give --output a name that ends in .onnx");
  const detail::OnnxEntry& onnx = detail::onnx_library();
  {
    const detail::OutputFile can_be_written(options.output);
  }
  Workload workload = make_workload(
      {.model = options.model, .batch = options.batch, .dims = options.dims, .is_for_export = true},
      session);
  const OnnxExportOptions layout{workload.has_open_batch && !options.batch, workload.input_names,
                                 workload.output_names, workload.state};
  onnx.save(options.output, layout, detail::flat_function<TensorList>(workload.subject.step),
            detail::flatten_all(workload.subject.inputs));
  if (options.model.weights.empty() && !detail::is_model_file(options.model.name) &&
      !workload.state.empty())
    warn(fmt::format("with no --weights, {} has the random ones of --seed", options.output));
}

}  // namespace tandem::bench
