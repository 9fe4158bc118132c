// The producer: one thread that keeps the ring full.
#pragma once

// This block's part of one operand's tile. `Tile` is the generated A or B.
template <class Tile> struct Part {
  static constexpr int ROWS = Tile::ROWS / Tile::SHARERS;
  const TensorMap& map;
  int first_row;  // within the tile
  u16 sharers;

  DEVICE static int4 box(int row, int k, int inner, int outer) {
    return Tile::K_MAJOR ? int4{k, row, inner, outer} : int4{row, k, inner, outer};
  }

  DEVICE void prefetch(int tile_row, int k, int inner, int outer) const {
#pragma unroll
    for (int row = 0; row < ROWS; row += Tile::BOX_ROWS) tma::prefetch(map, box(tile_row + first_row + row, k, inner, outer));
  }

  DEVICE void load(u32 tile, Barrier full, int tile_row, int k, int inner, int outer) const {
#pragma unroll
    for (int row = 0; row < ROWS; row += Tile::BOX_ROWS) {
      const u32 to = tile + Tile::offset(first_row + row, 0, 0);
      const int4 at = box(tile_row + first_row + row, k, inner, outer);
      if constexpr (Tile::SHARERS > 1) tma::multicast(to, full, map, at, sharers);
      else tma::load(to, full, map, at);
    }
  }
};

// A Walk goes along k for one tile, a stage at each call of `load`.
#if defined PATCHES
struct Walk {
  const Params& p;
  const int row;
  int k = 0;

  DEVICE Walk(const Params& p, const Origin& origin, const Part<A>&, int) : p(p), row(origin.row) {}

  DEVICE void prefetch(const Part<A>&, const Part<B>&) {}

  DEVICE void load(const Part<A>& a, const Part<B>&, u32 stage, Barrier full) {
#pragma unroll
    for (int first = 0; first < BLOCK_M; first += 64) {
      const auto [image, y, x] = square_of(p, row + first);
      tma::load(stage + A::offset(first, 0, 0), full, a.map, {k, x - p.padding[1], y * p.stride[0] - p.padding[0], image});
    }
    k += BLOCK_K;
  }
};
#elif defined IM2COL
struct Walk {
  const Params& p;
  const Origin origin;
  int4 corner;  // of the filter at this part's first pixel
  int tap, step_in_tap;

  DEVICE Walk(const Params& p, const Origin& origin, const Part<A>& a, int step) : p(p), origin(origin) {
    const auto [image, y, x] = pixel_of(p, origin.row + a.first_row);
    corner = {origin.inner * p.channels, x * p.stride[1] - p.padding[1], y * p.stride[0] - p.padding[0], image};
    const auto first = p.steps_in_tap.divide(step);
    tap = first.quotient, step_in_tap = first.remainder;
  }

  DEVICE void prefetch(const Part<A>&, const Part<B>&) {}

  DEVICE void load(const Part<A>& a, const Part<B>& b, u32 stage, Barrier full) {
    const auto [down, across] = p.taps_across.divide(tap);
    const int k = step_in_tap * BLOCK_K, dx = across * p.dilation[1], dy = down * p.dilation[0];
    const int4 at = {corner.x + k, corner.y, corner.z, corner.w};
    if constexpr (A::SHARERS > 1) tma::gather_multicast(stage + A::offset(a.first_row, 0, 0), full, a.map, at, dx, dy, a.sharers);
    else tma::gather(stage, full, a.map, at, dx, dy);
    b.load(stage + A::BYTES, full, origin.column, k, tap, origin.inner);
    if (++step_in_tap == p.steps_in_tap.value) step_in_tap = 0, ++tap;
  }
};
#else
// A broadcast batch axis has extent 1 in its map, and 0 in `batched`.
struct Walk {
  const Params& p;
  const Origin origin;
  int k;

  DEVICE Walk(const Params& p, const Origin& origin, const Part<A>&, int step) : p(p), origin(origin), k(step * BLOCK_K) {}

  DEVICE void prefetch(const Part<A>& a, const Part<B>& b) {
    a.prefetch(origin.row, k, origin.inner * p.a_batched[1], origin.outer * p.a_batched[0]);
    b.prefetch(origin.column, k, origin.inner * p.b_batched[1], origin.outer * p.b_batched[0]);
    k += BLOCK_K;
  }

  DEVICE void load(const Part<A>& a, const Part<B>& b, u32 stage, Barrier full) {
    a.load(stage, full, origin.row, k, origin.inner * p.a_batched[1], origin.outer * p.a_batched[0]);
    b.load(stage + A::BYTES, full, origin.column, k, origin.inner * p.b_batched[1], origin.outer * p.b_batched[0]);
    k += BLOCK_K;
  }
};
#endif

DEVICE void produce(const Params& p, Shared smem, const Share& share) {
  const Part<A> a{p.a, share.rank_n() * Part<A>::ROWS, u16((1 | 1 << GROUP_M) << share.rank_m())};
  const Part<B> b{p.b, share.rank_m() * Part<B>::ROWS, u16(3 << GROUP_M * share.rank_n())};
  Origin origin = share.locate(p, share.first_tile);

  // L2 is coherent, so it is safe to warm even while the previous kernel may be writing the operands.
  Walk early(p, origin, a, share.first_step);
#pragma unroll 1
  for (int step = 0; step < min(share.steps, p.prefetch_steps); ++step) early.prefetch(a, b);
  wait_for_previous_kernel();

#ifdef PATCHES
  // The filters count towards the first stage, so no consumer starts without them.
  smem.full(0).expect(share.steps * TAPS * B::BYTES);
#pragma unroll 1
  for (int i = 0; i < share.steps * TAPS; ++i) b.load(smem.b_tile(0, 0) + i * B::BYTES, smem.full(0), 0, i / TAPS * BLOCK_K, i % TAPS, 0);
#endif

  Cursor cursor;
  for (int tile = share.first_tile; tile < p.tiles; origin = share.locate(p, tile += share.stride)) {
    Walk walk(p, origin, a, share.first_step);
#pragma unroll 1
    for (int step = 0; step < share.steps; ++step, cursor.advance()) {
      smem.empty(cursor.stage).wait(cursor.phase ^ 1);
      smem.full(cursor.stage).arrive_expecting(STAGE_BYTES);
      walk.load(a, b, smem.stage(cursor.stage), smem.full(cursor.stage));
    }
  }
  // The block must outlive its peers' last arrivals on its barriers.
  if constexpr (SHARERS > 1)
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage, cursor.advance()) smem.empty(cursor.stage).wait(cursor.phase ^ 1);
}
