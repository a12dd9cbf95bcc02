// Loop nests: Programs whose loads and stores are at affine strides, and may reduce. A Procedure
// runs several, in loops and branches, as one kernel. docs/compiler.md follows one through.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "tandem/ops/internal/program.h"

namespace tandem::nests {

using Step = detail::Program::Step;
using StepKind = detail::Program::Kind;

/// How deep a procedure's loops and branches may nest.
inline constexpr int max_depth = 6;
/// One number for each loop or branch around a nest, outermost first.
using ByLoop = std::array<int64_t, max_depth>;

/// Of one nest. With these, the interpreter's registers fit its scratch memory.
inline constexpr size_t most_steps = 320, most_stores = 64;

/// Which element of a buffer each point of a nest sees.
struct Access {
  int buffer;
  int64_t offset;
  Strides strides;
  ByLoop by_loop;

  friend bool operator==(const Access&, const Access&) = default;
};

struct Store : Access {
  int value;
  /// If set, it combines the points along the axes of stride 0, from `start` on.
  const Op* reducer = nullptr;
  double start = 0;
  int factor = -1;  ///< If set, the reducer is `add`, of exact products of this and `value`.
};

/// A point reads only what the nest does not write, or what it alone writes. All the stores that
/// reduce do so over the same axes.
struct Nest {
  int add(Step step) {
    steps.push_back(std::move(step));
    return static_cast<int>(steps.size()) - 1;
  }
  /// These give the value. An access is loaded only once, and so is a number.
  int load(const Access& access, DType dtype);
  int number(double value, DType dtype);
  int apply(const Op& op, std::vector<int> operands, DType dtype) {
    return add({StepKind::op, dtype, &op, std::move(operands)});
  }

  int64_t points() const;
  bool reduces(int axis) const;
  /// How many of its points a vector holds. Beside narrower values, one of 8 bytes takes two.
  int64_t lanes(int vector_bytes) const;
  /// The fewest that are worth having for this axis.
  int64_t lanes_to_cover(int axis) const;
  /// Whether every access steps along `outer` just as if `inner` went on.
  bool continues(int outer, int inner) const;
  void drop_unit_axes();
  /// Keeps the listed axes, in that order. The others are fixed at 0.
  void keep_axes(const Dims& axes);

  void for_each_access(const auto& visit) {
    for (Access& access : loads) visit(access);
    for (Access& access : stores) visit(access);
  }
  void for_each_access(const auto& visit) const {
    std::ranges::for_each(loads, visit);
    std::ranges::for_each(stores, visit);
  }

  Shape sizes;              ///< None is 1.
  std::vector<Step> steps;  ///< A load's input is an index into `loads`.
  std::vector<Access> loads;
  std::vector<Store> stores;

  // Once it is scheduled, its axes are the kept ones, the reduced ones, and one of either kind.
  bool is_vectorised = false;  ///< Along the last axis.
  /// If the last axis is reduced, its indices take turns among this many running results. Then the
  /// upper half of those is combined into the lower, until one is left.
  int64_t partials = 1;
};

struct Statement {
  enum class Kind : uint8_t {
    nest,
    repeat,      ///< `count` times.
    range,       ///< Takes `count` more of the indices that the caller gives, while it can.
    while_true,  ///< As long as `flag`, a buffer of one bool, is.
    if_true,
  };

  Kind kind = Kind::nest;
  Nest nest = {};
  int64_t count = 1;
  bool is_reversed = false;
  int flag = -1;
  std::vector<Statement> body = {};
};
using Statements = std::vector<Statement>;

struct Buffer {
  enum class Kind : uint8_t { input, output, temporary };

  Kind kind;
  Spec spec;
  int64_t place = 0;  ///< Which input or output it is, or else its offset in the workspace.

  bool is_temporary() const { return kind == Kind::temporary; }
  /// Machine code keeps it in a register.
  bool is_variable() const { return is_temporary() && spec.numel() == 1; }
};

/// An output may be in the memory of an input, but only if the nest that first writes the one is
/// the last to read the other, and is in no loop or branch but a range.
struct Procedure {
  int add_temporary(const Spec& spec) {
    buffers.push_back({Buffer::Kind::temporary, spec});
    return static_cast<int>(buffers.size()) - 1;
  }

  Key key() const;
  std::string text() const;

  std::vector<Buffer> buffers;
  Statements statements;
  std::vector<Spec> outputs;
  /// If not 0, its one statement is a range, to be run over this many independent rows.
  int64_t rows = 0;
  int64_t array_bytes = 0;      ///< Of the workspace, which begins with those.
  int64_t workspace_bytes = 0;  ///< With the variables.
  int64_t flops = 0;
};

/// The loops and branches around a nest. Only a `repeat` has a count other than 1.
struct Surroundings {
  int depth = 0;
  ByLoop counts{};
  bool has_while = false;

  Surroundings inside(const Statement& loop) const {
    Surroundings inner = *this;
    inner.counts[inner.depth++] = loop.kind == Statement::Kind::repeat ? loop.count : 1;
    inner.has_while |= loop.kind == Statement::Kind::while_true;
    return inner;
  }
  /// How often a nest runs here, if each `while` takes a few turns.
  double turns() const {
    double all = has_while ? 16 : 1;
    for (int loop = 0; loop < depth; ++loop) all *= static_cast<double>(counts[loop]);
    return all;
  }
};

/// Calls `visit(nest, surroundings)` for each nest among some statements, in order.
void for_each_nest(auto&& statements, const auto& visit, const Surroundings& around = {}) {
  for (auto& statement : statements) {
    if (statement.kind == Statement::Kind::nest) {
      visit(statement.nest, around);
    } else {
      for_each_nest(statement.body, visit, around.inside(statement));
    }
  }
}

}  // namespace tandem::nests
