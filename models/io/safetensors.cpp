#include "tandem/models/io/safetensors.h"

#include "tandem/models/io/internal/json.h"
#include "tandem/models/io/internal/tensor_store.h"
#include "tandem/runtime/internal/rounding.h"
#include "tandem/runtime/internal/storage.h"

namespace tandem {

using detail::max_header_bytes;
using detail::metadata_key;
using nlohmann::json;

TensorFile peek_safetensors(const std::filesystem::path& path) {
  const detail::TensorStore store(path);
  TensorFile contents{{}, store.metadata()};
  for (const auto& [name, entry] : store.entries())
    contents.tensors[name] =
        detail::make_placeholder(detail::Storage::shapes_only, store.spec(name));
  return contents;
}

TensorFile load_safetensors(const std::filesystem::path& path) {
  const detail::TensorStore store(path);
  TensorFile contents{{}, store.metadata()};
  for (const auto& [name, entry] : store.entries()) contents.tensors[name] = store.read(name);
  return contents;
}

void save_safetensors(const std::filesystem::path& path, const TensorFile& contents) {
  if (contents.tensors.contains(metadata_key))
    fail("{}: no tensor may be named {}; rename it", path.string(), metadata_key);
  // Widest elements first, so that readers which map the file find every tensor aligned.
  std::vector<std::pair<std::string, Tensor>> ordered(contents.tensors.begin(),
                                                      contents.tensors.end());
  std::ranges::stable_sort(ordered, {},
                           [](const auto& entry) { return -size_of(entry.second.dtype()); });

  json header = json::object();
  if (!contents.metadata.empty()) header[metadata_key] = contents.metadata;
  int64_t position = 0;
  for (const auto& [name, tensor] : ordered) {
    const int64_t begin = std::exchange(position, position + tensor.spec().bytes());
    header[name] = {{"dtype", detail::stored_type_names[static_cast<size_t>(tensor.dtype())]},
                    {"shape", std::vector(tensor.shape().begin(), tensor.shape().end())},
                    {"data_offsets", {begin, position}}};
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const json::exception& error) {
    fail("{}: names and metadata must be UTF-8 ({})", path.string(), error.what());
  }
  text.resize(round_up(std::ssize(text), 8), ' ');
  if (text.size() > max_header_bytes)
    fail("{}: its names and metadata take {} bytes, and {} could be read again", path.string(),
         text.size(), max_header_bytes);

  detail::OutputFile file(path);
  file.write_little_endian(text.size(), 8);
  file.write(text);
  for (const auto& [name, tensor] : ordered) file.write(tensor);
  file.commit();
}

}  // namespace tandem
