// What an ONNX file holds, as plain values. Only the reader and the writer see protobuf.
#pragma once

#include <set>
#include <variant>

#include "tandem/models/onnx/model.h"

namespace tandem::onnx_format {

/// Empty for a kind that no supported operator takes, such as a graph.
using Attribute = std::variant<std::monostate, int64_t, double, std::string, std::vector<int64_t>,
                               std::vector<double>, Tensor>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

struct Node {
  std::string op;  ///< With its domain in front, unless that is ONNX's own.
  std::string name;
  std::vector<std::string> inputs, outputs;  ///< One that is left out has no name.
  Attributes attributes;
};

struct Document {
  int64_t opset = 0;
  std::vector<OnnxValue> inputs, outputs;
  std::vector<std::pair<std::string, Tensor>> initializers;
  std::vector<Node> nodes;
  /// What the reader met and could not represent.
  std::set<std::string> unsupported;
};

/// Tensors are on the CPU. The inputs leave out those that have an initializer.
Document read_document(const std::filesystem::path& path);
void write_document(const std::filesystem::path& path, const Document& document);

/// The numbers of TensorProto's data types, in the order of DType.
inline constexpr std::array<int64_t, all_dtypes.size()> type_codes{9, 2, 6, 7, 10, 16, 1, 11};

inline int64_t code_of(DType dtype) { return type_codes[static_cast<size_t>(dtype)]; }

inline std::optional<DType> dtype_for(int64_t code) {
  const auto* found = std::ranges::find(all_dtypes, code, code_of);
  return found != all_dtypes.end() ? std::optional(*found) : std::nullopt;
}

}  // namespace tandem::onnx_format
