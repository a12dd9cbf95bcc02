#include "tandem/ops/cpu/gemm/epilogue.h"

#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/internal/primitives.h"
#include "tandem/ops/norm.h"

namespace tandem::cpu_backend {

Epilogue::Epilogue(const KernelRequest& request, InRegisters steps) {
  using enum detail::StepMatcher::Operand;
  if (request.inputs.size() == 2 && !request.attrs.payload) return;
  detail::StepMatcher next(request);
  next.take(ops::add, per_channel, {&bias_});
  if (steps == InRegisters::all) {
    // A centre would magnify what 16 bits round away, so those run as they do in eager mode.
    if (next.dtype() == request.outputs[0].dtype() &&
        !next.take(ops::normalise, per_channel, {&centre_, &scale_, &shift_}) &&
        !next.take(ops::multiply_add, per_channel, {&scale_, &shift_}))
      next.take(ops::multiply, per_channel, {&scale_});
    reads_addend_once_ = next.take(ops::add, like_output, {&addend_}) && next.is_read_once(addend_);
    relu_ = next.take(ops::relu);
    next.take(ops::leaky_relu, number, {&slope_});
    next.take(ops::maximum, number, {&least_});
    next.take(ops::minimum, number, {&most_});
    reads_skip_once_ = next.take(ops::add, like_output, {&skip_}) && next.is_read_once(skip_);
  }
  if (const std::optional<detail::Program> rest = next.rest())
    rest_ = std::make_shared<const Interpreter>(*rest, next.inputs());
}

std::vector<Kernel::Overwrite> Epilogue::overwrites(bool stores_partial_sums) const {
  std::vector<Kernel::Overwrite> pairs;
  if (reads_addend_once_ && (!stores_partial_sums || scale_ == 0)) pairs.push_back({0, addend_});
  if (reads_skip_once_ && !stores_partial_sums) pairs.push_back({0, skip_});
  return pairs;
}

void Epilogue::run_rest(const Buffers& buffers, std::span<const int64_t> rows,
                        Range columns) const {
  std::array<Range, max_rows> runs;
  size_t count = 0;
  for (const int64_t row : rows) {
    if (count != 0 && runs[count - 1].begin + runs[count - 1].size == row + columns.begin) {
      runs[count - 1].size += columns.size;
    } else {
      runs[count++] = {row + columns.begin, columns.size};
    }
  }
  rest_->run(buffers.outputs[0], buffers, std::span(runs).first(count));
}

}  // namespace tandem::cpu_backend
