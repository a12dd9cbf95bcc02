// A function and its present weights as an ONNX file. Link tandem::onnx.
#pragma once

#include <filesystem>

#include "tandem/graph/trace.h"
#include "tandem/models/nn/module.h"

namespace tandem {

struct OnnxExportOptions {
  /// Whether the first axis of every input is the symbolic size "batch".
  bool symbolic_batch = false;
  /// By default "input", or "input_0" and so on for several. Outputs are named likewise.
  std::vector<std::string> input_names = {};
  std::vector<std::string> output_names = {};
  /// Names for the weights. A module brings its own.
  std::vector<nn::NamedVariable> state = {};
};

namespace detail {

void export_flat(const std::filesystem::path& path, const OnnxExportOptions& options,
                 FlatFunction function, const Flat& arguments);

}  // namespace detail

/// Traces `function(inputs...)` and writes it in opset 18. Only the inputs' shapes and dtypes
/// matter. The function may not write a Variable, so put a module in evaluation mode first.
template <class Function, class... Inputs>
void export_onnx(const std::filesystem::path& path, const OnnxExportOptions& options,
                 Function function, const Inputs&... inputs) {
  std::optional<OnnxExportOptions> named;
  if constexpr (std::derived_from<Function, nn::ModuleBase>) {
    if (options.state.empty()) named.emplace(options).state = function.state();
  }
  detail::export_flat(path, named.value_or(options), detail::flat_function<Inputs...>(function),
                      detail::flatten_all(inputs...));
}

}  // namespace tandem
