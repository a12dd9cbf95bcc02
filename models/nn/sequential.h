#pragma once

#include <memory>
#include <vector>

#include "tandem/models/nn/module.h"

namespace tandem::nn {

/// Holds any module from one tensor to one, or to a vector of them, and adds nothing to its names.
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
  std::vector<Tensor> outputs(const Tensor& x) const { return holder_->call_for_all(x); }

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
  static Tensor only(const std::vector<Tensor>& outputs) {
    if (outputs.size() != 1) throw Error("the module has several outputs, where one is needed");
    return outputs[0];
  }

  struct Interface {
    virtual ~Interface() = default;
    virtual std::unique_ptr<Interface> copy() const = 0;
    virtual void members(Members& m) = 0;
    virtual Tensor call(const Tensor& x) const = 0;
    virtual std::vector<Tensor> call_for_all(const Tensor& x) const = 0;
  };

  template <class Held>
  struct Holder final : Interface {
    explicit Holder(Held module) : module(std::move(module)) {}
    std::unique_ptr<Interface> copy() const override { return std::make_unique<Holder>(module); }
    void members(Members& m) override { m("", module); }
    Tensor call(const Tensor& x) const override { return only(module(x)); }
    std::vector<Tensor> call_for_all(const Tensor& x) const override { return {module(x)}; }
    Held module;
  };

  std::unique_ptr<Interface> holder_;
};

/// Calls its layers in turn. They are named "0", "1" and so on.
struct Sequential : Module<Sequential> {
  Sequential() = default;
  Sequential(std::initializer_list<AnyModule> layers) : layers(layers) {}

  void members(Members& m) { m("", layers); }
  Tensor forward(Tensor x) const {
    for (const AnyModule& layer : layers) x = layer(x);
    return x;
  }

  std::vector<AnyModule> layers;
};

}  // namespace tandem::nn
