#include "tandem/models/io/internal/state.h"

#include <fmt/ranges.h>

#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::detail {
namespace {

std::string summary(const char* problem, const std::vector<std::string>& cases) {
  if (cases.empty()) return "";
  const size_t shown = std::min<size_t>(cases.size(), 3);
  return fmt::format("\n  {} {}: {}{}", cases.size(), problem,
                     fmt::join(std::span(cases).first(shown), ", "),
                     shown < cases.size() ? ", ..." : "");
}

}  // namespace

void assign_state(const std::vector<nn::NamedVariable>& state, std::map<std::string, Tensor> stored,
                  const std::filesystem::path& path, std::string_view problem) {
  std::vector<Tensor> values;
  std::vector<std::string> missing;
  std::vector<std::string> misfits;
  for (const auto& [name, variable] : state) {
    const auto entry = stored.extract(name);
    if (entry.empty()) {
      missing.push_back(name);
    } else if (const Tensor& value = entry.mapped();
               value.shape() != variable.shape() ||
               is_float(value.dtype()) != is_float(variable.dtype())) {
      misfits.push_back(fmt::format("{} (file {}, model {})", name, value.spec(), variable.spec()));
    } else {
      values.push_back(
          with_memory_order(cast(value, variable.dtype()), variable.spec().memory_order()));
    }
  }
  std::vector<std::string> unexpected;
  for (const auto& [name, value] : stored) {
    if (!name.ends_with("num_batches_tracked")) unexpected.push_back(name);
  }
  if (values.size() != state.size() || !unexpected.empty()) {
    fail("{}: {}{}{}{}", path.string(), problem, summary("of another shape or dtype", misfits),
         summary("missing from the file", missing), summary("unknown to the model", unexpected));
  }
  for (size_t i = 0; i < state.size(); ++i) state[i].variable.assign(values[i]);
}

TensorFile contents_of(const std::vector<nn::NamedVariable>& state,
                       const std::filesystem::path& path) {
  const NoGrad no_grad;
  TensorFile contents;
  for (const auto& [name, variable] : state) {
    if (!contents.tensors.emplace(name, variable.value()).second) {
      fail("{}: two Variables are named '{}'; give each member its own name", path.string(), name);
    }
  }
  return contents;
}

}  // namespace tandem::detail
