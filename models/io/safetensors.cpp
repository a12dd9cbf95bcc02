#include "tandem/models/io/safetensors.h"

#include "tandem/models/io/internal/file.h"
#include "tandem/models/io/internal/json.h"
#include "tandem/runtime/internal/rounding.h"
#include "tandem/runtime/internal/storage.h"

namespace tandem {
namespace {

using detail::InputFile;
using nlohmann::json;

constexpr uint64_t max_header_bytes = uint64_t{16} << 20U;
constexpr const char* metadata_key = "__metadata__";

// By DType.
constexpr std::array<std::string_view, 8> type_names{"BOOL", "U8",   "I32", "I64",
                                                     "F16",  "BF16", "F32", "F64"};

struct Entry {
  std::string name;
  Spec spec;
  int64_t begin;
};

json read_header(InputFile& file) {
  const uint64_t length = file.remaining() < 8 ? 0 : file.read_little_endian(8, "the header");
  const auto starts_with = [&](std::string_view text) {
    return std::string_view(reinterpret_cast<const char*>(&length), 8).starts_with(text);
  };
  if (starts_with("PK\x03\x04"))
    file.fail(
        "is a zip archive, such as PyTorch's .pt; convert it with safetensors.torch.save_file");
  if (starts_with("version "))
    file.fail(
        "is a Git LFS pointer, not the weights; run git lfs pull, or download the file itself");
  if (length < 2 || length > max_header_bytes) {
    file.fail(
        "is not a safetensors file: its header would have {} bytes, not 2 to {}; download or save "
        "it again",
        length, max_header_bytes);
  }
  json header = detail::parse_json(file.read_bytes(length, "the header"));
  if (!header.is_object()) file.fail("is not a safetensors file: its header is no JSON object");
  return header;
}

Entry parse_entry(const InputFile& file, const std::string& name, const json& fields) {
  const auto integers = [&](const char* key) {
    const json& list = fields.at(key);
    if (!list.is_array() || !std::ranges::all_of(list, &json::is_number_unsigned)) {
      file.fail("the {} of '{}' is not a list of sizes; save the file again", key, name);
    }
    return list.get<std::vector<int64_t>>();
  };
  const auto type = fields.at("dtype").get<std::string>();
  const auto* known = std::ranges::find(type_names, type);
  if (known == type_names.end())
    file.fail("'{}' has dtype {}; convert it to BOOL, U8, I32, I64, F16, BF16, F32 or F64", name,
              type);
  const Spec spec =
      file.checked_spec(static_cast<DType>(known - type_names.begin()), integers("shape"), name);
  const std::vector<int64_t> offsets = integers("data_offsets");
  if (offsets.size() != 2 || offsets[0] < 0 || offsets[1] < 0 ||
      offsets[1] - offsets[0] != spec.bytes()) {
    file.fail("'{}' is {}, but its data_offsets do not span {} bytes; save the file again", name,
              spec, spec.bytes());
  }
  return {name, spec, offsets[0]};
}

std::vector<Entry> read_entries(InputFile& file, TensorFile& contents) {
  std::vector<Entry> entries;
  try {
    const json header = read_header(file);
    for (const auto& item : header.items()) {
      if (item.key() != metadata_key) {
        entries.push_back(parse_entry(file, item.key(), item.value()));
      } else if (!item.value().is_null()) {
        item.value().get_to(contents.metadata);
      }
    }
  } catch (const json::exception& error) {
    file.fail("its safetensors header is damaged ({}); download or save it again", error.what());
  }

  std::ranges::sort(entries, {},
                    [](const Entry& entry) { return std::pair(entry.begin, entry.spec.bytes()); });
  int64_t position = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != position) {
      file.fail("'{}' starts at byte {}, but the data before it ends at {}; save the file again",
                entry.name, entry.begin, position);
    }
    position += entry.spec.bytes();
    file.require(position, "the data up to '" + entry.name + "'");
  }
  if (std::cmp_not_equal(file.remaining(), position))
    file.fail("has {} bytes that belong to no tensor; save it again", file.remaining() - position);
  return entries;
}

}  // namespace

TensorFile peek_safetensors(const std::filesystem::path& path) {
  InputFile file(path);
  TensorFile contents;
  for (const Entry& entry : read_entries(file, contents))
    contents.tensors[entry.name] =
        detail::make_placeholder(detail::Storage::shapes_only, entry.spec);
  return contents;
}

TensorFile load_safetensors(const std::filesystem::path& path) {
  InputFile file(path);
  TensorFile contents;
  for (const Entry& entry : read_entries(file, contents))
    contents.tensors[entry.name] = file.read_tensor(entry.spec, entry.name);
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
    header[name] = {{"dtype", type_names[static_cast<size_t>(tensor.dtype())]},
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
