// Aligned text tables, and numbers as people read them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tandem::bench {

class Table {
 public:
  /// A heading that starts with '>' marks a column that is set flush right.
  explicit Table(std::vector<std::string> headings);

  /// Cells may come from files, so what would control a terminal is escaped.
  void add(std::vector<std::string> row);
  std::string text() const;

 private:
  std::vector<bool> is_right_;
  std::vector<std::vector<std::string>> rows_;
};

/// Three significant digits, with a unit.
std::string seconds_text(double seconds);
std::string bytes_text(int64_t bytes);
/// With commas between thousands.
std::string count_text(int64_t count);

}  // namespace tandem::bench
