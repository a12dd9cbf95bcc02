#include <mutex>

#include "tandem/models/data/image.h"
#include "tandem/models/data/voc.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/view.h"

namespace tandem {
namespace {

constexpr int64_t max_kept_bytes = int64_t{1} << 30;

Tensor scaled(const Tensor& pixels) { return transpose(pixels / 255, {2, 0, 1}); }

class BoxDataset final : public Dataset {
 public:
  BoxDataset(AnnotatedImages pictures, Size2d size)
      : pictures_(std::move(pictures)),
        size_(size),
        kept_(std::min(std::ssize(pictures_),
                       max_kept_bytes / std::max<int64_t>(3 * size.height * size.width, 1))) {
    for (const AnnotatedImage& picture : pictures_)
      rows_ = std::max(rows_, std::ssize(picture.objects));
  }

  int64_t size() const override { return std::ssize(pictures_); }

  Sample sample(int64_t index, const Generator& /*random*/) const override {
    const DeviceScope on_host(cpu());
    return {scaled(pixels(index)), box_rows(pictures_[index].objects, rows_)};
  }

  std::string origin(int64_t index) const override { return pictures_.at(index).path; }

 private:
  Tensor pixels(int64_t index) const {
    const auto load = [&] { return resize_image(load_image(pictures_.at(index).path), size_); };
    if (index >= std::ssize(kept_)) return load();
    const std::scoped_lock lock(kept_[index].first);
    Tensor& kept = kept_[index].second;
    return kept.defined() ? kept : kept = load();
  }

  AnnotatedImages pictures_;
  Size2d size_;
  int64_t rows_ = 1;
  mutable std::vector<std::pair<std::mutex, Tensor>> kept_;
};

}  // namespace

DatasetPtr box_dataset(AnnotatedImages pictures, Size2d size) {
  return std::make_shared<BoxDataset>(std::move(pictures), size);
}

Tensor detector_input(const Tensor& image, Size2d size) {
  return expand_dims(scaled(resize_image(image, size)), 0);
}

}  // namespace tandem
