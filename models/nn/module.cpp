#include "tandem/models/nn/module.h"

#include <map>
#include <set>

namespace tandem::nn {
namespace {

thread_local const Members* traced_members = nullptr;

}  // namespace

std::string Members::joined(std::string_view outer, std::string_view inner) {
  return std::string(outer).append(outer.empty() || inner.empty() ? "" : ".").append(inner);
}

void Members::add(std::string_view name, Variable& variable, bool is_parameter) {
  fields_.push_back({joined(prefix_, name), &variable, is_parameter});
}

std::string Members::enter(std::string_view name, ModuleBase& module) {
  modules_.emplace_back(&module, name);
  return std::exchange(prefix_, joined(prefix_, name));
}

std::vector<NamedVariable> Members::state() const {
  std::vector<NamedVariable> state;
  state.reserve(fields_.size());
  for (const Field& field : fields_) state.push_back({field.name, *field.variable});
  return state;
}

std::vector<Variable> Members::parameters() const {
  std::vector<Variable> parameters;
  std::set<uint64_t> seen;
  for (const Field& field : fields_) {
    if (field.is_parameter && field.variable->trainable() &&
        seen.insert(field.variable->id()).second) {
      parameters.push_back(*field.variable);
    }
  }
  return parameters;
}

void Members::set_training(bool training) const {
  for (const auto& [module, name] : modules_) module->training_.set(training);
}

void Members::detach() const {
  std::map<uint64_t, Variable> clones;
  for (const Field& field : fields_) {
    *field.variable =
        clones.try_emplace(field.variable->id(), field.variable->clone()).first->second;
  }
  for (const auto& [module, name] : modules_) module->training_ = Switch(module->is_training());
}

const std::string* Members::name_of(const ModuleBase& module) const {
  for (const auto& [listed, name] : modules_) {
    if (listed == &module) return &name;
  }
  return nullptr;
}

ModuleScope::ModuleScope(const ModuleBase& module, Members (*list)(const ModuleBase&))
    : outer_(traced_members) {
  if (const std::string* name = outer_ != nullptr ? outer_->name_of(module) : nullptr) {
    name_.emplace(*name);
  } else {
    own_ = list(module);
    traced_members = &own_;
  }
}

ModuleScope::~ModuleScope() { traced_members = outer_; }

}  // namespace tandem::nn
