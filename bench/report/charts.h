// Charts as SVG elements. All text that they are given is escaped.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace tandem::bench {

std::string escaped(std::string_view text);

struct Axis {
  std::string title;
  std::string (*label)(double);
  bool is_logarithmic = false;
};

struct Series {
  std::string name;
  std::vector<std::pair<double, double>> points;
};

/// Points that an axis cannot show are left out.
std::string line_chart(const std::string& title, const Axis& x, const Axis& y,
                       std::vector<Series> series);

struct Bar {
  std::string name;
  std::vector<double> parts;  ///< Stacked; a negative one is drawn as nothing.
  std::string note;
  size_t first_colour = 0;
};

/// Horizontal bars, scaled to the longest. `legend` names the parts.
std::string bar_chart(const std::string& title, const std::vector<std::string>& legend,
                      const std::vector<Bar>& bars);

}  // namespace tandem::bench
