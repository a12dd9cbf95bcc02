// A thread's dispatch state, and the scopes that set a part of it.
#include "tandem/runtime/internal/context.h"

#include <atomic>

#include "tandem/runtime/autocast.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace detail {

[[gnu::tls_model("initial-exec")]] constinit thread_local Context context;

void reserve_ids() {
  constexpr uint64_t ids_per_block = uint64_t{1} << 20U;
  static std::atomic<uint64_t> next_block{1};
  context.next_id = next_block.fetch_add(ids_per_block, std::memory_order_relaxed);
  context.id_limit = context.next_id + ids_per_block;
}

Recorder::Recorder(bool is_persistent) : is_persistent(is_persistent), serial_(fresh_id()) {
  start_listening();
}

// The list stays sorted by serial, so a pause is one comparison.
void Recorder::start_listening() {
  Recorder** link = &context.newest_recorder;
  while (*link != nullptr && (*link)->serial_ > serial_) link = &(*link)->older_;
  older_ = std::exchange(*link, this);
}

void Recorder::stop_listening() {
  Recorder** link = &context.newest_recorder;
  while (*link != nullptr && *link != this) link = &(*link)->older_;
  if (*link == this) *link = older_;
}

}  // namespace detail

using detail::context;

NoGrad::NoGrad() : paused_through_(context.paused_through, detail::fresh_id()) {}

DeviceScope::DeviceScope(Device device) : device_(context.device, device) {}

Device default_device() { return context.device; }

Autocast::Autocast(std::optional<DType> dtype) : dtype_(context.autocast, dtype) {
  if (dtype && compute_dtype(*dtype) != f32) fail("Autocast: got {}; use f16, bf16 or f32", *dtype);
}

std::optional<DType> autocast_dtype() { return context.autocast; }

NameScope::NameScope(std::string_view name) : path_(context.scope) {
  if (path_ == nullptr) return;
  std::string& scope = *path_;
  length_before_ = scope.size();
  if (!scope.empty() && !name.empty()) scope += '/';
  scope += name;
}

NameScope::~NameScope() {
  if (path_ != nullptr) path_->resize(length_before_);
}

Tensor specialize(const Tensor& x) { return is_tracing() ? context.tracer->specialize(x) : x; }

bool is_tracing() { return context.tracer != nullptr; }

bool detail::wants_names() { return context.scope != nullptr; }

DispatchCounts dispatch_counts() { return context.counts; }

}  // namespace tandem
