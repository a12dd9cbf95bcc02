// What NVRTC gives a kernel without being asked, for the host's compiler.
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static

struct Dim {
  unsigned x, y, z;
};

extern "C" {
Dim threadIdx, blockIdx, blockDim, gridDim;
void (*__syncthreads)();
void (*note_wide_access)(const void* address, unsigned long bytes);
}

// A GPU moves one of these in one instruction, which faults unless the address is aligned.
template <int Words>
struct alignas(4 * Words) WideWord {
  void operator=(const WideWord& other) {
    note_wide_access(this, sizeof(words));
    note_wide_access(&other, sizeof(words));
    for (int i = 0; i < Words; ++i) words[i] = other.words[i];
  }

  unsigned words[Words];
};
using uint2 = WideWord<2>;
using uint4 = WideWord<4>;

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline double sinpi(double x) { return __builtin_sinl(x * 3.14159265358979323846L); }
inline double cospi(double x) { return __builtin_cosl(x * 3.14159265358979323846L); }

#define UNARY(name)                                             \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                        \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }

// clang-format off
UNARY(sqrt) UNARY(exp) UNARY(log) UNARY(log1p) UNARY(sin) UNARY(cos) UNARY(erf) UNARY(floor) UNARY(tanh)
UNARY(fabs) UNARY(lgamma)
UNARY(tan) UNARY(rint) UNARY(trunc) BINARY(copysign) BINARY(pow) BINARY(hypot) BINARY(fmod)

template <class Params> Params params_of(void (*)(Params, const long long*));
// clang-format on
