// What every kernel shares. Its source is params.h, this file, lanes.cuh, and perhaps one of the
// others. NVRTC has no standard headers, so the few traits are defined here.

struct Half {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <class T>
constexpr bool is_real = is_same<T, float> || is_same<T, double>;

template <class T>
__device__ auto widen(T value) {
  if constexpr (is_same<T, BFloat16>) {
    return __uint_as_float(static_cast<unsigned>(value.bits) << 16);
  } else if constexpr (is_same<T, Half>) {
#ifdef __CUDA_ARCH__
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
#else
    return static_cast<float>(__builtin_bit_cast(_Float16, value));
#endif
  } else {
    return value;
  }
}

// The type that a T is computed in.
template <class T>
using Wide = decltype(widen(T()));

// As td::cast does it: to nearest, or for an integer by saturating truncation with NaN as 0.
template <class T, class From>
__device__ T narrow(From value) {
  if constexpr (is_same<T, BFloat16>) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    BFloat16 rounded;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(static_cast<float>(value)));
    return rounded;
#else
    const unsigned word = __float_as_uint(static_cast<float>(value));
    const bool is_nan = (word & 0x7fffffffU) > 0x7f800000U;
    return {static_cast<unsigned short>(
        (is_nan ? word | 0x400000U : word + 0x7fffU + ((word >> 16) & 1)) >> 16)};
#endif
  } else if constexpr (is_same<T, Half>) {
#ifdef __CUDA_ARCH__
    Half half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(static_cast<float>(value)));
    return half;
#else
    return __builtin_bit_cast(Half, static_cast<_Float16>(static_cast<float>(value)));
#endif
  } else if constexpr (is_real<From> && !is_real<T> && !is_same<T, bool>) {
    constexpr bool is_signed = !is_same<T, unsigned char>;
    constexpr T highest = static_cast<T>(~0ULL >> (64 + is_signed - 8 * sizeof(T)));
    constexpr T lowest = static_cast<T>(is_signed ? -highest - 1 : 0);
    if (value >= static_cast<From>(highest)) return highest;
    if (value <= static_cast<From>(lowest)) return lowest;
    return value == value ? static_cast<T>(value) : T(0);
  } else {
    return static_cast<T>(value);
  }
}

template <class T>
__device__ Wide<T> load(const void* data, Int offset) {
  return widen(static_cast<const T*>(data)[offset]);
}

template <class T, class From>
__device__ void store(const void* data, Int offset, From value) {
  static_cast<T*>(const_cast<void*>(data))[offset] = narrow<T>(value);
}

// The primitives that work on a float's bits.
__device__ inline float power_of_two(float n) {
  return __uint_as_float(__float_as_uint(n + (0x1p23F + 127)) << 23);
}
__device__ inline double power_of_two(double n) {
  return __longlong_as_double((__double_as_longlong(n + (0x1p52 + 1023)) + 0ULL) << 52);
}
__device__ inline float exponent_of(float x) {
  return static_cast<int>(__float_as_uint(x) >> 23) - 127;
}
__device__ inline double exponent_of(double x) {
  return static_cast<int>((__double_as_longlong(x) + 0ULL) >> 52) - 1023;
}
__device__ inline float significand_of(float x) {
  return __uint_as_float((__float_as_uint(x) & 0x7fffffU) | 0x3f800000U);
}
__device__ inline double significand_of(double x) {
  return __longlong_as_double((__double_as_longlong(x) & 0xfffffffffffffLL) | (1023LL << 52));
}

// An integer divisor of 0 gives 0, and the lowest value over -1 wraps.
template <class T>
__device__ T truncated_quotient(T a, T b) {
  if constexpr (is_real<T>) {
    return trunc(a / b);
  } else {
    if (b == 0) return 0;
    return static_cast<Int>(b) == -1 ? static_cast<T>(0ULL - a) : a / b;
  }
}

template <class T>
__device__ T truncated_remainder(T a, T b) {
  if constexpr (is_real<T>) {
    return fmod(a, b);
  } else {
    return b == 0 || static_cast<Int>(b) == -1 ? 0 : a % b;
  }
}

template <class T>
__device__ T floored_quotient(T a, T b) {
  const T rest = truncated_remainder(a, b);
  const T past = rest != 0 && (rest > 0) != (b > 0) ? 1 : 0;
  if constexpr (is_real<T>) {
    const T near = (a - rest) / b - past;
    const T whole = floor(near);
    return b == 0 ? a / b : copysign(near - whole > 0.5F ? whole + 1 : whole, a / b);
  } else {
    return truncated_quotient(a, b) - past;
  }
}

template <class T>
__device__ T floored_remainder(T a, T b) {
  T rest = truncated_remainder(a, b);
  if (rest != 0 && (rest > 0) != (b > 0)) rest += b;
  if constexpr (is_real<T>) rest = copysign(rest, b);
  return rest;
}

// Leaves the quotient in `index`. A 64-bit division costs several times a 32-bit one.
template <class Index>
__device__ Index take_remainder(Index& index, Int length) {
  const Index whole = index;
  const auto size = static_cast<Index>(length);
  if (whole < size) {
    index = 0;
  } else if (whole <= 0xffffffffU) {
    index = static_cast<unsigned>(whole) / static_cast<unsigned>(size);
  } else {
    index = whole / size;
  }
  return whole - index * size;
}

// One place in a space of at most `Rank` axes. Unused axes have size 1.
template <int Rank, class Index = Int>
struct Position {
  __device__ Position(const IndexSpace& space, Index index) {
#pragma unroll
    for (int axis = 0; axis < Rank - 1; ++axis) at[axis] = take_remainder(index, space.sizes[axis]);
    at[Rank - 1] = index;
  }

  __device__ Index offset(const Int* strides) const {
    Index sum = 0;
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis) sum += at[axis] * static_cast<Index>(strides[axis]);
    return sum;
  }

  Index at[Rank];
};

// Calls `body(position)`, compiled apart for the usual low ranks.
template <class Index, class Body>
__device__ auto at_position(const IndexSpace& space, Index index, const Body& body) {
  if (space.rank <= 2) return body(Position<2, Index>(space, index));
  if (space.rank == 3) return body(Position<3, Index>(space, index));
  return body(Position<max_axes, Index>(space, index));
}

template <class Body>
__device__ void for_each_index(Int count, const Body& body) {
  const Int threads = static_cast<Int>(gridDim.x) * blockDim.x;
  for (Int i = static_cast<Int>(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += threads)
    body(i);
}
