// What an op's `nests` rule writes its loop nests with.
#pragma once

#include "tandem/ops/nests/nest.h"

namespace tandem::nests {

/// A tensor, as a procedure has it.
struct Placed {
  Spec spec;
  int buffer = -1;
  int64_t offset = 0;
  ByLoop by_loop{};
  std::optional<double> number = {};  ///< If set, all its elements are this, and it has no buffer.
  const Tensor* constant = nullptr;   ///< If set, its values.

  Placed viewed(const Shape& shape, const Strides& strides, int64_t first = 0) const;
  Placed with_axis_at(int axis) const;
  Placed sliced(int64_t axis, int64_t begin, int64_t length, int64_t step = 1) const;
};

/// One nest, which is added when this ends. Operands broadcast to its shape.
class NestBuilder : detail::Pinned {
 public:
  NestBuilder(Statements& statements, const Shape& shape) : statements_(&statements) {
    nest_.sizes = shape;
  }
  ~NestBuilder();

  int load(const Placed& x);
  int number(double value, DType dtype) { return nest_.number(value, dtype); }
  /// The result has the dtype of the last operand.
  int apply(const Op& op, std::initializer_list<int> operands);
  int cast(int value, DType dtype);
  /// Gives the program's outputs. The value `first`, if any, stands in for input 0.
  std::vector<int> run(const detail::Program& program, std::span<const Placed> inputs,
                       int first = -1);

  void store(const Placed& target, int value);
  /// Over the axes along which `target` broadcasts. `reducer` is add, maximum or minimum.
  void reduce(const Placed& target, const Op& reducer, int value, int factor = -1);

 private:
  Access access_of(const Placed& x) const;

  Statements* statements_;
  Nest nest_;
};

}  // namespace tandem::nests

namespace tandem::detail {

/// One call, none of whose operands is empty, and where its nests go.
class NestWriter {
 public:
  NestWriter(nests::Procedure& procedure, nests::Statements& statements)
      : procedure_(&procedure), statements_(&statements) {}

  nests::NestBuilder over(const Shape& shape) const { return {*statements_, shape}; }
  nests::Placed temporary(const Spec& spec) const {
    return {spec, procedure_->add_temporary(spec)};
  }
  void copy(const nests::Placed& source, const nests::Placed& target) const {
    nests::NestBuilder nest = over(target.spec.shape());
    nest.store(target, nest.load(source));
  }

  /// Writes the call, or gives false if its op cannot.
  bool write(const Op& called, const Attrs& given);

  const Op* op = nullptr;
  const Attrs* attrs = nullptr;
  std::vector<nests::Placed> inputs, outputs;

 private:
  nests::Procedure* procedure_;
  nests::Statements* statements_;
};

}  // namespace tandem::detail
