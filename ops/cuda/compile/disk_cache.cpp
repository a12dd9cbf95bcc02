#include "tandem/ops/cuda/compile/disk_cache.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <ranges>

#include "tandem/runtime/internal/hash.h"

namespace tandem::cuda_backend {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view heading = "tandem kernels 1\n";
// Only files whose names begin so are ever removed. Unfinished ones have it too.
constexpr std::string_view prefix = "tandem-kernel-";
constexpr size_t word_bytes = sizeof(uint64_t);

uint64_t first_word(std::string_view bytes) {
  uint64_t word = 0;
  std::memcpy(&word, bytes.data(), std::min(bytes.size(), word_bytes));
  return word;
}

void append_word(std::string& bytes, uint64_t word) {
  bytes.append(reinterpret_cast<const char*>(&word), word_bytes);
}

uint64_t hash_of(std::string_view bytes) {
  uint64_t hash = bytes.size();
  for (size_t at = 0; at < bytes.size(); at += word_bytes)
    hash = detail::hash_mix(hash, first_word(bytes.substr(at)));
  return hash;
}

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

File file_of(int descriptor, const char* mode) {
  File file(descriptor < 0 ? nullptr : fdopen(descriptor, mode), std::fclose);
  if (!file && descriptor >= 0) close(descriptor);
  return file;
}

void make_private_folders(const fs::path& folder) {
  fs::path path;
  for (const fs::path& part : folder) mkdir((path /= part).c_str(), S_IRWXU);
}

bool write_atomically(const fs::path& path, std::string_view bytes) {
  std::string unfinished = path.string() + "-XXXXXX";
  File file = file_of(mkostemp(unfinished.data(), O_CLOEXEC), "w");
  if (!file) return false;
  const bool is_whole = std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size();
  if (std::fclose(file.release()) == 0 && is_whole &&
      std::rename(unfinished.c_str(), path.c_str()) == 0)
    return true;
  unlink(unfinished.c_str());
  return false;
}

}  // namespace

std::string encode_entry(std::span<const std::string> fields) {
  std::string bytes(heading);
  for (const std::string& field : fields) {
    append_word(bytes, field.size());
    bytes += field;
  }
  append_word(bytes, hash_of(bytes));
  return bytes;
}

std::vector<std::string> decode_entry(std::string_view bytes) {
  if (!bytes.starts_with(heading) || bytes.size() < heading.size() + word_bytes) return {};
  std::string_view rest = bytes.substr(0, bytes.size() - word_bytes);
  if (hash_of(rest) != first_word(bytes.substr(rest.size()))) return {};
  std::vector<std::string> fields;
  for (rest.remove_prefix(heading.size()); !rest.empty();) {
    const uint64_t length = first_word(rest);
    if (rest.size() < word_bytes || length > rest.size() - word_bytes) return {};
    fields.emplace_back(rest.substr(word_bytes, length));
    rest.remove_prefix(word_bytes + length);
  }
  return fields;
}

DiskCache DiskCache::of_user() {
  const auto variable = [](const char* name) {
    const char* value = secure_getenv(name);
    return fs::path(value != nullptr ? value : "");
  };
  if (const fs::path given = variable("TANDEM_CUDA_CACHE"); !given.empty())
    return DiskCache(given == "0" ? "" : given);
  fs::path caches = variable("XDG_CACHE_HOME");
  if (!caches.is_absolute()) caches = variable("HOME") / ".cache";
  return DiskCache(caches.is_absolute() ? caches / "tandem" / "cuda" : "");
}

fs::path DiskCache::path_of(std::string_view key) const {
  return folder_ / fmt::format("{}{:016x}", prefix, hash_of(key));
}

// An entry is code that will run, so no one else may have written it.
std::vector<std::string> DiskCache::read(std::string_view key) const {
  if (folder_.empty()) return {};
  const File file =
      file_of(open(path_of(key).c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK), "r");
  struct stat status{};
  if (!file || fstat(fileno(file.get()), &status) != 0 || !S_ISREG(status.st_mode) ||
      status.st_uid != geteuid() || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0 ||
      status.st_size > most_bytes_)
    return {};
  std::string bytes(status.st_size, '\0');
  if (std::fread(bytes.data(), 1, bytes.size(), file.get()) != bytes.size()) return {};
  futimens(fileno(file.get()), nullptr);
  return decode_entry(bytes);
}

// The keys' files are links to one, or copies where the file system has no links.
void DiskCache::write(std::span<const std::string> keys,
                      std::span<const std::string> fields) const {
  if (folder_.empty() || keys.empty()) return;
  const std::string bytes = encode_entry(fields);
  if (std::ssize(bytes) > most_bytes_) return;
  make_private_folders(folder_);
  const fs::path first = path_of(keys[0]);
  if (!write_atomically(first, bytes)) return;
  for (const std::string& key : keys.subspan(1)) {
    const fs::path path = path_of(key);
    if (path == first) continue;
    unlink(path.c_str());
    if (link(first.c_str(), path.c_str()) != 0) write_atomically(path, bytes);
  }
  trim();
}

void DiskCache::trim() const {
  struct Entry {
    std::pair<time_t, int64_t> used;
    int64_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;
  int64_t total = 0;
  std::error_code error;
  for (fs::directory_iterator next(folder_, error); !error && next != fs::directory_iterator();
       next.increment(error)) {
    struct stat status{};
    if (!next->path().filename().string().starts_with(prefix) ||
        lstat(next->path().c_str(), &status) != 0 || !S_ISREG(status.st_mode))
      continue;
    const auto links = std::max<int64_t>(static_cast<int64_t>(status.st_nlink), 1);
    entries.push_back({{status.st_mtim.tv_sec, status.st_mtim.tv_nsec},
                       (status.st_size + links - 1) / links,
                       next->path()});
    total += entries.back().bytes;
  }
  std::ranges::sort(entries, {}, &Entry::used);
  // The links to a file have its time, and free nothing until all have gone.
  for (size_t i = 0; i < entries.size(); ++i) {
    if (total <= most_bytes_ && (i == 0 || entries[i].used != entries[i - 1].used)) return;
    unlink(entries[i].path.c_str());
    total -= entries[i].bytes;
  }
}

}  // namespace tandem::cuda_backend
