// Products of a few rows, where the time is the latency or the bandwidth of reading b once.
//
// A block takes BLOCK_N rows of b, and its warps share k. Operands go from global memory straight into
// mma.sync's fragments, 16 bytes to a lane: a and b agree on which k each lane holds, so the order along k
// need not be the instruction's own.
#pragma once
#include "rasterisation.cuh"
#include "output.cuh"

constexpr int WARPS = THREADS / 32, TILES = BLOCK_N / 8, HALVES = BLOCK_M / 8, STEP = WARPS * 32;

DEVICE uint4 load_piece(const Input* row, int k, bool wanted) {
  return wanted ? *reinterpret_cast<const uint4*>(row + k) : uint4{};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) contraction(const __grid_constant__ Params p) {
  __shared__ f32 partial[WARPS][BLOCK_M][BLOCK_N];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_k = warp * 32 + lane % 4 * 8;
  const Origin origin = origin_of<BLOCK_M, BLOCK_N>(p, blockIdx.x);
  const auto row_of = [&](const View& view, int row) {
    return static_cast<const Input*>(view.data) + origin.outer * view.outer + origin.inner * view.inner +
           row * view.row;
  };
  const Input *a[HALVES], *b[TILES];
#pragma unroll
  for (int half = 0; half < HALVES; ++half) a[half] = row_of(p.a, origin.row + half * 8 + lane / 4);
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) b[tile] = row_of(p.b, min(origin.column + tile * 8 + lane / 4, p.n - 1));

#pragma unroll 1
  for (int k = first_k; k < p.prefetch_depth; k += STEP)
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) prefetch(b[tile] + k);
  wait_for_previous_kernel();

  const int row = threadIdx.x / BLOCK_N, column = threadIdx.x % BLOCK_N;
  const Sides sides(p, origin, row, column);
  f32 acc[TILES][4] = {};
#pragma unroll 1
  for (int base = first_k; base - lane % 4 * 8 < p.depth; base += STAGES * STEP) {
    uint4 from_a[STAGES][2] = {}, from_b[STAGES][TILES];
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) {
      const int k = base + stage * STEP;
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) from_b[stage][tile] = load_piece(b[tile], k, k < p.depth);
#pragma unroll
      for (int half = 0; half < HALVES; ++half)
        from_a[stage][half] = load_piece(a[half], k, k < p.depth && origin.row + half * 8 + lane / 4 < p.m);
    }
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage)
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        const uint4 top = from_a[stage][0], bottom = from_a[stage][1], weights = from_b[stage][tile];
        const u32 first_a[] = {top.x, bottom.x, top.y, bottom.y}, first_b[] = {weights.x, weights.y};
        const u32 second_a[] = {top.z, bottom.z, top.w, bottom.w}, second_b[] = {weights.z, weights.w};
        mma(acc[tile], first_a, first_b);
        mma(acc[tile], second_a, second_b);
      }
  }

#pragma unroll
  for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
    for (int value = 0; value < 2 * HALVES; ++value)
      partial[warp][sum_row(lane, value)][tile * 8 + sum_column(lane, value)] = acc[tile][value];
  __syncthreads();
  if (row < BLOCK_M) {
    f32 sum = 0;
#pragma unroll
    for (int from = 0; from < WARPS; ++from) sum += partial[from][row][column];
    sum = finish(sum, sides.at, p.scalars);
    store_run<1>(p, origin, row, column, &sum);
  }
}
