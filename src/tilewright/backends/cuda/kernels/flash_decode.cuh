// Attention for a few rows of queries, as in decoding, where the time is the latency or the bandwidth of the cache.
//
// A task is one head of keys in one sequence, and its rows are the queries of all the heads that share it. The warps
// of the task's blocks take steps of 16 keys in turn. Each has an online softmax and a cp.async ring of its own, so no
// warp waits for another. Scores are transposed: keys take the 16 rows of mma.sync, and queries its 8 columns.
//
// Partial results merge in a fixed order: a block's warps through shared memory, and then a task's blocks, which are a
// cluster. Each of those receives a slice of the columns from all, and writes it.
#pragma once
#include "async_copy.cuh"
#include "matrices.cuh"
#include "sm90.cuh"

#define UNROLL _Pragma("unroll")

constexpr int STEP = 16, THREADS = 32 * WARPS, PAIRS = VALUE_WIDTH / 2, SLICE = (PAIRS + SPLITS - 1) / SPLITS;
constexpr f32 LOWEST = -3.4028234663852886e38f;  // as a maximum before any key, it gives no NaN
#define HIDDEN __uint_as_float(0xff800000)

// A step's keys or values in shared memory. An odd count of 16-byte pieces to a row keeps ldmatrix free of conflicts.
template <int WIDTH, int PITCH> struct CacheTile {
  static constexpr int PIECES = (WIDTH + 15) / 16 * 2, BYTES = STEP * PITCH;

  // Calls move(offset in the tile, address, is inside) for this lane's pieces of the first `count` rows.
  template <class Move> static DEVICE void for_each_piece(const Input* from, i64 stride, int count, Move move) {
    constexpr int ACROSS = PIECES > 16 ? 32 : PIECES > 8 ? 16 : 8, DOWN = 32 / ACROSS;  // lanes
    const int row = threadIdx.x % 32 / ACROSS, piece = threadIdx.x % ACROSS;
    from += row * stride + 8 * piece, count = 8 * piece < WIDTH ? count - row : 0;
    if (piece >= PIECES) return;
    UNROLL for (int i = 0; i < STEP; i += DOWN) {
      move((row + i) * PITCH + 16 * piece, from, i < count);
      from += DOWN * stride;
    }
  }
};
using Keys = CacheTile<KEY_WIDTH, KEY_PITCH>;
using Values = CacheTile<VALUE_WIDTH, VALUE_PITCH>;
constexpr int STAGE_BYTES = Keys::BYTES + Values::BYTES;

// Past L1, which would keep what was read before the previous kernel ended.
template <class T> DEVICE T load_fresh(const void* tensor, i64 index) {
  const T* const from = static_cast<const T*>(tensor) + index;
  u64 bits;
  asm volatile("ld.global.cg.u%2 %0, [%1];" : "=l"(bits) : "l"(from), "n"(8 * sizeof(T)) : "memory");
  return reinterpret_cast<const T&>(bits);
}

struct Task {
  const Params& p;
  int batch, shared, part, length, diagonal, first_step, stop;

  struct Step {
    int page, count;  // without pages, the page is the sequence
  };

  DEVICE explicit Task(const Params& p) : p(p) {
    const auto [sequence, head] = p.key_heads.divide(blockIdx.x / SPLITS);
    batch = sequence, shared = head, part = blockIdx.x % SPLITS, length = p.keys;
    if constexpr (HAS_LENGTHS)
      length = min(max(i64(load_fresh<Length>(p.lengths, batch * p.lengths_strides[0])), i64(0)), i64(length));
    diagonal = TOP_LEFT ? 0 : length - p.queries;
    first_step = low(0) / STEP, stop = high(rows() - 1);
  }

  DEVICE int rows() const { return p.queries * GROUP; }
  // The keys that a row's window lets it see
  DEVICE int low(int row) const { return max(diagonal + row / GROUP - p.left, 0); }
  DEVICE int high(int row) const { return row < rows() ? min(diagonal + row / GROUP + p.right + 1, length) : 0; }
  DEVICE i64 offset(const i64* strides, int row) const {
    return batch * strides[0] + (shared * GROUP + row % GROUP) * strides[1] + row / GROUP * strides[2];
  }
  // Where this warp's step starts
  DEVICE int key(int turn) const { return (first_step + (turn * SPLITS + part) * WARPS + threadIdx.x / 32) * STEP; }

  DEVICE f32 bias(int row, int key) const {
    const i64 index = offset(p.mask_strides, min(row, rows() - 1)) + min(key, stop - 1) * p.mask_strides[3];
    return bias(static_cast<const Mask*>(p.mask)[index]);
  }

  static DEVICE f32 bias(Mask entry) {
    if (is_same<Mask, u8>) return convert<f32>(entry) ? 0 : HIDDEN;
    return convert<f32>(entry);
  }

  // Whole steps are read 16 bytes at a time: sequences may share a mask, and then all blocks ask L2 for the same lines.
  DEVICE bool sees_any(int row, int first) const {
    constexpr int ENTRIES = 16 / sizeof(Mask);
    bool sees = false;
    if (MASK_IS_ALIGNED) {
      if (first + STEP > stop) return true;
      const Mask* const from = static_cast<const Mask*>(p.mask) + offset(p.mask_strides, row) + first;
      UNROLL for (int i = 0; i < STEP; i += ENTRIES) {
        u64 bits[2];
        asm volatile("ld.global.cg.v2.u64 {%0, %1}, [%2];" : "=l"(bits[0]), "=l"(bits[1]) : "l"(from + i) : "memory");
        UNROLL for (int j = 0; j < ENTRIES; ++j) {
          const u64 entry = bits[j / (ENTRIES / 2)] >> j % (ENTRIES / 2) * 8 * sizeof(Mask);
          sees |= bias(reinterpret_cast<const Mask&>(entry)) != HIDDEN;
        }
      }
    } else {
      UNROLL for (int i = 0; i < STEP; ++i) sees |= bias(row, first + i) != HIDDEN;
    }
    return sees;
  }

  // Each lane looks up one of the warp's next 32 steps. Returns those that are not wholly hidden, as bits.
  DEVICE u32 survey(int first_turn, Step& step) const {
    const int first = key(first_turn + threadIdx.x % 32);
    bool is_live = first < stop;
    step = {batch, min(stop - first, STEP)};
    if (HAS_PAGES && is_live) {
      const i64 entry = batch * p.pages_strides[0] + p.page_length.divide(first).quotient * p.pages_strides[1];
      const u64 page = load_fresh<Page>(p.pages, entry);
      step = {int(page), page < p.page_count ? step.count : 0};
    }
    if (HAS_MASK && is_live) {
      is_live = false;
      for (int row = 0; row < (MASK_HAS_ROWS ? rows() : 1); ++row) is_live |= sees_any(row, first);
    }
    return __ballot_sync(~0u, is_live);
  }

  // Takes the lowest step out of `live`, and moves this lane's pieces of it.
  template <class Move> DEVICE void fetch(int first_turn, u32& live, Step surveyed, Move move) const {
    if (!live) return;
    const int lane = __ffs(live) - 1, first = key(first_turn + lane);
    const int page = __shfl_sync(~0u, surveyed.page, lane), count = __shfl_sync(~0u, surveyed.count, lane);
    const int slot = HAS_PAGES ? p.page_length.divide(first).remainder : first;
    const auto start = [&](const void* cache, const i64* strides) {
      return static_cast<const Input*>(cache) + page * strides[0] + shared * strides[1] + slot * strides[2];
    };
    Keys::for_each_piece(start(p.k, p.k_strides), p.k_strides[2], count, move);
    Values::for_each_piece(start(p.v, p.v_strides), p.v_strides[2], count,
                           [&](u32 at, const void* from, bool inside) { move(Keys::BYTES + at, from, inside); });
    live &= live - 1;
  }
};

DEVICE u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// A warp's online softmax for eight rows. A lane has two of them, and every eighth key and column.
struct Softmax {
  int row, line = threadIdx.x % 32 / 4;
  u32 query[Keys::PIECES];
  f32 top[2] = {LOWEST, LOWEST}, total[2] = {}, acc[Values::PIECES / 2][4] = {};

  DEVICE void start(const Task& task, int first_row) {
    row = first_row + threadIdx.x % 4 * 2;
    const Input* const q = static_cast<const Input*>(task.p.q) + task.offset(task.p.q_strides, first_row + line);
    UNROLL for (int i = 0; i < Keys::PIECES; ++i) {
      const bool inside = first_row + line < task.rows() && 8 * i < KEY_WIDTH;
      query[i] = inside ? reinterpret_cast<const u32*>(q)[4 * i + threadIdx.x % 4] : 0;
    }
  }

  DEVICE void load_biases(const Task& task, int first_key, f32* biases) const {
    UNROLL for (int i = 0; i < 4; ++i) biases[i] = HAS_MASK ? task.bias(row + i % 2, first_key + line + i / 2 * 8) : 0;
  }

  DEVICE void attend(const Task& task, int first_key, const f32* biases, u32 stage) {
    const u32 lane = threadIdx.x % 32;
    u32 fragment[4];
    f32 scores[4] = {};
    UNROLL for (int i = 0; i < Keys::PIECES; i += 2) {
      load_matrices(stage + lane % 16 * KEY_PITCH + (i + lane / 16) * 16, fragment);
      mma(scores, fragment, query + i);
    }
    const f32 scale = __int_as_float(task.p.scale), softcap = __int_as_float(task.p.softcap);
    UNROLL for (int i = 0; i < 4; ++i) {
      const int key = first_key + line + i / 2 * 8;
      const f32 score = HAS_SOFTCAP ? softcap * quick::tanh(scores[i] * (scale / softcap)) : scores[i] * scale;
      const bool is_seen = key >= task.low(row + i % 2) && key < task.high(row + i % 2) && biases[i] != HIDDEN;
      scores[i] = is_seen ? score + biases[i] : HIDDEN;
    }
    f32 shrink[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      f32 highest = fmaxf(top[i], fmaxf(scores[i], scores[i + 2]));
      UNROLL for (int bit = 4; bit < 32; bit *= 2) highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, bit));
      shrink[i] = quick::exp(top[i] - highest), top[i] = highest;
      scores[i] = quick::exp(scores[i] - highest), scores[i + 2] = quick::exp(scores[i + 2] - highest);
      total[i] = total[i] * shrink[i] + (scores[i] + scores[i + 2]);
    }
    const u32 weights[] = {transposed(pack<Input>(scores[0], scores[1])),
                           transposed(pack<Input>(scores[2], scores[3]))};
    const u32 values = stage + Keys::BYTES + (lane % 8 + lane / 16 * 8) * VALUE_PITCH + lane / 8 % 2 * 16;
    UNROLL for (int tile = 0; tile < Values::PIECES / 2; ++tile) {
      load_matrices<true>(values + 32 * tile, fragment);
      UNROLL for (int i = 0; i < 4; ++i) acc[tile][i] *= shrink[i % 2];
      mma(acc[tile], fragment, weights);
    }
  }

  // A row of `partial` has its sums, and ends with its maximum and its total.
  DEVICE void leave(f32 (*partial)[PARTIAL_PITCH]) {
    UNROLL for (int i = 0; i < 2; ++i) {
      UNROLL for (int bit = 4; bit < 32; bit *= 2) total[i] += __shfl_xor_sync(~0u, total[i], bit);
      if (line == 0) partial[row + i][PARTIAL_PITCH - 2] = top[i], partial[row + i][PARTIAL_PITCH - 1] = total[i];
      UNROLL for (int j = 0; j < Values::PIECES; ++j) partial[row + i][8 * j + line] = acc[j / 2][j % 2 * 2 + i];
    }
  }
};

// Two adjacent columns of one row, with the row's maximum and total.
struct alignas(16) Partial {
  f32 top, total, sums[2];
};

template <int COUNT> DEVICE Partial merged(const Partial (&parts)[COUNT]) {
  Partial all{LOWEST};
  UNROLL for (const Partial& each : parts) all.top = fmaxf(all.top, each.top);
  UNROLL for (const Partial& each : parts) {
    const f32 share = quick::exp(each.top - all.top);
    all.total += each.total * share, all.sums[0] += each.sums[0] * share, all.sums[1] += each.sums[1] * share;
  }
  return all;
}

DEVICE void store(const Task& task, int row, int pair, const Partial& all) {
  const i64 step = task.p.out_strides[3];
  const f32 share = all.total == 0 ? 0 : quick::reciprocal(all.total);
  Output* const out = static_cast<Output*>(task.p.out) + task.offset(task.p.out_strides, row) + 2 * pair * step;
  out[0] = convert<Output>(all.sums[0] * share), out[step] = convert<Output>(all.sums[1] * share);
}

// What the blocks of a task send to one of them. Its barrier comes first.
struct Inbox {
  Barrier landed;

  DEVICE u32 slot(int row, int pair, int sender) const {
    return landed.address + sizeof(Partial) * (1 + (row * SPLITS + sender) * SLICE + pair);
  }
  DEVICE void send(const Task& task, int row, int pair, const Partial& own) const {
    cluster::send(slot(row, pair % SLICE, task.part), landed.address, pair / SLICE, &own.top);
  }
  DEVICE void merge_and_store(const Task& task) const {
    const int first = task.part * SLICE, pairs = min(max(PAIRS - first, 0), SLICE);
    if (threadIdx.x == 0) landed.arrive_expecting(task.rows() * pairs * SPLITS * sizeof(Partial));
    for (int item = threadIdx.x; item < task.rows() * SLICE; item += THREADS) {
      const int row = item / SLICE, pair = item % SLICE;
      Partial parts[SPLITS];
      landed.wait(0);
      UNROLL for (int i = 0; i < SPLITS; ++i) parts[i] = shared_at<Partial>(slot(row, pair, i));
      if (pair < pairs) store(task, row, first + pair, merged(parts));
    }
  }
};

DEVICE void finish(const Task& task, const char* memory, Inbox inbox) {
  for (int item = threadIdx.x; item < task.rows() * PAIRS; item += THREADS) {
    const int row = item / PAIRS, pair = item % PAIRS;
    Partial parts[WARPS];
    UNROLL for (int warp = 0; warp < WARPS; ++warp) {
      const auto* const pairs = reinterpret_cast<const float2*>(memory + warp * WARP_BYTES) + row * PARTIAL_PITCH / 2;
      const float2 statistics = pairs[PARTIAL_PITCH / 2 - 1], sums = pairs[pair];
      parts[warp] = {statistics.x, statistics.y, {sums.x, sums.y}};
    }
    if (SPLITS > 1) inbox.send(task, row, pair, merged(parts));
    else store(task, row, pair, merged(parts));
  }
  if (SPLITS > 1) inbox.merge_and_store(task);
}

// The cache is read once, so its lines should leave L2 first. Asking for whole lines gains another 2% of bandwidth.
DEVICE void stream_piece(u32 to, const void* from, bool wanted) {
#define COPY(hint)                                                                                   \
  asm volatile("{\n\t.reg .pred skip;\n\t.reg .b64 policy;\n\tsetp.eq.u32 skip, %2, 0;\n\t"          \
               "createpolicy.fractional.L2::evict_first.b64 policy;\n\t"                             \
               "cp.async.cg.shared.global.L2::cache_hint" hint " [%0], [%1], 16, skip, policy;\n\t}" \
               :                                                                                     \
               : "r"(to), "l"(from), "r"(u32(wanted))                                                \
               : "memory")
  if (KEY_WIDTH % 64 || VALUE_WIDTH % 64) COPY("");
  else COPY(".L2::128B");
#undef COPY
}

// The previous kernel may still be writing the lengths, pages or mask. A wrong guess only warms the wrong lines.
DEVICE void warm_cache(const Params& p) {
  const Task task(p);
  Task::Step surveyed;
  u32 live = task.survey(0, surveyed);
  task.fetch(0, live, surveyed, [](u32, const void* from, bool inside) {
    if (inside) asm volatile("prefetch.global.L2 [%0];" : : "l"(from));
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) flash_decode(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) char memory[];
  char* const own_memory = memory + threadIdx.x / 32 * WARP_BYTES;
  const u32 ring = __cvta_generic_to_shared(own_memory);
  const Inbox inbox{u32(__cvta_generic_to_shared(memory + WARPS * WARP_BYTES))};
  if (SPLITS > 1) {
    if (threadIdx.x < 32) inbox.landed.init<1>(1);
    offer_barriers<SPLITS>();
  }
  if (!HAS_MASK || MASK_IS_ALIGNED) warm_cache(p);  // any other mask is read through L1
  if (SPLITS > 1) await_barriers<SPLITS>();
  wait_for_previous_kernel();

  const Task task(p);
  Softmax tiles[ROW_TILES];
  UNROLL for (int i = 0; i < ROW_TILES; ++i) tiles[i].start(task, 8 * i);
  for (int first_turn = 0; task.key(first_turn) < task.stop; first_turn += 32) {
    Task::Step surveyed;
    u32 live = task.survey(first_turn, surveyed), unfetched = live;
    const auto fill = [&](int stage) {
      task.fetch(first_turn, unfetched, surveyed, [&](u32 at, const void* from, bool inside) {
        stream_piece(ring + stage * STAGE_BYTES + at, from, inside);
      });
      commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) fill(stage);
    for (int stage = 0; live; live &= live - 1, stage = stage == STAGES - 1 ? 0 : stage + 1) {
      const int first_key = task.key(first_turn + __ffs(live) - 1);
      const u32 landed = ring + stage * STAGE_BYTES;
      f32 biases[ROW_TILES][4];
      UNROLL for (int i = 0; i < ROW_TILES; ++i) tiles[i].load_biases(task, first_key, biases[i]);
      wait_for_own_copies<STAGES - 1>();
      __syncwarp();
      UNROLL for (int i = 0; i < ROW_TILES; ++i) tiles[i].attend(task, first_key, biases[i], landed);
      __syncwarp();
      fill(stage);
    }
  }
  UNROLL for (Softmax& tile : tiles) tile.leave(reinterpret_cast<f32(*)[PARTIAL_PITCH]>(own_memory));
  __syncthreads();
  finish(task, memory, inbox);
}
