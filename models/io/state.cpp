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

void load_state(std::vector<nn::NamedVariable> state, const std::filesystem::path& path,
                std::string_view problem,
                const std::function<bool(const std::string&)>& is_ignored) {
  std::erase_if(state, [&](const nn::NamedVariable& entry) { return is_ignored(entry.name); });
  const auto require_fit = [&](std::map<std::string, Tensor> stored) {
    std::vector<std::string> missing;
    std::vector<std::string> misfits;
    for (const auto& [name, variable] : state) {
      const auto entry = stored.extract(name);
      if (entry.empty()) {
        missing.push_back(name);
      } else if (const Tensor& value = entry.mapped();
                 value.shape() != variable.shape() ||
                 is_float(value.dtype()) != is_float(variable.dtype())) {
        misfits.push_back(
            fmt::format("{} (file {}, model {})", name, value.spec(), variable.spec()));
      }
    }
    std::vector<std::string> unexpected;
    for (const auto& [name, value] : stored) {
      if (!is_ignored(name) && !name.ends_with("num_batches_tracked")) unexpected.push_back(name);
    }
    if (missing.empty() && misfits.empty() && unexpected.empty()) return;
    fail("{}: {}{}{}{}", path.string(), problem, summary("of another shape or dtype", misfits),
         summary("missing from the file", missing), summary("unknown to the model", unexpected));
  };
  require_fit(peek_safetensors(path).tensors);
  std::map<std::string, Tensor> stored = load_safetensors(path).tensors;
  require_fit(stored);  // A running job may have replaced the file.
  for (const auto& [name, variable] : state)
    stored[name] =
        with_memory_order(cast(stored[name], variable.dtype()), variable.spec().memory_order());
  for (const auto& [name, variable] : state) variable.assign(stored[name]);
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
