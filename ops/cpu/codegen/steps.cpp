#include "tandem/ops/cpu/codegen/steps.h"

#include <cfenv>

#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/internal/primitives.h"

namespace tandem::codegen {

using detail::max_arity;
using detail::Program;

const Program& Steps::formula_of(const Op& op, size_t arity, DType dtype) {
  Program& body = formulas_[{&op, dtype}];
  if (!body.steps.empty()) return body;
  std::vector<int> operands(arity);
  for (int i = 0; i < std::ssize(operands); ++i) operands[i] = body.load(i, dtype);
  // Its constants round to nearest, as they did when its routine was compiled.
  std::fenv_t callers;
  std::fegetenv(&callers);
  std::fesetround(FE_TONEAREST);
  body.outputs = {op.formula(body, operands, dtype)};
  std::fesetenv(&callers);
  return body;
}

int64_t Steps::length_of(const nests::Step& step) {
  if (step.kind != Program::Kind::op) return 0;
  if (step.op->formula == nullptr) return 1;
  return formula_of(*step.op, step.operands.size(), step.dtype == f64 ? f64 : f32).op_count();
}

Steps::Work Steps::work_of(const Op& op, size_t arity) {
  const auto is_among = [&](std::initializer_list<const Op*> listed) {
    return std::ranges::count(listed, &op) != 0;
  };
  if (is_among({&ops::where, &ops::maximum, &ops::minimum, &ops::at_least, &ops::at_most,
                &ops::negative, &ops::abs, &ops::copy_sign, &ops::floor, &ops::equal,
                &ops::not_equal, &ops::less, &ops::less_equal}))
    return Work::selects;
  if (is_among({&ops::add, &ops::subtract, &ops::multiply, &ops::divide, &ops::fma, &ops::sqrt,
                &ops::power_of_two, &ops::exponent, &ops::significand}))
    return Work::computes;
  if (op.formula == nullptr || op.expression != nullptr) return Work::unknown;
  Work most = Work::selects;
  for (const Program::Step& step : formula_of(op, arity, f32).steps) {
    if (step.kind == Program::Kind::op)
      most = std::max(most, work_of(*step.op, step.operands.size()));
    if (step.kind == Program::Kind::number && step.number != 0 && std::abs(step.number) != 1)
      most = std::max(most, Work::computes);
  }
  return most;
}

void Steps::run(const Lanes& lanes, const Op& op, const Operands& operands, DType output,
                std::span<Value> results) {
  if (&op == &ops::cast || &op == &ops::copy) {
    apply(lanes, op, operands, output, results);
    return;
  }
  const size_t arity = operands.dtypes.size();
  Work work = compute_dtype(output) == output ? Work::unknown : work_of(op, arity);
  // An f32 operand may have any bits. Its NaNs are worth shortening only outside the loop.
  for (size_t i = 0; i < arity && work != Work::unknown; ++i) {
    if (operands.dtypes[i] == output || operands.dtypes[i] == boolean) continue;
    work = lanes.is_invariant(operands.at(i, 0)) ? Work::computes : Work::unknown;
  }
  const bool has_short_nans = output == bf16 && work == Work::computes;
  const auto at = [&](size_t i, size_t vector) {
    const Value x = operands.at(i, vector);
    return has_short_nans && operands.dtypes[i] != bf16 && operands.dtypes[i] != boolean
               ? lanes.with_short_nans(x)
               : x;
  };
  std::array<DType, max_arity> wide{};
  std::ranges::transform(operands.dtypes, wide.begin(), compute_dtype);
  apply(lanes, op, {std::span(wide).first(arity), std::cref(at), operands.counts},
        compute_dtype(output), results);
  if (work == Work::selects) return;
  for (Value& result : results)
    result = has_short_nans ? lanes.rounded_with_short_nans(result) : lanes.rounded(result, output);
}

void Steps::apply(const Lanes& lanes, const Op& op, const Operands& operands, DType output,
                  std::span<Value> results) {
  const DType input = operands.dtypes.back();
  const bool expands = op.formula != nullptr && input != i64;
  if (expands) expand(lanes, op, operands, results);
  if (expands && op.expression == nullptr) return;
  const auto routine = [&] {
    return (op.routine != nullptr ? op.routine : cpu_backend::conversion)(input, output);
  };
  for (size_t vector = 0; vector < results.size(); ++vector) {
    std::array<Value, max_arity> all;
    const auto x = std::span(all).first(operands.dtypes.size());
    for (size_t i = 0; i < x.size(); ++i) x[i] = operands.at(i, vector);
    Value& result = results[vector];
    if (expands) {
      result = lanes.completed(result, routine(), x, operands.counts[vector]);
    } else if (const std::optional<Value> direct = lanes.primitive(op, x, input, output)) {
      result = *direct;
    } else {
      result = lanes.call(routine(), x, operands.dtypes, output, operands.counts[vector]);
    }
  }
}

void Steps::expand(const Lanes& lanes, const Op& op, const Operands& operands,
                   std::span<Value> results) {
  const Program& body = formula_of(op, operands.dtypes.size(), operands.dtypes.back());
  const size_t count = results.size();
  PoolVector<Value> values(body.steps.size() * count);
  const auto value_of = [&](int value, size_t vector) {
    const Program::Step& step = body.steps[value];
    if (step.kind == Program::Kind::number) return lanes.number(step.number, step.dtype);
    return step.kind == Program::Kind::load ? operands.at(step.input, vector)
                                            : values[(value * count) + vector];
  };
  for (size_t value = 0; value < body.steps.size(); ++value) {
    const Program::Step& step = body.steps[value];
    if (step.kind != Program::Kind::op) continue;
    std::array<DType, max_arity> dtypes{};
    for (size_t i = 0; i < step.operands.size(); ++i)
      dtypes[i] = body.steps[step.operands[i]].dtype;
    const auto at = [&](size_t i, size_t vector) { return value_of(step.operands[i], vector); };
    apply(lanes, *step.op, {std::span(dtypes).first(step.operands.size()), at, operands.counts},
          step.dtype, std::span(values).subspan(value * count, count));
  }
  for (size_t vector = 0; vector < count; ++vector)
    results[vector] = value_of(body.outputs[0], vector);
}

}  // namespace tandem::codegen
