// clang-format off
#include <cstdio>  // jpeglib.h needs it first.
#include <jpeglib.h>
// clang-format on

#include "tandem/models/data/image.h"

#include "tandem/tests/support/png_writer.h"

namespace {

// 16 rows of 32 grey pixels: black, but for a white 8x8 block at the top left.
std::string jpeg_with_orientation(uint8_t orientation) {
  jpeg_compress_struct info{};
  jpeg_error_mgr errors{};
  info.err = jpeg_std_error(&errors);
  jpeg_create_compress(&info);
  uint8_t* encoded = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&info, &encoded, &size);
  info.image_height = 16;
  info.image_width = 32;
  info.input_components = 1;
  info.in_color_space = JCS_GRAYSCALE;
  jpeg_set_defaults(&info);
  jpeg_start_compress(&info, TRUE);
  const std::vector<uint8_t> exif{'E', 'x', 'i', 'f',  0, 0, 'M', 'M', 0, 42, 0, 0,           0, 8,
                                  0,   1,   1,   0x12, 0, 3, 0,   0,   0, 1,  0, orientation, 0, 0};
  jpeg_write_marker(&info, JPEG_APP0 + 1, exif.data(), exif.size());
  for (int y = 0; y < 16; ++y) {
    std::array<uint8_t, 32> pixels{};
    std::fill_n(pixels.begin(), y < 8 ? 8 : 0, 255);
    uint8_t* row = pixels.data();
    jpeg_write_scanlines(&info, &row, 1);
  }
  jpeg_finish_compress(&info);
  jpeg_destroy_compress(&info);
  std::string bytes(encoded, encoded + size);
  std::free(encoded);
  return bytes;
}

}  // namespace

TEST_CASE("a PNG loads as RGB, with transparency over white") {
  const ScratchFolder folder;
  CHECK(same(td::load_image(
                 write_png(folder / "a.png", 1, 2, PNG_FORMAT_RGBA, {1, 2, 3, 255, 9, 9, 9, 0})),
             {1, 2, 3, 255, 255, 255}));
  CHECK(same(td::load_image(write_png(folder / "misnamed.JPG", 1, 1, PNG_FORMAT_GRAY, {7})),
             {7, 7, 7}));
}

TEST_CASE("a JPEG is turned upright by its EXIF orientation") {
  const ScratchFolder folder;
  // Where the stored top left goes: 0 top left, 1 top right, 2 bottom left, 3 bottom right.
  const std::array corners{0, 1, 3, 2, 0, 1, 3, 2};
  for (uint8_t orientation = 1; orientation <= 8; ++orientation) {
    const Tensor image = td::load_image(folder.write("a.jpg", jpeg_with_orientation(orientation)));
    CHECK(image.shape() == (orientation < 5 ? Shape{16, 32, 3} : Shape{32, 16, 3}));
    const Tensor ends = td::tensor({0, -1});
    CHECK(td::argmax(td::take(td::take(image, ends, 0), ends, 1)).item<int>() ==
          3 * corners[orientation - 1]);
  }
}

TEST_CASE("a damaged, huge or foreign picture is refused with its name") {
  const ScratchFolder folder;
  const std::string jpeg = jpeg_with_orientation(1);
  const std::string png =
      read_file(write_png(folder / "a.png", 9, 9, PNG_FORMAT_GRAY, std::vector<uint8_t>(81)));
  std::string huge = jpeg;
  huge.replace(huge.find("\xff\xc0") + 5, 4, "\xf0\x01\xf0\x01");
  std::string endless = jpeg.substr(0, jpeg.find("\xff\xda"));
  endless[endless.find("\xff\xc0") + 1] = '\xc2';  // Progressive.
  for (int scan = 0; scan < 600; ++scan)
    endless += std::string("\xff\xda\0\x08\1\1\0\0\0\0\0\0", 12);
  for (const auto& bad : std::vector<std::pair<std::string, std::string>>{
           {endless, "over 500 scans"},
           {"", "not a JPEG or a PNG"},
           {"GIF89a", "not a JPEG or a PNG"},
           {jpeg.substr(0, jpeg.size() - 8), "damaged"},
           {png.substr(0, png.size() - 20), "damaged"},
           {huge, "scale it down"}}) {
    check_error([&] { td::load_image(folder.write("bad.jpg", bad.first)); },
                {"bad.jpg", bad.second});
  }
}

TEST_CASE("preprocessing crops the centre, resamples and standardises") {
  std::vector<uint8_t> ramp(size_t{40} * 200 * 3);
  for (size_t i = 0; i < ramp.size(); ++i) ramp[i] = i / 3 % 200;
  const Tensor input =
      td::preprocess_image(td::tensor(ramp, {40, 200, 3}), 3, 2, {0.5, {0, 0, 1}, {1, 0.5, 1}});
  REQUIRE(input.shape() == Shape{1, 3, 2, 2});
  // The crop is 20 pixels wide, so the two samples lie 5 to each side of pixel 99.5.
  CHECK(relative_error(values(td::slice(input, 2, 0, 1) * 255),
                       {94.5, 104.5, 189, 209, -160.5, -150.5}) <= 1e-5);
}

TEST_CASE("an interlaced 16-bit PNG is blended and turned as a viewer does it") {
  const ScratchFolder folder;
  std::FILE* file = std::fopen((folder / "a.png").c_str(), "wb");
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, nullptr, nullptr);
  png_infop info = png_create_info_struct(png);
  png_init_io(png, file);
  png_set_IHDR(png, info, 2, 3, 16, PNG_COLOR_TYPE_GA, PNG_INTERLACE_ADAM7, 0, 0);
  std::vector<uint8_t> exif{'M', 'M', 0, 42, 0, 0, 0, 8, 0, 1, 1, 0x12, 0,
                            3,   0,   0, 0,  1, 0, 6, 0, 0, 0, 0, 0,    0};
  png_set_eXIf_1(png, info, exif.size(), exif.data());
  std::vector<uint8_t> pixels;
  for (const uint8_t grey : {0, 20, 40, 60, 80, 100}) {
    const uint8_t alpha = grey == 0 ? 128 : 255;
    pixels.insert(pixels.end(), {grey, grey, alpha, alpha});
  }
  std::array rows{pixels.data(), &pixels[8], &pixels[16]};
  png_set_rows(png, info, rows.data());
  png_write_png(png, info, PNG_TRANSFORM_IDENTITY, nullptr);
  png_destroy_write_struct(&png, &info);
  std::fclose(file);
  const Tensor image = td::load_image(folder / "a.png");
  CHECK(image.shape() == Shape{2, 3, 3});
  CHECK(same(td::max(image, 2), {80, 40, 127, 100, 60, 20}));
}
