// Compiles a formula into loops, once for each width of vectors. The compiler vectorises them, as a
// formula has no branch. An element's result never depends on its place, so tiling changes no bit.
#pragma once

#include <algorithm>

#include "tandem/ops/internal/primitives.h"

#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"  // A loop that calls `pow` cannot vectorise.
#define TANDEM_ROUTINE [[gnu::flatten]]
#else
// Threading copies the code after a `where` for each outcome, and a vector loop runs every copy.
#define TANDEM_ROUTINE [[gnu::flatten, gnu::optimize("no-thread-jumps")]]
#endif

namespace tandem::formulas {

enum class Vectors : uint8_t { baseline, avx2, avx512 };

/// The widest that this CPU has, and that the environment allows.
Vectors widest_vectors();
inline int vector_bytes() { return widest_vectors() == Vectors::avx512 ? 64 : 32; }

/// A long formula, whose loop is not worth unrolling. If it covers only part of the range, it gives
/// NaN elsewhere, and a routine asks `Fallback`, a function of plain floats, for those elements.
template <class Formula, class Fallback = std::nullptr_t>
struct Approximation : Formula {
  Fallback fallback = {};
};
template <class... Parts>
Approximation(Parts...) -> Approximation<Parts...>;

template <class Formula>
constexpr bool is_long = requires { Formula::fallback; };
template <class Formula>
constexpr bool is_partial = requires { requires std::is_class_v<decltype(Formula::fallback)>; };

// Clang's `flatten` goes only one call deep, so each level has it.
template <class Formula, class T, size_t... Index>
struct Loop {
  using In = std::array<const T*, sizeof...(Index)>;
  static constexpr bool gives_bool =
      std::is_same_v<decltype(Formula{}(Number<T, Form::compiled>(Index)...)), bool>;
  using Out = std::conditional_t<gives_bool, uint8_t, T>;

  template <Form How>
  [[gnu::flatten]] static Out element(In in, int64_t i) {
    const auto result = Formula{}(Number<T, How>(std::in_place, in[Index][i])...);
    if constexpr (gives_bool) {
      return result;
    } else {
      return result.held;
    }
  }

  static Out completed(Out result, In in, int64_t i) {
    if constexpr (is_partial<Formula>) {
      if (std::isnan(result)) [[unlikely]]
        return Formula{}.fallback(in[Index][i]...);
    }
    return result;
  }

  /// Computes from `i` on, as long as `Size` elements are left, and gives where it stopped.
  template <Form How, int64_t Size>
  [[gnu::flatten]] static int64_t in_groups(In in, Out* out, int64_t i, int64_t count) {
    for (; i <= count - Size; i += Size) {
      std::array<Out, Size> buffer;  // The fallback needs the inputs, which `out` may overwrite.
      Out* const results = is_partial<Formula> ? buffer.data() : out + i;
#pragma omp simd
      for (int64_t lane = 0; lane < Size; ++lane) results[lane] = element<How>(in, i + lane);
      if constexpr (is_partial<Formula>) {
#pragma GCC unroll 1
        for (int64_t lane = 0; lane < Size; ++lane)
          out[i + lane] = completed(results[lane], in, i + lane);
      }
    }
    return i;
  }

  template <Form How, int64_t VectorBytes>
  [[gnu::flatten]] static void run(const void* const* inputs, void* output, int64_t count) {
    const In in{static_cast<const T*>(inputs[Index])...};
    auto* const out = static_cast<Out*>(output);
    constexpr int64_t lanes = VectorBytes / sizeof(T);
    constexpr int64_t fewest = std::max<int64_t>(lanes, 16 / sizeof(Out));
    int64_t done = 0;
    if (count >= fewest) {
      if constexpr (!is_long<Formula> && 4 * lanes > fewest)
        done = in_groups<How, 4 * lanes>(in, out, done, count);
      done = in_groups<How, fewest>(in, out, done, count);
    }
    for (; done < count; ++done) {
      asm("" : "+r"(done));  // Or the compiler would copy the formula for each of these elements.
      out[done] = completed(element<How>(in, done), in, done);
    }
  }

  TANDEM_ROUTINE static void baseline(const void* const* inputs, void* output, int64_t count) {
#ifdef __FP_FAST_FMA
    run<Form::compiled_with_fma, 16>(inputs, output, count);
#else
    run<Form::compiled, 16>(inputs, output, count);
#endif
  }

#ifdef __x86_64__
  TANDEM_ROUTINE [[gnu::target("avx2,fma")]] static void avx2(const void* const* inputs,
                                                              void* output, int64_t count) {
    run<Form::compiled_with_fma, 32>(inputs, output, count);
  }
  TANDEM_ROUTINE [[gnu::target("avx512f,avx512dq,avx512bw,avx512vl,fma")]] static void avx512(
      const void* const* inputs, void* output, int64_t count) {
    run<Form::compiled_with_fma, 64>(inputs, output, count);
  }
#endif

  static Routine widest() {
#ifdef __x86_64__
    if constexpr (std::is_floating_point_v<T>) {
      if (widest_vectors() != Vectors::baseline)
        return widest_vectors() == Vectors::avx2 ? avx2 : avx512;
    }
#endif
    return baseline;
  }
};

}  // namespace tandem::formulas
