#include "tandem/models/io/weights.h"

#include "tandem/models/io/checkpoint.h"
#include "tandem/models/io/internal/state.h"

namespace tandem {

void load_weights(const std::vector<nn::NamedVariable>& state, const std::filesystem::path& path,
                  const LoadOptions& options) {
  const bool is_checkpoint = read_description(path).has_value();
  const auto is_excepted = [&](const std::string& name) {
    return std::ranges::any_of(options.except,
                               [&](const std::string& part) { return nn::is_within(name, part); });
  };
  std::map<std::string, Tensor> stored = load_safetensors(path).tensors;
  std::erase_if(stored, [&](const auto& entry) {
    return is_excepted(entry.first) || (is_checkpoint && entry.first.starts_with(training_prefix));
  });
  std::vector<nn::NamedVariable> wanted = state;
  std::erase_if(wanted, [&](const nn::NamedVariable& entry) { return is_excepted(entry.name); });
  detail::assign_state(wanted, std::move(stored), path,
                       "the weights do not fit the model; check that it is the model they were "
                       "saved from, with the same sizes");
}

void save_weights(const std::vector<nn::NamedVariable>& state, const std::filesystem::path& path) {
  save_safetensors(path, detail::contents_of(state, path));
}

}  // namespace tandem
