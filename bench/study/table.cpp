#include "tandem/bench/study/internal/table.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "tandem/runtime/internal/text.h"

namespace tandem::bench {
namespace {

std::string scaled(double value, std::initializer_list<const char*> units) {
  const auto* unit = units.begin();
  for (; value >= 999.5 && unit + 1 != units.end(); ++unit) value /= 1000;
  const int decimals = static_cast<int>(value < 99.95) + static_cast<int>(value < 9.995);
  return fmt::format("{:.{}f} {}", value, decimals, *unit);
}

}  // namespace

Table::Table(std::vector<std::string> headings) {
  for (std::string& heading : headings) {
    is_right_.push_back(heading.starts_with('>'));
    if (is_right_.back()) heading.erase(0, 1);
  }
  add(std::move(headings));
}

void Table::add(std::vector<std::string> row) {
  for (std::string& cell : row) cell = detail::printable(cell);
  rows_.push_back(std::move(row));
}

std::string Table::text() const {
  std::string text;
  std::vector<size_t> widths(is_right_.size());
  for (const auto& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const auto& row : rows_) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      line += is_right_[i] ? fmt::format("{:>{}}  ", row[i], widths[i])
                           : fmt::format("{:<{}}  ", row[i], widths[i]);
    }
    text += line.erase(line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

std::string seconds_text(double seconds) {
  return (seconds < 0 ? "-" : "") + scaled(std::abs(seconds) * 1e9, {"ns", "us", "ms", "s"});
}

std::string bytes_text(int64_t bytes) {
  return bytes < 1000 ? fmt::format("{} B", bytes)
                      : scaled(static_cast<double>(bytes), {"B", "kB", "MB", "GB"});
}

std::string count_text(int64_t count) { return fmt::format("{}", fmt::group_digits(count)); }

}  // namespace tandem::bench
