// Kernels are prepared once from shapes, then run many times on memory that they are given. That
// split is what lets the eager and the graph executor share them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "tandem/runtime/attrs.h"
#include "tandem/runtime/key.h"
#include "tandem/runtime/settings.h"
#include "tandem/runtime/spec.h"

namespace tandem {

struct Op;
class Kernel;

/// One run's memory, on the kernel's device. Each pointer is a tensor's first element; the rest
/// follow its spec's strides.
struct Buffers {
  const void* const* inputs;
  void* const* outputs;
  std::byte* workspace;  ///< 64-byte aligned and uninitialised.

  template <class T>
  const T* in(size_t index) const {
    return static_cast<const T*>(inputs[index]);
  }
  template <class T>
  T* out(size_t index = 0) const {
    return static_cast<T*>(outputs[index]);
  }
};

/// A pure rearrangement of one input. The executor runs it, keeps the result while the input is
/// unchanged, and hands the kernel that result in the input's place.
struct Packing {
  int input;
  int64_t bytes;
  Key layout;  ///< Equal for packings that give the same bytes from the same pointer.
  std::shared_ptr<const Kernel> kernel;
};

class Kernel : detail::Pinned {
 public:
  virtual ~Kernel() = default;

  /// Writes every output element. It allocates nothing, calls no op, may run on many threads at
  /// once, and throws only if its op has the `may_fail` trait.
  virtual void run(const Buffers& buffers) const = 0;

  int64_t workspace_bytes = 0;
  std::optional<Packing> packing;

  struct Overwrite {
    int output;
    int input;
  };
  /// Pairs that may be the same memory, provided they are laid out alike.
  std::vector<Overwrite> may_overwrite;
};

using KernelPtr = std::unique_ptr<Kernel>;

/// All that a kernel may depend on.
struct KernelRequest {
  const Op& op;
  std::span<const Spec> inputs;
  std::span<const Spec> outputs;
  const Attrs& attrs;
  int threads;
  Settings settings;
};

using PrepareKernel = KernelPtr (*)(const KernelRequest&);

/// A kernel that calls `body(buffers)`.
template <class Body>
KernelPtr make_kernel(Body body, int64_t workspace_bytes = 0) {
  struct Closure final : Kernel {
    explicit Closure(Body body) : body(std::move(body)) {}
    void run(const Buffers& buffers) const override { body(buffers); }
    Body body;
  };
  KernelPtr kernel = std::make_unique<Closure>(std::move(body));
  kernel->workspace_bytes = workspace_bytes;
  return kernel;
}

/// An elementwise op on `count` contiguous elements. `output` may be one of the inputs.
using Routine = void (*)(const void* const* inputs, void* output, int64_t count);

}  // namespace tandem
