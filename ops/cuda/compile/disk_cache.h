// Lists of strings that outlast the process. It is only a cache, so nothing here is an error: an
// entry that cannot be read or trusted is missing, and one that cannot be written is dropped.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace tandem::cuda_backend {

class DiskCache {
 public:
  /// In TANDEM_CUDA_CACHE, or else in tandem/cuda under the user's cache folder. It holds nothing
  /// if that variable is 0, or the user has no such folder.
  static DiskCache of_user();

  explicit DiskCache(std::filesystem::path folder, int64_t most_bytes = int64_t{256} << 20)
      : folder_(std::move(folder)), most_bytes_(most_bytes) {}

  const std::filesystem::path& folder() const { return folder_; }

  /// Empty if there is no entry. A key is known by its hash, so the caller checks the fields.
  std::vector<std::string> read(std::string_view key) const;

  /// Makes one entry that each of the keys finds, and drops the least recently used ones if there
  /// are then too many bytes. A reader sees the whole of an entry, or none of it.
  void write(std::span<const std::string> keys, std::span<const std::string> fields) const;

 private:
  std::filesystem::path path_of(std::string_view key) const;
  void trim() const;

  std::filesystem::path folder_;
  int64_t most_bytes_;
};

/// An entry's bytes: a heading, then each field after its length, then a checksum of all that.
std::string encode_entry(std::span<const std::string> fields);
/// Empty unless `bytes` is exactly what `encode_entry` gives.
std::vector<std::string> decode_entry(std::string_view bytes);

}  // namespace tandem::cuda_backend
