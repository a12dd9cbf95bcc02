#include "tandem/models/parallel/communicator.h"

#include <cstring>
#include <map>

#include "tandem/ops/create.h"
#include "tandem/ops/join.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/backend.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/hash.h"

namespace tandem {
namespace detail {

// Inputs and outputs: the turn, then a flat buffer for each dtype.
class Collective final : public Kernel {
 public:
  struct Attributes {
    const Communicator* ranks;
  };

  explicit Collective(const KernelRequest& request)
      : ranks_(request.attrs.as<Attributes>().ranks),
        device_(request.outputs[0].device()),
        specs_(request.outputs.begin(), request.outputs.end()) {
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
    if (device_.is_cpu()) {
      *buffers.out<uint8_t>() = 0;
    } else {
      backend_of(device_).fill(buffers.outputs[0], 0, 1);
    }
    for (size_t i = 1; i < specs_.size(); ++i) {
      sum(buffers.inputs[i], buffers.outputs[i], specs_[i]);
      ranks_->bytes_sent_ += specs_[i].bytes();
    }
  }

 private:
  void require_company() const {
    if (ranks_->is_broken_)
      fail("all_reduce: an earlier call failed, so the ranks are out of step");
    const auto [leaving, agree] = ranks_->meet(call_, false);
    if (leaving != 0) fail("all_reduce: {} of {} ranks have ended", leaving, ranks_->size());
    if (!agree) {
      fail(
          "all_reduce: the ranks' calls differ; give all the same shapes and dtypes, in the same "
          "order");
    }
  }

  void sum(const void* input, void* output, const Spec& spec) const {
    if (device_.is_cpu()) {
      if (input != output) std::memcpy(output, input, spec.bytes());
      ranks_->sum(output, spec.numel(), spec.dtype());
      return;
    }
    if (!ranks_->device_group_) {
      ranks_->device_group_ = backend_of(device_).join(
          ranks_->rank(), ranks_->size(),
          [&](std::span<std::byte> bytes) { ranks_->sum(bytes.data(), std::ssize(bytes), u8); });
    }
    ranks_->device_group_->sum(input, output, spec);
  }

  const Communicator* ranks_;
  Device device_;
  std::vector<Spec> specs_;
  uint64_t call_ = 0;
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

TensorList Communicator::all_reduce(TensorSpan tensors) const {
  const NoGrad no_grad;
  std::map<DType, TensorList> pieces;
  Device device = cpu();
  for (const Tensor& tensor : tensors) {
    if (!tensor.defined()) continue;
    if (tensor.dtype() == boolean) fail("all_reduce: cannot sum {}; cast it first", tensor.spec());
    if (device.is_cpu()) device = tensor.device();
    pieces[tensor.dtype()].push_back(flatten(tensor));
  }
  TensorList buffers{turn_.value().to(device)};
  for (const auto& [dtype, list] : pieces)
    buffers.push_back(contiguous(list.size() == 1 ? list[0] : concat(list)).to(device));
  TensorList sums(buffers.size());
  dispatch(all_reduce_op, PoolVector<TensorRef>(buffers.begin(), buffers.end()),
           Attrs::of(Collective::Attributes{this}), sums);
  turn_.assign(sums[0]);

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
