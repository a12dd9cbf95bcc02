#include <atomic>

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
  // It has no lock, which a forked child might find held.
  struct Kept {
    std::atomic<bool> is_claimed, is_ready;
    Tensor pixels;
  };

  Tensor pixels(int64_t index) const {
    const auto load = [&] { return resize_image(load_image(pictures_.at(index).path), size_); };
    if (index >= std::ssize(kept_)) return load();
    Kept& kept = kept_[index];
    if (kept.is_ready) return kept.pixels;
    const Tensor loaded = load();
    if (!kept.is_claimed.exchange(true)) {
      kept.pixels = loaded;
      kept.is_ready = true;
    }
    return loaded;
  }

  AnnotatedImages pictures_;
  Size2d size_;
  int64_t rows_ = 1;
  mutable std::vector<Kept> kept_;
};

}  // namespace

DatasetPtr box_dataset(AnnotatedImages pictures, Size2d size) {
  return std::make_shared<BoxDataset>(std::move(pictures), size);
}

Tensor detector_input(const Tensor& image, Size2d size) {
  return expand_dims(scaled(resize_image(image, size)), 0);
}

}  // namespace tandem
