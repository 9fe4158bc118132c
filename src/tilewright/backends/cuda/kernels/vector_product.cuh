// One vector times constant matrices, at the speed of memory.
//
// A block takes ROWS rows of each matrix, and its threads share k, with DEPTH pieces of 16 bytes each. All of that is
// fetched into registers at once, and before the wait for the kernel ahead. So as the blocks of one kernel end, those
// of the next take their places and keep the memory busy.
#pragma once

constexpr int WARPS = THREADS / 32, SUMS = MATRICES * ROWS;

struct alignas(16) Piece {
  u32 pairs[4];
};

// Weights are read once, and should push nothing out of the caches.
DEVICE Piece streamed(const Piece* address) {
  Piece piece;
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(piece.pairs[0]), "=r"(piece.pairs[1]), "=r"(piece.pairs[2]), "=r"(piece.pairs[3])
               : "l"(address), "l"(policy));
  return piece;
}

// Each step halves the sums that a lane has left. In the end, lane i has the warp's total of sum i · SUMS / 32.
template <int COUNT = SUMS, int DISTANCE = 16> DEVICE f32 across_warp(f32 (&sums)[SUMS]) {
  if constexpr (COUNT == 1) sums[0] += __shfl_xor_sync(~0u, sums[0], DISTANCE);
  const bool is_upper = threadIdx.x & DISTANCE;
#pragma unroll
  for (int i = 0; i < COUNT / 2; ++i) {
    const f32 lower = sums[i], upper = sums[i + COUNT / 2];
    sums[i] = (is_upper ? upper : lower) + __shfl_xor_sync(~0u, is_upper ? lower : upper, DISTANCE);
  }
  if constexpr (DISTANCE > 1) return across_warp<(COUNT + 1) / 2, DISTANCE / 2>(sums);
  else return sums[0];
}

// These three are generated.
DEVICE void prefetch_inputs(const Params& p, int column);
DEVICE const Piece* vector(const Params& p);
DEVICE void load_sides(const Params& p, int column, f32* sides);

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) vector_product(const __grid_constant__ Params p) {
  __shared__ f32 partial[WARPS][SUMS];
  const int first_row = blockIdx.x * ROWS, column = min(first_row + int(threadIdx.x % ROWS), p.n - 1);
  Piece weights[DEPTH][SUMS] = {};
#pragma unroll
  for (int step = 0; step < DEPTH; ++step)
#pragma unroll
    for (int i = 0; i < SUMS; ++i) {
      const Piece* row = static_cast<const Piece*>(p.weights[i / ROWS]) + min(first_row + i % ROWS, p.n - 1) * p.pitch;
      const int k = step * THREADS + threadIdx.x;
      if (step + 1 < DEPTH || k < p.pieces) weights[step][i] = streamed(row + k);
    }
  prefetch_inputs(p, column);
  wait_for_previous_kernel();

  f32 sides[SIDES + 1], sums[SUMS] = {};
  if (threadIdx.x < ROWS) load_sides(p, column, sides);
  const Piece* x = vector(p);
#pragma unroll
  for (int step = 0; step < DEPTH; ++step) {
    const int k = step * THREADS + threadIdx.x;
    const Piece own = step + 1 < DEPTH || k < p.pieces ? x[k] : Piece{};
#pragma unroll
    for (int element = 0; element < 8; ++element)
#pragma unroll
      for (int i = 0; i < SUMS; ++i)
        sums[i] += unpack<Input>(own.pairs[element / 2], element % 2) *
                   unpack<Input>(weights[step][i].pairs[element / 2], element % 2);
  }

  const f32 total = across_warp(sums);
  if (threadIdx.x % (32 / SUMS) == 0) partial[threadIdx.x / 32][threadIdx.x % 32 / (32 / SUMS)] = total;
  __syncthreads();
  if (threadIdx.x < ROWS && first_row + threadIdx.x < p.n) {
    f32 totals[MATRICES] = {};
#pragma unroll
    for (int matrix = 0; matrix < MATRICES; ++matrix)
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) totals[matrix] += partial[warp][matrix * ROWS + threadIdx.x];
    static_cast<Output*>(p.out)[column * p.out_stride] = convert<Output>(finish(totals, sides));
  }
}
