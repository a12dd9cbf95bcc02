// clang-format off
#include <cstdio>  // jpeglib.h needs it first.
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include <array>
#include <csetjmp>
#include <vector>

#include "tandem/models/data/internal/decoders.h"

namespace tandem::detail {
namespace {

// Real progressive files have about ten scans, and each is a full pass.
constexpr int max_scans = 500;
constexpr int64_t max_scanned_pixels = 16 * max_image_pixels;

// libjpeg reports errors by a jump, so it is called only through `guarded`.
class JpegDecoder {
 public:
  explicit JpegDecoder(const InputFile& file) : file_(&file) {
    info.err = jpeg_std_error(&errors_);
    info.client_data = this;
    errors_.error_exit = [](j_common_ptr common) {
      std::longjmp(static_cast<JpegDecoder*>(common->client_data)->jump_, 1);
    };
    // These warnings mean that pixels were made up.
    errors_.emit_message = [](j_common_ptr common, int level) {
      const int code = common->err->msg_code;
      if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER ||
                        code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC)) {
        common->err->error_exit(common);
      }
    };
    progress_.progress_monitor = [](j_common_ptr common) {
      if (static_cast<JpegDecoder*>(common->client_data)->has_too_many_scans())
        common->err->error_exit(common);
    };
    guarded([&] { jpeg_create_decompress(&info); });
    info.progress = &progress_;
  }
  ~JpegDecoder() { jpeg_destroy_decompress(&info); }
  JpegDecoder(const JpegDecoder&) = delete;
  JpegDecoder& operator=(const JpegDecoder&) = delete;

  /// `calls` must hold nothing that needs destroying.
  template <class Calls>
  void guarded(const Calls& calls) {
    if (setjmp(jump_) != 0) {
      if (has_too_many_scans()) {
        file_->fail("has over {} scans, or {} pixels in all of them; save it as a baseline JPEG",
                    max_scans, max_scanned_pixels);
      }
      std::array<char, JMSG_LENGTH_MAX> message{};
      errors_.format_message(reinterpret_cast<j_common_ptr>(&info), message.data());
      file_->fail("is a damaged or unsupported JPEG ({}); download or save it again",
                  std::string_view(message.data()));
    }
    calls();
  }

  jpeg_decompress_struct info{};

 private:
  bool has_too_many_scans() const {
    const int64_t scans = info.input_scan_number;
    return scans > max_scans || scans * info.image_width * info.image_height > max_scanned_pixels;
  }

  const InputFile* file_;
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf jump_{};
};

std::string_view exif_of(const jpeg_decompress_struct& info) {
  constexpr std::string_view header("Exif\0\0", 6);
  for (const auto* marker = info.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view segment(reinterpret_cast<const char*>(marker->data),
                                   marker->data_length);
    if (segment.starts_with(header)) return segment.substr(header.size());
  }
  return "";
}

// In place. Adobe's files store CMYK inverted.
void cmyk_to_rgb(std::vector<uint8_t>& pixels, bool is_inverted) {
  const auto light = [&](size_t i) { return is_inverted ? pixels[i] : 255 - pixels[i]; };
  for (size_t i = 0; i < pixels.size() / 4; ++i) {
    const int unblackened = light((4 * i) + 3);
    for (size_t c = 0; c < 3; ++c)
      pixels[(3 * i) + c] = ((light((4 * i) + c) * unblackened) + 127) / 255;
  }
}

}  // namespace

Tensor decode_jpeg(const InputFile& file, std::string_view bytes) {
  JpegDecoder decoder(file);
  jpeg_decompress_struct& info = decoder.info;
  decoder.guarded([&] {
    jpeg_mem_src(&info, reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
    jpeg_save_markers(&info, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&info, TRUE);
  });
  const int64_t rows = info.image_height;
  const int64_t columns = info.image_width;
  check_image_size(file, rows, columns);
  if (info.out_color_space != JCS_CMYK) info.out_color_space = JCS_RGB;
  const int64_t channels = info.out_color_space == JCS_CMYK ? 4 : 3;
  std::vector<uint8_t> stored(rows * columns * channels);
  decoder.guarded([&] {
    jpeg_start_decompress(&info);
    while (info.output_scanline < info.output_height) {
      uint8_t* row = &stored[info.output_scanline * columns * channels];
      jpeg_read_scanlines(&info, &row, 1);
    }
  });
  if (channels == 4) cmyk_to_rgb(stored, info.saw_Adobe_marker != 0);
  return upright(stored.data(), rows, columns, exif_of(info));
}

}  // namespace tandem::detail
