#include "tandem/graph/internal/cuts.h"

#include <cstring>
#include <map>
#include <unordered_set>

#include "tandem/graph/internal/tracer.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/storage.h"

namespace tandem::detail {
namespace {

constexpr size_t max_cuts = 1024;

// The nodes of `whole` after the part `before`, if there is one, with values numbered anew.
Graph nodes_after(const Graph& whole, const Part* before, std::span<const ValueId> results,
                  bool writes, std::vector<ValueId>& inputs) {
  Graph part;
  std::map<ValueId, ValueId> ids;
  std::unordered_set<ValueId> defined;
  const auto own = [&](ValueId id) {
    const auto [found, is_new] = ids.try_emplace(id);
    if (is_new) found->second = part.add_value(whole.values[id]);
    return found->second;
  };
  for (const Node& node : std::span(whole.nodes).subspan(before != nullptr ? before->end : 0)) {
    defined.insert(node.outputs.begin(), node.outputs.end());
    Node& copy = part.nodes.emplace_back(node);
    for (ValueId& input : copy.inputs) input = own(input);
    for (ValueId& output : copy.outputs) output = own(output);
  }
  for (const ValueId result : results) part.results.push_back(own(result));
  for (const Graph::Capture& capture : whole.variables) {
    if (writes && capture.is_written()) own(capture.final);
  }
  for (const auto& [variable, initial, final] : whole.variables) {
    const ValueId last = writes ? final : initial;
    if (last == initial && !ids.contains(initial)) continue;
    part.variables.push_back({variable, own(initial), own(last)});
    defined.insert(initial);
  }
  for (const auto& [value, tensor] : whole.constants) {
    if (!ids.contains(value)) continue;
    part.constants.push_back({own(value), tensor});
    defined.insert(value);
  }
  for (const auto& [id, own_id] : ids) {
    if (defined.contains(id)) continue;
    // A loop's gradient adds outputs to the loop, which may have been compiled by then.
    if (id >= std::ssize(whole.arguments) &&
        (before == nullptr || !std::ranges::binary_search(before->live, id)))
      fail<NeedsValues>("a gradient passes a loop or a branch that lies before a cut");
    inputs.push_back(id);
    part.arguments.push_back(own_id);
  }
  return part;
}

bool is_same_cut(const Cut& a, const Cut& b) {
  return a.part == b.part && has_same_bits(a.value, b.value);
}

}  // namespace

NeedsArgument::NeedsArgument(const Spec& argument, bool is_computed)
    : Error(fmt::format("specialize: the function reads {}its {} argument on the host, so a shape "
                        "cannot stand for that; pass a tensor with values",
                        is_computed ? "a value computed from " : "", argument)),
      argument(argument),
      is_computed(is_computed) {}

void require_values(const Tensor& argument, bool is_computed) {
  if (argument.impl().storage == Storage::shapes_only)
    throw NeedsArgument(argument.spec(), is_computed);
  values_of("specialize", argument);
}

bool has_same_bits(const Tensor& a, const Tensor& b) {
  const NoGrad no_grad;
  return a.spec() == b.spec() && std::memcmp(contiguous(a.to(cpu())).data(),
                                             contiguous(b.to(cpu())).data(), a.spec().bytes()) == 0;
}

Graph rest_of(const Graph& whole, const Part& last, std::vector<ValueId>& inputs) {
  return nodes_after(whole, &last, whole.results, true, inputs);
}

bool Progress::is_on_path(std::span<const Cut> path) const {
  return cuts.size() <= path.size() &&
         std::ranges::equal(cuts, path.first(cuts.size()), is_same_cut);
}

bool Progress::follow(std::span<const Cut> path) {
  if (!is_on_path(path)) cuts.clear();  // Another thread has set a Switch.
  for (const Cut& expected : path.subspan(cuts.size())) {
    run(expected.part);
    if (!is_same_cut(cuts.back(), expected)) return false;
  }
  return true;
}

TensorList Progress::tensors_of(std::span<const ValueId> ids) const {
  TensorList tensors;
  for (const ValueId id : ids) {
    if (id < std::ssize(*arguments_)) {
      require_values(tensors.emplace_back((*arguments_)[id]), true);
      continue;
    }
    const std::vector<ValueId>& live = cuts.back().part->live;
    if (live.size() != live_.size()) fail<NeedsValues>("it reads more values than it did before");
    tensors.push_back(live_[std::ranges::lower_bound(live, id) - live.begin()]);
  }
  return tensors;
}

void Progress::run(const std::shared_ptr<const Part>& part) {
  TensorList results;
  part->executable->run(tensors_of(part->inputs), results);
  // The part's own values are the newest, so they come last.
  TensorList live = tensors_of(std::span(part->live).first(part->live.size() + 1 - results.size()));
  live.insert(live.end(), results.begin() + 1, results.end());
  cuts.push_back({part, owned_copy(results[0])});
  live_ = std::move(live);
}

Part Cutter::next_part(ValueId read) {
  std::erase_if(handles_, [](const auto& entry) { return entry.first.impl().references == 1; });
  std::unordered_set<ValueId> held;
  for (const auto& [handle, value] : handles_) held.insert(value);
  for (const Graph::Capture& capture : graph_->variables) held.insert(capture.final);
  Part part{.end = graph_->nodes.size(), .outputs = {read}};
  const Part* before = cuts.empty() ? nullptr : cuts.back().part.get();
  if (before != nullptr) {
    std::ranges::copy_if(before->live, std::back_inserter(part.live),
                         [&](ValueId value) { return held.contains(value); });
  }
  for (const Node& node : std::span(graph_->nodes).subspan(before != nullptr ? before->end : 0)) {
    std::ranges::copy_if(node.outputs, std::back_inserter(part.outputs),
                         [&](ValueId value) { return held.contains(value); });
  }
  std::sort(part.outputs.begin() + 1, part.outputs.end());
  part.live.insert(part.live.end(), part.outputs.begin() + 1, part.outputs.end());
  return part;
}

Tensor Cutter::cut(ValueId value) {
  if (cuts.size() == max_cuts)
    fail<NeedsValues>("it reads over {} computed values on the host", max_cuts);
  Part part = next_part(value);
  if (cuts.size() < progress_->cuts.size()) {
    const Cut& passed = progress_->cuts[cuts.size()];
    if (passed.part->end != part.end || passed.part->outputs != part.outputs ||
        passed.part->live != part.live || passed.value.spec() != graph_->values[value])
      fail<NeedsValues>("it does not run the same ops each time that it is traced");
    return cuts.emplace_back(passed).value;
  }
  const TracerScope suspended(nullptr);
  Graph graph = nodes_after(*graph_, cuts.empty() ? nullptr : cuts.back().part.get(), part.outputs,
                            false, part.inputs);
  part.executable = std::make_shared<const Executable>(std::move(graph), *progress_->options_);
  std::unique_lock<Progress::WriteLock> no_writer;
  if (progress_->writing_ != nullptr) no_writer = std::unique_lock(*progress_->writing_);
  progress_->run(std::make_shared<const Part>(std::move(part)));
  return cuts.emplace_back(progress_->cuts.back()).value;
}

}  // namespace tandem::detail
