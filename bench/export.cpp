#include "tandem/bench/commands.h"
#include "tandem/bench/terminal.h"
#include "tandem/bench/workloads/detectors.h"
#include "tandem/bench/workloads/onnx.h"
#include "tandem/models/io/darknet.h"
#include "tandem/models/io/internal/file.h"

namespace tandem::bench {

void export_command(const Flags& given) {
  Flags flags = given;
  flags.is_exporting = true;
  if (is_darknet_file(flags.output)) {
    const Detector detector = make_detector(require_model(flags.workload), flags);
    save_darknet_weights(detector.state(), flags.output);
    note("{} holds only weights; its size is {}x{}, and its anchors are {}", flags.output,
         detector.size.height, detector.size.width, anchors_text(detector.anchors));
    return;
  }
  if (flags.output.ends_with(".safetensors"))
    throw UsageError(
        "export writes ONNX or Darknet files; give --output a name that ends in .onnx");
  const detail::OnnxEntry& onnx = onnx_library();
  {
    const detail::OutputFile can_be_written(flags.output);
  }
  Workload workload = make_workload(flags);
  const OnnxExportOptions options{workload.has_open_batch && !flags.batch, workload.input_names,
                                  workload.output_names, workload.state};
  onnx.save(flags.output, options, detail::flat_function<TensorList>(workload.subject.step),
            detail::flatten_all(workload.subject.inputs));
  if (flags.weights.empty() && !is_model_file(flags.workload) && !workload.state.empty())
    warn(fmt::format("with no --weights, {} has the random ones of --seed", flags.output));
}

}  // namespace tandem::bench
