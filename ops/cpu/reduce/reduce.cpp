// Reductions read their input where it lies, in its own dtype.
#include "tandem/ops/reduce.h"

#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/cpu/reduce/reduce_rules.h"
#include "tandem/ops/internal/statistics.h"

namespace tandem::cpu_backend {
namespace {

Loops loops_over(const KernelRequest& request, bool reduced) {
  return reduction_loops(request.inputs[0], request.attrs[0], reduced,
                         {request.inputs[0].strides()});
}

constexpr int64_t least_rows_together = 4;

// Only `rows` takes an output's elements out of order.
enum class Walk : uint8_t {
  columns,  // Many neighbouring outputs read neighbouring inputs, and so fill vectors.
  rows,     // One output at a time, whose own elements fill vectors.
  groups,   // Neither do, so a few outputs go side by side, and none waits for its last addition.
};

Walk walk_for(const Loops& kept, const Loops& reduced, bool is_widened) {
  constexpr int64_t one_vector = 8;
  if (kept.stride(0) == 1) return kept.size(0) >= one_vector ? Walk::columns : Walk::groups;
  const bool fills_vectors = is_widened ? reduced.size(0) >= one_vector
                                        : reduced.size(0) >= long_run && reduced.stride(0) == 1;
  return fills_vectors || kept.count() == 1 ? Walk::rows : Walk::groups;
}

// Where the elements of outputs [begin, end) start.
[[gnu::noinline]] void list_offsets(const Loops& kept, int64_t begin, int64_t end,
                                    int64_t* offsets) {
  kept.for_each_run<1>(begin, end, [&, stride = kept.stride(0)](const auto& at, int64_t count) {
    for (int64_t i = 0, offset = at[0]; i < count; ++i, offset += stride) *offsets++ = offset;
  });
}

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
        walk_(walk_for(kept_, reduced_, std::is_class_v<T>)),
        splits_input_(parts_ > 1 &&
                      kept_.count() < parts_ * (kept_.stride(0) == 1 ? chunk_length : 8)) {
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

  struct Range {
    int64_t begin, end;
  };

  // Some outputs, over some of the reduced positions: finished into `output`, or else left as they
  // are in `partials`.
  void reduce(const T* x, Range outputs, Range positions, void* output, Total* partials) const {
    std::array<Total, chunk_length> chunk;
    std::array<int64_t, chunk_length> offsets;
    for (int64_t at = outputs.begin; at < outputs.end; at += chunk_length) {
      const std::span<Total> totals(chunk.data(), std::min(chunk_length, outputs.end - at));
      const Range some{at, at + std::ssize(totals)};
      if (walk_ != Walk::columns || Rule::starts_from_first)
        list_offsets(kept_, some.begin, some.end, offsets.data());
      const bool has_first = Rule::starts_from_first && reduced_.count() != 0;
      for (size_t j = 0; j < totals.size(); ++j)
        totals[j] = rule_.start(has_first ? Wide<T>(x[offsets[j]]) : Wide<T>{});
      if (walk_ == Walk::rows) {
        add_rows(x, offsets.data(), positions, totals);
      } else {
        reduced_.for_each_run<1>(
            positions.begin, positions.end, [&](const auto& run, int64_t count) {
              walk_ == Walk::columns ? add_columns(x + run[0], count, some, totals.data())
                                     : add_groups(x + run[0], count, offsets.data(), totals);
            });
      }
      if (output != nullptr) {
        rule_.store(output, at, totals);
      } else {
        std::ranges::copy(totals, partials + at);
      }
    }
  }

  // These two take in one run of the reduced positions.
  void add_columns(const T* run, int64_t count, Range outputs, Total* totals) const {
    const int64_t stride = reduced_.stride(0);
    kept_.for_each_run<1>(outputs.begin, outputs.end, [&](const auto& kept, int64_t columns) {
      Total* const own = std::exchange(totals, totals + columns);
      const T* row = run + kept[0];
      if constexpr (requires { Rule::add_columns(std::span(own, 0), row, count, stride); }) {
        if (count >= least_rows_together) {
          Rule::add_columns(std::span(own, columns), row, count, stride);
          return;
        }
      }
      for (int64_t left = count; left > 0; --left, row += stride) {
        reader_.read(row, 1, columns, [own](const Wide<T>* values, int64_t, int64_t width) {
          for (int64_t j = 0; j < width; ++j) Rule::add(own[j], values[j]);
        });
      }
    });
  }

  void add_groups(const T* run, int64_t count, const int64_t* offsets,
                  std::span<Total> totals) const {
    constexpr size_t group = 4;
    const int64_t stride = reduced_.stride(0);
    for (size_t j = 0; j < totals.size(); j += group) {
      // A last group that is not full repeats its last output.
      const auto member = [&](size_t k) { return std::min(j + k, totals.size() - 1); };
      std::array<Total, group> held;
      for (size_t k = 0; k < group; ++k) held[k] = totals[member(k)];
      for (int64_t i = 0, at = 0; i < count; ++i, at += stride) {
        asm("" : "+r"(at));  // Or the compiler would add vector forms, which gain nothing.
        for (size_t k = 0; k < group; ++k) Rule::add(held[k], run[at + offsets[member(k)]]);
      }
      for (size_t k = 0; k < group; ++k) totals[member(k)] = held[k];
    }
  }

  void add_rows(const T* x, const int64_t* offsets, Range positions,
                std::span<Total> totals) const {
    for (Total& stored : totals) {
      const T* first = x + *offsets++;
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
    }
  }

  Rule rule_;
  RunReader<T> reader_;
  Loops kept_;
  Loops reduced_;
  int parts_;
  Walk walk_;
  bool splits_input_;  // Too few outputs to share out, so each thread takes part of every sum.
};

template <class T, class Rule>
KernelPtr reduction(const KernelRequest& request, Rule rule) {
  return std::make_unique<ReduceKernel<T, Rule>>(request, rule);
}

template <class T, class Rule>
KernelPtr index_of_extreme(const KernelRequest& request) {
  const auto index_in = [axis = loops_over(request, true), reader = RunReader<T>()](const T* run) {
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
    return best_index;
  };
  return make_kernel(
      [index_in, kept = loops_over(request, false),
       parts = useful_parts(request.threads, request.inputs[0].numel())](const Buffers& buffers) {
        parallel_for(parts, kept.count(), [&](int64_t begin, int64_t end, int) {
          int64_t* out = buffers.out<int64_t>() + begin;
          kept.for_each_run<1>(begin, end, [&](const auto& offsets, int64_t count) {
            for (int64_t j = 0; j < count; ++j)
              *out++ = index_in(buffers.in<T>(0) + offsets[0] + (j * kept.stride(0)));
          });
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
