// An ONNX operator is a function of public ops, and a statement of the forms that it supports.
#pragma once

#include <functional>

#include "tandem/models/onnx/internal/document.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::onnx_format {

using Integers = std::vector<int64_t>;

/// Where an input comes from.
struct Source {
  const Variable* variable = nullptr;
  bool is_constant = false;  ///< Then the host can read it, also in a trace.
};

/// Those of an If, a Loop or a Scan.
class Subgraphs {
 public:
  virtual ~Subgraphs() = default;
  virtual TensorList run(size_t index, TensorList arguments) const = 0;

  const Document* declared = nullptr;  ///< The inputs and outputs of the first.
  bool is_read_on_host = false;        ///< Whether an argument or an output is.
};

/// One run of one node. Whatever is missing or of the wrong kind throws.
struct Call {
  const Node& node;
  int64_t opset;
  std::span<const Tensor> inputs;   ///< Undefined where left out.
  std::span<const Source> sources;  ///< One for each input.
  bool is_training;                 ///< The module's mode.
  bool is_training_file;            ///< Whether the file was exported for training.
  const Subgraphs* subgraphs = nullptr;
  /// What the sequences of this run of the model hold. A sequence is a vector of places in it.
  TensorList* sequence_items = nullptr;

  bool has(size_t input) const { return input < inputs.size() && inputs[input].defined(); }
  const Tensor& operator[](size_t input) const {
    if (!has(input)) fail("input {} is missing", input);
    return inputs[input];
  }
  Tensor optional(size_t input) const { return has(input) ? inputs[input] : Tensor(); }

  template <class T>
  const T* find(std::string_view name) const {
    const auto found = node.attributes.find(name);
    if (found == node.attributes.end()) return nullptr;
    if (!std::holds_alternative<T>(found->second))
      fail("the attribute {} has the wrong type", name);
    return &std::get<T>(found->second);
  }
  template <class T>
  T get(std::string_view name, std::optional<T> otherwise = std::nullopt) const {
    if (const T* value = find<T>(name)) return *value;
    if (!otherwise) fail("the attribute {} is missing", name);
    return *otherwise;
  }
  bool flag(std::string_view name, bool otherwise = false) const {
    return get<int64_t>(name, otherwise) != 0;
  }
  DType dtype(std::string_view name, DType otherwise) const {
    return dtype_for(get<int64_t>(name, code_of(otherwise))).value_or(otherwise);
  }
  /// The attribute "axis", counted from 0 among those of input 0.
  int axis(std::optional<int64_t> otherwise) const {
    return resolve_axis("axis", get<int64_t>("axis", otherwise), (*this)[0].spec());
  }
  /// What older opsets give as an attribute, and newer ones as an input. Empty if it is neither.
  Integers list(std::string_view name, size_t input) const {
    return has(input) ? inputs[input].to_vector<int64_t>() : get<Integers>(name, Integers());
  }
};

struct Outputs : TensorList {
  Outputs(Tensor only) { push_back(std::move(only)); }
  Outputs(std::span<const Tensor> all) : TensorList(all.begin(), all.end()) {}
};

struct Operator {
  static constexpr size_t any = SIZE_MAX;

  std::string_view name = {};
  int64_t since = 0;  ///< The oldest opset in which it means this.
  /// Those that it supports, with spaces between. "mode=a|b" allows only these values, for each
  /// item of a list.
  std::string_view attributes = {};
  std::function<Outputs(const Call&)> run;
  size_t first_host_input = any;  ///< It reads the values of this input and all later ones.
  size_t most_outputs = 1;
  size_t most_inputs = any;
  bool takes_sequence = false;  ///< As input 0.
};

/// `shape`, with the axes from `begin` up to `end` as one.
Shape merged(const Shape& shape, int begin, int end);

/// `total / parts`, for an axis that is cut into equal parts. Unlike a -1, it suits empty tensors.
int64_t part_size(int64_t total, int64_t parts);

/// `take` with a vector of indices. The result lies in memory as `x` does, so that an image keeps
/// its channels together.
Tensor take_in_order(const Tensor& x, const Tensor& indices, int axis);

/// The rows that the last axis of `indices` names, were the first axes of `x` merged.
Tensor row_numbers(const Tensor& x, const Tensor& indices);

/// `old` [count,width], with row `rows[i]` set to row i of `updates`. A row's last update wins.
Tensor with_rows_replaced(const Tensor& old, const Tensor& rows, const Tensor& updates);

/// `x`, with the axis `from` at `to`.
Tensor with_axis_moved(const Tensor& x, int from, int to);

Dims axes_from(int first, const Tensor& x);

/// The vector `x`, as `axis` of `rank` axes.
Tensor along_axis(const Tensor& x, int axis, int rank);

/// The sums of the squares along `axes`, which it keeps, in f64.
Tensor squares_over(const Tensor& x, const Dims& axes);

// The families of operators/.
std::vector<Operator> elementwise_operators();
std::vector<Operator> shape_operators();
std::vector<Operator> index_operators();
std::vector<Operator> scatter_operators();
std::vector<Operator> reduction_operators();
std::vector<Operator> product_operators();
std::vector<Operator> attention_operators();
std::vector<Operator> signal_operators();
std::vector<Operator> noise_operators();
std::vector<Operator> convolution_operators();
std::vector<Operator> pool_operators();
std::vector<Operator> sampling_operators();
std::vector<Operator> selection_operators();
std::vector<Operator> sequence_operators();
std::vector<Operator> norm_operators();
std::vector<Operator> resize_operators();
std::vector<Operator> control_operators();
std::vector<Operator> recurrent_operators();
std::vector<Operator> code_operators();
std::vector<Operator> integer_product_operators();
std::vector<Operator> qlinear_operators();

/// The one that a user has registered last, or null.
const Operator* custom_operator(const std::string& op);
/// Whether one is registered or built in.
bool has_operator(const std::string& op);

/// A built-in one. Null if the node is unsupported; then every reason joins `unsupported`.
const Operator* find_operator(const Node& node, int64_t opset, std::set<std::string>& unsupported);

}  // namespace tandem::onnx_format
