// Finds attention that is written out in simpler ops, as most ONNX files have it. The op that takes
// their place keeps their meaning for NaN, infinities and rows that are masked whole.
#include <map>

#include "tandem/graph/passes/passes.h"
#include "tandem/graph/passes/to_procedure.h"
#include "tandem/graph/passes/views.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/attention.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/attention.h"
#include "tandem/ops/internal/primitives.h"
#include "tandem/ops/matmul.h"
#include "tandem/ops/softmax.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::passes {
namespace {

using detail::leading_axes;
using detail::matrices;
using detail::size_from_end;

bool have_same_matrices(const Spec& a, const Spec& b) {
  return std::min(a.rank(), b.rank()) >= 2 && size_from_end(a, 1) == size_from_end(b, 1) &&
         size_from_end(a, 2) == size_from_end(b, 2);
}

// Queries, keys or values.
struct Source {
  ValueId value;
  Shape leading;  // What the leading axes of `value` broadcast to.
  bool is_transposed = false;
};

// Between the first product and the softmax.
struct Step {
  NodeId node;
  size_t scores;  // Which of its inputs they are.
};

struct Written {
  NodeId first_product = no_node, second_product = no_node;
  std::vector<Step> steps;
  std::vector<ValueId> factors;  // That the queries and the keys were multiplied by.
  std::array<Source, 3> sources;
  bool drops_nan = false;
};

class Matcher {
 public:
  Matcher(const Rewriter& graph, const Constants& constants)
      : graph_(&graph), constants_(&constants) {}

  std::optional<Written> around(NodeId softmax) {
    const Rewriter& graph = *graph_;
    if (!find_scores(graph[softmax].inputs[0]) || !find_second_product(graph.output(softmax)))
      return std::nullopt;
    const Shape scores = graph.spec(graph.output(found_.first_product)).shape();
    const Shape output = graph.spec(graph.output(found_.second_product)).shape();
    const std::vector<ValueId>& operands = graph[found_.first_product].inputs;
    found_.sources = {source_of(unscaled(operands[0]), scores, false),
                      source_of(unscaled(operands[1]), scores, true),
                      source_of(graph[found_.second_product].inputs[1], output, false)};
    return pays(graph.spec(graph.output(softmax))) ? std::optional(found_) : std::nullopt;
  }

 private:
  static constexpr size_t most_steps = 8;

  bool is(NodeId id, const Op& op) const { return id != no_node && (*graph_)[id].op == &op; }
  const Spec& input_spec(NodeId id, size_t input) const {
    return graph_->spec((*graph_)[id].inputs[input]);
  }
  bool is_plain_product(NodeId id) const {
    return is(id, ops::matmul) && (*graph_)[id].inputs.size() == 2 &&
           !(*graph_)[id].attrs.payload && input_spec(id, 0).dtype() == input_spec(id, 1).dtype();
  }
  bool regroups_matrices(NodeId id) const {
    return is(id, ops::reshape) &&
           have_same_matrices(input_spec(id, 0), graph_->spec(graph_->output(id)));
  }

  // Whether the node is a step, if this input is the scores.
  bool passes_scores(NodeId id, size_t input) const {
    if (regroups_matrices(id) || is(id, ops::copy)) return true;
    if (input_spec(id, input).shape() != graph_->spec(graph_->output(id)).shape()) return false;
    if (is(id, ops::multiply) || (is(id, ops::divide) && input == 0))
      return size_from_end(input_spec(id, 1 - input), 1) == 1;
    return is(id, ops::add) || (is(id, ops::subtract) && input == 0) ||
           (is(id, ops::where) && input != 0);
  }

  bool find_scores(ValueId value, size_t depth = 0) {
    const NodeId id = graph_->producer(value);
    if (id == no_node || graph_->uses(value) != 1 || depth > most_steps) return false;
    if (is_plain_product(id)) {
      found_.first_product = id;
      return true;
    }
    for (size_t input = 0; input < (*graph_)[id].inputs.size(); ++input) {
      if (!passes_scores(id, input) || !find_scores((*graph_)[id].inputs[input], depth + 1))
        continue;
      found_.steps.push_back({id, input});
      return true;
    }
    return false;
  }

  // `where(isnan(weights), 0, weights)`, if that is all that reads them.
  NodeId guard_of(ValueId weights) const {
    const Rewriter& graph = *graph_;
    if (graph.uses(weights) != 3 || graph.is_exit(weights)) return no_node;
    const NodeId test = graph.readers(weights)[0];
    if (!is(test, ops::not_equal) || graph[test].inputs != std::vector{weights, weights})
      return no_node;
    const NodeId guard = graph.only_reader(graph.output(test));
    if (!is(guard, ops::where) || graph[guard].inputs[2] != weights) return no_node;
    const auto zero = constants_->find(graph[guard].inputs[1]);
    const bool is_zero =
        zero != constants_->end() && zero->second.numel() == 1 && zero->second.item<double>() == 0;
    return is_zero ? guard : no_node;
  }

  bool find_second_product(ValueId weights) {
    const Rewriter& graph = *graph_;
    if (const NodeId guard = guard_of(weights); guard != no_node) {
      found_.drops_nan = true;
      weights = graph.output(guard);
    }
    while (regroups_matrices(graph.only_reader(weights)))
      weights = graph.output(graph.only_reader(weights));
    const NodeId id = found_.second_product = graph.only_reader(weights);
    return is_plain_product(id) && graph[id].inputs[0] == weights &&
           leading_axes(graph.spec(weights).shape()) ==
               leading_axes(graph.spec(graph.output(id)).shape());
  }

  ValueId unscaled(ValueId value) {
    const NodeId id = graph_->producer(value);
    if (!is(id, ops::multiply) || graph_->uses(value) != 1) return value;
    for (const size_t factor : {1, 0}) {
      if (input_spec(id, factor).numel() != 1 ||
          input_spec(id, 1 - factor).shape() != graph_->spec(value).shape())
        continue;
      found_.factors.push_back((*graph_)[id].inputs[factor]);
      return (*graph_)[id].inputs[1 - factor];
    }
    return value;
  }

  // The op needs no copy that only merges leading axes, as one that repeats heads does.
  Source source_of(ValueId value, const Shape& product, bool is_transposed) const {
    const Rewriter& graph = *graph_;
    const Source plain{value, leading_axes(product), is_transposed};
    Spec upright = graph.spec(value);
    if (is_transposed) {
      Dims axes = all_axes(upright.rank());
      std::swap(axes[axes.size() - 1], axes[axes.size() - 2]);
      upright = ops::transpose.view(upright, axes).spec;
    }
    NodeId id = graph.producer(value);
    while (id != no_node && graph[id].op->view != nullptr) id = graph.producer(graph[id].inputs[0]);
    if (!is(id, ops::copy) || leading_axes(upright.shape()) != plain.leading) return plain;
    const Spec& copy = graph.spec(graph.output(id));
    if (!copy.is_row_major() || !upright.is_row_major() || copy.numel() != upright.numel() ||
        !have_same_matrices(copy, upright) || input_spec(id, 0).strides().back() != 1)
      return plain;
    return {graph[id].inputs[0], leading_axes(copy.shape())};
  }

  // Small products are quicker as loop nests, and wide ones on GEMM. Operands that lie across
  // their width are copied, which takes many queries to pay for.
  bool pays(const Spec& scores) const {
    constexpr int64_t few_products = 1 << 15, widest = 256, many_queries = 32;
    const int64_t width = input_spec(found_.first_product, 0).shape().back();
    const int64_t value_width = input_spec(found_.second_product, 1).shape().back();
    const auto lies_along_width = [&](const Source& source) {
      const Spec& spec = graph_->spec(source.value);
      return spec.strides()[spec.rank() - (source.is_transposed ? 2 : 1)] == 1;
    };
    return graph_->spec(graph_->output(found_.first_product)).dtype() == scores.dtype() &&
           std::max(width, value_width) <= widest && value_width != 0 &&
           scores.numel() * width > few_products &&
           (size_from_end(scores, 2) >= many_queries ||
            std::ranges::all_of(found_.sources, lies_along_width));
  }

  const Rewriter* graph_;
  const Constants* constants_;
  Written found_;
};

// Traces the op's call. Its leading axes are the finest that any part of the written form has.
class Builder {
 public:
  Builder(const Rewriter& graph, const Written& written) : graph_(&graph), written_(&written) {
    for (const Source& source : written.sources) {
      inputs.push_back(source.value);
      refine(source.leading);
    }
    inputs.insert(inputs.end(), written.factors.begin(), written.factors.end());
    for (const Step& step : written.steps) {
      inputs.insert(inputs.end(), graph[step.node].inputs.begin(), graph[step.node].inputs.end());
      refine(leading_of(step.node));
    }
    while (leading_.size() < 2) leading_.insert(0, 1);
  }

  Tensor call(const TensorList& given) {
    for (size_t i = 0; i < given.size(); ++i) tensors_[inputs[i]] = given[i];
    TensorList operands;
    for (const Source& source : written_->sources) operands.push_back(operand_of(source));
    factor_ = ones({}, operands[0].dtype());
    for (const ValueId factor : written_->factors) scale_by(factor, {}, ops::multiply);
    for (const Step& step : written_->steps) take(step);
    share_heads(operands);
    const Shape scores = matrices(leading_, operands[0].size(-2), operands[1].size(-2));
    operands.push_back(broadcast_to(factor_, matrices(leading_, operands[0].size(-2), 1)));
    for (const Tensor& mask : {kept_, added_}) {
      if (mask.defined()) operands.push_back(broadcast_to(along_rows(mask), scores));
    }
    const detail::AttentionAttrs attrs{
        1, 0, static_cast<int64_t>(operands[0].dtype()),
        written_->drops_nan ? detail::Softmax::without_nan : detail::Softmax::plain};
    std::array<Tensor, 2> outputs;
    dispatch(ops::attention, PoolVector<TensorRef>(operands.begin(), operands.end()),
             Attrs::of(attrs), outputs);
    return outputs[0];
  }

  std::vector<ValueId> inputs;  ///< Of `call`.

 private:
  static Tensor along_rows(const Tensor& x) { return x.strides().back() > 1 ? contiguous(x) : x; }

  // A few queries wait for the keys and values, which a group of heads then reads only once.
  static void share_heads(TensorList& operands) {
    constexpr int64_t few_queries = 16;
    const int axis = operands[0].rank() - 3;
    if (operands[0].size(-2) >= few_queries || operands[1].strides()[axis] != 0 ||
        operands[2].strides()[axis] != 0)
      return;
    for (const size_t i : {1, 2}) operands[i] = slice(operands[i], axis, 0, 1);
  }

  Shape leading_of(NodeId id) const {
    return leading_axes(graph_->spec(graph_->output(id)).shape());
  }

  void refine(const Shape& leading) {
    Shape axes;
    for (const int64_t size : leading) {
      if (size != 1) axes.push_back(size);
    }
    if (axes.size() >= leading_.size()) leading_ = axes;
  }

  // From leading axes that broadcast to `own`, to those of the call.
  Tensor regrouped(const Tensor& x, const Shape& own) const {
    const int64_t rows = size_from_end(x.spec(), 2);
    const int64_t columns = size_from_end(x.spec(), 1);
    return reshape(broadcast_to(x, matrices(own, rows, columns)),
                   matrices(leading_, rows, columns));
  }

  Tensor operand_of(const Source& source) const {
    const Tensor& x = tensors_.at(source.value);
    return regrouped(along_rows(source.is_transposed ? swapaxes(x, -1, -2) : x), source.leading);
  }

  Tensor other_input(ValueId value, const Shape& own) const {
    const Tensor& x = tensors_.at(value);
    return x.numel() == 1 ? reshape(x, {}) : without_repeats(regrouped(x, own));
  }

  void scale_by(ValueId value, const Shape& own, const Op& op) {
    const Tensor factor = other_input(value, own);
    factor_ = apply(op, {factor_, factor});
    if (added_.defined()) added_ = apply(op, {added_, factor});
  }

  // After each step, the scores are `where(kept, product * factor, 0) + added`.
  void take(const Step& step) {
    const Node node = (*graph_)[step.node];
    const Shape own = leading_of(step.node);
    if (node.inputs.size() == 1) return;
    if (node.op == &ops::where) {
      const Tensor condition = other_input(node.inputs[0], own);
      const Tensor keeps = step.scores == 1 ? condition : logical_not(condition);
      const Tensor filler = other_input(node.inputs[3 - step.scores], own);
      added_ = added_.defined() ? where(keeps, added_, filler) : where(keeps, 0, filler);
      kept_ = kept_.defined() ? logical_and(kept_, keeps) : keeps;
    } else if (node.op == &ops::add || node.op == &ops::subtract) {
      const Tensor given = other_input(node.inputs[1 - step.scores], own);
      const Tensor term = node.op == &ops::add ? given : -given;
      added_ = added_.defined() ? added_ + term : term;
    } else {
      scale_by(node.inputs[1 - step.scores], own, *node.op);
    }
  }

  const Rewriter* graph_;
  const Written* written_;
  Shape leading_;
  std::map<ValueId, Tensor> tensors_;
  Tensor factor_, kept_, added_;
};

// The op's result lies as the queries do, so a copy that joins the heads again is seldom needed.
void fuse(Rewriter& graph, const Written& written) {
  const ValueId product = graph.output(written.second_product);
  std::vector<NodeId> views = reindexings_of(graph, product);
  NodeId last = graph.only_reader(views.empty() ? product : graph.output(views.back()));
  if (last == no_node || graph[last].op != &ops::copy) {
    last = written.second_product;
    views.clear();
  }
  Builder builder(graph, written);
  const ValueId fused =
      graph.insert(written.second_product, builder.inputs, [&](const TensorList& x) {
        const Tensor result = builder.call(x);
        Tensor y = reshape(result, Shape(graph.spec(product).shape()));
        for (const NodeId id : views) {
          const Op& op = *graph[id].op;
          const Attrs attrs = graph[id].attrs;  // Tracing moves the nodes.
          y = &op == &ops::reshape ? reshape(y, attrs.dims()) : apply(op, {y}, attrs);
        }
        return with_memory_order(y, graph.spec(graph.output(last)).memory_order());
      });
  graph.replace_uses(graph.output(last), fused);
  graph.erase_if_unused(last);
}

}  // namespace

void fuse_attention(Rewriter& graph) {
  std::optional<Constants> constants;
  for (const NodeId id : graph.nodes()) {
    if (graph[id].op != &ops::softmax || graph.spec(graph.output(id)).rank() < 2 ||
        !graph.spec(graph.output(id)).device().is_cpu())
      continue;
    if (!constants) constants = constants_of(graph.graph());
    if (const std::optional<Written> written = Matcher(graph, *constants).around(id))
      fuse(graph, *written);
  }
}

}  // namespace tandem::passes
