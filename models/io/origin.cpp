#include "tandem/models/io/internal/origin.h"

#include <map>

#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/threads.h"

namespace tandem::detail {
namespace {

struct Origins final : Dependent {
  void forget_variable(uint64_t id) override {
    decltype(by_id)::node_type forgotten;  // Its Variables end after the lock does.
    const std::scoped_lock lock(mutex_across_forks<Origins>());
    forgotten = by_id.extract(id);
  }

  std::map<uint64_t, Origin> by_id;
};

constinit std::atomic<bool> has_any = false;  // Most programs import nothing, and take no lock.

// Never destroyed, as a module may be used while the program exits.
const std::shared_ptr<Origins>& origins() {
  static const auto* const all = new std::shared_ptr<Origins>(std::make_shared<Origins>());
  return *all;
}

}  // namespace

Origin* origin_of(const Variable& variable) {
  if (!has_any.load()) return nullptr;
  std::map<uint64_t, Origin>& by_id = origins()->by_id;
  const std::scoped_lock lock(mutex_across_forks<Origins>());
  const auto found = by_id.find(variable.id());
  return found != by_id.end() ? &found->second : nullptr;
}

void set_origin(const Variable& variable, Origin origin) {
  has_any.store(true);
  variable.impl().add_dependent(origins());
  const std::scoped_lock lock(mutex_across_forks<Origins>());
  origins()->by_id.emplace(variable.id(), std::move(origin));
}

void inherit_origin(const Variable& variable, const Variable& heir) {
  const Origin* known = origin_of(variable);
  if (known == nullptr) return;
  Origin origin = *known;
  for (TiedCopy& copy : origin.copies) {
    copy.has_offset = Switch(copy.offset.has_value());
    if (!copy.offset) continue;
    const Tensor offset = cast(*copy.offset, compute_dtype(heir.dtype()));
    copy.offset = Variable(offset.to(heir.spec().device()), false);
  }
  set_origin(heir, std::move(origin));
}

std::optional<std::string> path_of_import(const nn::NamedVariable& entry) {
  const Origin* origin = origin_of(entry.variable);
  if (origin == nullptr || !entry.name.ends_with(origin->name)) return std::nullopt;
  return entry.name.substr(0, entry.name.size() - origin->name.size());
}

bool has_copy_within(const nn::NamedVariable& entry, std::string_view part) {
  const std::optional<std::string> path = path_of_import(entry);
  return path && std::ranges::any_of(origin_of(entry.variable)->copies, [&](const TiedCopy& copy) {
           return nn::is_within(*path + copy.former.name, part);
         });
}

std::vector<nn::NamedVariable> with_offsets(std::vector<nn::NamedVariable> state) {
  for (size_t i = 0, count = state.size(); i < count; ++i) {
    const std::optional<std::string> path = path_of_import(state[i]);
    if (!path) continue;
    for (const TiedCopy& copy : origin_of(state[i].variable)->copies) {
      if (copy.offset) state.push_back({*path + copy.offset_name, *copy.offset});
    }
  }
  return state;
}

}  // namespace tandem::detail
