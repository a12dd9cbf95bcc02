#pragma once

#include <doctest/doctest.h>

#include <filesystem>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "tandem/tandem.h"

namespace td = tandem;
using td::Shape;
using td::Tensor;
using td::Variable;
using Tensors = std::vector<Tensor>;
using Values = std::vector<double>;

inline constexpr float inf = std::numeric_limits<float>::infinity();
inline constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();
inline constexpr std::array modes = td::all_modes;

inline Values values(const Tensor& tensor) { return tensor.to_vector<double>(); }

/// The largest difference over the largest expected magnitude. NaN and infinity must match exactly,
/// and so must the lengths; otherwise it is infinite.
double relative_error(const Values& actual, const Values& expected);
double relative_error(const Tensor& actual, const Tensor& expected);

/// Equal, with NaN equal to NaN.
inline bool same(const Tensor& actual, const Values& expected) {
  return relative_error(values(actual), expected) == 0;
}

/// Checks that `call` throws a td::Error whose text has each of `parts`.
void check_error(const std::function<void()>& call, const std::vector<std::string>& parts);

/// The ops that a call runs once every pass is done, without views and the prelude.
std::string kernels_in(const td::Graph& graph);

/// Options that keep the optimised graph in `graph`, and poison dead memory. Without `sees_nests`,
/// it is as the last pass found it, while small ops are still nodes.
td::TraceOptions keeping(td::Graph& graph, bool sees_nests = false);

/// A folder that lasts as long as this.
class ScratchFolder {
 public:
  ScratchFolder();
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  std::string operator/(const std::string& name) const { return path_ / name; }
  /// Returns the file's path.
  std::string write(const std::string& name, const std::string& bytes) const;

 private:
  std::filesystem::path path_;
};

std::string read_file(const std::filesystem::path& path);

namespace doctest {
template <>
struct StringMaker<Values> {
  static String convert(const Values& list) { return td::to_string(td::tensor(list)).c_str(); }
};
}  // namespace doctest
