#include "tandem/graph/passes/to_procedure.h"

#include <cfloat>
#include <variant>

#include "tandem/graph/internal/control_ops.h"
#include "tandem/graph/internal/planner.h"
#include "tandem/ops/internal/primitives.h"
#include "tandem/ops/nests/passes.h"
#include "tandem/ops/nests/writer.h"
#include "tandem/runtime/internal/rounding.h"

namespace tandem::passes {
namespace {

using detail::NestWriter;
using nests::Buffer;
using nests::Placed;
using nests::Procedure;
using nests::Statement;
using nests::Statements;

// Only where a double holds it exactly, whatever the floating-point flags.
std::optional<double> number_in(const Tensor& constant) {
  if (memory_extent(constant.spec()) != 1) return std::nullopt;
  uint64_t bits = 0;
  std::memcpy(&bits, constant.data(), size_of(constant.dtype()));
  const double number = visit_dtype(constant.dtype(), [&]<class T>() {
    T value;
    std::memcpy(static_cast<void*>(&value), &bits, sizeof(T));
    return static_cast<double>(value);
  });
  const bool is_exact = is_float(constant.dtype()) ? std::abs(number) >= FLT_MIN || bits == 0
                                                   : std::abs(number) < 0x1p53;
  return is_exact ? std::optional(number) : std::nullopt;
}

Placed place_of_constant(const Tensor& constant) {
  return {.spec = constant.spec(), .number = number_in(constant), .constant = &constant};
}

Placed view_of(const Placed& source, const Node& node) {
  const View view = node.op->view(source.spec, node.attrs);
  return source.viewed(view.spec.shape(), view.spec.strides(), view.offset);
}

// Temporaries whose lives do not overlap share memory. One that is used both in a loop and
// outside it lives through all of the loop.
class WorkspacePlanner {
 public:
  explicit WorkspacePlanner(Procedure& procedure) : lives_(procedure.buffers.size(), {0, -1, -1}) {
    note(procedure.statements);
    for (const auto& [begin, end, used] : loops_) {
      for (const int id : used) {
        Lifetime& life = lives_[id];
        if (life.first < begin || life.last > end)
          life = {0, std::min(life.first, begin), std::max(life.last, end)};
      }
    }
    std::vector<Buffer*> arrays, variables;
    std::vector<Lifetime> lifetimes;
    for (size_t id = 0; id < lives_.size(); ++id) {
      Buffer& buffer = procedure.buffers[id];
      if (!buffer.is_temporary() || lives_[id].first < 0) continue;
      (buffer.is_variable() ? variables : arrays).push_back(&buffer);
      lives_[id].bytes = round_up(buffer.spec.bytes(), 64);
      if (!buffer.is_variable()) lifetimes.push_back(lives_[id]);
    }
    const MemoryPlan plan = plan_memory(lifetimes);
    for (size_t i = 0; i < arrays.size(); ++i) arrays[i]->place = plan.offsets[i];
    int64_t& bytes = procedure.workspace_bytes = procedure.array_bytes = plan.bytes;
    for (Buffer* variable : variables) variable->place = std::exchange(bytes, bytes + 8);
  }

  bool is_used(size_t buffer) const { return lives_[buffer].first >= 0; }

 private:
  struct Loop {
    int begin, end;
    std::vector<int> used = {};
  };

  void note(Statements& statements) {
    for (Statement& statement : statements) {
      const int begin = ++position_;
      statement.nest.for_each_access([&](const nests::Access& access) {
        Lifetime& life = lives_[access.buffer];
        life = {0, life.first < 0 ? begin : life.first, begin};
      });
      if (statement.body.empty()) continue;
      note(statement.body);
      Loop& loop = loops_.emplace_back(Loop{begin, position_});
      nests::for_each_nest(statement.body, [&](nests::Nest& nest, const auto&) {
        nest.for_each_access([&](const nests::Access& own) { loop.used.push_back(own.buffer); });
      });
    }
  }

  std::vector<Loop> loops_;
  std::vector<Lifetime> lives_;  // By buffer.
  int position_ = 0;
};

class Lowering {
 public:
  Lowering(Rewriter& graph, const Constants& constants, const Rows& rows)
      : graph_(&graph), constants_(&constants), rows_(rows) {}

  Node lower(std::span<const Node> nodes, const std::vector<ValueId>& outputs) {
    Scope top{graph_->graph(), procedure_.statements};
    for (const ValueId output : outputs) {
      const Spec& spec = procedure_.outputs.emplace_back(graph_->spec(output));
      top.exits[output] = add_buffer(Buffer::Kind::output, spec, std::ssize(top.exits));
    }
    for (const Node& node : nodes) {
      for (const ValueId input : node.inputs) find(top, input);
      add(top, node);
    }
    for (const ValueId output : outputs) {
      const Placed& found = top.places.at(output);
      if (const Placed& exit = top.exits.at(output); found.buffer != exit.buffer)
        writer(top).copy(in_block(found, found.spec.rank()), in_block(exit, exit.spec.rank()));
    }
    nests::optimise(procedure_);
    return finish(outputs);
  }

 private:
  // One graph, which is the whole or a body.
  struct Scope {
    const Graph& graph;
    Statements& statements;
    int depth = 0;
    std::unordered_map<ValueId, Placed> places = {}, exits = {};
  };

  NestWriter writer(const Scope& scope) { return {procedure_, scope.statements}; }

  Placed add_buffer(Buffer::Kind kind, const Spec& spec, int64_t place) {
    procedure_.buffers.push_back({kind, spec, place});
    return {spec, static_cast<int>(procedure_.buffers.size()) - 1};
  }

  Placed add_temporary(const Spec& spec) {
    return {spec, procedure_.add_temporary(rows_.block_of(spec, spec.rank()))};
  }

  // A small one goes through a temporary, so that its readers find it in registers.
  Placed allocate(Scope& scope, ValueId value) {
    const Spec& spec = scope.graph.values[value];
    const auto exit = scope.exits.find(value);
    return scope.places[value] =
               exit != scope.exits.end() && spec.numel() > 64 ? exit->second : add_temporary(spec);
  }

  Placed in_block(Placed whole, int rank) const {
    if (rows_.shape.empty()) return whole;
    if (whole.buffer >= 0 && !procedure_.buffers[whole.buffer].is_temporary())
      whole.by_loop[0] = rows_.stride_in(whole.spec, rank).value_or(0);
    whole.spec = rows_.block_of(whole.spec, rank);
    return whole;
  }

  // Places a value from outside the nodes.
  void find(Scope& top, ValueId value) {
    std::vector<NodeId> views;
    for (NodeId source = 0;
         !top.places.contains(value) && (source = graph_->producer(value)) != no_node &&
         (*graph_)[source].op->view != nullptr;
         value = (*graph_)[source].inputs[0])
      views.push_back(source);
    if (!top.places.contains(value)) {
      const auto constant = constants_->find(value);
      top.places[value] = constant != constants_->end()
                              ? outside(constant->second, value)
                              : outside(Placed{graph_->spec(value)}, value);
    }
    for (const NodeId view : views | std::views::reverse) add(top, (*graph_)[view]);
  }

  Placed outside(const Tensor& constant, std::variant<ValueId, Tensor> source) {
    return outside(place_of_constant(constant), std::move(source));
  }
  Placed outside(Placed placed, std::variant<ValueId, Tensor> source) {
    if (placed.number) return placed;
    placed.buffer = add_buffer(Buffer::Kind::input, placed.spec, std::ssize(sources_)).buffer;
    sources_.push_back(std::move(source));
    return placed;
  }

  void add(Scope& scope, const Node& node) {
    if (node.op->view != nullptr) {
      scope.places[node.outputs[0]] = view_of(scope.places.at(node.inputs[0]), node);
      return;
    }
    NestWriter call = writer(scope);
    for (const ValueId input : node.inputs) call.inputs.push_back(scope.places.at(input));
    if (const auto* bodies = node.attrs.find<detail::Bodies>()) {
      add_control(scope, node, bodies->graphs, std::move(call.inputs));
      return;
    }
    const int rank = scope.graph.values[node.outputs[0]].rank();
    for (Placed& input : call.inputs)
      input = in_block(input, is_pointwise(node) ? rank : input.spec.rank());
    for (const ValueId output : node.outputs)
      call.outputs.push_back(in_block(allocate(scope, output), rank));
    call.write(*node.op, node.attrs);
  }

  // Adds a body's nodes to `statements`, and gives its results.
  std::vector<Placed> add_body(const Graph& body, std::span<const Placed> arguments,
                               Statements& statements, int depth) {
    Scope scope{body, statements, depth};
    for (size_t i = 0; i < arguments.size(); ++i) scope.places[body.arguments[i]] = arguments[i];
    for (const auto& [value, tensor] : body.constants)
      scope.places[value] = outside(tensor, tensor);
    for (const Node& node : body.nodes) add(scope, node);
    std::vector<Placed> results;
    results.reserve(body.results.size());
    for (const ValueId result : body.results) results.push_back(scope.places.at(result));
    return results;
  }

  // The first `count` operands become temporaries that the loop can write.
  void start_carries(Scope& scope, const Node& node, std::vector<Placed>& operands, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      const Placed carry = add_temporary(scope.graph.values[node.outputs[i]]);
      writer(scope).copy(operands[i], carry);
      operands[i] = scope.places[node.outputs[i]] = carry;
    }
  }

  // One carry's next value may be another's present one.
  void pass_on(std::vector<Placed> nexts, std::span<const Placed> carries, Statements& statements) {
    const NestWriter end(procedure_, statements);
    for (size_t i = 0; i < carries.size(); ++i) {
      if (std::ranges::count(carries, nexts[i].buffer, &Placed::buffer) == 0) continue;
      const Placed kept = end.temporary(carries[i].spec);
      end.copy(std::exchange(nexts[i], kept), kept);
    }
    for (size_t i = 0; i < carries.size(); ++i) end.copy(nexts[i], carries[i]);
  }

  static Placed item_of(const Placed& sequence, int depth) {
    Placed item = sequence;
    item.spec = detail::item_of(sequence.spec);
    item.constant = nullptr;
    item.by_loop[depth] = sequence.spec.strides()[0];
    return item;
  }

  void add_control(Scope& scope, const Node& node, std::span<const Graph> bodies,
                   std::vector<Placed> operands) {
    using enum Statement::Kind;
    const int inner = scope.depth + 1;
    if (node.op == &ops::scan) {
      const auto [length, carries, sequences, is_reversed, is_map] =
          node.attrs.as<detail::ScanAttrs>();
      Statement loop{.kind = repeat, .count = length, .is_reversed = is_reversed != 0};
      start_carries(scope, node, operands, carries);
      for (Placed& sequence : std::span(operands).subspan(carries, sequences))
        sequence = item_of(sequence, scope.depth);
      const std::vector<Placed> results = add_body(bodies[0], operands, loop.body, inner);
      for (size_t i = carries; i < results.size(); ++i) {
        NestWriter(procedure_, loop.body)
            .copy(results[i], item_of(allocate(scope, node.outputs[i]), scope.depth));
      }
      pass_on(results, std::span(operands).first(carries), loop.body);
      scope.statements.push_back(std::move(loop));
    } else if (node.op == &ops::while_loop) {
      const Placed flag = add_temporary(Spec(boolean, {}));
      Statement loop{.kind = while_true, .flag = flag.buffer};
      const auto test = [&](Statements& statements, int depth) {
        const Placed answer = add_body(bodies[0], operands, statements, depth)[0];
        NestWriter(procedure_, statements).copy(answer.viewed({}, {}), flag);
      };
      start_carries(scope, node, operands, node.outputs.size());
      test(scope.statements, scope.depth);
      pass_on(add_body(bodies[1], operands, loop.body, inner),
              std::span(operands).first(node.outputs.size()), loop.body);
      test(loop.body, inner);
      scope.statements.push_back(std::move(loop));
    } else {
      for (const ValueId output : node.outputs) allocate(scope, output);
      for (const int side : {0, 1}) {
        const Placed flag = add_temporary(Spec(boolean, {}));
        {
          nests::NestBuilder test = writer(scope).over({});
          test.store(flag, test.apply(ops::not_equal, {test.load(operands[0].viewed({}, {})),
                                                       test.number(side, boolean)}));
        }
        Statement branch{.kind = if_true, .flag = flag.buffer};
        const std::vector<Placed> results =
            add_body(bodies[side], std::span(operands).subspan(1), branch.body, inner);
        for (size_t i = 0; i < results.size(); ++i)
          NestWriter(procedure_, branch.body).copy(results[i], scope.places.at(node.outputs[i]));
        scope.statements.push_back(std::move(branch));
      }
    }
  }

  Node finish(const std::vector<ValueId>& outputs) {
    Node node{.op = &ops::fused, .outputs = outputs};
    const WorkspacePlanner planner(procedure_);
    for (size_t id = 0; id < procedure_.buffers.size(); ++id) {
      Buffer& buffer = procedure_.buffers[id];
      if (buffer.kind != Buffer::Kind::input || !planner.is_used(id)) continue;
      const auto& source = sources_[std::exchange(buffer.place, std::ssize(node.inputs))];
      const auto* constant = std::get_if<Tensor>(&source);
      node.inputs.push_back(constant != nullptr ? graph_->add_constant(*constant)
                                                : std::get<ValueId>(source));
    }
    double flops = 0;
    nests::for_each_nest(procedure_.statements, [&](const nests::Nest& nest, const auto& around) {
      const auto reductions = std::ranges::count_if(nest.stores, &nests::Store::reducer);
      const auto ops = std::ranges::count(nest.steps, nests::StepKind::op, &nests::Step::kind);
      flops += around.turns() * static_cast<double>(nest.points() * (ops + (2 * reductions)));
    });
    if (!rows_.shape.empty()) {
      procedure_.rows = rows_.count();
      flops *= static_cast<double>(ceil_div(procedure_.rows, rows_.block));
      Statement range{.kind = Statement::Kind::range, .count = rows_.block};
      range.body = std::exchange(procedure_.statements, {});
      procedure_.statements.push_back(std::move(range));
    }
    procedure_.flops = static_cast<int64_t>(std::min(flops, 0x1p62));
    node.attrs = no_attrs.with(std::move(procedure_));
    return node;
  }

  Rewriter* graph_;
  const Constants* constants_;
  Rows rows_;
  Procedure procedure_;
  // By input: a value of the graph, or a constant of some body.
  std::vector<std::variant<ValueId, Tensor>> sources_;
};

}  // namespace

Constants constants_of(const Graph& graph) {
  Constants constants;
  for (const auto& [value, tensor] : graph.constants) constants[value] = tensor;
  return constants;
}

bool is_pointwise(const Node& node) {
  return node.op->elementwise || node.attrs.find<detail::Program>() != nullptr;
}

detail::Program program_of(const Graph& graph, const Node& node) {
  const auto* given = node.attrs.find<detail::Program>();
  return given != nullptr ? *given
                          : detail::Program::of(*node.op, graph.specs_of(node.inputs),
                                                graph.values[node.outputs[0]]);
}

bool has_nests(const Graph& graph, const Constants& constants, const Node& node) {
  if (is_pointwise(node))
    return !node.op->may_fail && (!node.op->elementwise || node.inputs.size() <= detail::max_arity);
  if (node.op->nests == nullptr) return false;
  Procedure trial;
  NestWriter call(trial, trial.statements);
  for (const ValueId input : node.inputs) {
    const auto constant = constants.find(input);
    call.inputs.push_back(constant != constants.end() ? place_of_constant(constant->second)
                                                      : Placed{graph.values[input]});
  }
  for (const ValueId output : node.outputs) call.outputs.push_back({graph.values[output]});
  return call.write(*node.op, node.attrs);
}

std::optional<int64_t> Rows::stride_in(const Spec& spec, int rank) const {
  const Strides strides = broadcast_strides(spec, rank);
  std::optional<int64_t> stride;
  int64_t inner = 1;
  for (int axis = shape.size() - 1; axis >= 0; inner *= shape[axis--]) {
    if (shape[axis] == 1) continue;
    if (!stride) stride = strides[axis];
    if (strides[axis] != *stride * inner) return std::nullopt;
  }
  return stride.value_or(0);
}

Spec Rows::block_of(const Spec& spec, int rank) const {
  if (shape.empty()) return spec;
  Shape sizes = spec.shape();
  while (sizes.size() < rank) sizes.insert(0, 1);
  Strides strides = broadcast_strides(spec, rank);
  std::fill_n(sizes.begin(), shape.size(), 1);
  sizes[shape.size() - 1] = block;
  strides[shape.size() - 1] = stride_in(spec, rank).value_or(0);
  return {spec.dtype(), sizes, strides};
}

Node to_procedure(Rewriter& graph, const Constants& constants, std::span<const Node> nodes,
                  const std::vector<ValueId>& outputs, const Rows& rows) {
  return Lowering(graph, constants, rows).lower(nodes, outputs);
}

}  // namespace tandem::passes
