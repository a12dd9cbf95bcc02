// Writes traced graphs as a document. With a symbolic batch there are three, traced at different
// batch sizes: whatever differs between them must be a size of the form a * batch + b.
#pragma once

#include <functional>

#include "tandem/graph/graph.h"
#include "tandem/models/onnx/export.h"
#include "tandem/models/onnx/internal/document.h"

namespace tandem::onnx_format {

/// Two give the form, and the third checks it.
inline constexpr std::array<int64_t, 3> traced_batches{6, 7, 13};

using Names = std::vector<std::string>;

/// Each body of a loop or a branch has an Emitter of its own.
class Emitter : detail::Pinned {
 public:
  Emitter(std::vector<Graph> graphs, const OnnxExportOptions& options);
  Document finish() &&;

  // For a translation, which sees the first graph.
  const Spec& spec(ValueId value) const { return graphs_[0].values[value]; }
  /// Undefined unless it follows from weights and constants alone.
  const Tensor& known(ValueId value) const { return known_[value]; }
  /// Its name, once it has been cast.
  std::string value(ValueId value, DType dtype);
  /// If `source` comes from a weight, it is an initializer with that one's name.
  std::string constant(const Tensor& tensor, std::optional<ValueId> source = std::nullopt);
  /// Names a node and its outputs, adds it, and gives the name of the last output.
  std::string add(Node node, int outputs = 1);
  /// Throws if an attribute word of the node depends on the batch size, but for the last `sized`.
  void require_fixed_attributes(size_t sized) const;

  using Sizes = std::function<Dims(const Graph&, const tandem::Node&)>;
  /// An i64 list, from the node being translated as each graph has it. With `may_infer`, a lone
  /// size that depends on the batch is -1.
  std::string sizes(const Sizes& of, bool may_infer = false);

 private:
  /// For a body of the node that `outer` is translating, whose nodes go to `target`. The first
  /// arguments are yet to be named; the last `captures` are the node's last inputs.
  Emitter(Emitter& outer, size_t body, size_t captures, Document& target);

  void require_alike_graphs() const;
  /// Gives the names of the results.
  Names take_graph();
  Names take_body(const Names& arguments);
  std::string new_input(const std::string& kind, std::optional<ValueId> like, DType dtype = f32);
  void add_output(const std::string& computed, std::optional<ValueId> like);
  Names add_control(Node node, size_t outputs);
  Names input_names(size_t begin, size_t end);
  Names take_scan();
  Names take_while_loop();
  Names take_cond();
  std::string batch_size();
  std::string unique(const std::string& name);
  std::vector<std::string> names_for(const std::string& kind, std::vector<std::string> given,
                                     size_t count);
  std::string list_of(const std::vector<Dims>& samples, bool may_infer);
  std::string repeated(const Tensor& tensor, ValueId value);
  OnnxValue declare(const std::string& name, ValueId value) const;
  void take_constant(size_t index);
  void take_node();
  void note_if_empty(ValueId value);
  bool follows_from_weights(const tandem::Node& node) const;

  std::vector<Graph> graphs_;
  Emitter* outer_ = nullptr;
  Emitter* root_ = this;  // It has the file, with all its initializers and names.
  int depth_ = 0;
  Document document_;
  Document* target_ = &document_;
  std::map<ValueId, ValueId> captured_;  // The outer value of an argument.
  std::vector<Tensor> known_;
  std::vector<std::string> names_;    // Empty until it is in the document.
  std::vector<std::string> origins_;  // The first weight that a known value comes from.
  std::map<ValueId, int> readers_of_weights_;
  std::vector<std::string> output_names_;
  std::map<std::string, int> uses_of_names_;
  std::string batch_;
  size_t node_ = 0;
};

[[noreturn]] void refuse_batch(std::string_view what);

/// Gives the name of the node's one output. Throws if ONNX has no counterpart.
std::string translate(const tandem::Node& node, Emitter& out);

}  // namespace tandem::onnx_format
