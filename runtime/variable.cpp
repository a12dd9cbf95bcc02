#include "tandem/runtime/variable.h"

#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/eager.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/storage.h"
#include "tandem/runtime/internal/threads.h"
#include "tandem/runtime/scalar.h"
#include "tandem/runtime/undo_log.h"

namespace tandem {

using detail::context;

namespace detail {

Tensor storable_as(const Tensor& value, const Spec& spec) {
  const TensorImpl& buffer = buffer_of(value);
  if (buffer.storage == Storage::shapes_only) return make_placeholder(Storage::shapes_only, spec);
  if (buffer.storage == Storage::traced && !is_tracing()) throw_no_values("assign", value);
  if (value.spec() == spec && buffer.storage != Storage::borrowed &&
      buffer.spec.bytes() == spec.bytes()) {
    return value;
  }
  const NoGrad no_grad;
  if (value.device() != spec.device()) return storable_as(value.to(spec.device()), spec);
  return apply(ops::copy, {value}, spec.memory_order());
}

VariableState::VariableState(Tensor value, bool trainable)
    : value(std::move(value)), id(fresh_id()), spec(this->value.spec()), trainable(trainable) {}

VariableState::~VariableState() {
  for (const std::weak_ptr<Dependent>& dependent : dependents_) {
    if (const std::shared_ptr<Dependent> alive = dependent.lock()) alive->forget_variable(id);
  }
}

void VariableState::add_dependent(const std::weak_ptr<Dependent>& dependent) {
  const std::scoped_lock lock(mutex_across_forks<VariableState>());
  std::erase_if(dependents_, [&](const std::weak_ptr<Dependent>& known) {
    return known.expired() || (!known.owner_before(dependent) && !dependent.owner_before(known));
  });
  dependents_.push_back(dependent);
}

}  // namespace detail

Switch::Switch(bool value) : state_(std::make_shared<std::atomic<bool>>(value)) {}

bool Switch::get() const { return is_tracing() ? context.tracer->read(*this) : peek(); }

void Switch::set(bool value) const {
  if (is_tracing()) {
    context.tracer->write(*this, value);
  } else {
    state_->store(value, std::memory_order_relaxed);
  }
}

Variable::Variable(const Tensor& initial, bool trainable) {
  if (is_tracing()) {
    fail<detail::NeedsEager>(
        "Variable: cannot create one ({}) inside a trace, whose body runs only once; create it "
        "outside and capture it",
        initial.spec());
  }
  state_ = std::make_shared<detail::VariableState>(
      detail::storable_as(initial, initial.spec().dense()), trainable && is_float(initial.dtype()));
}

Tensor Variable::value() const {
  Tensor value =
      is_tracing() ? context.tracer->read(*this) : detail::make_view(state_->value, spec(), 0);
  if (!detail::is_recording()) return value;
  detail::for_each_recorder([&](detail::Recorder& recorder) { recorder.on_read(*this, value); });
  return value;
}

void Variable::assign(const Tensor& value) const {
  if (value.shape() != shape() || value.dtype() != dtype()) {
    fail("assign: the Variable is {}, but the value is {}; reshape or cast the value", spec(),
         value.spec());
  }
  Tensor stored = detail::storable_as(value, spec());
  UndoLog::before_write(*this);
  if (is_tracing()) {
    context.tracer->write(*this, stored);
    return;
  }
  state_->store(std::move(stored));
}

void Variable::assign_slice(int axis, const Tensor& begin, const Tensor& values) const {
  const NoGrad no_grad;
  if (spec().device().is_cpu() && (!begin.device().is_cpu() || !values.device().is_cpu())) {
    assign_slice(axis, begin.to(cpu()), values.to(cpu()));
    return;
  }
  axis = resolve_axis("assign_slice", axis, spec());
  const int64_t length = values.rank() == spec().rank() ? values.shape()[axis] : 0;
  const int64_t rows = axis == 0 ? 1 : shape()[0];
  const Tensor offset = detail::checked_slice_offset(begin, length, shape()[axis], rows);
  UndoLog::before_write(*this);
  if (!is_tracing() && detail::is_sole_owner(state_->value)) {
    const std::array<TensorRef, 3> inputs{state_->value, offset, values};
    detail::execute_in_place(ops::assign_slice, inputs, {axis});
    ++state_->version;
  } else {
    assign(apply(ops::assign_slice, {value(), offset, values}, {axis}));
  }
}

void Variable::assign_slice(int axis, int64_t begin, const Tensor& values) const {
  assign_slice(axis, Scalar(begin).to_tensor(i64, "assign_slice"), values);
}

Variable Variable::clone() const { return Variable(state_->value, trainable()); }

void Variable::set_trainable(bool trainable) const {
  if (trainable && !is_float(dtype())) {
    fail("set_trainable: {} has no gradient; only float Variables can be trained", spec());
  }
  state_->trainable.set(trainable);
}

}  // namespace tandem
