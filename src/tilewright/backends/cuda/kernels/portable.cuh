// The contraction kernel for every GPU from compute capability 8.0 on, and for every float type.
//
// All threads fill a ring of stages with cp.async, and all multiply. A stage is SLICES instructions deep, and
// a slice's fragments are fetched while the slice before it is multiplied. Every index map here was printed
// from one TiledMMA, so this file does not know which thread holds what.
#pragma once
#include "async_copy.cuh"
#include "matrices.cuh"
#include "rasterisation.cuh"
#include "output.cuh"
#include "shards.cuh"

#include "portable_filler.cuh"

// One thread's registers of one operand, for one slice.
template <class Tile> struct Fragment {
  static constexpr int COUNT = Tile::FETCH_REGISTERS;
  Register at[Tile::FETCHES * COUNT];

  DEVICE static void read(Register* to, u32 from) {
    if constexpr (!Tile::LDMATRIX) {
      const auto values = shared_at<Vector<Input, COUNT>>(from);
#pragma unroll
      for (int i = 0; i < COUNT; ++i) to[i] = as_operand(values.at[i]);
    } else {
      load_matrices<!Tile::K_MAJOR>(from, to);
      if constexpr (is_same<Input, f32>)
#pragma unroll
        for (int i = 0; i < COUNT; ++i) to[i] = as_operand(__uint_as_float(to[i]));
    }
  }

  // The tensor cores would truncate to TF32.
  template <class T> DEVICE static Register as_operand(T value) {
    if constexpr (is_same<Register, u32>) {
      u32 rounded;
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
      return rounded;
    } else {
      return value;
    }
  }

  DEVICE void fetch(u32 tile, int slice) {
    const u32 own = Tile::offset(Tile::fetch_row(threadIdx.x, 0), Tile::fetch_k(threadIdx.x, 0));
#pragma unroll
    for (int i = 0; i < Tile::FETCHES; ++i) {
      const u32 constant = Tile::offset(Tile::fetch_row(0, i), Tile::fetch_k(0, i) + slice * (BLOCK_K / SLICES));
      read(at + i * COUNT, tile + displaced(own, constant));
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) contraction(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char memory[];
  const u32 ring = __cvta_generic_to_shared(memory);
  const Origin origin = origin_of<BLOCK_M, BLOCK_N>(p, blockIdx.x);
  Filler filler(p, origin);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) filler.fill(ring + step * STAGE_BYTES, step, 0, 1);

  Total acc[REPEATS_N * REPEATS_M * ATOM_SUMS] = {};
  Fragment<A> a[2];
  Fragment<B> b[2];
  u32 stage = ring, drained = ring + (STAGES - 1) * STAGE_BYTES;
  wait_for_copies<STAGES - 2>();
  a[0].fetch(stage, 0);
  b[0].fetch(stage + A::BYTES, 0);
#pragma unroll 1
  for (int step = 0; step < filler.steps.count; ++step) {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      if (slice == SLICES - 1) {
        wait_for_copies<STAGES - 2>();
        drained = stage;
        stage = stage == ring + (STAGES - 1) * STAGE_BYTES ? ring : stage + STAGE_BYTES;
      }
      a[(slice + 1) % 2].fetch(stage, (slice + 1) % SLICES);
      b[(slice + 1) % 2].fetch(stage + A::BYTES, (slice + 1) % SLICES);
      if (slice < SLICES - 1) filler.fill(drained, step + STAGES - 1, slice, SLICES - 1);
#pragma unroll
      for (int n = 0; n < REPEATS_N; ++n)
#pragma unroll
        for (int m = 0; m < REPEATS_M; ++m)
          mma(acc + (n * REPEATS_M + m) * ATOM_SUMS, a[slice % 2].at + m * A::ATOM_REGISTERS,
              b[slice % 2].at + n * B::ATOM_REGISTERS);
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");

#pragma unroll
  for (int first = 0; first < REPEATS_N * REPEATS_M * ATOM_SUMS; first += RUN) {
    Sum run[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i) run[i] = acc[by_column(first + i)];
    finish_and_store_run(p, origin, sum_row(threadIdx.x, by_column(first)), sum_column(threadIdx.x, by_column(first)),
                         run);
  }
}
