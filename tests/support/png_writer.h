#pragma once

#include <png.h>

#include "tandem/tests/support/checks.h"

inline std::string write_png(const std::string& path, uint32_t height, uint32_t width,
                             uint32_t format, const std::vector<uint8_t>& pixels) {
  png_image image{.version = PNG_IMAGE_VERSION, .width = width, .height = height, .format = format};
  REQUIRE(png_image_write_to_file(&image, path.c_str(), 0, pixels.data(), 0, nullptr) != 0);
  return path;
}
