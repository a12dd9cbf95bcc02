#include "tandem/ops/cpu/elementwise/threaded_code.h"

#include "tandem/ops/activation.h"
#include "tandem/ops/internal/primitives.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/elementwise/threaded_code.cpp"
#include "tandem/ops/cpu/vectors.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

using enum Handler::Carried;

using Primitive = Vector (*)(Vector, Vector);

HWY_INLINE Vector add(Vector a, Vector b) { return hn::Add(a, b); }
HWY_INLINE Vector subtract(Vector a, Vector b) { return hn::Sub(a, b); }
HWY_INLINE Vector multiply(Vector a, Vector b) { return hn::Mul(a, b); }
HWY_INLINE Vector divide(Vector a, Vector b) { return hn::Div(a, b); }
HWY_INLINE Vector negative(Vector x, Vector /*same*/) { return hn::Neg(x); }
HWY_INLINE Vector absolute(Vector x, Vector /*same*/) { return hn::Abs(x); }
HWY_INLINE Vector root(Vector x, Vector /*same*/) { return hn::Sqrt(x); }
// As a maximum, it would take twice the instructions.
HWY_INLINE Vector relu(Vector x, Vector /*same*/) { return rectified(x); }

// `Slot` counts the vectors: as many as calls pass in registers, on x86-64 and on ARM.
template <int... Slot>
struct Handlers {
  template <int>
  using Held = Vector;
  using Function = void (*)(const Handler*, const void* const*, int64_t, Held<Slot>...);

  // The compiler makes this a jump.
  static HWY_INLINE void enter(const Handler* next, const void* const* tiles, int64_t at,
                               Held<Slot>... values) {
    reinterpret_cast<Function>(next->function)(next, tiles, at, values...);
  }

  template <Primitive Compute, Handler::Carried From, bool IsNumber>
  static void apply(const Handler* own, const void* const* tiles, int64_t at,
                    Held<Slot>... values) {
    const auto* tile = static_cast<const float*>(tiles[own->tile]);
    const std::array others{(From == both ? values
                             : IsNumber   ? hn::Set(Tag{}, *tile)
                                          : hn::LoadU(Tag{}, tile + at + (Slot * lanes)))...};
    enter(own + 1, tiles, at,
          (From == right ? Compute(others[Slot], values) : Compute(values, others[Slot]))...);
  }

  template <bool IsNumber>
  static void add_product(const Handler* own, const void* const* tiles, int64_t at,
                          Held<Slot>... values) {
    const float* tile = static_cast<const float*>(tiles[own->tile]) + at;
    const auto* factor = static_cast<const float*>(tiles[own->factor]);
    enter(own + 1, tiles, at,
          add(multiply(hn::LoadU(Tag{}, tile + (Slot * lanes)),
                       IsNumber ? hn::Set(Tag{}, *factor)
                                : hn::LoadU(Tag{}, factor + at + (Slot * lanes))),
              values)...);
  }

  static void load(const Handler* own, const void* const* tiles, int64_t at,
                   Held<Slot>... /*old*/) {
    const float* tile = static_cast<const float*>(tiles[own->tile]) + at;
    enter(own + 1, tiles, at, hn::LoadU(Tag{}, tile + (Slot * lanes))...);
  }

  template <bool IsLast>
  static void store(const Handler* own, const void* const* tiles, int64_t at,
                    Held<Slot>... values) {
    float* tile = static_cast<float*>(const_cast<void*>(tiles[own->tile])) + at;
    (hn::StoreU(values, Tag{}, tile + (Slot * lanes)), ...);
    if constexpr (!IsLast) enter(own + 1, tiles, at, values...);
  }

  static int64_t run(const Handler* handlers, const void* const* tiles, int64_t count,
                     std::span<const int> streamed) {
    constexpr int64_t group = sizeof...(Slot) * lanes;
    int64_t at = 0;
    constexpr int64_t fetch_distance = 4 * group;
    for (; at + group <= count; at += group) {
      for (const int tile : streamed) {
        const float* ahead = static_cast<const float*>(tiles[tile]) + at + fetch_distance;
        for (int64_t i = 0; i < group; i += 16) __builtin_prefetch(ahead + i);
      }
      // The first handler is always a load.
      const float* first = static_cast<const float*>(tiles[handlers->tile]) + at;
      enter(handlers + 1, tiles, at, hn::LoadU(Tag{}, first + (Slot * lanes))...);
    }
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
    // Compilers leave this out after passing vectors, and the callers' SSE code would then crawl.
    _mm256_zeroupper();
#endif
    return at;
  }
};

using Eight = Handlers<0, 1, 2, 3, 4, 5, 6, 7>;

// By what is carried, and then by whether the other operand is a number.
template <Primitive Compute>
constexpr std::array<Eight::Function, 5> binary{
    Eight::apply<Compute, left, false>, Eight::apply<Compute, left, true>,
    Eight::apply<Compute, right, false>, Eight::apply<Compute, right, true>,
    Eight::apply<Compute, both, false>};
template <Primitive Compute>
constexpr std::array<Eight::Function, 5> unary{
    {{}, {}, {}, {}, Eight::apply<Compute, both, false>}};

Handler::Function find_primitive(const Op& op, Handler::Carried carried, bool is_number) {
  static constexpr auto known = std::to_array<std::pair<const Op*, std::array<Eight::Function, 5>>>(
      {{&ops::add, binary<add>},
       {&ops::subtract, binary<subtract>},
       {&ops::multiply, binary<multiply>},
       {&ops::divide, binary<divide>},
       {&ops::maximum, binary<maximum>},
       {&ops::minimum, binary<minimum>},
       {&ops::negative, unary<negative>},
       {&ops::abs, unary<absolute>},
       {&ops::sqrt, unary<root>},
       {&ops::relu, unary<relu>}});
  const int variant = (2 * static_cast<int>(carried)) + (is_number && carried != both ? 1 : 0);
  for (const auto& [owner, functions] : known) {
    if (owner == &op) return reinterpret_cast<Handler::Function>(functions[variant]);
  }
  return nullptr;
}

Handler::Function find_other(int index) {
  const std::array<Eight::Function, 5> all{Eight::load, Eight::store<false>, Eight::store<true>,
                                           Eight::add_product<false>, Eight::add_product<true>};
  return reinterpret_cast<Handler::Function>(all[index]);
}

int64_t run_groups(const Handler* handlers, const void* const* tiles, int64_t count,
                   std::span<const int> streamed) {
  return Eight::run(handlers, tiles, count, streamed);
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
Handler::Function Handler::of(const Op& op, Carried carried, bool is_number) {
  return TANDEM_WIDEST(find_primitive)(op, carried, is_number);
}
Handler::Function Handler::load() { return TANDEM_WIDEST(find_other)(0); }
Handler::Function Handler::store(bool is_last) {
  return TANDEM_WIDEST(find_other)(is_last ? 2 : 1);
}
Handler::Function Handler::add_product(bool factor_is_number) {
  return TANDEM_WIDEST(find_other)(factor_is_number ? 4 : 3);
}

int64_t run_threaded(const Handler* handlers, const void* const* tiles, int64_t count,
                     std::span<const int> streamed) {
  return TANDEM_WIDEST(run_groups)(handlers, tiles, count, streamed);
}
#endif

}  // namespace tandem::cpu_backend
