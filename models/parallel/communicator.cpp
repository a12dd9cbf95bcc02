#include "tandem/models/parallel/communicator.h"

#include <cstring>
#include <map>

#include "tandem/ops/create.h"
#include "tandem/ops/join.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/backend.h"
#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/hash.h"
#include "tandem/runtime/internal/stream.h"

namespace tandem {
namespace detail {
namespace {

// Thrown on every rank, once all know that they can make the call again.
struct CallsDiffer : std::exception {};

// Suspends async mode, so that a kernel's exception reaches the caller.
class Unqueued {
 public:
  Unqueued() {
    if (stream_.before() != nullptr) stream_.before()->drain();
  }

 private:
  Override<Stream*> stream_{context.stream, nullptr};
};

[[noreturn]] void fail_as_calls_differ() {
  fail(
      "all_reduce: the ranks' calls differ; give all the same shapes and dtypes, in the same "
      "order, and in a trace zeros for a gradient that only other ranks have");
}

}  // namespace

// Inputs and outputs: the turn, then a flat buffer for each dtype.
class Collective final : public Kernel {
 public:
  struct Attributes {
    const Communicator* ranks;
    uint64_t layout;  // A hash of the tensors that the buffers hold, and of their places.
    int64_t can_repeat;
  };

  explicit Collective(const KernelRequest& request)
      : ranks_(request.attrs.as<Attributes>().ranks),
        device_(request.outputs[0].device()),
        specs_(request.outputs.begin(), request.outputs.end()),
        call_(request.attrs.as<Attributes>().layout),
        can_repeat_(request.attrs.as<Attributes>().can_repeat != 0) {
    for (int i = 1; i < std::ssize(specs_); ++i) {
      call_ = hash_mix(call_, specs_[i].on({device_.kind}).hash());
      may_overwrite.push_back({i, i});
    }
  }

  static KernelPtr prepare(const KernelRequest& request) {
    return std::make_unique<Collective>(request);
  }

  void run(const Buffers& buffers) const override {
    require_company();
    backend_of(device_).fill(buffers.outputs[0], 0, 1);
    for (size_t i = 1; i < specs_.size(); ++i) {
      sum(buffers.inputs[i], buffers.outputs[i], specs_[i]);
      ranks_->bytes_sent_ += specs_[i].bytes();
    }
  }

  // Only with `can_repeat` on every rank may it throw CallsDiffer.
  static TensorList reduce(const Communicator& ranks, TensorSpan tensors, bool can_repeat);

  // Gives zeros for each tensor that only other ranks have.
  static TensorList without_gaps(const Communicator& ranks, TensorSpan tensors);

 private:
  void require_company() const {
    if (ranks_->is_broken_)
      fail("all_reduce: an earlier call failed, so the ranks are out of step");
    const auto [leaving, agree] = ranks_->meet(call_, false);
    if (leaving != 0) fail("all_reduce: {} of {} ranks have ended", leaving, ranks_->size());
    if (agree) return;
    int64_t repeaters = can_repeat_ ? 1 : 0;
    ranks_->sum(&repeaters, 1, i64);
    if (repeaters == ranks_->size()) throw CallsDiffer();
    fail_as_calls_differ();
  }

  void sum(const void* input, void* output, const Spec& spec) const {
    if (device_.is_cpu()) {
      if (input != output) std::memcpy(output, input, spec.bytes());
      ranks_->sum(output, spec.numel(), spec.dtype());
      return;
    }
    if (!ranks_->device_group_) {
      ranks_->device_group_ = accelerator_of(device_).join(
          ranks_->rank(), ranks_->size(),
          [&](std::span<std::byte> bytes) { ranks_->sum(bytes.data(), std::ssize(bytes), u8); });
    }
    ranks_->device_group_->sum(input, output, spec);
  }

  const Communicator* ranks_;
  Device device_;
  std::vector<Spec> specs_;
  uint64_t call_;
  bool can_repeat_;
};

}  // namespace detail

namespace {

using detail::Collective;

constinit const Op all_reduce_op{
    .name = "all_reduce",
    .shape =
        [](const Signature& call) { return std::vector(call.inputs.begin(), call.inputs.end()); },
    .may_fail = true,
    .stops_gradient = true,
    .kernels = {Collective::prepare, Collective::prepare}};

Variable first_turn() {
  const DeviceScope on_host(cpu());
  return Variable(zeros({}, u8));
}

}  // namespace

Communicator::Communicator(Place place) : place_(place), turn_(first_turn()) {}

Communicator::~Communicator() = default;

// The sum of squares is the square of the sum over the count only if all are equal.
std::pair<int64_t, bool> Communicator::meet(uint64_t call, bool is_leaving) const {
  std::array<uint64_t, 3> words{call, call * call, is_leaving ? 1U : 0U};
  sum(words.data(), std::ssize(words), i64);
  const bool agree = words[1] * static_cast<uint64_t>(size()) == words[0] * words[0];
  is_broken_ = !agree || words[2] != 0;
  return {words[2], agree};
}

void Communicator::leave() const {
  if (!is_broken_) meet(0, true);
}

TensorList Collective::reduce(const Communicator& ranks, TensorSpan tensors, bool can_repeat) {
  std::map<DType, TensorList> pieces;
  Device device = cpu();
  uint64_t layout = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    if (!tensor.defined()) continue;
    layout = hash_mix(hash_mix(layout, i), Spec(tensor.dtype(), tensor.shape(), cpu()).hash());
    if (tensor.dtype() == boolean) fail("all_reduce: cannot sum {}; cast it first", tensor.spec());
    if (device.is_cpu()) device = tensor.device();
    pieces[tensor.dtype()].push_back(flatten(tensor));
  }
  TensorList buffers{ranks.turn_.value().to(device)};
  for (const auto& [dtype, list] : pieces)
    buffers.push_back(contiguous(list.size() == 1 ? list[0] : concat(list)).to(device));
  TensorList sums(buffers.size());
  dispatch(all_reduce_op, PoolVector<TensorRef>(buffers.begin(), buffers.end()),
           Attrs::of(Attributes{&ranks, layout, can_repeat ? 1 : 0}), sums);
  ranks.turn_.assign(sums[0]);

  TensorList results(tensors.begin(), tensors.end());
  std::map<DType, int64_t> taken;
  for (Tensor& result : results) {
    if (!result.defined()) continue;
    const Tensor& sum = sums[1 + std::distance(pieces.begin(), pieces.find(result.dtype()))];
    const int64_t end = taken[result.dtype()] += result.numel();
    result = reshape(slice(sum, 0, end - result.numel(), end), result.shape());
  }
  return results;
}

TensorList Collective::without_gaps(const Communicator& ranks, TensorSpan tensors) {
  if (!ranks.meet(tensors.size(), false).second) fail_as_calls_differ();
  // A 1, the dtype, the count of axes and their sizes; or zeros. Summed, it is each of these times
  // the ranks that have the tensor, if they agree.
  using Row = std::array<int64_t, 3 + max_rank>;
  std::vector<Row> own(tensors.size());
  Device device = cpu();
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined()) continue;
    own[i] = {1, static_cast<int64_t>(tensors[i].dtype()), tensors[i].rank()};
    std::ranges::copy(tensors[i].shape(), own[i].begin() + 3);
    if (device.is_cpu()) device = tensors[i].device();
  }
  std::vector<Row> all = own;
  ranks.sum(all.data(), std::ssize(all) * std::ssize(Row()), i64);
  int64_t misfits = 0;
  for (size_t i = 0; i < all.size(); ++i) {
    const int64_t holders = std::max<int64_t>(all[i][0], 1);
    for (int64_t& field : all[i]) field /= holders;
    if (tensors[i].defined() && all[i] != own[i]) ++misfits;
  }
  ranks.sum(&misfits, 1, i64);
  ranks.is_broken_ = misfits != 0;
  if (misfits != 0) fail_as_calls_differ();

  TensorList filled(tensors.begin(), tensors.end());
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i][0] == own[i][0]) continue;
    Shape shape;
    for (const int64_t size : std::span(all[i]).subspan(3, all[i][2])) shape.push_back(size);
    filled[i] = full_like(Spec(static_cast<DType>(all[i][1]), shape, device), 0);
  }
  return filled;
}

TensorList Communicator::all_reduce(TensorSpan tensors) const {
  const NoGrad no_grad;
  if (detail::context.tracer != nullptr) return Collective::reduce(*this, tensors, false);
  const detail::Unqueued on_this_thread;
  try {
    return Collective::reduce(*this, tensors, true);
  } catch (const detail::CallsDiffer&) {
    return Collective::reduce(*this, Collective::without_gaps(*this, tensors), false);
  }
}

// Its bytes, plus zeros from every other rank.
Tensor Communicator::broadcast(const Tensor& tensor) const {
  const NoGrad no_grad;
  const DeviceScope on_host(cpu());
  const Tensor own = contiguous(tensor.to(cpu()));
  const Spec bytes(u8, {own.spec().bytes()});
  const Tensor sum =
      all_reduce({rank() == 0 ? from_buffer(own.data(), bytes) : full_like(bytes, 0)})[0];
  return tandem::tensor(sum.data(), own.numel(), own.dtype(), own.shape()).to(tensor.device());
}

bool Communicator::all_equal(std::string_view text) const {
  const DeviceScope on_host(cpu());
  uint64_t hash = 0;
  for (const char letter : text) hash = detail::hash_mix(hash, static_cast<uint8_t>(letter));
  const auto own = static_cast<int64_t>(hash);
  const bool differs = broadcast(tensor(own)).item<int64_t>() != own;
  return all_reduce({tensor(differs ? 1 : 0)})[0].item<int>() == 0;
}

}  // namespace tandem
