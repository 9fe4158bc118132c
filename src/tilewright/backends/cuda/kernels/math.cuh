// The scalar operations that are not plain arithmetic.
#pragma once

namespace exact {
template <class T> DEVICE T maximum(T x, T y) { return x > y || x != x ? x : y; }
DEVICE f32 maximum(f32 x, f32 y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
template <class T> DEVICE T minimum(T x, T y) { return x < y || x != x ? x : y; }
// Integers wrap, which C++ promises only of unsigned ones. Reals are rounded at each step, and never fused.
DEVICE i64 add(i64 x, i64 y) { return u64(x) + u64(y); }
DEVICE i64 subtract(i64 x, i64 y) { return u64(x) - u64(y); }
DEVICE i64 multiply(i64 x, i64 y) { return u64(x) * u64(y); }
DEVICE f32 multiply(f32 x, f32 y) { return __fmul_rn(x, y); }
DEVICE f64 multiply(f64 x, f64 y) { return __dmul_rn(x, y); }
template <class T> DEVICE T add(T x, T y) { return x + y; }
template <class T> DEVICE T subtract(T x, T y) { return x - y; }
DEVICE i64 quotient(i64 x, i64 y) { return y == -1 ? subtract(i64(0), x) : y ? x / y : 0; }
DEVICE i64 remainder(i64 x, i64 y) { return y && y != -1 ? x % y : 0; }
template <class T> DEVICE T remainder(T x, T y) { return ::fmod(x, y); }
// See scalar/murmur.py.
DEVICE i64 random(i64 key, i64 counter) {
  u32 x = u32(counter) * 0x9E3779B9u + u32(key);
  x = (x ^ x >> 16) * 0x85EBCA6Bu + u32(key >> 32);
  return (x ^ x >> 13) * 0xC2B2AE35u;
}
template <class T> DEVICE T divide(T x, T y) { return x / y; }
template <class T> DEVICE T exp(T x) { return ::exp(x); }
template <class T> DEVICE T exp2(T x) { return ::exp2(x); }
template <class T> DEVICE T tanh(T x) { return ::tanh(x); }
template <class T> DEVICE T erf(T x) { return ::erf(x); }
template <class T> DEVICE T sigmoid(T x) { return 1 / (1 + exp(-x)); }
}  // namespace exact

// For results that are rounded to 16 bits. Absolute errors stay below 1e-6.
namespace quick {
using exact::maximum, exact::minimum, exact::add, exact::subtract;
constexpr f32 LOG2_E = 1.44269504f;

DEVICE f32 exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE f32 reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE i64 multiply(i64 x, i64 y) { return exact::multiply(x, y); }
DEVICE f32 multiply(f32 x, f32 y) { return x * y; }
// Not __fdividef, which gives 0 for a divisor over 2^126, as bf16 may be.
DEVICE f32 divide(f32 x, f32 y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
DEVICE f32 exp(f32 x) { return exp2(x * LOG2_E); }
DEVICE f32 sigmoid(f32 x) { return reciprocal(1 + exp2(x * -LOG2_E)); }
DEVICE f32 tanh(f32 x) {
  // Near zero the subtraction would cancel, and tanh(x) is x to within half a 16-bit rounding.
  return fabsf(x) < 0.015f ? x : 1 - 2 * reciprocal(1 + exp2(x * (2 * LOG2_E)));
}
DEVICE f32 erf(f32 x) {
  // A least-squares fit of log2(erfc(t)) / t. It falls without bound, so large t needs no clamp.
  const f32 t = fabsf(x);
  const f32 slope = (((-0.0029669464f * t + 0.029669735f) * t - 0.14875628f) * t - 0.91847146f) * t - 1.6278935f;
  return copysignf(1 - exp2(t * slope), x);
}
}  // namespace quick
