// Element types and run-time arguments. NVRTC gets no other headers.
#pragma once

#define DEVICE __device__ __forceinline__

using i8 = signed char;
using u8 = unsigned char;
using i32 = int;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
using f32 = float;
using f64 = double;
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

// Calls body.operator()<I>() for each I below COUNT.
template <int COUNT, class Body> DEVICE void static_for(Body body) {
  if constexpr (COUNT > 0) {
    static_for<COUNT - 1>(body);
    body.template operator()<COUNT - 1>();
  }
}

template <class T, int N> struct alignas(sizeof(T) * N) Vector {
  T at[N];
};

template <class T> DEVICE T& shared_at(u32 address) { return *static_cast<T*>(__cvta_shared_to_generic(address)); }

template <class To, class From> DEVICE To convert(From from) {
  if constexpr (is_same<To, From>) {
    return from;
  } else if constexpr (is_same<From, bf16>) {
    return convert<To>(__uint_as_float(u32(from.bits) << 16));
  } else if constexpr (is_same<From, f16>) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(from.bits));
    return convert<To>(wide);
  } else if constexpr (is_same<To, bf16>) {
    To to;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(f32(from)));
    return to;
  } else if constexpr (is_same<To, f16>) {
    To to;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(f32(from)));
    return to;
  } else {
    return To(from);
  }
}

// What an element of type Stored would hold of a value.
template <class Stored, class T> DEVICE T as_stored(T value) { return convert<T>(convert<Stored>(value)); }

// Two 16-bit elements in one register.
template <class T> DEVICE u32 pack(f32 low, f32 high) {
  u32 pair;
  if constexpr (is_same<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

template <class T> DEVICE f32 unpack(u32 pair, int half) { return convert<f32>(T{u16(pair >> 16 * half)}); }

// Division by a run-time constant, as a multiply and a shift. Exact for dividends below 2^31.
struct Divisor {
  u32 value, multiplier, shift;
  struct Result {
    int quotient, remainder;
  };

  DEVICE Result divide(u32 dividend) const {
    const u32 quotient = (__umulhi(dividend, multiplier) + dividend) >> shift;
    return {int(quotient), int(dividend - quotient * value)};
  }
};

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Where a block's tile starts: the two batch indices, then the position within that matrix. An expert's tile also
// knows where that expert's tokens end.
struct Origin {
  int outer, inner, row, column, end;
};

// A batch of matrices with any strides, counted in elements. Only images have lines.
struct View {
  void* data;
  i64 outer, inner, line, row, column;
};

// A dependent launch starts while the kernel before it is still running. Until this call it may set
// itself up and warm L2, but not touch global memory. Without a dependent launch, this does nothing.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// L2 is coherent, so it is safe to warm even while the previous kernel may be writing there.
DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" : : "l"(address)); }

#include "math.cuh"

// How a kernel fetches one of the epilogue's tensors.
enum class Access { gathered, per_row, per_column, staged, gate };
template <int INDEX> struct Side;
