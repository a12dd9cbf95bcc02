// clang-format off
#include <cstdio>  // jpeglib.h needs it first.
#include <jpeglib.h>
// clang-format on
#include <png.h>

#include "tandem/models/data/image.h"
#include "tandem/models/data/internal/decoders.h"
#include "tandem/models/data/internal/folders.h"

namespace tandem {
namespace {

constexpr int jpeg_quality = 92;

std::string as_png(std::vector<uint8_t>& pixels, uint32_t height, uint32_t width) {
  png_image image{
      .version = PNG_IMAGE_VERSION, .width = width, .height = height, .format = PNG_FORMAT_RGB};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::string bytes(size, '\0');
  if (png_image_write_to_memory(&image, bytes.data(), &size, 0, pixels.data(), 0, nullptr) == 0)
    fail("save_image: {}", std::string_view(image.message));
  bytes.resize(size);
  return bytes;
}

// Within JPEG's limits on size, and writing to memory, libjpeg has nothing to fail on.
std::string as_jpeg(std::vector<uint8_t>& pixels, uint32_t height, uint32_t width) {
  if (std::max(height, width) > JPEG_MAX_DIMENSION)
    fail("save_image: {}x{} is too large for a JPEG; use PNG", height, width);
  jpeg_error_mgr errors{};
  jpeg_compress_struct info{};
  info.err = jpeg_std_error(&errors);
  jpeg_create_compress(&info);
  unsigned char* made = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&info, &made, &size);
  info.image_height = height;
  info.image_width = width;
  info.input_components = 3;
  info.in_color_space = JCS_RGB;
  jpeg_set_defaults(&info);
  jpeg_set_quality(&info, jpeg_quality, TRUE);
  jpeg_start_compress(&info, TRUE);
  for (size_t row = 0; row < height; ++row) {
    uint8_t* start = &pixels[row * width * 3];
    jpeg_write_scanlines(&info, &start, 1);
  }
  jpeg_finish_compress(&info);
  jpeg_destroy_compress(&info);
  const std::unique_ptr<unsigned char, decltype(&std::free)> owned(made, std::free);
  return {reinterpret_cast<const char*>(made), size};
}

}  // namespace

bool is_image_name(const std::filesystem::path& path) {
  const std::string extension = detail::lower_case(path.extension());
  return extension == ".png" || extension == ".jpg" || extension == ".jpeg";
}

void save_image(const std::filesystem::path& path, const Tensor& image) {
  detail::require_picture("save_image", image);
  if (!is_image_name(path))
    fail("{}: a picture's name must end in .png, .jpg or .jpeg", path.string());
  std::vector<uint8_t> pixels = image.to_vector<uint8_t>();
  detail::OutputFile file(path);
  file.write((detail::lower_case(path.extension()) == ".png" ? as_png : as_jpeg)(
      pixels, image.size(0), image.size(1)));
  file.commit();
}

}  // namespace tandem
