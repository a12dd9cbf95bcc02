#include "tandem/bench/report/charts.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "tandem/runtime/internal/text.h"

namespace tandem::bench {
namespace {

// Okabe and Ito's colours, which stay apart for colour-blind readers, and a grey.
constexpr std::array colours{"#0072b2", "#e69f00", "#009e73", "#cc79a7",
                             "#56b4e9", "#d55e00", "#bbbbbb", "#222222"};

const char* colour(size_t index) { return colours[index % colours.size()]; }

std::string text_at(double x, double y, std::string_view text, const char* anchor = "start") {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor,
                     escaped(text));
}

std::string box(double x, double y, double width, double height, const char* fill) {
  return fmt::format(R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" fill="{}"/>)", x,
                     y, width, height, fill);
}

// Draws the legend in rows under the title, and moves `top` below it.
std::string legend_of(const std::vector<std::string>& names, double width, double& top) {
  std::string svg;
  double x = width;
  for (size_t i = 0; i < names.size(); ++i) {
    const double length = 30 + (6.6 * static_cast<double>(names[i].size()));
    if (x + length > width) {
      x = 12;
      top += 18;
    }
    svg += box(x, top - 20, 10, 10, colour(i)) + text_at(x + 15, top - 11, names[i]);
    x += length;
  }
  return svg;
}

std::string document(const std::string& title, double width, double height,
                     const std::string& body) {
  return fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" role="img" viewBox="0 0 {0} {1}" width="{0}" font-family="sans-serif" font-size="12" fill="#222">)"
      R"(<title>{2}</title>{3}<text x="12" y="20" font-size="14" font-weight="bold">{2}</text>{4}</svg>)"
      "\n",
      width, height, escaped(title), box(0, 0, width, height, "#fff"), body);
}

// Maps values to 0..1, over a range that ends on round ticks.
class Scale {
 public:
  Scale(const Axis& axis, double low, double high) : is_logarithmic_(axis.is_logarithmic) {
    if (is_logarithmic_) {
      low_ = std::floor(std::log10(low));
      high_ = std::max(std::ceil(std::log10(high) - 0.05), low_ + 1);
      step_ = std::ceil((high_ - low_) / 8);
    } else {
      const double decade = std::pow(10, std::floor(std::log10(std::max(high, 1.0))));
      step_ =
          high / decade > 5 ? 2 * decade : std::max(high / decade > 2 ? decade : decade / 2, 1.0);
      high_ = std::max(std::ceil(high / step_), 1.0) * step_;
    }
  }

  double operator()(double value) const {
    return ((is_logarithmic_ ? std::log10(value) : value) - low_) / (high_ - low_);
  }

  std::vector<double> ticks() const {
    std::vector<double> values;
    for (int i = 0; low_ + (i * step_) <= high_; ++i)
      values.push_back(is_logarithmic_ ? std::pow(10, low_ + (i * step_)) : i * step_);
    return values;
  }

 private:
  bool is_logarithmic_;
  double low_ = 0, high_, step_;
};

}  // namespace

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : detail::printable(text)) {
    safe += std::string_view("&<>\"'").find(letter) == std::string_view::npos
                ? std::string(1, letter)
                : fmt::format("&#{};", int{letter});
  }
  return safe;
}

std::string line_chart(const std::string& title, const Axis& x, const Axis& y,
                       std::vector<Series> series) {
  const auto can_show = [](const Axis& axis, double value) {
    return value < 1e18 && (axis.is_logarithmic ? value > 1e-18 : value >= 0);
  };
  std::vector<std::string> names;
  std::vector<double> xs;
  std::vector<double> ys;
  for (Series& line : series) {
    std::erase_if(line.points, [&](const auto& point) {
      return !can_show(x, point.first) || !can_show(y, point.second);
    });
    std::ranges::sort(line.points);
    names.push_back(line.name);
    for (const auto& [across, up] : line.points) {
      xs.push_back(across);
      ys.push_back(up);
    }
  }
  if (xs.empty()) return "";
  const Scale across(x, std::ranges::min(xs), std::ranges::max(xs));
  const Scale up(y, std::ranges::min(ys), std::ranges::max(ys));
  constexpr double width = 480, left = 72, plot_width = 368, plot_height = 200;
  double top = 40;
  std::string body = legend_of(names, width, top);
  top += 20;
  const auto px = [&](double value) { return left + (plot_width * across(value)); };
  const auto py = [&](double value) { return top + (plot_height * (1 - up(value))); };
  for (const double tick : up.ticks())
    body += box(left, py(tick), plot_width, 1, "#e4e4e4") +
            text_at(left - 6, py(tick) + 4, y.label(tick), "end");
  for (const double tick : across.ticks())
    body += box(px(tick), top, 1, plot_height, "#e4e4e4") +
            text_at(px(tick), top + plot_height + 16, x.label(tick), "middle");
  body += text_at(12, top - 11, y.title) +
          text_at(left + (plot_width / 2), top + plot_height + 34, x.title, "middle");
  for (size_t i = 0; i < series.size(); ++i) {
    std::string points;
    for (const auto& [a, b] : series[i].points) {
      points += fmt::format("{:.1f},{:.1f} ", px(a), py(b));
      if (series[i].points.size() <= 12) body += box(px(a) - 2.5, py(b) - 2.5, 5, 5, colour(i));
    }
    body += fmt::format(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="2"/>)",
                        points, colour(i));
  }
  return document(title, width, top + plot_height + 44, body);
}

std::string bar_chart(const std::string& title, const std::vector<std::string>& legend,
                      const std::vector<Bar>& bars) {
  constexpr double width = 860, left = 230, plot_width = 440, row = 24;
  double longest = 1e-300;
  for (const Bar& bar : bars) {
    double length = 0;
    for (const double part : bar.parts) length += std::max(part, 0.0);
    longest = std::max(longest, length);
  }
  double top = 36;
  std::string body = legend_of(legend, width, top);
  for (const Bar& bar : bars) {
    double x = left;
    for (size_t i = 0; i < bar.parts.size(); ++i) {
      const double length = plot_width * std::max(bar.parts[i], 0.0) / longest;
      body += box(std::exchange(x, x + length), top,
                  std::max(length, bar.parts.size() == 1 ? 1.0 : 0.0), row - 6,
                  colour(bar.first_colour + i));
    }
    body += text_at(left - 8, top + 13, bar.name, "end") + text_at(x + 8, top + 13, bar.note);
    top += row;
  }
  return document(title, width, top + 8, body);
}

}  // namespace tandem::bench
