// e4m3, for GPUs with and without instructions for it. `convert` finds these conversions by itself.
#pragma once

struct e4m3 {
  u8 bits;

  e4m3() = default;

  // Rounds to nearest even. What is too large becomes NaN, as there is no infinity.
  DEVICE explicit e4m3(f32 value) {
#if __CUDA_ARCH__ >= 890
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    bits = pair | fabsf(value) > 464;  // the largest code is one under NaN's
#else
    const u32 all = __float_as_uint(value), size = all & 0x7fffffff;
    // The last place of 2^14 is that of a subnormal, so the addition does the rounding.
    const u32 subnormal = __float_as_uint(__fadd_rn(__uint_as_float(size), 16384.0f)) & 0xf;
    const u32 normal = size - (120 << 23) + 0x7ffff + (size >> 20 & 1) >> 20;
    bits = (size < 121 << 23 ? subnormal : min(normal, 0x7fu)) | all >> 24 & 0x80;
#endif
  }

  DEVICE explicit operator f32() const { return widened(bits); }

  // The bits move into an f16's, subnormals and all. Only a NaN carries into the top bit of the exponent.
  static DEVICE f32 widened(u8 bits) {
    const u32 half = i8(bits) * 128 & 0xbf80;
    return convert<f32>(f16{u16(half | half + 0x80 & 0x4000)}) * 256.0f;
  }
};
