// Finds an op's translation, and the dtype that it computes in.
#include "tandem/models/onnx/internal/translation.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::onnx_format {
namespace {

using Types = Translation::Types;

const std::map<std::string_view, Translation>& translations() {
  static const auto by_op = [] {
    std::map<std::string_view, Translation> all;
    for (const auto family :
         {elementwise_translations, reduction_translations, structure_translations}) {
      for (const Translation& translation : family()) all.emplace(translation.op, translation);
    }
    return all;
  }();
  return by_op;
}

// Few of ONNX's operators take bools or bytes, and few runtimes take bf16.
DType working_dtype(const tandem::Node& node, const Emitter& out, Types types) {
  DType dtype = out.spec(types == Types::test ? node.inputs[0] : node.outputs[0]).dtype();
  if (types == Types::own) return dtype;
  for (const ValueId input : node.inputs) {
    if (node.op->elementwise) dtype = promote_types(dtype, out.spec(input).dtype());
  }
  return std::max(types == Types::formula || dtype == bf16 ? compute_dtype(dtype) : dtype, i32);
}

}  // namespace

Names Site::all() const {
  Names names;
  for (size_t i = 0; i < node.inputs.size(); ++i) names.push_back((*this)[i]);
  return names;
}

std::string Site::output_shape(bool may_infer) const {
  return out.sizes([](const Graph& graph,
                      const tandem::Node& own) { return graph.values[own.outputs[0]].shape(); },
                   may_infer);
}

std::string Site::reshaped(const std::string& x) const {
  const bool is_empty = result().numel() == 0;
  return (*this)("Reshape", {x, output_shape(!is_empty)}, {{"allowzero", int64_t{is_empty}}});
}

std::string translate(const tandem::Node& node, Emitter& out) {
  const auto found = translations().find(node.op->name);
  if (found == translations().end())
    fail("export_onnx: the op {} in '{}' has no counterpart in ONNX", node.op->name, node.scope);
  const Translation& translation = found->second;
  out.require_fixed_attributes(translation.sized_words);
  const Site site{node, out, working_dtype(node, out, translation.types)};
  const std::string output = translation.write(site);
  return translation.types == Types::test ? output
                                          : site.cast(output, site.dtype, site.result().dtype());
}

}  // namespace tandem::onnx_format
