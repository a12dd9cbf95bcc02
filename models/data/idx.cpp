#include "tandem/models/data/idx.h"

#include <zlib.h>

#include "tandem/models/data/internal/folders.h"
#include "tandem/models/io/internal/file.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/storage.h"

namespace tandem {
namespace {

using std::filesystem::path;

constexpr int64_t max_bytes = int64_t{1} << 30;
constexpr int64_t max_pictures = int64_t{1} << 24;

// zlib reads a file that is not gzipped as it is.
class IdxFile : detail::InputFile {
 public:
  /// Reads only the header.
  explicit IdxFile(const path& name) : InputFile(name), stream_(gzopen(name.c_str(), "rb")) {
    if (!stream_) fail("cannot be opened");
    std::array<uint8_t, 4> word{};
    exactly(word.data(), 4, "the header");
    if (word[0] != 0 || word[1] != 0) fail("is not an IDX file, gzipped or plain");
    if (word[2] != 0x08)
      fail("has element type {:#04x}; only unsigned bytes (0x08) can be read", word[2]);
    std::vector<int64_t> shape(word[3]);
    for (int64_t& size : shape) {
      exactly(word.data(), 4, "the header");
      for (const uint8_t byte : word) size = (256 * size) + byte;
    }
    spec = checked_spec(u8, shape, "its array");
    if (spec.bytes() > max_bytes)
      fail("claims to hold {}, and the limit is {} bytes", spec, max_bytes);
  }

  // Pages that the file does not fill are never touched.
  Tensor values() {
    const Tensor array = detail::allocate_tensor(spec);
    exactly(array.impl().data, spec.bytes(), to_string(spec));
    if (uint8_t more = 0; up_to(&more, 1) != 0)
      fail("has bytes after its array, {}; download it again", spec);
    return array;
  }

  Spec spec;

 private:
  int64_t up_to(void* target, int64_t count) {
    const int got = gzread(stream_.get(), target, static_cast<unsigned>(count));
    int code = Z_OK;
    gzerror(stream_.get(), &code);
    if (code != Z_OK) fail("is a damaged or cut-off gzip file; download it again");
    return got;
  }

  void exactly(void* target, int64_t count, std::string_view what) {
    if (const int64_t got = up_to(target, count); got != count)
      fail("the file is cut off: {} needs {} bytes, but {} are left; download it again", what,
           count, got);
  }

  struct Close {
    void operator()(gzFile stream) const { gzclose(stream); }
  };
  std::unique_ptr<gzFile_s, Close> stream_;
};

TensorDataset checked_rows(const path& images_path, const path& labels_path, int64_t classes) {
  const DeviceScope on_host(cpu());
  IdxFile images(images_path);
  IdxFile labels_file(labels_path);
  if (images.spec.rank() != 3 || images.spec.numel() == 0 ||
      images.spec.shape()[0] > max_pictures) {
    fail("{}: holds {}, but must hold pictures, as [count,height,width], and at most {}",
         images_path.string(), images.spec, max_pictures);
  }
  if (labels_file.spec.shape() != Shape{images.spec.shape()[0]}) {
    fail("{}: holds {}, but {} has {} pictures; there must be one label for each",
         labels_path.string(), labels_file.spec, images_path.string(), images.spec.shape()[0]);
  }
  const Tensor labels = labels_file.values();
  const std::span<const uint8_t> values = labels.span<uint8_t>();
  const auto largest = std::ranges::max_element(values);
  if (*largest >= classes) {
    fail(
        "{}: label {} at position {} is out of range for {} classes; fix it, or ask for more "
        "classes",
        labels_path.string(), *largest, largest - values.begin(), classes);
  }
  return {expand_dims(images.values(), 1), cast(labels, i64)};
}

Sample scaled(const Sample& bytes) { return {bytes.input / 255, bytes.target}; }

// Of a file and its gzipped twin, the file.
std::optional<path> find_file(const path& folder, const char* kind,
                              std::initializer_list<const char*> split_names) {
  std::optional<path> found;
  for (const path& file : detail::visible_entries(folder)) {
    const std::string name = detail::lower_case(file.filename());
    const auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
    const bool is_idx = name.ends_with("ubyte") || name.ends_with(".idx") || name.ends_with(".gz");
    if (!is_idx || name.ends_with(".tar.gz") || !has(kind) ||
        std::ranges::none_of(split_names, has) || detail::is_folder(file))
      continue;
    if (found && name != detail::lower_case(found->filename()) + ".gz") {
      fail("{}: both {} and {} could be the {}; keep one dataset in each folder", folder.string(),
           found->filename().string(), file.filename().string(), kind);
    }
    if (!found) found = file;
  }
  return found;
}

DatasetPtr load_split(const path& folder, std::initializer_list<const char*> names,
                      int64_t classes) {
  const std::optional<path> images = find_file(folder, "images", names);
  const std::optional<path> labels = find_file(folder, "labels", names);
  if (images && labels) return std::make_shared<IdxDataset>(*images, *labels, classes);
  if (!images && !labels) return nullptr;
  fail("{}: has no file of {} beside it; add one, named like {}-{}-ubyte",
       images.value_or(labels.value_or("")).string(), images ? "labels" : "images", *names.begin(),
       images ? "labels-idx1" : "images-idx3");
}

}  // namespace

Tensor load_idx(const path& path) { return IdxFile(path).values(); }

IdxDataset::IdxDataset(const path& images, const path& labels, int64_t classes)
    : name_(images.string()), rows_(checked_rows(images, labels, classes)) {}

Sample IdxDataset::sample(int64_t index, const Generator& random) const {
  return scaled(rows_.sample(index, random));
}

Sample IdxDataset::batch(std::span<const int64_t> indices, uint64_t seed) const {
  return scaled(rows_.batch(indices, seed));
}

std::string IdxDataset::origin(int64_t index) const {
  return fmt::format("picture {} of {}", index, name_);
}

bool is_idx_folder(const path& folder) {
  return find_file(folder, "images", {"train"}) || find_file(folder, "labels", {"train"});
}

DatasetSplit load_idx_folder(const path& folder, int64_t classes) {
  DatasetPtr training = load_split(folder, {"train"}, classes);
  if (!training)
    fail("{}: has no file named like train-images-idx3-ubyte, gzipped or not", folder.string());
  return {std::move(training), load_split(folder, {"t10k", "test"}, classes)};
}

}  // namespace tandem
