// Highway compiles this file once per instruction set.
#include "tandem/ops/cpu/stages.h"

#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/math.h"
#include "tandem/ops/norm.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/ops/cpu/stages.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "tandem/ops/cpu/vector_math.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu_backend::HWY_NAMESPACE {
namespace {

// `Slot` counts the vectors: as many as calls pass in registers, on x86-64 and on ARM.
template <int... Slot>
struct Stages {
  template <int>
  using Carried = Vector;
  using Function = void (*)(const Stage*, const void* const*, int64_t, Carried<Slot>...);

  // The compiler makes this a jump.
  static HWY_INLINE void enter(const Stage* stage, const void* const* tiles, int64_t at,
                               Carried<Slot>... values) {
    reinterpret_cast<Function>(stage->function)(stage, tiles, at, values...);
  }

  template <class Math, int From, bool TakesNumbers, int... Operand>
  static HWY_INLINE Vector compute(const std::array<const float*, sizeof...(Operand)>& in,
                                   int64_t at, Vector carried) {
    return Math{}(Tag{}, (Operand == From ? carried
                          : TakesNumbers && Operand != std::max(From, 0)
                              ? hn::Set(Tag{}, *in[Operand])
                              : hn::LoadU(Tag{}, in[Operand] + at))...);
  }

  template <class Math, int From, bool TakesNumbers, int... Operand>
  static void apply(const Stage* stage, const void* const* tiles, int64_t at,
                    Carried<Slot>... values) {
    const std::array in{static_cast<const float*>(tiles[stage->operands[Operand]])...};
    enter(stage + 1, tiles, at,
          compute<Math, From, TakesNumbers, Operand...>(in, at + (Slot * lanes), values)...);
  }

  template <bool IsLast>
  static void store(const Stage* stage, const void* const* tiles, int64_t at,
                    Carried<Slot>... values) {
    float* target = static_cast<float*>(const_cast<void*>(tiles[stage->operands[0]])) + at;
    (hn::StoreU(values, Tag{}, target + (Slot * lanes)), ...);
    if constexpr (!IsLast) enter(stage + 1, tiles, at, values...);
  }

  static int64_t run(const Stage* stages, const void* const* tiles, int64_t count,
                     std::span<const int> streamed) {
    constexpr int64_t group = sizeof...(Slot) * lanes;
    int64_t at = 0;
    constexpr int64_t fetch_distance = 4 * group;
    for (; at + group <= count; at += group) {
      for (const int tile : streamed) {
        const float* ahead = static_cast<const float*>(tiles[tile]) + at + fetch_distance;
        for (int64_t i = 0; i < group; i += 16) __builtin_prefetch(ahead + i);
      }
      enter(stages, tiles, at, (static_cast<void>(Slot), hn::Zero(Tag{}))...);
    }
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
    // Compilers leave this out after passing vectors, and the callers' SSE code would then crawl.
    _mm256_zeroupper();
#endif
    return at;
  }
};

using Eight = Stages<0, 1, 2, 3, 4, 5, 6, 7>;

// By whether it takes numbers, then by the operand that is carried, from -1 on.
using Variants = std::array<std::array<Eight::Function, 5>, 2>;

template <class Math, int... Operand>
constexpr Variants stages_of{
    {{Eight::apply<Math, -1, false, Operand...>, Eight::apply<Math, Operand, false, Operand...>...},
     {Eight::apply<Math, -1, true, Operand...>, Eight::apply<Math, Operand, true, Operand...>...}}};

StageFunction find_op_stage(const Op& op, int carried, bool takes_numbers) {
  static constexpr auto known = std::to_array<std::pair<const Op*, Variants>>({
      {&ops::add, stages_of<Add, 0, 1>},
      {&ops::subtract, stages_of<Subtract, 0, 1>},
      {&ops::multiply, stages_of<Multiply, 0, 1>},
      {&ops::divide, stages_of<Divide, 0, 1>},
      {&ops::multiply_add, stages_of<MultiplyAdd, 0, 1, 2>},
      {&ops::normalise, stages_of<Normalise, 0, 1, 2, 3>},
      {&ops::maximum, stages_of<Maximum, 0, 1>},
      {&ops::minimum, stages_of<Minimum, 0, 1>},
      {&ops::negative, stages_of<Negative, 0>},
      {&ops::abs, stages_of<Abs, 0>},
      {&ops::square, stages_of<Square, 0>},
      {&ops::sqrt, stages_of<Sqrt, 0>},
      {&ops::relu, stages_of<Relu, 0>},
      {&ops::relu_gradient, stages_of<ReluGradient, 0, 1>},
      {&ops::leaky_relu, stages_of<LeakyRelu, 0, 1>},
      {&ops::leaky_relu_gradient, stages_of<LeakyReluGradient, 0, 1, 2>},
  });
  for (const auto& [owner, functions] : known) {
    if (owner == &op)
      return reinterpret_cast<StageFunction>(functions[takes_numbers ? 1 : 0][carried + 1]);
  }
  return nullptr;
}

StageFunction find_store_stage(bool is_last) {
  const Eight::Function function = is_last ? Eight::store<true> : Eight::store<false>;
  return reinterpret_cast<StageFunction>(function);
}

int64_t run_groups(const Stage* stages, const void* const* tiles, int64_t count,
                   std::span<const int> streamed) {
  return Eight::run(stages, tiles, count, streamed);
}

}  // namespace
}  // namespace tandem::cpu_backend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu_backend {

HWY_EXPORT(find_op_stage);
HWY_EXPORT(find_store_stage);
HWY_EXPORT(run_groups);

StageFunction op_stage(const Op& op, int carried, bool takes_numbers) {
  return HWY_DYNAMIC_DISPATCH(find_op_stage)(op, carried, takes_numbers);
}

StageFunction store_stage(bool is_last) { return HWY_DYNAMIC_DISPATCH(find_store_stage)(is_last); }

int64_t run_stages(const Stage* stages, const void* const* tiles, int64_t count,
                   std::span<const int> streamed) {
  return HWY_DYNAMIC_DISPATCH(run_groups)(stages, tiles, count, streamed);
}

}  // namespace tandem::cpu_backend
#endif
