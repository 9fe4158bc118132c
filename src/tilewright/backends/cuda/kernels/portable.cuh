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

// Copies the first `wanted` elements of a piece, if `inside`. The rest arrive as zeros.
DEVICE void copy_piece(u32 to, const Input* from, bool inside, int wanted) {
  if constexpr (WHOLE_PIECES)  // a predicate costs less than a size
    asm volatile(
        "{\n\t.reg .pred skip;\n\tsetp.eq.u32 skip, %2, 0;\n\tcp.async.cg.shared.global [%0], [%1], 16, skip;\n\t}"
        :
        : "r"(to), "l"(from), "r"(u32(inside && wanted > 0))
        : "memory");
  else
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(to), "l"(from), "r"(inside ? min(max(wanted, 0), PIECE) * int(sizeof(Input)) : 0)
                 : "memory");
}

template <class T> DEVICE void fetch_registers(T* to, u32 from) {
  if constexpr (LDMATRIX) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from)
                 : "memory");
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
  asm volatile("cp.async.wait_group %0;" : : "n"(STAGES - 2) : "memory");
  __syncthreads();
}

// One thread's column of pieces in each stage. Steps past the last are filled with zeros.
struct Filler {
  static constexpr int A_COPIES = BLOCK_M / ROWS_AT_ONCE, COPIES = A_COPIES + BLOCK_N / ROWS_AT_ONCE;
  const Params& p;
  const Origin origin;
  const int row = threadIdx.x / PIECES, first_k = threadIdx.x % PIECES * PIECE;
  const Input *a, *b;  // the next pieces to copy
  int wanted;
#ifdef IM2COL
  Pixel corners[A_COPIES];
  int dy, dx;
#endif

  DEVICE Filler(const Params& p, const Origin& origin) : p(p), origin(origin) {
#ifdef IM2COL
#pragma unroll
    for (int i = 0; i < A_COPIES; ++i) {
      const auto [image, y, x] = pixel_of(p, min(origin.row + row + i * ROWS_AT_ONCE, p.m - 1));
      corners[i] = {image, y * p.stride[0] - p.padding[0], x * p.stride[1] - p.padding[1]};
    }
#endif
  }

  DEVICE static const Input* at(const View& view, int outer, int inner, int row, int k) {
    return static_cast<const Input*>(view.data) + outer * view.outer + inner * view.inner + row * view.row + k;
  }

  DEVICE void start(int step) {
#ifdef IM2COL
    const auto [tap, step_in_tap] = p.steps_in_tap.divide(step);
    const auto [down, across] = p.taps_across.divide(tap);
    const int k = step_in_tap * BLOCK_K + first_k;
    dy = down * p.dilation[0], dx = across * p.dilation[1];
    a = at(p.a, 0, 0, 0, origin.inner * p.channels + k);
    b = at(p.b, origin.inner, tap, origin.column + row, k);
#else
    const int k = step * BLOCK_K + first_k;
    a = at(p.a, origin.outer, origin.inner, origin.row + row, k);
    b = at(p.b, origin.outer, origin.inner, origin.column + row, k);
#endif
    wanted = step < p.steps ? p.depth - k : 0;
  }

  template <class Tile> DEVICE u32 place(u32 tile, int rows) const {
    return tile + displaced(Tile::offset(row, first_k), Tile::offset(rows, 0));
  }

  DEVICE void copy(u32 stage, int i) {
    if (i >= A_COPIES) {
      const int rows = (i - A_COPIES) * ROWS_AT_ONCE;
      copy_piece(place<B>(stage + A::BYTES, rows), b, rows < p.n - origin.column - row, wanted);
      b += ROWS_AT_ONCE * p.b.row;
      return;
    }
    const int rows = i * ROWS_AT_ONCE;
#ifdef IM2COL
    const int y = corners[i].y + dy, x = corners[i].x + dx;
    const Input* pixel = a + corners[i].image * p.a.outer + y * p.a.inner + x * p.a.row;
    copy_piece(place<A>(stage, rows), pixel, u32(y) < u32(p.height) && u32(x) < u32(p.width), wanted);
#else
    copy_piece(place<A>(stage, rows), a, rows < p.m - origin.row - row, wanted);
    a += ROWS_AT_ONCE * p.a.row;
#endif
  }

  // Issues one of `parts` equal parts of a step's copies. All at once they would stall the multiplying.
  DEVICE void fill(u32 stage, int step, int part, int parts) {
    if (part == 0) start(step);
#pragma unroll
    for (int i = 0; i < COPIES; ++i)
      if (i * parts / COPIES == part) copy(stage, i);
    if (part == parts - 1) asm volatile("cp.async.commit_group;" ::: "memory");
  }
};

// One thread's registers of one operand, for one slice.
template <class Tile> struct Fragment {
  Register at[Tile::FETCHES * FETCH_REGISTERS];

  DEVICE void fetch(u32 tile, int slice) {
    const u32 own = Tile::offset(Tile::fetch_row(threadIdx.x, 0), Tile::fetch_k(threadIdx.x, 0));
#pragma unroll
    for (int i = 0; i < Tile::FETCHES; ++i)
      fetch_registers(
          at + i * FETCH_REGISTERS,
          tile + displaced(own, Tile::offset(Tile::fetch_row(0, i), Tile::fetch_k(0, i) + slice * (BLOCK_K / SLICES))));
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) contraction(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char memory[];
  const u32 ring = __cvta_generic_to_shared(memory);
  const Origin origin = origin_of<BLOCK_M, BLOCK_N>(p, blockIdx.x);
  Filler filler(p, origin);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) filler.fill(ring + step * STAGE_BYTES, step, 0, 1);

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
      if (slice < SLICES - 1) filler.fill(drained, step + STAGES - 1, slice, SLICES - 1);
#pragma unroll
      for (int n = 0; n < REPEATS_N; ++n)
#pragma unroll
        for (int m = 0; m < REPEATS_M; ++m)
          mma(sums + (n * REPEATS_M + m) * ATOM_SUMS, a[slice % 2].at + m * A::ATOM_REGISTERS,
              b[slice % 2].at + n * B::ATOM_REGISTERS);
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");

#pragma unroll
  for (int first = 0; first < REPEATS_N * REPEATS_M * ATOM_SUMS; first += RUN) {
    Sum run[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i) run[i] = sums[by_column(first + i)];
    finish_and_store_run(p, origin, sum_row(threadIdx.x, by_column(first)), sum_column(threadIdx.x, by_column(first)),
                         run);
  }
}
