// Reads safetensors: one file, or the shards that a JSON index lists.
#pragma once

#include <deque>
#include <map>

#include "tandem/models/io/internal/file.h"

namespace tandem::detail {

inline constexpr uint64_t max_header_bytes = uint64_t{16} << 20U;
inline constexpr const char* metadata_key = "__metadata__";
/// By DType.
inline constexpr std::array<std::string_view, all_dtypes.size()> stored_type_names{
    "BOOL", "U8", "I8", "I32", "I64", "F16", "BF16", "F32", "F64"};

/// Its files stay open, so one that a running job replaces is still read whole. Only a tensor that
/// is asked for must have a dtype and a shape that a Tensor can have.
class TensorStore {
 public:
  struct Entry {
    InputFile* file;
    std::string type;
    std::vector<int64_t> shape;
    uint64_t begin, end;  ///< Within the file.
  };

  /// Reads only headers.
  explicit TensorStore(const std::filesystem::path& path);
  TensorStore(const TensorStore&) = delete;
  TensorStore& operator=(const TensorStore&) = delete;

  const std::map<std::string, Entry>& entries() const { return entries_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }

  /// Of one of the entries.
  Spec spec(const std::string& name) const;
  Tensor read(const std::string& name) const;

 private:
  std::map<std::string, Entry> read_header(InputFile& file);
  void read_index(InputFile& index, const std::filesystem::path& folder);

  std::deque<InputFile> files_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::string> metadata_;
};

}  // namespace tandem::detail
