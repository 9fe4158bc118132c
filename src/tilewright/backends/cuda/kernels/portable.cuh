// The contraction kernel for every GPU from compute capability 8.0 on, and for every float type.
//
// All threads fill a ring of stages with cp.async, and all multiply. A stage is SLICES instructions deep, and
// a slice's fragments are fetched while the slice before it is multiplied. Every index map here was printed
// from one TiledMMA, so this file does not know which thread holds what.
#pragma once
#include "order.cuh"
#include "output.cuh"

constexpr int PIECE = 16 / sizeof(Input), PIECES = BLOCK_K / PIECE, ROWS_AT_ONCE = THREADS / PIECES;

// The swizzled offset of a thread's position plus a constant one. Their bits are disjoint and a swizzle is
// an XOR, so only the bits within a line need computing, and the rest becomes the instruction's immediate.
DEVICE u32 displaced(u32 own, u32 constant) { return (own ^ constant % 128) + constant / 128 * 128; }

// Bytes past `wanted` arrive as zeros.
DEVICE void copy_piece(u32 to, const Input* from, int wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(wanted) : "memory");
}

template <class T> DEVICE void fetch_registers(T* to, u32 from) {
  if constexpr (LDMATRIX) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(from) : "memory");
    // The tensor cores would truncate to TF32.
    if constexpr (is_same<Input, f32>)
#pragma unroll
      for (int i = 0; i < 4; ++i) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(to[i]) : "f"(__uint_as_float(to[i])));
  } else {
    const auto fetched = *static_cast<Vector<T, FETCH_REGISTERS>*>(__cvta_shared_to_generic(from));
#pragma unroll
    for (int i = 0; i < FETCH_REGISTERS; ++i) to[i] = fetched.at[i];
  }
}

DEVICE void wait_for_stage() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
  __syncthreads();
}

// One thread's column of pieces in each stage.
struct Filler {
  const Params& p;
  const Origin origin;
  const int row = threadIdx.x / PIECES, first_k = threadIdx.x % PIECES * PIECE;
#ifdef IM2COL
  Pixel corners[BLOCK_M / ROWS_AT_ONCE];
#endif

  DEVICE Filler(const Params& p, const Origin& origin) : p(p), origin(origin) {
#ifdef IM2COL
#pragma unroll
    for (int i = 0; i < BLOCK_M / ROWS_AT_ONCE; ++i) {
      const auto [image, y, x] = pixel_of(p, min(origin.row + row + i * ROWS_AT_ONCE, p.m - 1));
      corners[i] = {image, y * p.stride[0] - p.padding[0], x * p.stride[1] - p.padding[1]};
    }
#endif
  }

  template <class Tile> DEVICE void copy(u32 tile, int rows, const Input* from, int wanted) const {
    copy_piece(tile + displaced(Tile::offset(row, first_k), Tile::offset(rows, 0)), from, wanted);
  }

  template <class Tile> DEVICE void copy_rows(u32 tile, const View& view, Origin at, int limit, int wanted) const {
    const Input* first = static_cast<const Input*>(view.data) + at.outer * view.outer + at.inner * view.inner +
                         (at.row + row) * view.row + at.column;
#pragma unroll
    for (int rows = 0; rows < Tile::ROWS; rows += ROWS_AT_ONCE, first += ROWS_AT_ONCE * view.row)
      copy<Tile>(tile, rows, first, at.row + row + rows < limit ? wanted : 0);
  }

  DEVICE int bytes_from(int k) const { return min(max(p.depth - k, 0), PIECE) * sizeof(Input); }

  DEVICE void fill(u32 stage, int step) const {
    if (step < p.steps) {
#ifdef IM2COL
      const auto [tap, step_in_tap] = p.steps_in_tap.divide(step);
      const auto [down, across] = p.taps_across.divide(tap);
      const int k = step_in_tap * BLOCK_K + first_k;
      const Input* channels = static_cast<const Input*>(p.a.data) + origin.inner * p.channels + k;
#pragma unroll
      for (int i = 0; i < BLOCK_M / ROWS_AT_ONCE; ++i) {
        const int y = corners[i].y + down * p.dilation[0], x = corners[i].x + across * p.dilation[1];
        const bool inside = u32(y) < u32(p.height) && u32(x) < u32(p.width);
        copy<A>(stage, i * ROWS_AT_ONCE, channels + corners[i].image * p.a.outer + y * p.a.inner + x * p.a.row, inside ? bytes_from(k) : 0);
      }
      copy_rows<B>(stage + A::BYTES, p.b, {origin.inner, tap, origin.column, k}, p.n, bytes_from(k));
#else
      const int k = step * BLOCK_K + first_k;
      copy_rows<A>(stage, p.a, {origin.outer, origin.inner, origin.row, k}, p.m, bytes_from(k));
      copy_rows<B>(stage + A::BYTES, p.b, {origin.outer, origin.inner, origin.column, k}, p.n, bytes_from(k));
#endif
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }
};

// One thread's registers of one operand, for one slice.
template <class Tile> struct Fragment {
  Register at[Tile::FETCHES * FETCH_REGISTERS];

  DEVICE void fetch(u32 tile, int slice) {
    const u32 own = Tile::offset(Tile::fetch_row(threadIdx.x, 0), Tile::fetch_k(threadIdx.x, 0));
#pragma unroll
    for (int i = 0; i < Tile::FETCHES; ++i)
      fetch_registers(at + i * FETCH_REGISTERS,
                      tile + displaced(own, Tile::offset(Tile::fetch_row(0, i), Tile::fetch_k(0, i) + slice * (BLOCK_K / SLICES))));
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) contraction(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char memory[];
  const u32 ring = __cvta_generic_to_shared(memory);
  const Origin origin = origin_of<BLOCK_M, BLOCK_N>(p, blockIdx.x);
  const Filler filler(p, origin);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) filler.fill(ring + step * STAGE_BYTES, step);

  Sum sums[REPEATS_N * REPEATS_M * ATOM_SUMS] = {};
  Fragment<A> a[2];
  Fragment<B> b[2];
  u32 stage = ring, drained = ring + (STAGES - 1) * STAGE_BYTES;
  wait_for_stage();
  a[0].fetch(stage, 0);
  b[0].fetch(stage + A::BYTES, 0);
#pragma unroll 1
  for (int step = 0; step < p.steps; ++step) {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      if (slice == SLICES - 1) {
        wait_for_stage();
        drained = stage;
        stage = stage == ring + (STAGES - 1) * STAGE_BYTES ? ring : stage + STAGE_BYTES;
      }
      a[(slice + 1) % 2].fetch(stage, (slice + 1) % SLICES);
      b[(slice + 1) % 2].fetch(stage + A::BYTES, (slice + 1) % SLICES);
#pragma unroll
      for (int n = 0; n < REPEATS_N; ++n)
#pragma unroll
        for (int m = 0; m < REPEATS_M; ++m)
          mma(sums + (n * REPEATS_M + m) * ATOM_SUMS, a[slice % 2].at + m * A::ATOM_REGISTERS, b[slice % 2].at + n * B::ATOM_REGISTERS);
      if (slice == 0) filler.fill(drained, step + STAGES - 1);
    }
  }

#pragma unroll
  for (int first = 0; first < REPEATS_N * REPEATS_M * ATOM_SUMS; first += RUN) {
    Sum run[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i) run[i] = sums[by_column(first + i)];
    finish_and_store_run(p, origin, sum_row(threadIdx.x, by_column(first)), sum_column(threadIdx.x, by_column(first)), run);
  }
}
