#include "tandem/ops/reduce.h"

#include <limits>

#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/internal/loops.h"
#include "tandem/runtime/parallel.h"

namespace tandem::cpu_backend {
namespace {

// The kept or the reduced axes of the input, in memory order. The output is dense in that order,
// so a position among the kept axes is also an offset into it.
Loops loops_over(const KernelRequest& request, bool reduced) {
  const Spec& x = request.inputs[0];
  Dims axes;
  for (const int64_t axis : x.memory_order()) {
    if (request.attrs.as<ReduceAttrs>().reduces(axis) == reduced) axes.push_back(axis);
  }
  return {x.shape(), axes, {x.strides()}};
}

template <class T>
struct Sum {
  using Total = std::conditional_t<std::is_floating_point_v<T>, double, int64_t>;
  static constexpr Total identity = 0;
  static Total combine(Total a, Total b) { return a + b; }
};

template <class T, bool Largest>
struct Extreme {
  using Total = T;
  using Limits = std::numeric_limits<T>;
  static constexpr T highest = Limits::has_infinity ? Limits::infinity() : Limits::max();
  static constexpr T lowest = Limits::has_infinity ? static_cast<T>(-highest) : Limits::lowest();
  static constexpr T identity = Largest ? lowest : highest;
  static bool replaces(T candidate, T best) {
    if constexpr (std::is_floating_point_v<T>) {
      return Largest ? beats(candidate, best) : beats(-candidate, -best);
    }
    return Largest ? candidate > best : candidate < best;
  }
  static T combine(T a, T b) { return replaces(b, a) ? b : a; }
};

template <class T, class Rule>
class ReduceKernel final : public Kernel {
 public:
  explicit ReduceKernel(const KernelRequest& request)
      : kept_(loops_over(request, false)),
        reduced_(loops_over(request, true)),
        parts_(useful_parts(request.threads, request.inputs[0].numel())),
        by_columns_(kept_.stride(0) == 1),
        splits_input_(parts_ > 1 && kept_.count() < parts_ * (by_columns_ ? column_chunk : 8)) {
    if (splits_input_) workspace_bytes = parts_ * kept_.count() * int64_t{sizeof(Total)};
  }

  void run(const Buffers& buffers) const override {
    const T* x = buffers.in<T>(0);
    T* out = buffers.out<T>();
    if (!splits_input_) {
      parallel_for(parts_, kept_.count(), [&](int64_t begin, int64_t end, int) {
        reduce(x, begin, end, 0, reduced_.count(), out);
      });
      return;
    }
    auto* partials = reinterpret_cast<Total*>(buffers.workspace);
    parallel_for(parts_, reduced_.count(), [&](int64_t begin, int64_t end, int part) {
      reduce(x, 0, kept_.count(), begin, end, partials + (part * kept_.count()));
    });
    for (int64_t i = 0; i < kept_.count(); ++i) {
      out[i] = static_cast<T>(fold(partials + i, kept_.count(), parts_));
    }
  }

 private:
  using Total = typename Rule::Total;
  static constexpr int64_t column_chunk = 256;

  // Independent lanes, so that a contiguous run vectorises.
  template <class In>
  static Total fold(const In* values, int64_t stride, int64_t count) {
    constexpr int64_t lanes = 16;
    Total total = Rule::identity;
    int64_t i = 0;
    if (stride == 1 && count >= 2 * lanes) {
      std::array<Total, lanes> totals;
      totals.fill(Rule::identity);
      for (; i + lanes <= count; i += lanes) {
#pragma omp simd
        for (int64_t j = 0; j < lanes; ++j) totals[j] = Rule::combine(totals[j], values[i + j]);
      }
      for (const Total lane : totals) total = Rule::combine(total, lane);
    }
    for (; i < count; ++i) total = Rule::combine(total, values[i * stride]);
    return total;
  }

  // Outputs [begin, end), over the reduced positions [first, last).
  template <class Out>
  void reduce(const T* x, int64_t begin, int64_t end, int64_t first, int64_t last, Out* out) const {
    out += begin;
    const int64_t chunk = by_columns_ ? column_chunk : 1;
    kept_.for_each_run<1>(begin, end, [&](const auto& kept, int64_t outputs) {
      for (int64_t column = 0; column < outputs; column += chunk) {
        const int64_t width = std::min(chunk, outputs - column);
        std::array<Total, column_chunk> totals;
        std::fill_n(totals.begin(), width, Rule::identity);
        reduced_.for_each_run<1>(first, last, [&](const auto& reduced, int64_t count) {
          const T* run = x + kept[0] + (column * kept_.stride(0)) + reduced[0];
          if (!by_columns_) {
            totals[0] = Rule::combine(totals[0], fold(run, reduced_.stride(0), count));
            return;
          }
          for (int64_t i = 0; i < count; ++i, run += reduced_.stride(0)) {
            for (int64_t j = 0; j < width; ++j) totals[j] = Rule::combine(totals[j], run[j]);
          }
        });
        for (int64_t j = 0; j < width; ++j) *out++ = static_cast<Out>(totals[j]);
      }
    });
  }

  Loops kept_;
  Loops reduced_;
  int parts_;
  bool by_columns_;    // Neighbouring outputs read neighbouring inputs.
  bool splits_input_;  // Too few outputs to share out, so each thread takes part of every sum.
};

template <class T, class Rule>
KernelPtr index_of_extreme(const KernelRequest& request) {
  return make_kernel(
      [kept = loops_over(request, false), axis = loops_over(request, true),
       parts = useful_parts(request.threads, request.inputs[0].numel())](const Buffers& buffers) {
        parallel_for(parts, kept.count(), [&](int64_t begin, int64_t end, int) {
          for (int64_t output = begin; output < end; ++output) {
            const T* run = buffers.in<T>(0) + kept.offset(0, output);
            int64_t best = 0;
            for (int64_t i = 1; i < axis.count(); ++i) {
              if (Rule::replaces(run[i * axis.stride(0)], run[best * axis.stride(0)])) best = i;
            }
            buffers.out<int64_t>()[output] = best;
          }
        });
      });
}

}  // namespace

KernelPtr prepare_sum(const KernelRequest& request) {
  const auto make = [&]<class T>() -> KernelPtr {
    return std::make_unique<ReduceKernel<T, Sum<T>>>(request);
  };
  const DType dtype = request.inputs[0].dtype();
  return dtype == i64 ? make.operator()<int64_t>() : visit_float(dtype, make);
}

KernelPtr prepare_extreme(const KernelRequest& request) {
  return visit_computable(request.inputs[0].dtype(), [&]<class T>() -> KernelPtr {
    if (&request.op == &ops::max)
      return std::make_unique<ReduceKernel<T, Extreme<T, true>>>(request);
    return std::make_unique<ReduceKernel<T, Extreme<T, false>>>(request);
  });
}

KernelPtr prepare_index_of_extreme(const KernelRequest& request) {
  return visit_computable(request.inputs[0].dtype(), [&]<class T>() {
    return &request.op == &ops::argmax ? index_of_extreme<T, Extreme<T, true>>(request)
                                       : index_of_extreme<T, Extreme<T, false>>(request);
  });
}

}  // namespace tandem::cpu_backend
