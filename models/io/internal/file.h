// Reading and writing files so that every error names the file, and no file is left half written.
#pragma once

#include <cstdio>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/tensor.h"

namespace tandem::detail {

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

/// Hears of each file that is about to be read, on any thread, and may refuse it by throwing. Set
/// it while nothing reads.
void set_input_guard(std::function<void(const std::filesystem::path&)> guard);

class InputFile {
 public:
  /// Throws unless `path` is a regular file that can be read.
  explicit InputFile(const std::filesystem::path& path);

  uint64_t remaining() const { return remaining_; }
  uint64_t position() const { return size_ - remaining_; }
  /// To a position within the file.
  void seek(uint64_t position);
  /// Throws unless `count` bytes are left.
  void require(uint64_t count, std::string_view what) const;
  /// These check the size against the file's before they allocate.
  std::string read_bytes(uint64_t count, std::string_view what);
  uint64_t read_little_endian(int bytes, std::string_view what);
  void skip(uint64_t count, std::string_view what);
  /// `spec` is dense. Bools other than 0 become 1.
  Tensor read_tensor(const Spec& spec, std::string_view what, bool is_big_endian = false);

  /// The spec of a stored array, with the file's name in any error.
  Spec checked_spec(DType dtype, std::span<const int64_t> shape, std::string_view what) const;

  template <class... Args>
  [[noreturn]] void fail(fmt::format_string<const Args&...> format,
                         const Args&... arguments) const {
    tandem::fail("{}: {}", name_, fmt::format(format, arguments...));
  }

 private:
  void read(void* target, uint64_t count);

  std::string name_;
  std::unique_ptr<std::FILE, CloseFile> file_;
  uint64_t size_ = 0, remaining_ = 0;
};

/// The lines of a text of up to 16 MiB that has no NUL, trimmed, without those that are blank.
std::vector<std::string> read_lines(const std::filesystem::path& path);

/// Writes beside `path`, and takes its place only on `commit`. Where the file system allows, it has
/// no name until then, so that a kill leaves nothing behind.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write(std::string_view bytes);
  void write_little_endian(uint64_t value, int bytes);
  /// In row-major order.
  void write(const Tensor& tensor);
  void commit();

 private:
  void check(bool succeeded) const;

  std::filesystem::path path_, temporary_;
  bool is_unnamed_ = false;
  std::unique_ptr<std::FILE, CloseFile> file_;
};

/// Adds records to the end of a file, each whole or not at all.
class AppendedFile {
 public:
  explicit AppendedFile(const std::filesystem::path& path);
  void append(std::string_view record);

 private:
  std::filesystem::path path_;
  std::unique_ptr<std::FILE, CloseFile> file_;
};

}  // namespace tandem::detail
