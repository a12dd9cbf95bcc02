#include "tandem/models/data/image.h"

#include <cmath>

#include "tandem/models/data/internal/decoders.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem {
namespace {

constexpr uint64_t max_file_bytes = uint64_t{512} << 20U;

// Keys' cubic with a = -0.5.
double cubic(double distance) {
  const double x = std::abs(distance);
  if (x < 1) return (((1.5 * x) - 2.5) * x * x) + 1;
  return x < 2 ? (((((-0.5 * x) + 2.5) * x) - 4) * x) + 2 : 0;
}

// The pixels of one axis that each of `size` samples reads. The samples lie `spacing` pixels apart,
// around the axis's middle.
struct Filter {
  int64_t first;
  std::vector<float> weights;
};

std::vector<Filter> filters_along(int64_t pixels, int64_t size, double spacing) {
  const auto length = static_cast<double>(pixels);
  const double width = std::max(spacing, 1.0);  // A wider filter when shrinking, against aliasing.
  std::vector<Filter> filters;
  for (int64_t i = 0; i < size; ++i) {
    const double centre =
        ((length - 1) / 2) +
        ((static_cast<double>(i) - (static_cast<double>(size - 1) / 2)) * spacing);
    Filter& filter = filters.emplace_back();
    filter.first = static_cast<int64_t>(std::max(centre - (2 * width) + 1, 0.0));
    const auto end = static_cast<int64_t>(std::min(centre + (2 * width) + 1, length));
    double total = 0;
    for (int64_t j = filter.first; j < end; ++j)
      total += filter.weights.emplace_back(cubic((static_cast<double>(j) - centre) / width));
    for (float& weight : filter.weights) weight /= static_cast<float>(total);
  }
  return filters;
}

// From u8 to f32, both [height,width,3]. Rows are blended first, because that vectorises.
Tensor resample(const Tensor& image, Size2d size, double down, double across) {
  const Tensor stored = contiguous(image.to(cpu()));
  const int64_t pitch = 3 * image.size(1);
  const std::vector<Filter> columns = filters_along(image.size(1), size.width, across);
  std::vector<float> result;
  result.reserve(size.height * size.width * 3);
  std::vector<float> line;
  for (const auto& [top, row_weights] : filters_along(image.size(0), size.height, down)) {
    line.assign(pitch, 0);
    const uint8_t* row = &stored.span<uint8_t>()[top * pitch];
    for (const float weight : row_weights) {
      for (float& value : line) value += weight * static_cast<float>(*row++);
    }
    for (const auto& [left, weights] : columns) {
      std::array<float, 3> rgb{};
      for (size_t i = 0; i < weights.size(); ++i) {
        for (size_t c = 0; c < 3; ++c) rgb[c] += weights[i] * line[(3 * (left + i)) + c];
      }
      for (const float value : rgb) result.push_back(std::clamp(value, 0.F, 255.F));
    }
  }
  return tensor(result, {size.height, size.width, 3});
}

}  // namespace

Tensor load_image(const std::filesystem::path& path) {
  const DeviceScope on_host(cpu());
  detail::InputFile file(path);
  if (file.remaining() > max_file_bytes)
    file.fail("has {} bytes, and a picture may have {}; scale it down first", file.remaining(),
              max_file_bytes);
  const std::string start =
      detail::InputFile(path).read_bytes(std::min<uint64_t>(file.remaining(), 4), "the header");
  const bool is_jpeg = start.starts_with("\xff\xd8");
  if (!is_jpeg && start != "\x89PNG")
    file.fail("is not a JPEG or a PNG; convert it to one of those");
  const std::string bytes = file.read_bytes(file.remaining(), "the picture");
  return is_jpeg ? detail::decode_jpeg(file, bytes) : detail::decode_png(file, bytes);
}

Tensor resize_image(const Tensor& image, Size2d size) {
  detail::require_picture("resize_image", image);
  if (size.height < 1 || size.width < 1)
    fail("resize_image: the size is {}x{}; use 1 or more", size.height, size.width);
  const DeviceScope on_host(cpu());
  const auto spacing = [&](int axis, int64_t side) {
    return static_cast<double>(image.size(axis)) / static_cast<double>(side);
  };
  return cast(resample(image, size, spacing(0, size.height), spacing(1, size.width)) + 0.5, u8);
}

Tensor preprocess_image(const Tensor& image, int64_t channels, Size2d size,
                        const zoo::Preprocessing& steps) {
  detail::require_picture("preprocess_image", image);
  if ((channels != 1 && channels != 3) || size.height < 1 || size.width < 1 ||
      !(steps.crop_fraction > 0) || steps.crop_fraction > 1) {
    fail(
        "preprocess_image: cannot make {} channel(s) of {}x{} from a crop of {}; use 1 or 3 "
        "channels, a size of 1 or more, and a crop above 0 and up to 1",
        channels, size.height, size.width, steps.crop_fraction);
  }
  const DeviceScope on_host(cpu());
  const double spacing =
      steps.crop_fraction *
      std::min(static_cast<double>(image.size(0)) / static_cast<double>(size.height),
               static_cast<double>(image.size(1)) / static_cast<double>(size.width));
  Tensor pixels = resample(image, size, spacing, spacing) / 255;
  if (channels == 1) pixels = sum(pixels * tensor({0.299F, 0.587F, 0.114F}), -1, true);
  pixels = (pixels - tensor(std::span(steps.mean).first(channels))) /
           tensor(std::span(steps.stddev).first(channels));
  return expand_dims(transpose(contiguous(pixels), {2, 0, 1}), 0);
}

}  // namespace tandem
