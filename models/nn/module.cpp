#include "tandem/models/nn/module.h"

#include <map>
#include <set>

#include "tandem/models/io/internal/origin.h"
#include "tandem/models/nn/matrix_layer.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::nn {

bool is_within(std::string_view name, std::string_view part) {
  return part.empty() || name == part || (name.starts_with(part) && name[part.size()] == '.');
}

std::string Members::joined(std::string_view outer, std::string_view inner) {
  return std::string(outer).append(outer.empty() || inner.empty() ? "" : ".").append(inner);
}

void Members::add(std::string_view name, Variable& variable, Role role) {
  fields_.push_back({joined(prefix_, name), &variable, role});
}

void Members::matrix(MatrixLayer& layer) {
  matrices_.push_back(&layer);
  (*this)("weight", layer.weight);
  if (layer.weight_scales) buffer("weight_scales", *layer.weight_scales);
}

std::string Members::enter(std::string_view name, ModuleBase& module) {
  modules_.push_back({&module, std::string(name), joined(prefix_, name)});
  return std::exchange(prefix_, joined(prefix_, name));
}

std::vector<NamedVariable> Members::state() const {
  std::vector<NamedVariable> state;
  state.reserve(fields_.size());
  for (const Field& field : fields_) state.push_back({field.name, *field.variable});
  return detail::with_offsets(std::move(state));
}

std::vector<Variable> Members::parameters(bool only_trainable) const {
  std::vector<Variable> parameters;
  std::set<uint64_t> seen;
  for (const Field& field : fields_) {
    if (field.role != Role::buffer && is_float(field.variable->dtype()) &&
        (!only_trainable || field.variable->trainable()) &&
        seen.insert(field.variable->id()).second) {
      parameters.push_back(*field.variable);
    }
  }
  return parameters;
}

std::vector<Switch> Members::modes() const {
  std::vector<Switch> modes;
  modes.reserve(modules_.size());
  for (const Part& part : modules_) modes.push_back(part.module->training_);
  return modes;
}

void Members::set_training(bool training) const {
  for (const Part& part : modules_) part.module->training_.set(training);
}

void Members::set_frozen(std::string_view part, bool frozen) const {
  bool is_found = false;
  for (const Field& field : fields_) {
    if (!is_within(field.name, part) &&
        !detail::has_copy_within({field.name, *field.variable}, part))
      continue;
    is_found = true;
    if (field.role != Role::buffer && is_float(field.variable->dtype()))
      field.variable->set_trainable(!frozen);
  }
  for (const Part& own : modules_) {
    if (!is_within(own.path, part)) continue;
    is_found = true;
    own.module->frozen_.set(frozen);
  }
  if (!is_found)
    fail("freeze: the model has no part '{}'; use the start of a name in its state", part);
}

void Members::store_weights_as(WeightFormat format) const {
  const NoGrad no_grad;
  const DType* dtype = std::get_if<DType>(&format);
  std::map<uint64_t, int> other_uses;  // A weight that is also a plain member must stay floats.
  for (const Field& field : fields_) ++other_uses[field.variable->id()];
  for (const MatrixLayer* layer : matrices_) --other_uses[layer->weight.id()];
  std::map<uint64_t, const MatrixLayer*> changed;  // By the weight that it had, so that ties stay.
  for (MatrixLayer* layer : matrices_) {
    if (dtype != nullptr ? !layer->stands_for_ : other_uses[layer->weight.id()] > 0) continue;
    if (const auto [first, is_new] = changed.try_emplace(layer->weight.id(), layer); !is_new) {
      *layer = *first->second;
    } else if (dtype == nullptr) {
      layer->set_weight(layer->weight_values(), format);
    } else {
      const bool trains = layer->trains();
      *layer = MatrixLayer(layer->weight_values());
      layer->weight.set_trainable(trains);
    }
  }
}

void Members::cast_parameters(DType dtype) const {
  if (!is_float(dtype)) fail("with_weights_dtype: got {}; use a float dtype", dtype);
  replace_variables([&](const Field& field) {
    const DType own = field.role == Role::parameter ? dtype : compute_dtype(dtype);
    return cast(*field.variable, is_float(field.variable->dtype()) ? own : field.variable->dtype());
  });
}

void Members::move_to(Device device) const {
  replace_variables([&](const Field& field) { return field.variable->value().to(device); });
}

void Members::replace_variables(const std::function<Tensor(const Field&)>& value) const {
  const NoGrad no_grad;
  std::map<uint64_t, Variable> made;
  for (const Field& field : fields_) {
    Variable& variable = *field.variable;
    const auto [heir, is_new] = made.try_emplace(variable.id(), value(field), variable.trainable());
    if (is_new) detail::inherit_origin(variable, heir->second);
    variable = heir->second;
  }
}

void Members::detach() const {
  replace_variables([](const Field& field) { return field.variable->value(); });
  for (const Part& part : modules_) {
    for (Switch* flag : {&part.module->training_, &part.module->frozen_})
      *flag = Switch(flag->get());
  }
}

const std::string* Members::name_of(const ModuleBase& module) const {
  for (const Part& part : modules_) {
    if (part.module == &module) return &part.name;
  }
  return nullptr;
}

ModeScope::ModeScope(const std::vector<Switch>& modes, bool training) {
  for (const Switch& mode : modes) before_.emplace_back(mode, mode.get());
  for (const Switch& mode : modes) mode.set(training);
}

ModeScope::~ModeScope() {
  for (const auto& [mode, training] : before_) mode.set(training);
}

}  // namespace tandem::nn

namespace tandem::detail {
namespace {

thread_local const nn::Members* traced_members = nullptr;

}  // namespace

ModuleScope::ModuleScope(const nn::ModuleBase& module, nn::Members (*list)(const nn::ModuleBase&))
    : outer_(traced_members) {
  if (const std::string* name = outer_ != nullptr ? outer_->name_of(module) : nullptr) {
    name_.emplace(*name);
  } else {
    own_ = list(module);
    traced_members = &own_;
  }
}

ModuleScope::~ModuleScope() { traced_members = outer_; }

}  // namespace tandem::detail
