#include "tandem/models/io/internal/tensor_store.h"

#include "tandem/models/io/internal/json.h"

namespace tandem::detail {
namespace {

using nlohmann::json;
using Entry = TensorStore::Entry;

// A safetensors file starts with its header's length, whose high bytes are 0.
bool is_json(InputFile& file) {
  const std::string start = file.read_bytes(std::min<uint64_t>(file.remaining(), 64), "the header");
  file.seek(0);
  const size_t first = start.find_first_not_of("\xef\xbb\xbf \t\r\n");
  return first != std::string::npos && start[first] == '{' && start.find('\0') == std::string::npos;
}

json parse_header(InputFile& file) {
  const uint64_t length = file.remaining() < 8 ? 0 : file.read_little_endian(8, "the header");
  const std::string_view start(reinterpret_cast<const char*>(&length), 8);
  if (start.starts_with("PK\x03\x04"))
    file.fail(
        "is a zip archive, such as PyTorch's .pt; convert it with safetensors.torch.save_file");
  if (start.starts_with("version "))
    file.fail(
        "is a Git LFS pointer, not the weights; run git lfs pull, or download the file itself");
  if (start.starts_with("\xff\xfe{") || start.starts_with(std::string_view("\xfe\xff\0{", 4)))
    file.fail("is UTF-16 text; save an index of shards as UTF-8");
  if (std::ranges::all_of(start, [](char letter) { return letter >= '\t' && letter <= '~'; }))
    file.fail(
        "is not a safetensors file, but text that is no JSON index of shards; download it again");
  if (length < 2 || length > max_header_bytes) {
    file.fail(
        "is not a safetensors file: its header would have {} bytes, not 2 to {}; download or save "
        "it again",
        length, max_header_bytes);
  }
  json header = parse_json(file.read_bytes(length, "the header"));
  if (!header.is_object()) file.fail("is not a safetensors file: its header is no JSON object");
  return header;
}

Entry parse_entry(InputFile& file, const std::string& name, const json& fields) {
  const auto integers = [&](const char* key) {
    const json& list = fields.at(key);
    const auto is_size = [](const json& item) {
      return item.is_number_unsigned() && item.get<int64_t>() >= 0;
    };
    if (!list.is_array() || !std::ranges::all_of(list, is_size))
      file.fail("the {} of '{}' is not a list of sizes; save the file again", key, name);
    return list.get<std::vector<int64_t>>();
  };
  Entry entry{&file, fields.at("dtype").get<std::string>(), integers("shape"), 0, 0};
  const std::vector<int64_t> offsets = integers("data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1])
    file.fail("the data_offsets of '{}' are not a start and an end; save the file again", name);
  entry.begin = file.position() + offsets[0];
  entry.end = file.position() + offsets[1];
  return entry;
}

void require_no_gaps(const InputFile& file, const std::map<std::string, Entry>& entries) {
  std::vector<std::tuple<uint64_t, uint64_t, std::string_view>> spans;
  spans.reserve(entries.size());
  for (const auto& [name, entry] : entries)
    spans.emplace_back(entry.begin - file.position(), entry.end - file.position(), name);
  std::ranges::sort(spans);
  uint64_t position = 0;
  for (const auto& [begin, end, name] : spans) {
    if (begin != position) {
      file.fail("'{}' starts at byte {}, but the data before it ends at {}; save the file again",
                name, begin, position);
    }
    position = end;
    file.require(position, fmt::format("the data up to '{}'", name));
  }
  if (file.remaining() != position)
    file.fail("has {} bytes that belong to no tensor; save it again", file.remaining() - position);
}

std::filesystem::path shard_path(const InputFile& index, std::string name) {
  std::ranges::replace(name, '\\', '/');
  const auto path = std::filesystem::path(name).lexically_normal();
  if (path.empty() || path.is_absolute() || *path.begin() == ".." ||
      name.find('\0') != std::string::npos)
    index.fail("its shard '{}' is no file in its folder; put the shards beside it", name);
  return path;
}

}  // namespace

TensorStore::TensorStore(const std::filesystem::path& path) {
  InputFile& file = files_.emplace_back(path);
  if (is_json(file)) {
    read_index(file, path.parent_path());
  } else {
    entries_ = read_header(file);
  }
}

std::map<std::string, Entry> TensorStore::read_header(InputFile& file) {
  std::map<std::string, Entry> entries;
  try {
    const json header = parse_header(file);
    for (const auto& item : header.items()) {
      if (item.key() != metadata_key) {
        entries.emplace(item.key(), parse_entry(file, item.key(), item.value()));
      } else if (!item.value().is_null()) {
        metadata_.merge(item.value().get<std::map<std::string, std::string>>());
      }
    }
  } catch (const json::exception& error) {
    file.fail("its safetensors header is damaged ({}); download or save it again", error.what());
  }
  require_no_gaps(file, entries);
  return entries;
}

void TensorStore::read_index(InputFile& index, const std::filesystem::path& folder) {
  if (index.remaining() > max_header_bytes)
    index.fail("has {} bytes; an index of shards may have {}", index.remaining(), max_header_bytes);
  std::map<std::filesystem::path, std::vector<std::string>> shards;
  try {
    const json contents = parse_json(index.read_bytes(index.remaining(), "the index"));
    for (const auto& [name, shard] :
         contents.at("weight_map").get<std::map<std::string, std::string>>())
      shards[folder / shard_path(index, shard)].push_back(name);
    const json notes = contents.value("metadata", json());
    for (const auto& note : notes.items()) {
      if (note.value().is_string()) metadata_[note.key()] = note.value();
    }
  } catch (const json::exception& error) {
    index.fail(
        "is JSON, but no index of shards ({}); give a .safetensors file, or the "
        ".safetensors.index.json of several",
        error.what());
  }
  for (const auto& [path, names] : shards) {
    if (std::error_code ignored; !std::filesystem::exists(path, ignored))
      index.fail("its shard {} is missing; download all {}", path.string(), shards.size());
    std::map<std::string, Entry> held = read_header(files_.emplace_back(path));
    for (const std::string& name : names) {
      // A tied weight's other names are only in the metadata.
      if (!entries_.insert(held.extract(name)).inserted && !metadata_.contains(name))
        index.fail("places '{}' in {}, which lacks it; download both again", name, path.string());
    }
  }
}

Spec TensorStore::spec(const std::string& name) const {
  const auto& [file, type, shape, begin, end] = entries_.at(name);
  const auto* known = std::ranges::find(stored_type_names, type);
  if (known == stored_type_names.end())
    file->fail("'{}' has dtype {}; convert it to BOOL, U8, I8, I32, I64, F16, BF16, F32 or F64",
               name, type);
  const Spec spec =
      file->checked_spec(static_cast<DType>(known - stored_type_names.begin()), shape, name);
  if (std::cmp_not_equal(end - begin, spec.bytes())) {
    file->fail("'{}' is {}, but its data_offsets do not span {} bytes; save the file again", name,
               spec, spec.bytes());
  }
  return spec;
}

Tensor TensorStore::read(const std::string& name) const {
  const Entry& entry = entries_.at(name);
  entry.file->seek(entry.begin);
  return entry.file->read_tensor(spec(name), name);
}

}  // namespace tandem::detail
