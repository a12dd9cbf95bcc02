#include "tandem/models/io/darknet.h"

#include "tandem/models/io/internal/file.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/reduce.h"
#include "tandem/runtime/core_ops.h"

namespace tandem {
namespace {

using Layer = std::vector<nn::NamedVariable>;

// Each in the file's order: shift, scale, mean, variance and filters, or bias and filters.
std::vector<Layer> layers_of(const std::vector<nn::NamedVariable>& state) {
  std::vector<Layer> layers;
  for (const nn::NamedVariable& entry : state) {
    if (layers.empty() || entry.variable.spec().rank() == 4) layers.emplace_back();
    layers.back().push_back(entry);
  }
  for (Layer& layer : layers) {
    if (layer[0].variable.spec().rank() != 4 || (layer.size() != 2 && layer.size() != 5)) {
      fail("Darknet's weights are convolutions with a bias or a batch norm, and {} begins neither",
           layer[0].name);
    }
    if (layer.size() == 5) std::swap(layer[1], layer[2]);
    std::ranges::rotate(layer, layer.begin() + 1);
  }
  return layers;
}

void skip_header(detail::InputFile& file) {
  const uint64_t major = file.read_little_endian(4, "the header");
  const uint64_t minor = file.read_little_endian(4, "the header");
  if (major > 9 || minor > 9)
    file.fail("is not a Darknet weights file: its version is {}.{}", major, minor);
  const bool counts_images_in_64_bits = (10 * major) + minor >= 2;
  file.skip(counts_images_in_64_bits ? 12 : 8, "the header");
  if (file.remaining() % 4 != 0) file.fail("is cut off within a number; download it again");
}

}  // namespace

bool is_darknet_file(const std::filesystem::path& path) {
  std::string name = path.filename();
  for (char& letter : name)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (name.ends_with(".weights") || name.ends_with(".backup")) return true;
  const size_t number = name.find_last_not_of("0123456789") + 1;
  return number < name.size() && name.substr(0, number).ends_with(".conv.");
}

int64_t count_darknet_values(const std::filesystem::path& path) {
  detail::InputFile file(path);
  skip_header(file);
  return static_cast<int64_t>(file.remaining() / 4);
}

int64_t load_darknet_weights(const std::vector<nn::NamedVariable>& state,
                             const std::filesystem::path& path, bool may_be_partial) {
  const NoGrad no_grad;
  detail::InputFile file(path);
  skip_header(file);
  const auto stored = static_cast<int64_t>(file.remaining() / 4);
  Layer wanted;
  int64_t layers = 0;
  int64_t total = 0;
  bool fits = false;
  for (const Layer& layer : layers_of(state)) {
    if (total < stored) {
      wanted.insert(wanted.end(), layer.begin(), layer.end());
      ++layers;
    }
    for (const auto& [name, variable] : layer) total += variable.spec().numel();
    fits = fits || total == stored;
  }
  if (!fits || (total != stored && !may_be_partial)) {
    file.fail("has {} numbers, but the model has {}: it {}", stored, total,
              fits ? "holds only the first layers, as a backbone to train from does"
                   : "is for another network or class count, or is cut off");
  }
  std::vector<Tensor> values;
  for (const auto& [name, variable] : wanted) {
    const Tensor value = file.read_tensor(Spec(f32, variable.shape()), name);
    if (!all(isfinite(value)).item<bool>() ||
        (name.ends_with("running_var") && any(value < 0).item<bool>()))
      file.fail("is damaged, or for another network: {} would be negative, infinite or NaN", name);
    values.push_back(cast(value, variable.dtype()));
  }
  for (size_t i = 0; i < wanted.size(); ++i) wanted[i].variable.assign(values[i]);
  return layers;
}

void save_darknet_weights(const std::vector<nn::NamedVariable>& state,
                          const std::filesystem::path& path) {
  const NoGrad no_grad;
  detail::OutputFile file(path);
  for (const int word : {0, 2, 0, 0, 0}) file.write_little_endian(word, 4);  // Version 0.2.0.
  for (const Layer& layer : layers_of(state)) {
    for (const auto& [name, variable] : layer) file.write(cast(variable, f32));
  }
  file.commit();
}

}  // namespace tandem
