#include "tandem/graph/internal/captured_arena.h"

#include "tandem/runtime/internal/storage.h"

namespace tandem::detail {
namespace {

// Recording costs about as much as this many calls save by not copying an operand.
constexpr int cost_of_a_move = 64;
constexpr int too_restless = 2 * cost_of_a_move;

}  // namespace

CapturedArena::CapturedArena(const ArenaKernel& kernel, const Schedule& schedule)
    : kernel_(&kernel),
      device_(schedule.device),
      backend_(&accelerator_of(device_)),
      inputs_(schedule.input_count),
      addresses_(schedule.tensors.size() + 1) {
  std::vector<bool> is_in_place(schedule.buffers.size());
  for (const Schedule::Write& write : schedule.writes)
    is_in_place[write.final.place.buffer] = write.may_overwrite;
  for (const BufferId id : schedule.tensors) {
    const Schedule::Buffer& buffer = schedule.buffers[id];
    const bool moves =
        buffer.home == Home::argument || (buffer.home == Home::result && !is_in_place[id]);
    operands_.push_back({extent_bytes(buffer.spec), moves ? INT32_MAX : 0});
  }
  operands_.push_back({kernel.workspace_bytes, 0});
  for (int index = 0; index < std::ssize(schedule.steps); ++index) {
    const bool needs_host = schedule.steps[index].needs_host;
    if (stretches_.empty() || stretches_.back().needs_host != needs_host)
      stretches_.push_back({index, index, needs_host});
    ++stretches_.back().end;
  }
}

void CapturedArena::run(void* const* pointers) {
  const std::scoped_lock lock(mutex_);
  const size_t arena = operands_.size() - 1;
  const ScopedBlock borrowed(operands_[arena].own.defined() ? 0 : operands_[arena].bytes, device_);
  for (size_t i = 0; i <= arena; ++i) settle(i, i < arena ? pointers[i] : borrowed.data());

  for (size_t i = 0; i < inputs_; ++i) {
    if (operands_[i].own.defined()) backend_->copy(addresses_[i], pointers[i], operands_[i].bytes);
  }
  // Libraries load code and choose algorithms in their first run, which a recording does not allow.
  for (Stretch& stretch : stretches_) run_stretch(stretch, has_run_ && context.profiler == nullptr);
  has_run_ = true;
  for (size_t i = inputs_; i < arena; ++i) {
    if (operands_[i].own.defined()) backend_->copy(pointers[i], addresses_[i], operands_[i].bytes);
  }
}

void CapturedArena::settle(size_t index, void* address) {
  Operand& operand = operands_[index];
  if (operand.own.defined()) return;
  const bool has_moved = addresses_[index] != nullptr && address != addresses_[index];
  operand.restlessness =
      has_moved ? operand.restlessness + cost_of_a_move : std::max(operand.restlessness - 1, 0);
  if (operand.restlessness > too_restless) {
    operand.own = allocate_tensor(Spec(u8, {operand.bytes}, device_));
    address = operand.own.impl().data;
  }
  addresses_[index] = address;
  if (!has_moved) return;
  for (Stretch& stretch : stretches_) stretch.replay = nullptr;
}

void CapturedArena::run_stretch(Stretch& stretch, bool replays) {
  const auto launch = [&] {
    kernel_->run_steps({addresses_.data(), addresses_.data() + inputs_,
                        static_cast<std::byte*>(addresses_.back())},
                       stretch.begin, stretch.end);
  };
  context.counts.kernels += stretch.end - stretch.begin;
  if (!replays || stretch.needs_host) {
    launch();
    return;
  }
  if (!stretch.replay) stretch.replay = backend_->capture(launch);
  stretch.replay();
}

}  // namespace tandem::detail
