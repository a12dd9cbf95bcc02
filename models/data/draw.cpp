#include "tandem/models/data/draw.h"

#include <cmath>
#include <numbers>
#include <ranges>

#include "tandem/models/data/internal/decoders.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace {

using Colour = std::array<uint8_t, 3>;

// Three dots by five. Each octal digit is a row, from the top.
constexpr std::string_view letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 .-_%?";
constexpr std::array<unsigned, letters.size()> glyphs{
    025755, 065656, 034443, 065556, 074647, 074644, 034553, 055755, 072227, 011152, 055655,
    044447, 057755, 065555, 025552, 065644, 025563, 065655, 034216, 072222, 055557, 055552,
    055775, 055255, 055222, 071247, 075557, 026227, 061247, 061216, 055711, 074616, 034757,
    071222, 075757, 075716, 0,      02,     0700,   07,     051245, 061202};

// Dark enough for white letters, with hues that lie far apart.
Colour colour_of(int64_t label) {
  Colour colour{};
  for (size_t c = 0; c < colour.size(); ++c) {
    const double turns =
        (static_cast<double>(label) * std::numbers::phi) + (static_cast<double>(c) / 3);
    colour[c] = static_cast<uint8_t>(95 + (95 * std::cos(2 * std::numbers::pi * turns)));
  }
  return colour;
}

struct Canvas {
  void fill(int64_t left, int64_t top, int64_t columns, int64_t rows, Colour colour) {
    for (int64_t y = std::max<int64_t>(top, 0); y < std::min(top + rows, height); ++y) {
      for (int64_t x = std::max<int64_t>(left, 0); x < std::min(left + columns, width); ++x)
        std::ranges::copy(colour, &pixels[3 * ((y * width) + x)]);
    }
  }

  // On a patch whose bottom left corner is there, or as near as fits.
  void write(const std::string& text, int64_t left, int64_t bottom, Colour colour) {
    const int64_t length = ((4 * std::ssize(text)) + 1) * dot;
    left = std::max<int64_t>(std::min(left, width - length), 0);
    const int64_t top = std::max<int64_t>(bottom - (7 * dot), 0);
    fill(left, top, length, 7 * dot, colour);
    for (const unsigned char letter : text) {
      const size_t index = letters.find(static_cast<char>(std::toupper(letter)));
      const unsigned glyph = glyphs[std::min(index, glyphs.size() - 1)];
      for (int64_t bit = 0; bit < 15; ++bit) {
        if (((glyph >> (14 - bit)) & 1U) != 0)
          fill(left + ((1 + (bit % 3)) * dot), top + ((1 + (bit / 3)) * dot), dot, dot,
               {255, 255, 255});
      }
      left += 4 * dot;
    }
  }

  std::vector<uint8_t> pixels;
  int64_t height, width, dot;
};

}  // namespace

Tensor draw_boxes(const Tensor& image, const Boxes& boxes, const std::vector<std::string>& names) {
  detail::require_picture("draw_boxes", image);
  const int64_t dot = std::max<int64_t>(std::max(image.size(0), image.size(1)) / 300, 1);
  Canvas canvas{image.to_vector<uint8_t>(), image.size(0), image.size(1), dot};
  const auto pixel = [](float fraction, int64_t side) {
    return std::llround(std::clamp(fraction, 0.F, 1.F) * static_cast<float>(side));
  };
  for (const Box& box : std::views::reverse(boxes)) {  // The best ends on top.
    const int64_t left = pixel(box.x1, canvas.width), right = pixel(box.x2, canvas.width);
    const int64_t top = pixel(box.y1, canvas.height), bottom = pixel(box.y2, canvas.height);
    const Colour colour = colour_of(box.label);
    for (const int64_t x : {left, right - dot}) canvas.fill(x, top, dot, bottom - top, colour);
    for (const int64_t y : {top, bottom - dot}) canvas.fill(left, y, right - left, dot, colour);
    const bool has_name = box.label >= 0 && box.label < std::ssize(names);
    canvas.write(fmt::format("{} {:.2f}", has_name ? names[box.label] : std::to_string(box.label),
                             box.score),
                 left, top, colour);
  }
  const DeviceScope on_host(cpu());
  return tensor(canvas.pixels, image.shape());
}

}  // namespace tandem
