#pragma once

#include <string_view>

#include "tandem/models/data/image.h"
#include "tandem/models/io/internal/file.h"

namespace tandem::detail {

inline constexpr int64_t max_image_pixels = int64_t{1} << 27;

Tensor decode_jpeg(const InputFile& file, std::string_view bytes);
Tensor decode_png(const InputFile& file, std::string_view bytes);

/// The picture as [height,width,3], turned as the TIFF structure in `exif` says, if it has one.
Tensor upright(const uint8_t* rgb, int64_t rows, int64_t columns, std::string_view exif);

inline void require_picture(const char* function, const Tensor& image) {
  if (image.dtype() != u8 || image.rank() != 3 || image.size(2) != 3 || image.numel() == 0)
    fail("{}: got {}; pass u8[height,width,3], as load_image gives", function, image.spec());
}

inline void check_image_size(const InputFile& file, int64_t height, int64_t width) {
  if (height * width > max_image_pixels) {
    file.fail("has {}x{} pixels, and the limit is {} in all; scale it down first", width, height,
              max_image_pixels);
  }
}

}  // namespace tandem::detail
