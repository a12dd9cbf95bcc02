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

constexpr int max_scans = 500;  // Real progressive files have about ten; each is a full pass.

// libjpeg reports errors by a jump, so it is called only through `guarded`.
class Decoder {
 public:
  explicit Decoder(const InputFile& file) : file_(&file) {
    info.err = jpeg_std_error(&errors_);
    info.client_data = this;
    errors_.error_exit = [](j_common_ptr common) {
      std::longjmp(static_cast<Decoder*>(common->client_data)->jump_, 1);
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
      if (static_cast<Decoder*>(common->client_data)->info.input_scan_number > max_scans)
        ERREXIT(common, JERR_BAD_PROG_SCRIPT);
    };
    guarded([&] { jpeg_create_decompress(&info); });
    info.progress = &progress_;
  }
  ~Decoder() { jpeg_destroy_decompress(&info); }
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  /// `calls` must hold nothing that needs destroying.
  template <class Calls>
  void guarded(const Calls& calls) {
    if (setjmp(jump_) != 0) {
      std::array<char, JMSG_LENGTH_MAX> message{};
      errors_.format_message(reinterpret_cast<j_common_ptr>(&info), message.data());
      file_->fail("is a damaged or unsupported JPEG ({}); download or save it again",
                  std::string_view(message.data()));
    }
    calls();
  }

  jpeg_decompress_struct info{};

 private:
  const InputFile* file_;
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf jump_{};
};

// Tag 0x0112 of the first directory in an EXIF segment: 1 to 8, where 1 is upright.
int exif_orientation(const jpeg_decompress_struct& info) {
  for (const jpeg_marker_struct* marker = info.marker_list; marker != nullptr;
       marker = marker->next) {
    std::string_view tiff(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (!tiff.starts_with(std::string_view("Exif\0\0", 6))) continue;
    tiff.remove_prefix(6);
    const auto number = [&](size_t offset, size_t bytes) {
      size_t value = 0;
      for (size_t i = 0; i < bytes && offset + bytes <= tiff.size(); ++i) {
        value = (value << 8U) |
                static_cast<uint8_t>(tiff[offset + (tiff[0] == 'M' ? i : bytes - 1 - i)]);
      }
      return value;
    };
    const size_t directory = number(4, 4);
    for (size_t i = 0; i < number(directory, 2); ++i) {
      const size_t entry = directory + 2 + (12 * i);
      if (number(entry, 2) == 0x0112 && number(entry + 8, 2) - 1 < 8)
        return static_cast<int>(number(entry + 8, 2));
    }
  }
  return 1;
}

// Turns the stored pixels upright, and CMYK into RGB. Adobe's files store CMYK inverted.
Tensor upright_rgb(const std::vector<uint8_t>& stored, int64_t rows, int64_t columns,
                   int64_t channels, int orientation, bool is_inverted) {
  const bool transposes = orientation >= 5;
  const bool flips_columns = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool flips_rows =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  std::vector<uint8_t> rgb(rows * columns * 3);
  const uint8_t* pixel = stored.data();
  const auto light = [&](int channel) {
    return is_inverted ? pixel[channel] : 255 - pixel[channel];
  };
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column, pixel += channels) {
      const int64_t y = flips_rows ? rows - 1 - row : row;
      const int64_t x = flips_columns ? columns - 1 - column : column;
      uint8_t* target = &rgb[3 * (transposes ? (x * rows) + y : (y * columns) + x)];
      for (int c = 0; c < 3; ++c)
        target[c] =
            channels == 3 ? pixel[c] : static_cast<uint8_t>(((light(c) * light(3)) + 127) / 255);
    }
  }
  return tensor(rgb, transposes ? Shape{columns, rows, 3} : Shape{rows, columns, 3});
}

}  // namespace

Tensor decode_jpeg(const InputFile& file, std::string_view bytes) {
  Decoder decoder(file);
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
  return upright_rgb(stored, rows, columns, channels, exif_orientation(info),
                     info.saw_Adobe_marker != 0);
}

}  // namespace tandem::detail
