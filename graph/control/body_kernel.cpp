#include "tandem/graph/internal/body_kernel.h"

#include <map>
#include <numeric>

#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/rounding.h"
#include "tandem/runtime/internal/storage.h"

namespace tandem::detail {
namespace {

bool is_passed_on(const Graph& graph, size_t result, const Spec& output,
                  std::span<const int> replaced) {
  return result < replaced.size() && replaced[result] != BodyKernel::none &&
         graph.results[result] == graph.arguments[replaced[result]] &&
         graph.values[graph.results[result]] == output;
}

// Makes each result that is not passed on the whole of a buffer that a node fills for it alone. A
// copy runs as early as it can, so that it keeps no carry from being overwritten.
void copy_shared_results(Graph& graph, std::span<const Spec> outputs,
                         std::span<const int> replaced) {
  std::vector<ValueId> roots(graph.values.size());
  std::iota(roots.begin(), roots.end(), 0);
  std::vector<bool> is_free(graph.values.size());
  std::vector<ptrdiff_t> ready_at(graph.values.size());
  for (ptrdiff_t place = 1; const Node& node : graph.nodes) {
    for (const ValueId output : node.outputs) {
      if (node.op->view != nullptr) roots[output] = roots[node.inputs[0]];
      is_free[output] = true;
      ready_at[output] = place;
    }
    ++place;
  }
  std::multimap<ptrdiff_t, Node, std::greater<>> copies;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (is_passed_on(graph, i, outputs[i], replaced)) continue;
    const ValueId value = graph.results[i];
    if (is_free[roots[value]] && graph.values[value] == outputs[i] &&
        graph.values[roots[value]].bytes() == outputs[i].bytes()) {
      is_free[roots[value]] = false;
      continue;
    }
    graph.results[i] = graph.add_value(outputs[i]);
    copies.emplace(ready_at[value],
                   Node{&ops::copy, outputs[i].memory_order(), {value}, {graph.results[i]}});
  }
  for (auto& [place, copy] : copies)
    graph.nodes.insert(graph.nodes.begin() + place, std::move(copy));
}

}  // namespace

void copy_bytes(void* target, const void* source, int64_t bytes, Device device) {
  if (target == source || bytes == 0) return;
  if (device.is_cpu()) {
    std::memcpy(target, source, bytes);
  } else {
    accelerator_of(device).copy(target, source, bytes);
  }
}

BodyKernel::BodyKernel(Graph graph, std::span<const Spec> outputs, std::span<const int> replaced,
                       size_t first_invariant)
    : argument_count_(graph.arguments.size()), is_in_place_(outputs.size()) {
  copy_shared_results(graph, outputs, replaced);
  schedule_ = lower(graph, {.fold_constants = first_invariant != SIZE_MAX}, first_invariant);
  std::vector<size_t> written;
  for (size_t i = 0; i < replaced.size(); ++i) {
    if (replaced[i] == none || is_passed_on(graph, i, outputs[i], replaced)) continue;
    // The arguments are the first buffers.
    schedule_.writes.push_back({nullptr, replaced[i], schedule_.results[i]});
    written.push_back(i);
  }
  reuse_in_place(schedule_);
  for (size_t i = 0; i < written.size(); ++i)
    is_in_place_[written[i]] = schedule_.writes[i].may_overwrite;
  assign_slots();

  // The arena comes first in the workspace, and then what is packed.
  const int64_t alignment = backend_of(schedule_.device).traits.alignment;
  workspace_bytes_ = round_up(arena_.emplace(schedule_, false).workspace_bytes, alignment);
  for (const Schedule::Buffer& buffer : schedule_.buffers) {
    if (buffer.home != Home::prelude) continue;
    packed_offsets_.push_back(workspace_bytes_);
    workspace_bytes_ += round_up(buffer.spec.bytes(), alignment);
  }
}

void BodyKernel::assign_slots() {
  size_t& slots = schedule_.input_count;
  for (const Home home : {Home::argument, Home::prelude, Home::constant}) {
    for (Schedule::Buffer& buffer : schedule_.buffers) {
      if (buffer.home != home) continue;
      buffer.slot = static_cast<int>(slots++);
      if (home == Home::constant) constants_.push_back(values_of("trace", buffer.constant));
    }
  }
  for (size_t i = 0; i < schedule_.results.size(); ++i) {
    Schedule::Buffer& buffer = schedule_.buffers[schedule_.results[i].place.buffer];
    if (buffer.home == Home::result) {
      buffer.slot = static_cast<int>(slots + i);
    } else {
      passed_.push_back({buffer.argument, slots + i, buffer.spec.bytes()});
      is_in_place_[i] = true;
    }
  }
}

BodyKernel::Runner::Runner(const BodyKernel& body, const void* const* given, std::byte* workspace)
    : body_(&body),
      workspace_(workspace),
      pointers_(body.schedule_.input_count + body.schedule_.results.size()) {
  void** next = pointers_.data();
  for (size_t i = 0; i < body.argument_count_; ++i) *next++ = const_cast<void*>(given[i]);
  for (const int64_t offset : body.packed_offsets_) *next++ = workspace + offset;
  std::ranges::copy(body.constants_, next);
  const auto address = [&](BufferId id) {
    return id == no_buffer ? nullptr
                           : static_cast<std::byte*>(pointers_[body.schedule_.buffers[id].slot]);
  };
  for (const Schedule::Step& pack : body.schedule_.prelude) {
    const void* const source = address(pack.inputs[0].buffer) + pack.inputs[0].offset;
    void* const target = address(pack.outputs[0]);
    pack.kernel->run({&source, &target, address(pack.workspace)});
    ++context.counts.kernels;
  }
}

void BodyKernel::Runner::run() const {
  const Schedule& schedule = body_->schedule_;
  for (const auto [from, to, bytes] : body_->passed_)
    copy_bytes(pointers_[to], pointers_[from], bytes, schedule.device);
  const Override unprofiled(context.profiler, nullptr);
  const auto steps = static_cast<int>(schedule.steps.size());
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the constructor makes it
  body_->arena_->run_steps({pointers_.data(), pointers_.data() + schedule.input_count, workspace_},
                           0, steps);
  context.counts.kernels += steps;
}

}  // namespace tandem::detail
