// Code that Highway compiles once for each instruction set. A source file defines
// HWY_TARGET_INCLUDE as its own path and then includes this, once. It is read again for each set,
// and so is this header, which therefore has no guard. HWY_ONCE marks the last reading.
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

/// These enclose the code for one instruction set, which is private to its file.
#define TANDEM_BEGIN_PER_TARGET \
  HWY_BEFORE_NAMESPACE();       \
  namespace HWY_NAMESPACE {     \
  namespace {
#define TANDEM_END_PER_TARGET \
  }                           \
  }                           \
  HWY_AFTER_NAMESPACE();

/// The version of such a function for the widest vectors that the CPU and the environment allow.
#define TANDEM_WIDEST(function)            \
  [] {                                     \
    HWY_EXPORT(function);                  \
    return HWY_DYNAMIC_DISPATCH(function); \
  }()

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu_backend::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;
using Vector = hn::Vec<Tag>;
inline constexpr int64_t lanes = hn::MaxLanes(Tag{});

/// Steps a pointer, and gives its old value. It is hidden from the compiler, which would otherwise
/// keep an address for each unrolled use, on the stack.
template <class T>
HWY_INLINE T* take_step(T*& pointer, int64_t stride) {
  T* const before = pointer;
  pointer += stride;
  asm("" : "+r"(pointer));
  return before;
}

// The primitives that are more than one instruction, and ReLU.
template <class V>
HWY_INLINE V maximum(V a, V b) {
  return hn::IfThenElse(hn::Or(hn::Ge(a, b), hn::IsNaN(a)), a, b);
}
template <class V>
HWY_INLINE V minimum(V a, V b) {
  return hn::IfThenElse(hn::Or(hn::Le(a, b), hn::IsNaN(a)), a, b);
}
template <class V>
HWY_INLINE V rectified(V x) {
  return hn::IfThenZeroElse(hn::Le(x, hn::Zero(hn::DFromV<V>())), x);
}

}  // namespace tandem::cpu_backend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
