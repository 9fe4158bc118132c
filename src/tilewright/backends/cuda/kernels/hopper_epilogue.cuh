// From sums in registers to the output. Each warp works alone on its own 16 rows of each atom.
//
// A thread's values come in quads: two adjacent columns of two rows. `sum_row` and `sum_column` place them.
// With SLOTS, values pass through a ring of small tiles in shared memory, which TMA stores. A staged tensor
// (a residual) is loaded into those same slots while the warp multiplies. Where the output is dense down the
// columns, a warp's rows are too short a run for TMA, so a warpgroup shares COLUMN_SLOTS that hold all 64.
#pragma once

// A quad's accumulators, and then those of its gate.
struct Quad {
  Accumulator at[HALVES][4] = {};

  Quad() = default;
  DEVICE Quad(const Accumulators& acc, int atom, int value) {
#pragma unroll
    for (int i = 0; i < 4 * HALVES; ++i) at[i / 4][i % 4] = acc[i / 4 * ATOMS + atom][value + i % 4];
  }
};

struct Epilogue {
  static constexpr int QUADS = VALUES / 4, CHUNKS = (BLOCK_N + SLOT_COLUMNS - 1) / SLOT_COLUMNS;
  const Params& p;
  const Shared smem;
  const int warp, first_row, thread = threadIdx.x % 128, lane = threadIdx.x % 32;
  Origin origin;
  u32 slot = 0, staged_parity = 0;

  // Vectors are fetched before the main loop, to hide their latency. A lane holds two columns of every 64.
  template <int S> struct Held : Held<S - 1> {
    static constexpr int COUNT = Side<S>::access == Access::per_row ? 2 * ATOMS : (BLOCK_N + 63) / 64 * 2;
    typename Side<S>::Element at[COUNT];
  };
  template <int S> requires(S < 0) struct Held<S> {};
  Held<SIDES - 1> held;

  DEVICE Epilogue(const Params& p, Shared smem, int warp, int first_row)
      : p(p), smem(smem), warp(warp), first_row(first_row) {}

  DEVICE int row(int atom, int value) const { return first_row + 64 * atom + sum_row(thread, value); }
  DEVICE int column(int value) const { return sum_column(thread, value); }
  DEVICE int warp_row(int atom) const { return first_row + 64 * atom + sum_row(warp % 4 * 32, 0); }
  DEVICE u32 slot_address(int index) const { return smem.base + (warp * SLOTS + index) * SLOT_BYTES; }
  DEVICE int4 slot_box(int atom, int chunk) const {
#ifdef PATCHES
    const auto [image, y, x] = pixel_of(p, origin.row + warp_row(atom));
    return {origin.inner * BLOCK_N + chunk * SLOT_COLUMNS, x, y, image};
#else
    return {origin.column + chunk * SLOT_COLUMNS, origin.row + warp_row(atom), AMONG_EXPERTS ? 0 : origin.inner,
            origin.outer};
#endif
  }

  // TMA cannot stop at an expert's last token. Sixteen lines that run past it are stored by the warp instead.
  template <int LENGTH> DEVICE void copy_lines(u32 address, int first_line, int top, int left) const {
    using Piece = Vector<Output, 16 / sizeof(Output)>;
    constexpr int PIECES = LENGTH * sizeof(Output) / 16;
#pragma unroll 1
    for (int i = lane; i < 16 * PIECES; i += 32) {
      const int line = first_line + i / PIECES, along = i % PIECES * (LENGTH / PIECES);
      const int r = COLUMN_SLOTS ? along : line, c = COLUMN_SLOTS ? line : along;
      if (in_bounds(p, origin, top + r, left + c) && left + c < BLOCK_N)
        *reinterpret_cast<Piece*>(element<Output>(p, p.out, origin, top + r, left + c)) =
            shared_at<Piece>(address + slot_offset(r, c));
    }
    __syncwarp();
    if (elect_one()) tma::commit_stores();  // as slots are freed by the count of those
  }

  DEVICE void start(const Origin& tile) {
    origin = tile;
    static_for<SIDES>([&]<int S>() {
      auto& mine = static_cast<Held<S>&>(held).at;
#pragma unroll
      for (int i = 0; i < Held<S>::COUNT; ++i) {
        if constexpr (Side<S>::access == Access::per_row) mine[i] = load_side<S>(p, origin, row(i / 2, i % 2 * 2), 0);
        if constexpr (Side<S>::access == Access::per_column)
          mine[i] = load_side<S>(p, origin, 0, i / 2 * 64 + 2 * lane + i % 2);
      }
    });
  }

  DEVICE void fetch_staged() const {
    if constexpr (STAGED) {
      if (elect_one()) {
        tma::wait_for_stores<0>();
        smem.landed(warp).arrive_expecting(SLOTS * SLOT_BYTES);
#pragma unroll
        for (int i = 0; i < SLOTS; ++i)
          tma::load(slot_address(i), smem.landed(warp), p.staged_map, slot_box(i / CHUNKS, i % CHUNKS));
      }
      __syncwarp();
    }
  }

  // Applies the epilogue's expression to the quad that starts at `value`.
  DEVICE void finish_quad(Sum* result, const Quad& quad, int atom, int value, const Sum* staged = nullptr) const {
    Sum sides[4][SIDE_SLOTS];
    static_for<SIDES>([&]<int S>() {
      const auto& mine = static_cast<const Held<S>&>(held).at;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Sum& side = sides[i][S];
        if constexpr (Side<S>::access == Access::staged) side = staged[i];
        else if constexpr (Side<S>::access == Access::gate) side = quad.at[HALVES - 1][i];
        else if constexpr (Side<S>::access == Access::gathered)
          side = convert<f32>(load_side<S>(p, origin, row(atom, value + i), column(value + i)));
        else if constexpr (Side<S>::access == Access::per_row) side = convert<f32>(mine[2 * atom + i / 2]);
        else if (i < 2)
          side = __shfl_sync(~0u, convert<f32>(mine[sum_column(0, value) / 64 * 2 + i]), column(value) % 64 / 2);
        else side = sides[i - 2][S];
      }
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) result[i] = finish(quad.at[0][i], sides[i], p.scalars);
  }

  DEVICE void finish_and_store_quad(const Quad& quad, int atom, int value) const {
    Sum result[4];
    finish_quad(result, quad, atom, value);
    store_run<2>(p, origin, row(atom, value), column(value), result);
    store_run<2>(p, origin, row(atom, value + 2), column(value), result + 2);
  }

  DEVICE void store_directly(const Accumulators& acc) const {
#pragma unroll
    for (int i = 0; i < ATOMS * QUADS; ++i)
      finish_and_store_quad({acc, i / QUADS, i % QUADS * 4}, i / QUADS, i % QUADS * 4);
  }

  // Quads are dealt out to the cluster's blocks. Each adds up its own in order of rank, so the bits never vary.
  DEVICE void reduce_and_store(const Accumulators& acc, int rank) const {
    constexpr int ALL = ATOMS * QUADS, STRIP = 32 * CONSUMER_WARPS * 16;
    const auto inbox = [&](int quad, int sender, int half) {
      return smem.base + ((quad / SPLIT_K * HALVES + half) * SPLIT_K + sender) * STRIP + threadIdx.x * 16;
    };
    const Barrier landed = smem.landed(0);
    if (threadIdx.x == 0) landed.arrive_expecting((ALL + SPLIT_K - 1 - rank) / SPLIT_K * SPLIT_K * HALVES * STRIP);
#pragma unroll
    for (int i = 0; i < ALL; ++i)
#pragma unroll
      for (int half = 0; half < HALVES; ++half)
        cluster::send(inbox(i, rank, half), landed.address, i % SPLIT_K, Quad(acc, i / QUADS, i % QUADS * 4).at[half]);
    landed.wait(0);
#pragma unroll
    for (int i = 0; i < ALL; ++i) {
      if (i % SPLIT_K != rank) continue;
      Quad quad;
#pragma unroll
      for (int part = 0; part < SPLIT_K * HALVES; ++part) {
        const auto given = shared_at<Vector<Accumulator, 4>>(inbox(i, part / HALVES, part % HALVES));
#pragma unroll
        for (int j = 0; j < 4; ++j) quad.at[part % HALVES][j] += given.at[j];
      }
      finish_and_store_quad(quad, i / QUADS, i % QUADS * 4);
    }
  }

  // Finishes two quads, sixteen columns, and leaves them in a slot. `first` is their first value within it.
  template <class T>
  DEVICE void finish_into_slot(u32 address, const Accumulators& acc, int atom, int value, int first) const {
    Sum staged[8], values[8];
    if constexpr (sizeof(T) == 2) {
      // Lane l gives the address of row l % 8 of matrix l / 8: where thread 4 * (l % 8) keeps that pair.
      const int holder = lane % 8 * 4, pair = lane / 8 * 2;
      address += slot_offset(sum_row(holder, pair), sum_column(holder, pair) + sum_column(0, first));
      u32 pairs[4];
      if constexpr (STAGED) {
        load_matrices(address, pairs);
#pragma unroll
        for (int i = 0; i < 8; ++i) staged[i] = unpack<T>(pairs[i / 2], i % 2);
      }
      finish_quad(values, {acc, atom, value}, atom, value, staged);
      finish_quad(values + 4, {acc, atom, value + 4}, atom, value + 4, staged + 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = pack<T>(values[2 * i], values[2 * i + 1]);
      store_matrices(address, pairs);
    } else {
      const auto cell = [&](int i) -> auto& {
        return shared_at<Vector<T, 2>>(address + slot_offset(sum_row(lane, i), sum_column(lane, first + i)));
      };
#pragma unroll
      for (int i = 0; i < 8 * STAGED; ++i) staged[i] = Sum(cell(i / 2 * 2).at[i % 2]);
      finish_quad(values, {acc, atom, value}, atom, value, staged);
      finish_quad(values + 4, {acc, atom, value + 4}, atom, value + 4, staged + 4);
#pragma unroll
      for (int i = 0; i < 8; i += 2) cell(i) = {T(values[i]), T(values[i + 1])};
    }
  }

  // For outputs that TMA cannot address: adjacent lanes store adjacent elements.
  DEVICE void copy_out(u32 address, int atom, int chunk) const {
    constexpr int ACROSS = SLOT_COLUMNS < 32 ? SLOT_COLUMNS : 32, DOWN = 32 / ACROSS;
    const int top = warp_row(atom), left = chunk * SLOT_COLUMNS + lane % ACROSS;
    Output* to = element<Output>(p, p.out, origin, top + lane / ACROSS, left);
#pragma unroll 8
    for (int r = lane / ACROSS; r < lane / ACROSS + 16; r += DOWN, to += DOWN * p.out.row)
#pragma unroll
      for (int c = 0; c < SLOT_COLUMNS; c += ACROSS) {
        const Output value = shared_at<Output>(address + slot_offset(r, c + lane % ACROSS));
        if (in_bounds(p, origin, top + r, left + c)) to[c * p.out.column] = value;
      }
  }

  DEVICE void store_through_slots(const Accumulators& acc) {
    constexpr int CHUNK_VALUES = VALUES / CHUNKS;
    if constexpr (STAGED) smem.landed(warp).wait(staged_parity), staged_parity ^= 1;
#pragma unroll
    for (int i = 0; i < ATOMS * CHUNKS; ++i) {
      const int atom = i / CHUNKS, chunk = i % CHUNKS;
      const u32 address = slot_address(slot);
      slot = slot + 1 == SLOTS ? 0 : slot + 1;
      if constexpr (TMA_STORE && !STAGED)
        if (elect_one()) tma::wait_for_stores<SLOTS - 1>();
      __syncwarp();
#pragma unroll
      for (int first = 0; first < CHUNK_VALUES; first += 8)
        finish_into_slot<Output>(address, acc, atom, chunk * CHUNK_VALUES + first, first);
      if constexpr (TMA_STORE) tma::fence();
      __syncwarp();
      if constexpr (!TMA_STORE) {
        copy_out(address, atom, chunk);
#ifdef EXPERTS
      } else if (origin.row + warp_row(atom) + 16 > origin.end) {
        copy_lines<SLOT_COLUMNS>(address, 0, warp_row(atom), chunk * SLOT_COLUMNS);
#endif
      } else if (elect_one()) {
        if (PATCH_BYTES || in_bounds(p, origin, warp_row(atom), chunk * SLOT_COLUMNS))
          tma::store(address, p.out_map, slot_box(atom, chunk));
        tma::commit_stores();
      }
    }
  }

  // Finishes sixteen columns, or the tile's last eight, and leaves them transposed at `first` in a column slot.
  template <class T>
  DEVICE void finish_into_column_slot(u32 address, const Accumulators& acc, int atom, int column, int first) {
    u32 pairs[4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int value = column / 2 + 4 * half;
      if (value >= VALUES) break;
      Sum values[4];
      finish_quad(values, {acc, atom, value}, atom, value);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (ADJACENT_ROWS)
          shared_at<u32>(address + slot_offset(sum_row(thread, 0), first + sum_column(thread, 4 * half + i))) =
              pack<T>(values[i], values[i + 2]);
        else pairs[2 * half + i] = pack<T>(values[2 * i], values[2 * i + 1]);
      }
    }
    if constexpr (ADJACENT_ROWS) return;
    // Lane l gives the address of column l % 8 of matrix l / 8. The matrices go down, and then across.
    address += slot_offset(warp % 4 * 16 + lane / 8 % 2 * 8, first + lane / 16 * 8 + lane % 8);
    store_matrices_transposed(address, pairs);
  }

  // Each warp has TMA store sixteen of a slot's columns.
  template <class T> DEVICE void store_through_column_slots(const Accumulators& acc) {
    constexpr int BOX_COLUMNS = BLOCK_N % 16 ? 8 : 16;
#pragma unroll
    for (int i = 0; i < ATOMS * CHUNKS; ++i) {
      const int atom = i / CHUNKS, left = i % CHUNKS * SLOT_COLUMNS, top = first_row + 64 * atom;
      const u32 address = smem.base + (warp / 4 * COLUMN_SLOTS + slot) * SLOT_BYTES;
      slot = slot + 1 == COLUMN_SLOTS ? 0 : slot + 1;
      if (elect_one()) tma::wait_for_stores<COLUMN_SLOTS - 1>();
      __syncwarp();
      sync_warpgroup(warp / 4);
#pragma unroll
      for (int first = 0; first < min(SLOT_COLUMNS, BLOCK_N - left); first += 16)
        finish_into_column_slot<T>(address, acc, atom, left + first, first);
      tma::fence();
      sync_warpgroup(warp / 4);
#ifdef EXPERTS
      if (origin.column + left + warp % 4 * 16 + 16 > origin.end) {
        copy_lines<64>(address, warp % 4 * 16, top, left);
        continue;
      }
#endif
      if (elect_one()) {
#pragma unroll
        for (int box = 0; box < 16; box += BOX_COLUMNS) {
          const int first = warp % 4 * 16 + box;
          if (left + first < BLOCK_N && in_bounds(p, origin, top, left + first))
            tma::store(address + slot_offset(0, first), p.out_map,
                       {origin.row + top, origin.column + left + first, AMONG_EXPERTS ? 0 : origin.inner, origin.outer});
        }
        tma::commit_stores();
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void drain() const {
    if constexpr (TMA_STORE)
      if (elect_one()) tma::wait_for_stores<0>();
  }
};
