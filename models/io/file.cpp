#include "tandem/models/io/internal/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <sstream>
#include <system_error>

#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/storage.h"

namespace tandem::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "tensor files are read as they lie");

std::function<void(const std::filesystem::path&)> input_guard;

std::string system_reason() { return std::generic_category().message(errno); }

[[noreturn]] void fail_to_write(const std::filesystem::path& path, const std::string& reason) {
  fail("{}: cannot be written ({}); check the folder and its free space", path.string(), reason);
}

// Opening a pipe would wait for ever.
std::filesystem::file_status checked_status(const std::filesystem::path& path) {
  std::error_code ignored;
  const auto status = std::filesystem::status(path, ignored);
  if (std::filesystem::exists(status) && !std::filesystem::is_regular_file(status))
    fail("{}: is not a regular file; give another path", path.string());
  return status;
}

// Never under the number of a standard stream that is closed, or it would get what is printed.
std::FILE* open_file(const std::filesystem::path& path, int flags, const char* mode) {
  int descriptor = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor >= 0 && descriptor <= STDERR_FILENO)
    close(std::exchange(descriptor, fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)));
  return descriptor < 0 ? nullptr : fdopen(descriptor, mode);
}

constexpr const char* own_descriptors = "/proc/self/fd";

// Null where there are no such files, or no way to name one later.
std::FILE* open_unnamed([[maybe_unused]] const std::filesystem::path& folder) {
#ifdef O_TMPFILE
  if (access(own_descriptors, X_OK) == 0)
    return open_file(folder.empty() ? "." : folder, O_TMPFILE | O_WRONLY, "wb");
#endif
  return nullptr;
}

}  // namespace

void set_input_guard(std::function<void(const std::filesystem::path&)> guard) {
  input_guard = std::move(guard);
}

InputFile::InputFile(const std::filesystem::path& path) : name_(path.string()) {
  if (input_guard) input_guard(path);
  std::error_code error;
  size_ = std::filesystem::file_size(path, error);
  if (error) fail("cannot be read ({}); give the path of a regular file", error.message());
  file_.reset(open_file(path, O_RDONLY, "rb"));
  if (!file_) fail("cannot be opened ({}); check its permissions", system_reason());
  // Another file may have taken the path meanwhile.
  if (struct stat opened{}; fstat(fileno(file_.get()), &opened) == 0) size_ = opened.st_size;
  remaining_ = size_;
}

void InputFile::seek(uint64_t position) {
  if (fseeko(file_.get(), static_cast<off_t>(position), SEEK_SET) != 0)
    fail("reading failed ({})", system_reason());
  remaining_ = size_ - position;
}

void InputFile::require(uint64_t count, std::string_view what) const {
  if (count > remaining_) {
    fail("the file is cut off: {} needs {} bytes, but {} are left; download or save it again", what,
         count, remaining_);
  }
}

void InputFile::read(void* target, uint64_t count) {
  if (std::fread(target, 1, count, file_.get()) != count)
    fail("reading failed ({})", system_reason());
  remaining_ -= count;
}

std::string InputFile::read_bytes(uint64_t count, std::string_view what) {
  require(count, what);
  std::string bytes(count, '\0');
  read(bytes.data(), count);
  return bytes;
}

uint64_t InputFile::read_little_endian(int bytes, std::string_view what) {
  require(bytes, what);
  uint64_t value = 0;
  read(&value, bytes);
  return value;
}

void InputFile::skip(uint64_t count, std::string_view what) {
  require(count, what);
  seek(position() + count);
}

Tensor InputFile::read_tensor(const Spec& spec, std::string_view what, bool is_big_endian) {
  require(spec.bytes(), what);
  Tensor tensor = allocate_tensor(spec);
  const std::span bytes(tensor.impl().data, spec.bytes());
  read(bytes.data(), bytes.size());
  const int64_t size = size_of(spec.dtype());
  for (int64_t i = 0; is_big_endian && i < spec.numel(); ++i)
    std::ranges::reverse(bytes.subspan(i * size, size));
  if (spec.dtype() == boolean) {
    for (std::byte& byte : bytes) byte = std::min(byte, std::byte{1});
  }
  return tensor;
}

Spec InputFile::checked_spec(DType dtype, std::span<const int64_t> shape,
                             std::string_view what) const {
  try {
    return {dtype, Shape(shape)};
  } catch (const Error& error) {
    fail("{}: {}", what, error.what());
  }
}

std::vector<std::string> read_lines(const std::filesystem::path& path) {
  constexpr uint64_t max_bytes = uint64_t{16} << 20U;
  InputFile file(path);
  if (file.remaining() > max_bytes)
    file.fail("has {} bytes; a list may have {}", file.remaining(), max_bytes);
  std::string text = file.read_bytes(file.remaining(), "the list");
  if (text.find('\0') != std::string::npos) file.fail("is not UTF-8 text; save it as UTF-8");
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  std::ranges::replace(text, '\r', '\n');
  std::istringstream stream(text);
  std::vector<std::string> lines;
  for (std::string line; std::getline(stream >> std::ws, line);)
    lines.push_back(line.erase(line.find_last_not_of(" \t") + 1));
  return lines;
}

OutputFile::OutputFile(const std::filesystem::path& path) : path_(path) {
  const auto status = checked_status(path);
  if (std::filesystem::exists(status))
    path_ = std::filesystem::canonical(path);  // Replaces a link's target, not the link.
  temporary_ = fmt::format("{}.{}-{}.partial", path_.string(), getpid(), fresh_id());
  // An unnamed file would hide until `commit` that its name is too long.
  check(access(temporary_.c_str(), F_OK) == 0 || errno == ENOENT);
  file_.reset(open_unnamed(path_.parent_path()));
  is_unnamed_ = file_ != nullptr;
  if (!is_unnamed_) file_.reset(open_file(temporary_, O_WRONLY | O_CREAT | O_TRUNC, "wb"));
  check(file_ != nullptr);
  if (std::filesystem::exists(status))
    fchmod(fileno(file_.get()), static_cast<mode_t>(status.permissions()));
}

OutputFile::~OutputFile() { std::remove(temporary_.c_str()); }

void OutputFile::check(bool succeeded) const {
  if (!succeeded) fail_to_write(path_, system_reason());
}

void OutputFile::write(std::string_view bytes) {
  check(std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size());
}

void OutputFile::write_little_endian(uint64_t value, int bytes) {
  write({reinterpret_cast<const char*>(&value), static_cast<size_t>(bytes)});
}

void OutputFile::write(const Tensor& tensor) {
  values_of("save", tensor);
  const NoGrad no_grad;
  const Tensor rows = contiguous(tensor.to(cpu()));
  write({static_cast<const char*>(rows.data()), static_cast<size_t>(rows.spec().bytes())});
}

void OutputFile::commit() {
  check(std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0);
  if (is_unnamed_) {
    std::remove(temporary_.c_str());
    const std::string self = fmt::format("{}/{}", own_descriptors, fileno(file_.get()));
    check(linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) == 0);
  }
  check(std::rename(temporary_.c_str(), path_.c_str()) == 0);
}

AppendedFile::AppendedFile(const std::filesystem::path& path) : path_(path) {
  checked_status(path);
  file_.reset(open_file(path, O_WRONLY | O_CREAT | O_APPEND, "ab"));
  if (!file_) fail_to_write(path_, system_reason());
  std::setvbuf(file_.get(), nullptr, _IONBF, 0);
}

void AppendedFile::append(std::string_view record) {
  const size_t written = std::fwrite(record.data(), 1, record.size(), file_.get());
  if (written == record.size()) return;
  const std::string reason = system_reason();
  std::error_code ignored;
  const uintmax_t size = std::filesystem::file_size(path_, ignored);
  std::filesystem::resize_file(path_, size - written, ignored);
  fail_to_write(path_, reason);
}

}  // namespace tandem::detail
