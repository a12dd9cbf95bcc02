#include "tandem/models/data/image.h"

#include <cmath>

#include "tandem/models/data/internal/decoders.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/matmul.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem {
namespace {

constexpr uint64_t max_file_bytes = uint64_t{1} << 30U;

// Keys' cubic with a = -0.5.
double cubic(double distance) {
  const double x = std::abs(distance);
  if (x < 1) return (((1.5 * x) - 2.5) * x * x) + 1;
  return x < 2 ? (((((-0.5 * x) + 2.5) * x) - 4) * x) + 2 : 0;
}

// Resamples the middle of `axis` to `size` samples that lie `spacing` pixels apart, as a product
// with a matrix of filter weights.
Tensor resample(const Tensor& planes, int axis, int64_t size, double spacing) {
  const auto length = static_cast<double>(planes.size(axis));
  const double width = std::max(spacing, 1.0);  // A wider filter when shrinking, against aliasing.
  const auto centre = [&](int64_t i) {
    return ((length - 1) / 2) +
           ((static_cast<double>(i) - (static_cast<double>(size - 1) / 2)) * spacing);
  };
  const auto begin = static_cast<int64_t>(std::max(centre(0) - (2 * width), 0.0));
  const auto end = static_cast<int64_t>(std::min(centre(size - 1) + (2 * width) + 1, length));
  std::vector<float> weights;
  for (int64_t i = 0; i < size; ++i) {
    double total = 0;
    for (int64_t j = begin; j < end; ++j)
      total += weights.emplace_back(cubic((static_cast<double>(j) - centre(i)) / width));
    for (float& weight : std::span(weights).last(end - begin)) weight /= static_cast<float>(total);
  }
  const Tensor rows = cast(swapaxes(slice(planes, axis, begin, end), axis, -1), f32);
  return swapaxes(clip(linear(rows, tensor(weights, {size, end - begin})), 0, 255), axis, -1);
}

}  // namespace

Tensor load_image(const std::filesystem::path& path) {
  detail::InputFile file(path);
  if (file.remaining() > max_file_bytes)
    file.fail("has {} bytes, and a picture may have {}; scale it down first", file.remaining(),
              max_file_bytes);
  const std::string bytes = file.read_bytes(file.remaining(), "the picture");
  if (bytes.starts_with("\xff\xd8")) return detail::decode_jpeg(file, bytes);
  if (bytes.starts_with("\x89PNG")) return detail::decode_png(file, bytes);
  file.fail("is not a JPEG or a PNG; convert it to one of those");
}

Tensor preprocess_image(const Tensor& image, int64_t channels, Size2d size,
                        const zoo::Preprocessing& steps) {
  if (image.rank() != 3 || image.size(2) != 3 || image.numel() == 0) {
    fail("preprocess_image: got {}; pass [height,width,3], as load_image gives", image.spec());
  }
  if ((channels != 1 && channels != 3) || size.height < 1 || size.width < 1 ||
      !(steps.crop_fraction > 0) || steps.crop_fraction > 1) {
    fail(
        "preprocess_image: cannot make {} channel(s) of {}x{} from a crop of {}; use 1 or 3 "
        "channels, a size of 1 or more, and a crop above 0 and up to 1",
        channels, size.height, size.width, steps.crop_fraction);
  }
  const double spacing =
      steps.crop_fraction *
      std::min(static_cast<double>(image.size(0)) / static_cast<double>(size.height),
               static_cast<double>(image.size(1)) / static_cast<double>(size.width));
  const Tensor planes = resample(resample(transpose(image, {2, 0, 1}), 2, size.width, spacing), 1,
                                 size.height, spacing);
  Tensor pixels = transpose(planes, {1, 2, 0}) / 255;
  if (channels == 1) pixels = matmul(pixels, tensor({0.299F, 0.587F, 0.114F}, {3, 1}));
  pixels = (pixels - tensor(std::span(steps.mean).first(channels))) /
           tensor(std::span(steps.stddev).first(channels));
  return expand_dims(transpose(contiguous(pixels), {2, 0, 1}), 0);
}

}  // namespace tandem
