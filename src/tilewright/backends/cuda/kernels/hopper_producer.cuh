// The producer: one thread that keeps the ring full.
#pragma once

// This block's part of one operand's tile, step by step along k. `Tile` is the generated A or B.
template <class Tile> struct Loader {
  static constexpr int ROWS = Tile::ROWS / Tile::SHARERS;
  const TensorMap& map;
  int part, row, inner, outer, k;

  // A broadcast batch axis has extent 1 in the map, and 0 in `batched`.
  DEVICE Loader(const TensorMap& map, const int (&batched)[2], const Origin& origin, int row, int part, int step)
      : map(map), part(part), row(row + part * ROWS),
        inner(origin.inner * batched[1]), outer(origin.outer * batched[0]), k(step * BLOCK_K) {}

  DEVICE int4 box(int first_row) const {
    return Tile::K_MAJOR ? int4{k, row + first_row, inner, outer} : int4{row + first_row, k, inner, outer};
  }

  DEVICE void prefetch() {
#pragma unroll
    for (int first = 0; first < ROWS; first += Tile::BOX_ROWS) tma::prefetch(map, box(first));
    k += BLOCK_K;
  }

  DEVICE void load(u32 tile, Barrier full, u16 sharers) {
#pragma unroll
    for (int first = 0; first < ROWS; first += Tile::BOX_ROWS) {
      const u32 to = tile + Tile::offset(part * ROWS + first, 0);
      if constexpr (Tile::SHARERS > 1) tma::multicast(to, full, map, box(first), sharers);
      else tma::load(to, full, map, box(first));
    }
    k += BLOCK_K;
  }
};

struct Loaders {
  Loader<A> a;
  Loader<B> b;

  DEVICE Loaders(const Params& p, const Share& share, const Origin& origin)
      : a(p.a, p.a_batched, origin, origin.row, share.rank_n(), share.first_step),
        b(p.b, p.b_batched, origin, origin.column, share.rank_m(), share.first_step) {}
};

DEVICE void produce(const Params& p, Shared smem, const Share& share) {
  const u16 same_rows = (1 | 1 << GROUP_M) << share.rank_m(), same_columns = 3 << GROUP_M * share.rank_n();

  // L2 is coherent, so it is safe to warm even while the previous kernel may be writing the operands.
  Loaders early(p, share, share.locate(p, share.first_tile));
  for (int step = 0; step < min(share.steps, p.prefetch_steps); ++step) early.a.prefetch(), early.b.prefetch();
  wait_for_previous_kernel();

  Cursor cursor;
  for (int tile = share.first_tile; tile < p.tiles; tile += share.stride) {
    Loaders next(p, share, share.locate(p, tile));
#pragma unroll 1
    for (int step = 0; step < share.steps; ++step, cursor.advance()) {
      const Barrier full = smem.full(cursor.stage);
      smem.empty(cursor.stage).wait(cursor.phase ^ 1);
      full.arrive_expecting(STAGE_BYTES);
      next.a.load(smem.stage(cursor.stage), full, same_rows);
      next.b.load(smem.stage(cursor.stage) + A::BYTES, full, same_columns);
    }
  }
  // The block must outlive its peers' last arrivals on its barriers.
  if constexpr (SHARERS > 1)
    for (int stage = 0; stage < STAGES; ++stage, cursor.advance()) smem.empty(cursor.stage).wait(cursor.phase ^ 1);
}
