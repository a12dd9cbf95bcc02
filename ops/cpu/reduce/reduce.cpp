// Reductions read their input where it lies, in its own dtype.
#include "tandem/ops/reduce.h"

#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/cpu/reduce/reduce_rules.h"
#include "tandem/ops/internal/statistics.h"

namespace tandem::cpu_backend {
namespace {

Loops loops_over(const KernelRequest& request, bool reduced) {
  return reduction_loops(request.inputs[0], request.inputs[0], request.attrs[0], reduced);
}

constexpr int64_t chunk_length = 256;

// Hands out runs of T as runs of Wide<T>. 16-bit floats are widened a chunk at a time.
template <class T>
class RunReader {
 public:
  /// Calls `body(values, stride, count)` for each piece of the run, in order.
  template <class Body>
  void read(const T* run, int64_t stride, int64_t count, const Body& body) const {
    if constexpr (std::is_class_v<T>) {
      std::array<float, chunk_length> wide;
      for (; count > 0; count -= chunk_length, run += chunk_length * stride) {
        const int64_t length = std::min(count, chunk_length);
        const void* source = run;
        if (stride == 1) widen_(&source, wide.data(), length);
        for (int64_t i = 0; stride != 1 && i < length; ++i) wide[i] = run[i * stride];
        body(wide.data(), 1, length);
      }
    } else {
      body(run, stride, count);
    }
  }

 private:
  Routine widen_ = conversion(dtype_of<T>(), f32);
};

template <class T, class Rule>
class ReduceKernel final : public Kernel {
 public:
  ReduceKernel(const KernelRequest& request, Rule rule)
      : rule_(rule),
        kept_(loops_over(request, false)),
        reduced_(loops_over(request, true)),
        parts_(useful_parts(request.threads, request.inputs[0].numel())),
        by_columns_(kept_.stride(0) == 1),
        splits_input_(parts_ > 1 && kept_.count() < parts_ * (by_columns_ ? chunk_length : 8)) {
    if (splits_input_) workspace_bytes = parts_ * kept_.count() * int64_t{sizeof(Total)};
  }

  void run(const Buffers& buffers) const override {
    const T* x = buffers.in<T>(0);
    if (!splits_input_) {
      parallel_for(parts_, kept_.count(), [&](int64_t begin, int64_t end, int) {
        reduce(x, {begin, end}, {0, reduced_.count()}, buffers.outputs[0], nullptr);
      });
      return;
    }
    auto* partials = reinterpret_cast<Total*>(buffers.workspace);
    const int64_t outputs = kept_.count();
    parallel_for(parts_, reduced_.count(), [&](int64_t begin, int64_t end, int part) {
      reduce(x, {0, outputs}, {begin, end}, nullptr, partials + (part * outputs));
    });
    for (int64_t i = outputs; i < parts_ * outputs; ++i)
      Rule::merge(partials[i % outputs], partials[i]);
    rule_.store(buffers.outputs[0], 0, {partials, partials + outputs});
  }

 private:
  using Total = typename Rule::Total;
  static constexpr int64_t long_run = 32;

  struct Range {
    int64_t begin, end;
  };

  // Some outputs, over some of the reduced positions: finished into `output`, or else left as they
  // are in `partials`.
  void reduce(const T* x, Range outputs, Range positions, void* output, Total* partials) const {
    int64_t at = outputs.begin;
    kept_.for_each_run<1>(outputs.begin, outputs.end, [&](const auto& kept, int64_t count) {
      for (int64_t column = 0; column < count; column += chunk_length) {
        std::array<Total, chunk_length> chunk;
        const std::span<Total> totals(chunk.data(), std::min(chunk_length, count - column));
        const T* first = x + kept[0] + (column * kept_.stride(0));
        for (int64_t j = 0; j < std::ssize(totals); ++j) {
          totals[j] =
              rule_.start(reduced_.count() == 0 ? Wide<T>{} : Wide<T>(first[j * kept_.stride(0)]));
        }
        by_columns_ ? add_columns(first, positions, totals) : add_rows(first, positions, totals);
        if (output != nullptr) {
          rule_.store(output, at, totals);
        } else {
          std::ranges::copy(totals, partials + at);
        }
        at += std::ssize(totals);
      }
    });
  }

  [[gnu::always_inline]] void add_columns(const T* first, Range positions,
                                          std::span<Total> totals) const {
    reduced_.for_each_run<1>(positions.begin, positions.end, [&](const auto& at, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        reader_.read(first + at[0] + (i * reduced_.stride(0)), 1, std::ssize(totals),
                     [&](const Wide<T>* row, int64_t, int64_t width) {
                       for (int64_t j = 0; j < width; ++j) Rule::add(totals[j], row[j]);
                     });
      }
    });
  }

  void add_rows(const T* first, Range positions, std::span<Total> totals) const {
    for (Total& stored : totals) {
      Total total = stored;
      const auto add = [&](const Wide<T>* values, int64_t stride, int64_t count) {
        if (stride == 1 && count >= long_run) {
          Rule::add_run(total, values, count);
          return;
        }
        for (int64_t i = 0; i < count; ++i) Rule::add(total, values[i * stride]);
      };
      if (reduced_.count() == reduced_.size(0)) {
        reader_.read(first + (positions.begin * reduced_.stride(0)), reduced_.stride(0),
                     positions.end - positions.begin, add);
      } else {
        reduced_.for_each_run<1>(positions.begin, positions.end,
                                 [&](const auto& at, int64_t count) {
                                   reader_.read(first + at[0], reduced_.stride(0), count, add);
                                 });
      }
      stored = total;
      first += kept_.stride(0);
    }
  }

  Rule rule_;
  RunReader<T> reader_;
  Loops kept_;
  Loops reduced_;
  int parts_;
  bool by_columns_;    // Neighbouring outputs read neighbouring inputs.
  bool splits_input_;  // Too few outputs to share out, so each thread takes part of every sum.
};

template <class T, class Rule>
KernelPtr reduction(const KernelRequest& request, Rule rule) {
  return std::make_unique<ReduceKernel<T, Rule>>(request, rule);
}

template <class T, class Rule>
KernelPtr index_of_extreme(const KernelRequest& request) {
  return make_kernel(
      [kept = loops_over(request, false), axis = loops_over(request, true), reader = RunReader<T>(),
       parts = useful_parts(request.threads, request.inputs[0].numel())](const Buffers& buffers) {
        parallel_each(parts, kept.count(), [&](int64_t output) {
          const T* run = buffers.in<T>(0) + kept.offset(0, output);
          Wide<T> best = *run;
          int64_t best_index = 0;
          int64_t index = 0;
          reader.read(run, axis.stride(0), axis.count(),
                      [&](const Wide<T>* values, int64_t stride, int64_t count) {
                        for (int64_t i = 0; i < count; ++i, ++index) {
                          if (!Rule::replaces(values[i * stride], best)) continue;
                          best = values[i * stride];
                          best_index = index;
                        }
                      });
          buffers.out<int64_t>()[output] = best_index;
        });
      });
}

// Calls `visitor.template operator()<T>()` with the input's element type, and a byte for a bool.
template <class Visitor>
KernelPtr visit_input(const KernelRequest& request, const Visitor& visitor) {
  return visit_dtype(request.inputs[0].dtype(), [&]<class T>() -> KernelPtr {
    return visitor.template operator()<std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>>();
  });
}

double reduced_count(const KernelRequest& request) {
  return static_cast<double>(loops_over(request, true).count());
}

KernelPtr prepare_sum(const KernelRequest& request) {
  const bool is_mean = &request.op == &ops::mean;
  const double count = reduced_count(request);
  if (is_mean && request.inputs[0].dtype() == i64)  // A sum wraps, but a mean must not.
    return reduction<int64_t>(request, Sum<int64_t, __int128_t>{true, count});
  return visit_input(request, [&]<class T>() {
    using Total = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
    return reduction<T>(request, Sum<T, Total>{is_mean, count});
  });
}

KernelPtr prepare_squares(const KernelRequest& request) {
  return visit_input(request, [&]<class T>() {
    using Result = typename Squares<T>::Result;
    Squares<T> rule{Result::variance, reduced_count(request),
                    request.attrs.as<DeviationAttrs>().eps};
    if (&request.op == &ops::sum_squares) rule.result = Result::sum_squares;
    if (&request.op == &ops::inverse_deviation) rule.result = Result::inverse_deviation;
    return reduction<T>(request, rule);
  });
}

template <bool Largest>
KernelPtr prepare_extreme(const KernelRequest& request) {
  const bool gives_index = &request.op == &ops::argmax || &request.op == &ops::argmin;
  return visit_input(request, [&]<class T>() {
    using Rule = Extreme<T, Largest>;
    return gives_index ? index_of_extreme<T, Rule>(request) : reduction<T>(request, Rule());
  });
}

}  // namespace

void add_reductions(KernelTable& table) {
  add(table, prepare_sum, {&ops::sum, &ops::mean});
  add(table, prepare_squares, {&ops::variance, &ops::inverse_deviation, &ops::sum_squares});
  add(table, prepare_extreme<true>, {&ops::max, &ops::argmax});
  add(table, prepare_extreme<false>, {&ops::min, &ops::argmin});
}

}  // namespace tandem::cpu_backend
