// What a stored description, or the command line, may ask of a zoo model.
#pragma once

#include <cstdint>

namespace tandem::zoo {

inline constexpr int64_t max_image_side = 4096;
inline constexpr int64_t max_classes = int64_t{1} << 17;

}  // namespace tandem::zoo
