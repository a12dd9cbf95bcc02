// A module is a struct with a `forward` and a `members` function:
//
//   struct Mlp : td::nn::Module<Mlp> {
//     td::nn::Linear hidden{784, 128}, output{128, 10};
//     void members(td::nn::Members& m) { m("hidden", hidden); m("output", output); }
//     td::Tensor forward(const td::Tensor& x) const { return output(td::relu(hidden(x))); }
//   };
//
// A copy shares its Variables and its mode with the original; `clone()` shares neither.
#pragma once

#include <concepts>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "tandem/ops/quantized.h"
#include "tandem/runtime/dispatch.h"
#include "tandem/runtime/variable.h"

namespace tandem::detail {
class ModuleScope;
}  // namespace tandem::detail

namespace tandem::nn {

class MatrixLayer;

using WeightFormat = std::variant<DType, Quantization>;

struct NamedVariable {
  std::string name;  ///< Such as `layer1.0.conv1.weight`.
  Variable variable;
};

/// Whether `name` is `part`, or lies inside it, as `fc.weight` does in `fc`. All lie inside "".
bool is_within(std::string_view name, std::string_view part);

class ModuleBase {
 public:
  /// Modules start in training mode. A frozen one stays in evaluation mode.
  bool is_training() const { return training_.get() && !frozen_.get(); }

 private:
  friend class Members;
  Switch training_{true};
  Switch frozen_{false};
};

/// Collects a module's Variables and submodules, to any depth.
class Members {
 public:
  /// A parameter.
  void operator()(std::string_view name, Variable& parameter) {
    add(name, parameter, Role::parameter);
  }

  /// A parameter that is not cast to 16 bits, such as a normalisation's.
  void precise(std::string_view name, Variable& parameter) { add(name, parameter, Role::precise); }
  /// State that is saved but not trained, such as a running mean.
  void buffer(std::string_view name, Variable& variable) { add(name, variable, Role::buffer); }

  /// A layer's `weight`, and its `weight_scales` if it is quantised.
  void matrix(MatrixLayer& layer);

  template <std::derived_from<ModuleBase> Child>
  void operator()(std::string_view name, Child& child) {
    const std::string outer = enter(name, child);
    child.members(*this);
    prefix_ = outer;
  }
  template <class T>
  void operator()(std::string_view name, std::optional<T>& member) {
    if (member) (*this)(name, *member);
  }
  template <class T>
  void operator()(std::string_view name, std::vector<T>& list) {
    for (size_t i = 0; i < list.size(); ++i) (*this)(joined(name, std::to_string(i)), list[i]);
  }

 private:
  template <class Derived>
  friend class Module;
  friend class detail::ModuleScope;

  std::vector<NamedVariable> state() const;
  std::vector<Variable> parameters(bool only_trainable) const;
  std::vector<Switch> modes() const;
  void set_training(bool training) const;
  void set_frozen(std::string_view part, bool frozen) const;
  /// Quantises the layers' matrices; for a dtype, makes them plain floats again.
  void store_weights_as(WeightFormat format) const;
  void cast_parameters(DType dtype) const;
  void move_to(Device device) const;
  /// Replaces every Variable and mode with one of its own. Tied weights stay tied.
  void detach() const;
  /// A module's name within its parent, or null if it was not listed.
  const std::string* name_of(const ModuleBase& module) const;

  enum class Role : uint8_t { parameter, precise, buffer };

  struct Part {
    ModuleBase* module;
    std::string name;  // Within its parent.
    std::string path;
  };

  struct Field {
    std::string name;
    Variable* variable;
    Role role;
  };

  static std::string joined(std::string_view outer, std::string_view inner);
  void add(std::string_view name, Variable& variable, Role role);
  /// Gives each Variable's place to a new one, of `value(field)`. Tied weights stay tied.
  void replace_variables(const std::function<Tensor(const Field&)>& value) const;
  std::string enter(std::string_view name, ModuleBase& module);

  std::string prefix_;
  std::vector<Field> fields_;
  std::vector<MatrixLayer*> matrices_;
  std::vector<Part> modules_;
};

}  // namespace tandem::nn

namespace tandem::detail {

/// Names the ops of a module's call. The outermost module lists the names of the rest.
class ModuleScope {
 public:
  ModuleScope(const nn::ModuleBase& module, nn::Members (*list)(const nn::ModuleBase&));
  ~ModuleScope();
  ModuleScope(const ModuleScope&) = delete;
  ModuleScope& operator=(const ModuleScope&) = delete;

 private:
  const nn::Members* outer_;
  nn::Members own_;
  std::optional<NameScope> name_;
};

}  // namespace tandem::detail

namespace tandem::nn {

/// At its end, each layer gets back the mode that it had.
class ModeScope {
 public:
  ModeScope(const std::vector<Switch>& modes, bool training);
  ~ModeScope();
  ModeScope(const ModeScope&) = delete;
  ModeScope& operator=(const ModeScope&) = delete;

 private:
  std::vector<std::pair<Switch, bool>> before_;
};

template <class Derived>
class Module : public ModuleBase {  // NOLINT(bugprone-crtp-constructor-accessibility): aggregates
 public:
  template <class... Args>
  auto operator()(Args&&... args) const {
    std::optional<detail::ModuleScope> scope;
    if (detail::wants_names()) scope.emplace(*this, list);
    return static_cast<const Derived&>(*this).forward(std::forward<Args>(args)...);
  }

  /// Parameters and buffers, under PyTorch's names.
  std::vector<NamedVariable> state() const { return list(*this).state(); }
  /// Each float parameter once. An optimizer passes over those that are frozen when it steps.
  std::vector<Variable> parameters() const { return list(*this).parameters(false); }
  std::vector<Variable> trainable_parameters() const { return list(*this).parameters(true); }

  void train(bool training = true) const { list(*this).set_training(training); }
  void eval() const { train(false); }

  /// Sets the mode while the result lives.
  [[nodiscard]] ModeScope in_mode(bool training) const { return {list(*this).modes(), training}; }

  /// Takes `part`, such as "layer1", or by default everything, out of training: its parameters get
  /// no gradient, and its batch norms use their running statistics. Throws if there is no such
  /// part.
  void freeze(std::string_view part = "") const { list(*this).set_frozen(part, true); }
  void unfreeze(std::string_view part = "") const { list(*this).set_frozen(part, false); }

  /// An independent module on `device`. Make its optimizer afterwards.
  Derived to(Device device) const {
    Derived copy = clone();
    list(copy).move_to(device);
    return copy;
  }

  /// An independent module whose float parameters have this dtype. Buffers and normalisation
  /// layers stay f32 where that has 16 bits. With q8 or q4, only the weights of Linear and
  /// Embedding layers change.
  Derived with_weights_dtype(WeightFormat format) const {
    Derived copy = clone();
    list(copy).store_weights_as(format);
    if (const DType* dtype = std::get_if<DType>(&format)) list(copy).cast_parameters(*dtype);
    return copy;
  }

  /// An independent module with these values and modes. No data is copied.
  Derived clone() const {
    Derived copy = static_cast<const Derived&>(*this);
    list(copy).detach();
    return copy;
  }

  /// Hidden by modules that have any.
  void members(Members& /*members*/) {}

 private:
  static Members list(const ModuleBase& module) {
    Members members;
    members("", const_cast<Derived&>(static_cast<const Derived&>(module)));
    return members;
  }
};

}  // namespace tandem::nn
