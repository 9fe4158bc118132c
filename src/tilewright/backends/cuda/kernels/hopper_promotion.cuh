// Promotion. fp8 wgmma keeps only about 14 bits of its sum, so each stage starts from zero and is then added to fp32
// totals. One warpgroup adds while another multiplies. A stage is one block deep, so the scales of blocks go in here.
#pragma once
#include "async_copy.cuh"

#ifdef SCALED
// One operand's scales in a stage. Each serves RUN of the tile's rows, and GRAIN of the matrix's; 0 if there are none.
template <int GRAIN, int RUN, int ROWS, int OFFSET> struct Scales {
  static constexpr int COUNT = GRAIN ? ROWS / RUN : 0, END = OFFSET + (COUNT + 3) / 4 * 16;

  const View& view;
  const f32* next;  // this lane's first, for the next step
  int left;         // rows of the matrix, from that one's on

  DEVICE Scales(const View& view, const Origin& origin, int first_row, int rows, int step) : view(view) {
    const int row = first_row + threadIdx.x % 32 * RUN;
    next = static_cast<const f32*>(view.data) + origin.outer * view.outer + origin.inner * view.inner +
           row / max(GRAIN, 1) * view.row + step * view.column;
    left = min(rows, first_row + ROWS) - row;
  }

  // Those past the edge are left as they are, since their sums are never stored.
  DEVICE void load(u32 stage) {
    static_assert(COUNT <= 32 || GRAIN == 1);
    const f32* from = next;
#pragma unroll
    for (int i = 0; i < COUNT; i += 32, from += 32 * view.row)
      if (i < left) copy_word(stage + OFFSET + 4 * (i + threadIdx.x % 32), from);
    next += view.column;
  }

  // `shared` is the part of the row's index that all of a warpgroup's threads have in common.
  static DEVICE f32 at(u32 stage, int shared, int own) {
    return GRAIN ? shared_at<f32>(stage + OFFSET + 4 * (RUN > 1 ? u32(shared) / RUN : shared + own)) : 1;
  }
};
using RowScales = Scales<ROW_GRAIN, ROW_RUN, BLOCK_M, SCALES_OFFSET>;
using ColumnScales = Scales<COLUMN_GRAIN, COLUMN_RUN, BLOCK_N, RowScales::END>;

// A second warp of the producer. It copies single words, so scales may have any strides.
DEVICE void produce_scales(const Params& p, Shared smem, const Share& share) {
  Cursor cursor;
  await_barriers<CLUSTER>();
  wait_for_previous_kernel();
  for (int item = share.first_item; item < share.end; item = share.after(p, item)) {
    const Piece piece = share.piece(p, item);
    const Origin origin = share.locate(p, piece.tile);
    RowScales rows(p.a_scales, origin, origin.row, p.m, piece.first_step);
    ColumnScales columns(p.b_scales, origin, origin.column, p.n, piece.first_step);
#pragma unroll 1
    for (int step = 0; step < piece.steps; ++step, cursor.advance()) {
      smem.empty(cursor.stage).wait(cursor.phase ^ 1);
      rows.load(smem.stage(cursor.stage));
      columns.load(smem.stage(cursor.stage));
      smem.full(cursor.stage).arrive_after_copies();
    }
  }
  commit_copies();
  wait_for_own_copies<0>();
}

DEVICE f32 scale_of(u32 stage, int first_row, int value) {
  const int thread = threadIdx.x % 128;
  return RowScales::at(stage, first_row, sum_row(thread, value)) *
         ColumnScales::at(stage, sum_column(0, value), sum_column(thread, 0));
}
#else
DEVICE f32 scale_of(u32, int, int) { return 1; }
#endif

DEVICE void add_stage(Accumulators& acc, Shared smem, int stage, int first_row) {
  const u64 a = descriptor<A>(smem.stage(stage) + A::offset(first_row, 0, 0)), b = descriptor<B>(smem.b_tile(stage, 0));
  Product sums[1][VALUES];  // one set for all atoms, or the assembler gives each its own
#pragma unroll
  for (int atom = 0; atom < HALVES * ATOMS; ++atom) {
    const int b_offset = atom / ATOMS % B::HALVES * B::BYTES, top = first_row + atom % ATOMS * 64;
    wgmma::begin();
#pragma unroll
    for (int k = 0; k < BLOCK_K; k += 32)
      mma(sums[0], a + a_offset(atom, k) / 16, b + (b_offset + B::offset(0, k, 0)) / 16, k > 0);
    wgmma::commit();
    // The first quad's scales are fetched meanwhile. Mostly they are all that there are.
    f32 first[4];
#pragma unroll
    for (int value = 0; value < 4; ++value) first[value] = scale_of(smem.stage(stage), top, value);
    wgmma::wait<0>();
    wgmma::pin(sums);
#pragma unroll
    for (int value = 0; value < VALUES; ++value) {
      const bool is_first = value < 4 || !COLUMN_GRAIN || sum_column(0, value) < COLUMN_RUN;
      acc[atom][value] += f32(sums[0][value]) * (is_first ? first[value % 4] : scale_of(smem.stage(stage), top, value));
    }
  }
}

// Calls `done` with each step, once its stage has been read.
template <class Done>
DEVICE void add_stages(Accumulators& acc, Shared smem, Cursor& cursor, int steps, int first_row, Done done) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step, cursor.advance()) {
    smem.full(cursor.stage).wait(cursor.phase);
    add_stage(acc, smem, cursor.stage, first_row);
    done(step);
  }
}
