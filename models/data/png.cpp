// libpng's simplified interface is not used: it garbles interlaced 16-bit files, and blends
// transparency in linear light, unlike a viewer.
#include <png.h>

#include "tandem/models/data/internal/decoders.h"

namespace tandem::detail {
namespace {

// libpng reports errors by a jump, so it is called only through `guarded`.
class PngDecoder {
 public:
  PngDecoder(const InputFile& file, std::string_view bytes)
      : png(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, on_error,
                                   [](png_structp, const char*) {})),
        info(png_create_info_struct(png)),
        file_(&file),
        unread_(bytes) {
    png_set_read_fn(png, this, on_read);
  }
  ~PngDecoder() { png_destroy_read_struct(&png, &info, nullptr); }
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;

  /// `calls` must hold nothing that needs destroying.
  template <class Calls>
  void guarded(const Calls& calls) {
    if (info == nullptr) throw std::bad_alloc();
    if (setjmp(png_jmpbuf(png)) != 0)
      file_->fail("is a damaged PNG ({}); download or save it again", message_);
    calls();
  }

  png_structp png;
  png_infop info;

 private:
  static void on_error(png_structp png, const char* message) {
    static_cast<PngDecoder*>(png_get_error_ptr(png))->message_ = message;
    png_longjmp(png, 1);
  }

  static void on_read(png_structp png, png_bytep target, size_t count) {
    std::string_view& unread = static_cast<PngDecoder*>(png_get_io_ptr(png))->unread_;
    if (count > unread.size()) png_error(png, "it is cut off");
    unread.remove_prefix(unread.copy(reinterpret_cast<char*>(target), count));
  }

  const InputFile* file_;
  std::string_view unread_;
  std::string message_;
};

}  // namespace

Tensor decode_png(const InputFile& file, std::string_view bytes) {
  PngDecoder decoder(file, bytes);
  png_structp png = decoder.png;
  decoder.guarded([&] {
    // Each of a thousand of these may unpack to megabytes.
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER,
                                reinterpret_cast<png_const_bytep>("tEXt\0zTXt\0iTXt\0iCCP\0sPLT"),
                                5);
    png_read_info(png, decoder.info);
  });
  const int64_t rows = png_get_image_height(png, decoder.info);
  const int64_t columns = png_get_image_width(png, decoder.info);
  check_image_size(file, rows, columns);

  std::vector<uint8_t> pixels(rows * columns * 4);
  std::vector<png_bytep> starts(rows);
  for (int64_t row = 0; row < rows; ++row) starts[row] = &pixels[row * columns * 4];
  png_bytep exif = nullptr;
  png_uint_32 exif_bytes = 0;
  decoder.guarded([&] {
    png_set_expand(png);
    png_set_scale_16(png);
    png_set_gray_to_rgb(png);
    png_set_add_alpha(png, 0xff, PNG_FILLER_AFTER);
    png_set_interlace_handling(png);
    png_read_update_info(png, decoder.info);
    png_read_image(png, starts.data());
    png_read_end(png, decoder.info);
    png_get_eXIf_1(png, decoder.info, &exif_bytes, &exif);
  });

  for (int64_t i = 0; i < rows * columns; ++i) {
    const int alpha = pixels[(4 * i) + 3];
    for (int c = 0; c < 3; ++c)
      pixels[(3 * i) + c] = 255 - ((((255 - pixels[(4 * i) + c]) * alpha) + 127) / 255);
  }
  return upright(pixels.data(), rows, columns, {reinterpret_cast<const char*>(exif), exif_bytes});
}

}  // namespace tandem::detail
