#pragma once

#include <memory>
#include <vector>

#include "tandem/models/nn/module.h"

namespace tandem::nn {

/// Holds any module from tensors to one, or to a vector of them, and adds nothing to its names. Its
/// `forward` takes a vector of tensors, or up to 8 single ones.
class AnyModule : public Module<AnyModule> {
 public:
  template <std::derived_from<ModuleBase> Held>
    requires(!std::same_as<Held, AnyModule>)
  AnyModule(Held module)
      : Module{module}, holder_(std::make_unique<Holder<Held>>(std::move(module))) {}
  AnyModule(const AnyModule& other) : Module(other), holder_(other.holder_->copy()) {}
  AnyModule& operator=(const AnyModule& other) { return *this = AnyModule(other); }
  AnyModule(AnyModule&&) = default;
  AnyModule& operator=(AnyModule&&) = default;

  void members(Members& m) { holder_->members(m); }
  /// Throws if the held module has several outputs.
  Tensor forward(const Tensor& x) const { return holder_->call(x); }
  Tensor forward(const std::vector<Tensor>& inputs) const;
  std::vector<Tensor> outputs(const Tensor& x) const;

  /// Throws unless it holds a `Held`.
  template <class Held>
  const Held& as() const {
    const auto* holder = dynamic_cast<const Holder<Held>*>(holder_.get());
    if (holder == nullptr) throw Error("AnyModule::as: it holds a module of another type");
    return holder->module;
  }
  template <class Held>
  Held& as() {
    return const_cast<Held&>(std::as_const(*this).as<Held>());
  }

 private:
  static Tensor only(Tensor output) { return output; }
  static Tensor only(const std::vector<Tensor>& outputs);

  /// Calls `module` with the inputs that are `taken`, and then with the rest.
  template <class Held, class... Taken>
  static std::vector<Tensor> spread(const Held& module, std::span<const Tensor> inputs,
                                    const Taken&... taken) {
    constexpr size_t count = sizeof...(Taken);
    if constexpr (count > 0 && requires { module.forward(taken...); }) {
      if constexpr (std::is_convertible_v<decltype(module.forward(taken...)),
                                          std::vector<Tensor>> ||
                    std::is_same_v<decltype(module.forward(taken...)), Tensor>) {
        if (inputs.size() == count) return {module(taken...)};
      }
    }
    if constexpr (count < 8) {
      if (inputs.size() > count) return spread(module, inputs, taken..., inputs[count]);
    }
    throw Error("the module's forward does not take " + std::to_string(inputs.size()) +
                " tensor(s); give it one for each input");
  }

  struct Interface {
    virtual ~Interface() = default;
    virtual std::unique_ptr<Interface> copy() const = 0;
    virtual void members(Members& m) = 0;
    virtual Tensor call(const Tensor& x) const = 0;
    virtual std::vector<Tensor> call(const std::vector<Tensor>& inputs) const = 0;
  };

  template <class Held>
  struct Holder final : Interface {
    explicit Holder(Held module) : module(std::move(module)) {}
    std::unique_ptr<Interface> copy() const override { return std::make_unique<Holder>(module); }
    void members(Members& m) override { m("", module); }
    Tensor call(const Tensor& x) const override {
      if constexpr (requires { module.forward(x); }) {
        return only(module(x));
      } else {
        return only(call(std::vector{x}));
      }
    }
    std::vector<Tensor> call(const std::vector<Tensor>& inputs) const override {
      // The braces keep a generic `forward(auto x)` from being tried on a vector.
      if constexpr (requires { module.forward({inputs.begin(), inputs.end()}); }) {
        constexpr bool takes_one = requires { module.forward(inputs[0]); };
        if (!takes_one || inputs.size() != 1) return {module(inputs)};
      }
      return spread(module, inputs);
    }
    Held module;
  };

  std::unique_ptr<Interface> holder_;
};

/// Calls its layers in turn. They are named "0", "1" and so on.
struct Sequential : Module<Sequential> {
  Sequential() = default;
  Sequential(std::initializer_list<AnyModule> layers);

  void members(Members& m);
  Tensor forward(Tensor x) const;

  std::vector<AnyModule> layers;
};

}  // namespace tandem::nn
