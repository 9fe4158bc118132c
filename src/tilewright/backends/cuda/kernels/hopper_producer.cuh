// The producer: one thread that keeps the ring full.
#pragma once

// This block's part of one operand's tile. `Tile` is the generated A or B.
//
// TMA takes several times longer to fill a row past the edge with zeros than to load one. So those rows are
// left as they are, since their sums are never stored: a second map has a box of just the last part's rows.
// A gate's two maps, and its tile, follow those of the other half.
template <class Tile> struct Part {
  static constexpr int ROWS = Tile::ROWS / Tile::SHARERS;
  const TensorMap* map;
  int in_tile, row, rows;
  u32 tile_bytes;  // that will land here, from this block and its sharers
  u16 sharers;
  u64 policy;

  template <int MAPS>
  DEVICE Part(const TensorMap (&maps)[MAPS], u64 policy, int extent, int tile_row, int index, u16 sharers)
      : in_tile(index * ROWS), row(tile_row + in_tile), rows(extent - row), sharers(sharers), policy(policy) {
    constexpr int UNIT = Tile::K_MAJOR ? 1 : Tile::BOX_ROWS;
    map = &maps[Tile::K_MAJOR && rows < ROWS];
    tile_bytes = (min(max(extent - tile_row, 0), Tile::ROWS) + UNIT - 1) / UNIT * UNIT * BLOCK_K * sizeof(Input);
  }

  DEVICE int4 box(int first, int k, int inner, int outer) const {
    return Tile::K_MAJOR ? int4{k, row + first, inner, outer} : int4{row + first, k, inner, outer};
  }

  template <int HALF = 0> DEVICE void prefetch(int k, int inner, int outer) const {
#pragma unroll
    for (int first = 0; first < ROWS; first += Tile::BOX_ROWS)
      if (first < rows) tma::prefetch(map[2 * HALF], box(first, k, inner, outer), policy);
    if constexpr (HALF + 1 < Tile::HALVES) prefetch<HALF + 1>(k, inner, outer);
  }

  template <int HALF = 0> DEVICE void load(u32 tile, Barrier full, int k, int inner, int outer) const {
#pragma unroll
    for (int first = 0; first < ROWS; first += Tile::BOX_ROWS) {
      if (first >= rows) break;
      const u32 to = tile + Tile::offset(in_tile + first, 0, 0);
      if constexpr (Tile::SHARERS > 1)
        tma::multicast(to, full, map[2 * HALF], box(first, k, inner, outer), sharers, policy);
      else tma::load(to, full, map[2 * HALF], box(first, k, inner, outer), policy);
    }
    if constexpr (HALF + 1 < Tile::HALVES) load<HALF + 1>(tile + Tile::BYTES, full, k, inner, outer);
  }
};

// How far a tile's tokens are loaded. An expert's are not cut short, as the maps' last boxes could not follow them.
template <class Tile> DEVICE int loaded_tokens(int first, int end) {
  constexpr int ROWS = Part<Tile>::ROWS;
  return first + (max(end - first, 0) + ROWS - 1) / ROWS * ROWS;
}

struct Parts {
  // The cluster's first row of blocks, and its first column, as masks of ranks.
  static constexpr int COLUMN = (1 << GROUP_M) - 1, ROW = ((1 << SHARERS) - 1) / COLUMN;
  const Params& p;
  const Origin origin;
  const Part<A> a;
  const Part<B> b;

  DEVICE int rows() const { return AMONG_EXPERTS && !SWAP ? loaded_tokens<A>(origin.row, origin.end) : p.m; }
  DEVICE int columns() const { return AMONG_EXPERTS && SWAP ? loaded_tokens<B>(origin.column, origin.end) : p.n; }

  DEVICE Parts(const Params& p, const Share& share, const Piece& piece)
      : p(p),
        origin(share.locate(p, piece.tile)),
        a(p.a, p.a_policy, rows(), origin.row, share.rank_n(), ROW << share.rank_m()),
        b(p.b, p.b_policy, columns(), origin.column, share.rank_m(), COLUMN << GROUP_M * share.rank_n()) {}

  // All of b counts towards the first stage, so no consumer starts without it.
  DEVICE void load_resident(Shared smem) const {
    smem.full(0).expect(p.steps * TAPS * b.tile_bytes);
#pragma unroll 1
    for (int i = 0; i < p.steps * TAPS; ++i)
      b.load(smem.b_tile(0, 0) + i * B::BYTES, smem.full(0), i / TAPS * BLOCK_K, i % TAPS, origin.inner);
  }
};

// A Walk goes along k for one tile, a stage at each call of `load`.
#if defined PATCHES
struct Walk : Parts {
  int k = 0;

  using Parts::Parts;

  DEVICE void prefetch(int) const {}

  DEVICE void load(u32 stage, Barrier full) {
    full.arrive_expecting(BLOCK_M / 64 * PATCH_BYTES);
#pragma unroll
    for (int first = 0; first < BLOCK_M; first += 64) {
      const auto [image, y, x] = pixel_of(p, origin.row + first);
      tma::load(stage + A::offset(first, 0, 0), full, p.a[0],
                {origin.inner * p.channels + k, x - p.padding[1], y * p.stride[0] - p.padding[0], image});
    }
    k += BLOCK_K;
  }
};
#elif defined IM2COL
struct Walk : Parts {
  int4 corner;  // of the filter at this part's first pixel
  int tap, step_in_tap;

  DEVICE Walk(const Params& p, const Share& share, const Piece& piece) : Parts(p, share, piece) {
    const auto [image, y, x] = pixel_of(p, a.row);
    corner = {origin.inner * p.channels, x * p.stride[1] - p.padding[1], y * p.stride[0] - p.padding[0], image};
    const auto first = p.steps_in_tap.divide(piece.first_step);
    tap = first.quotient, step_in_tap = first.remainder;
  }

  DEVICE void prefetch(int ahead) const {
    if (!ahead) b.prefetch(step_in_tap * BLOCK_K, tap, origin.inner);
  }

  DEVICE void load(u32 stage, Barrier full) {
    const auto [down, across] = p.taps_across.divide(tap);
    const int k = step_in_tap * BLOCK_K, dx = across * p.dilation[1], dy = down * p.dilation[0];
    const int4 at = {corner.x + k, corner.y, corner.z, corner.w};
    full.arrive_expecting(a.tile_bytes + b.tile_bytes);
    if (a.rows > 0) {
      if constexpr (A::SHARERS > 1)
        tma::gather_multicast(stage + A::offset(a.in_tile, 0, 0), full, *a.map, at, dx, dy, a.sharers);
      else tma::gather(stage, full, *a.map, at, dx, dy);
    }
    b.load(stage + A::BYTES, full, k, tap, origin.inner);
    if (++step_in_tap == p.steps_in_tap.value) step_in_tap = 0, ++tap;
  }
};
#elif defined CODED
// a's first map has the codes, as (bytes of a line, lines, groups, panels). Its second has the groups' headers.
struct Walk : Parts {
  const int panel;
  int k;

  DEVICE Walk(const Params& p, const Share& share, const Piece& piece)
      : Parts(p, share, piece), panel(origin.inner * p.panels + origin.row / 64), k(piece.first_step * BLOCK_K) {}

  DEVICE int4 codes_at(int k) const {
    const auto [group, in_group] = p.group.divide(k);
    return {0, in_group / STEPS_IN_LINE, group, panel};
  }
  DEVICE int4 headers_at(int k) const { return {0, 0, codes_at(k).z, panel}; }

  DEVICE void prefetch(int ahead) const {
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      tma::prefetch(p.a[2 * half], codes_at(k + ahead * BLOCK_K), p.a_policy);
      tma::prefetch(p.a[2 * half + 1], headers_at(k + ahead * BLOCK_K), p.a_policy);
    }
  }

  DEVICE void load(u32 stage, Barrier full) {
    full.arrive_expecting(HALVES * (A::BYTES + HEADERS_BYTES) + b.tile_bytes);
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      tma::load(stage + half * A::BYTES, full, p.a[2 * half], codes_at(k), p.a_policy);
      tma::load(stage + SCALES_OFFSET + half * HEADERS_BYTES, full, p.a[2 * half + 1], headers_at(k), p.a_policy);
    }
#pragma unroll
    for (int box = 0; box < BLOCK_K / 64; ++box)
      b.load(stage + HALVES * A::BYTES + box * B::BYTES, full, k + 64 * box, origin.inner * p.b_batched[1],
             origin.outer * p.b_batched[0]);
    k += BLOCK_K;
  }
};
#else
// A broadcast batch axis has extent 1 in its map, and 0 in `batched`.
struct Walk : Parts {
  int k;

  DEVICE Walk(const Params& p, const Share& share, const Piece& piece)
      : Parts(p, share, piece), k(piece.first_step * BLOCK_K) {}

  DEVICE void prefetch(int ahead) const {
    a.prefetch(k + ahead * BLOCK_K, origin.inner * p.a_batched[1], origin.outer * p.a_batched[0]);
    b.prefetch(k + ahead * BLOCK_K, origin.inner * p.b_batched[1], origin.outer * p.b_batched[0]);
  }

  DEVICE void load(u32 stage, Barrier full) {
    full.arrive_expecting(A::HALVES * a.tile_bytes + (RESIDENT ? 0 : B::HALVES * b.tile_bytes));
    a.load(stage, full, k, origin.inner * p.a_batched[1], origin.outer * p.a_batched[0]);
    if constexpr (!RESIDENT)
      b.load(stage + A::HALVES * A::BYTES, full, k, origin.inner * p.b_batched[1], origin.outer * p.b_batched[0]);
    k += BLOCK_K;
  }
};
#endif

DEVICE void produce(const Params& p, Shared smem, const Share& share) {
  Cursor cursor;
  for (int item = share.first_item; item < share.end; item = share.after(p, item)) {
    const Piece piece = share.piece(p, item);
    Walk walk(p, share, piece);
    if (item == share.first_item) {
      // L2 is coherent, so it is safe to warm even while the previous kernel may be writing the operands.
#pragma unroll 1
      for (int ahead = 0; ahead < min(piece.steps, p.prefetch_steps); ++ahead) walk.prefetch(ahead);
      await_barriers<CLUSTER>();  // only now, so that they were set up while this thread found its tile
      wait_for_previous_kernel();
      if constexpr (RESIDENT) walk.load_resident(smem);
    }
#pragma unroll 1
    for (int step = 0; step < piece.steps; ++step, cursor.advance()) {
      smem.empty(cursor.stage).wait(cursor.phase ^ 1);
      walk.load(smem.stage(cursor.stage), smem.full(cursor.stage));
    }
  }
  // The block must outlive its peers' last arrivals on its barriers.
  if constexpr (SHARERS > 1)
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage, cursor.advance()) smem.empty(cursor.stage).wait(cursor.phase ^ 1);
}
