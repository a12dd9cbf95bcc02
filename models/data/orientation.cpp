#include "tandem/models/data/internal/decoders.h"

namespace tandem::detail {
namespace {

// Tag 0x0112 of the first directory: 1 to 8, where 1 is upright.
size_t orientation_in(std::string_view tiff) {
  const auto number = [&](size_t offset, size_t bytes) {
    size_t value = 0;
    for (size_t i = 0; i < bytes && offset + bytes <= tiff.size(); ++i)
      value =
          (value << 8U) | static_cast<uint8_t>(tiff[offset + (tiff[0] == 'M' ? i : bytes - 1 - i)]);
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t i = 0; i < number(directory, 2); ++i) {
    const size_t entry = directory + 2 + (12 * i);
    if (number(entry, 2) == 0x0112 && number(entry + 8, 2) - 1 < 8) return number(entry + 8, 2);
  }
  return 1;
}

}  // namespace

Tensor upright(const uint8_t* rgb, int64_t rows, int64_t columns, std::string_view exif) {
  const size_t orientation = orientation_in(exif);
  if (orientation == 1) return tensor(std::span(rgb, rows * columns * 3), {rows, columns, 3});
  const bool transposes = orientation >= 5;
  const bool flips_columns = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool flips_rows =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  std::vector<uint8_t> turned(rows * columns * 3);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column, rgb += 3) {
      const int64_t y = flips_rows ? rows - 1 - row : row;
      const int64_t x = flips_columns ? columns - 1 - column : column;
      std::copy_n(rgb, 3, &turned[3 * (transposes ? (x * rows) + y : (y * columns) + x)]);
    }
  }
  return tensor(turned, transposes ? Shape{columns, rows, 3} : Shape{rows, columns, 3});
}

}  // namespace tandem::detail
