// How one of our ops is written in ONNX's operators.
#pragma once

#include "tandem/models/onnx/internal/emitter.h"
#include "tandem/ops/create.h"

namespace tandem::onnx_format {

using Integers = std::vector<int64_t>;

/// One node of the graph. Values are known by their names in the file.
struct Site {
  const tandem::Node& node;
  Emitter& out;
  DType dtype;  ///< What it computes in.
  bool is_safeguard = false;

  /// Adds a node.
  std::string operator()(const char* op, Names inputs, Attributes attributes = {}) const {
    return out.add({op, "", std::move(inputs), {}, std::move(attributes), "", is_safeguard});
  }
  /// The same site, to add nodes that are safeguards, as Node explains.
  Site safeguard() const { return {node, out, dtype, true}; }
  Site in(DType other) const { return {node, out, other, is_safeguard}; }

  const Spec& spec(size_t input) const { return out.spec(node.inputs[input]); }
  const Spec& result() const { return out.spec(node.outputs[0]); }
  std::string operator[](size_t input) const { return as(input, dtype); }
  std::string as(size_t input, DType own) const { return out.value(node.inputs[input], own); }
  Names all() const;

  std::string cast(const std::string& x, DType from, DType to) const {
    return from == to ? x : (*this)("Cast", {x}, {{"to", code_of(to)}});
  }
  std::string number(Scalar value) const { return out.constant(full({}, value, dtype)); }
  std::string list(const Integers& values) const { return out.constant(tensor(values)); }
  std::string output_shape(bool may_infer) const;
  /// `x` in the shape of the node's output.
  std::string reshaped(const std::string& x) const;
};

struct Translation {
  enum class Types : uint8_t {
    one_operator,  ///< It computes in f16 if the op does, and otherwise in at least 32 bits.
    formula,       ///< It computes in at least 32 bits, so that only its result is rounded.
    test,          ///< As `one_operator`, but in its input's dtype, and gives a bool or an index.
    own,           ///< It gives the result's dtype by itself.
  };
  static constexpr size_t all = SIZE_MAX;

  std::string_view op;
  std::function<std::string(const Site&)> write;
  Types types = Types::one_operator;
  /// How many of the last attribute words may depend on the batch size.
  size_t sized_words = 0;
};

// The families of translations/.
std::vector<Translation> elementwise_translations();
std::vector<Translation> reduction_translations();
std::vector<Translation> structure_translations();

}  // namespace tandem::onnx_format
