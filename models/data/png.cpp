#include <png.h>

#include <memory>
#include <vector>

#include "tandem/models/data/internal/decoders.h"

namespace tandem::detail {

Tensor decode_png(const InputFile& file, std::string_view bytes) {
  png_image image{};
  image.version = PNG_IMAGE_VERSION;
  const std::unique_ptr<png_image, void (*)(png_imagep)> cleanup(&image, png_image_free);
  const auto check = [&](int succeeded) {
    if (succeeded == 0)
      file.fail("is a damaged PNG ({}); download or save it again",
                std::string_view(image.message));
  };
  check(png_image_begin_read_from_memory(&image, bytes.data(), bytes.size()));
  check_image_size(file, image.height, image.width);
  image.format = PNG_FORMAT_RGB;
  image.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;  // Otherwise 16 bits would be taken as linear light.
  std::vector<uint8_t> pixels(PNG_IMAGE_SIZE(image));
  const png_color white{255, 255, 255};
  check(png_image_finish_read(&image, &white, pixels.data(), 0, nullptr));
  return tensor(pixels, {image.height, image.width, 3});
}

}  // namespace tandem::detail
