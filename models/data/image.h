// Pictures. Link tandem::data.
#pragma once

#include <cstdint>
#include <filesystem>

#include "tandem/models/zoo/catalog.h"
#include "tandem/runtime/tensor.h"

namespace tandem {

/// A JPEG or PNG as a viewer shows it: u8 [height,width,3], RGB, turned upright by its EXIF
/// orientation, with transparency over white. The format comes from the contents, not the name.
Tensor load_image(const std::filesystem::path& path);

bool is_image_name(const std::filesystem::path& path);

/// As a PNG or a JPEG, by the name's extension.
void save_image(const std::filesystem::path& path, const Tensor& image);

/// A loaded picture, stretched to `size` by antialiased bicubic resampling.
Tensor resize_image(const Tensor& image, Size2d size);

/// From a loaded picture to an f32 [1,channels,height,width] input, by antialiased bicubic
/// resampling. `channels` is 3, or 1 for grey.
Tensor preprocess_image(const Tensor& image, int64_t channels, Size2d size,
                        const zoo::Preprocessing& steps);

}  // namespace tandem
