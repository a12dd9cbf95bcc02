#include "tandem/models/io/weights.h"

#include "tandem/models/io/checkpoint.h"
#include "tandem/models/io/internal/state.h"

namespace tandem {

void load_weights(const std::vector<nn::NamedVariable>& state, const std::filesystem::path& path,
                  const LoadOptions& options) {
  const bool is_checkpoint = read_description(path).has_value();
  detail::load_state(state, path,
                     "the weights do not fit the model; check that it is the model they were saved "
                     "from, with the same sizes",
                     [&](const std::string& name) {
                       return (is_checkpoint && name.starts_with(detail::training_prefix)) ||
                              std::ranges::any_of(options.except, [&](const std::string& part) {
                                return nn::is_within(name, part);
                              });
                     });
}

void save_weights(const std::vector<nn::NamedVariable>& state, const std::filesystem::path& path) {
  save_safetensors(path, detail::contents_of(state, path));
}

}  // namespace tandem
