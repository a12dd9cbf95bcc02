#include "tandem/ops/nests/writer.h"

#include "tandem/ops/internal/primitives.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::nests {

Placed Placed::viewed(const Shape& shape, const Strides& strides, int64_t first) const {
  Placed view = *this;
  view.spec = Spec(spec.dtype(), shape, strides);
  view.offset += first;
  view.constant = nullptr;
  return view;
}

Placed Placed::with_axis_at(int axis) const {
  Shape shape = spec.shape();
  Strides strides = spec.strides();
  shape.insert(axis, 1);
  strides.insert(axis, 0);
  return viewed(shape, strides);
}

Placed Placed::sliced(int64_t axis, int64_t begin, int64_t length, int64_t step) const {
  Shape shape = spec.shape();
  Strides strides = spec.strides();
  shape[axis] = length;
  strides[axis] *= step;
  return viewed(shape, strides, begin * spec.strides()[axis]);
}

NestBuilder::~NestBuilder() {
  nest_.drop_unit_axes();
  statements_->push_back({.nest = std::move(nest_)});
}

Access NestBuilder::access_of(const Placed& x) const {
  return {x.buffer, x.offset, broadcast_strides(x.spec, nest_.sizes.size()), x.by_loop};
}

int NestBuilder::load(const Placed& x) {
  return x.number ? number(*x.number, x.spec.dtype()) : nest_.load(access_of(x), x.spec.dtype());
}

int NestBuilder::apply(const Op& op, std::initializer_list<int> operands) {
  return nest_.apply(op, operands, nest_.steps[*std::rbegin(operands)].dtype);
}

int NestBuilder::cast(int value, DType dtype) {
  return nest_.steps[value].dtype == dtype ? value : nest_.apply(ops::cast, {value}, dtype);
}

std::vector<int> NestBuilder::run(const detail::Program& program, std::span<const Placed> inputs,
                                  int first) {
  std::vector<int> values;
  values.reserve(program.steps.size());
  for (Step step : program.steps) {
    for (int& operand : step.operands) operand = values[operand];
    if (step.kind == StepKind::load) {
      values.push_back(step.input == 0 && first >= 0 ? first : load(inputs[step.input]));
    } else {
      values.push_back(step.op == &ops::copy ? step.operands[0] : nest_.add(std::move(step)));
    }
  }
  std::vector<int> outputs = program.outputs;
  for (int& output : outputs) output = values[output];
  return outputs;
}

void NestBuilder::store(const Placed& target, int value) {
  nest_.stores.push_back({access_of(target), value});
}

void NestBuilder::reduce(const Placed& target, const Op& reducer, int value, int factor) {
  const DType dtype = target.spec.dtype();
  const double lowest = is_float(dtype) ? -HUGE_VAL : 0;
  const double highest = is_float(dtype) ? HUGE_VAL : 1;
  const double start = &reducer == &ops::add ? 0 : &reducer == &ops::maximum ? lowest : highest;
  if (target.spec.numel() != nest_.points()) {
    nest_.stores.push_back({access_of(target), value, &reducer, start, factor});
  } else if (factor >= 0) {
    store(target, apply(ops::fma, {value, factor, number(start, dtype)}));
  } else {
    store(target, apply(reducer, {number(start, dtype), value}));
  }
}

}  // namespace tandem::nests

namespace tandem::detail {

bool NestWriter::write(const Op& called, const Attrs& given) {
  op = &called;
  attrs = &given;
  if (called.nests != nullptr) return called.nests(*this);
  const auto* program = given.find<Program>();
  Program alone;
  if (program == nullptr) {
    std::vector<Spec> specs;
    specs.reserve(inputs.size());
    for (const nests::Placed& input : inputs) specs.push_back(input.spec);
    program = &(alone = Program::of(called, specs, outputs[0].spec));
  }
  nests::NestBuilder nest = over(outputs[0].spec.shape());
  const std::vector<int> values = nest.run(*program, inputs);
  for (size_t i = 0; i < values.size(); ++i) nest.store(outputs[i], values[i]);
  return true;
}

}  // namespace tandem::detail
