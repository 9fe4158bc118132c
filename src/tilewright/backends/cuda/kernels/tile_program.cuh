// What the kernels that are printed from tile programs share. A tile in registers is an array [rows][columns]
// of a thread's own elements, whose positions `row` and `column` give.
//
// Roles
//   consumers  warpgroups: evaluate the program, and share each tile by rows
//   producer   the last warpgroup: fills the rings, through TMA or with copies by all its threads
//
// Barriers
//   full[stage]    the producer has arrived, and the stage's bytes have landed
//   empty[stage]   every consumer's warp, in every block that the stage is multicast to, is done with it
//   named 1        the consumers' meeting
//   named 8 + n    it is the turn of consumer n to issue products
#pragma once
#include "async_copy.cuh"
#include "matrices.cuh"
#include "sm90.cuh"

#define UNROLL _Pragma("unroll")

// As in Python. By zero, both are zero.
template <class T> DEVICE T modulo(T x, T y) {
  const T rest = y && y != -1 ? x % y : 0;
  return rest && (rest ^ y) < 0 ? rest + y : rest;
}
DEVICE i64 floor_divide(i64 x, i64 y) {
  const i64 rest = exact::remainder(x, y);
  return exact::quotient(x, y) - (rest && (rest ^ y) < 0);
}

// How many of a tile's indices lie before its loop's stop.
DEVICE int count_of(i64 start, i64 stop, int block) { return start < stop ? min(u64(stop) - start, u64(block)) : 0; }
DEVICE int count_of(i32 start, i32 stop, int block) { return start < stop ? min(u32(stop) - start, u32(block)) : 0; }

// The bits of a few adjacent elements.
struct Packet {
  u32 words[4];

  template <class T> DEVICE auto element(int index) const {
    const u32 word = words[index * sizeof(T) / 4];
    if constexpr (is_same<T, f32>) return __uint_as_float(word);
    else if constexpr (is_same<T, bf16>) return __uint_as_float(index % 2 ? word & 0xffff0000 : word << 16);
    else if constexpr (is_same<T, f16>) return unpack<T>(word, index % 2);
    else if constexpr (is_same<T, i64>) return i64(u64(words[2 * index + 1]) << 32 | word);
    else return T(word >> index * sizeof(T) % 4 * 8);
  }
  template <bool SIGNED> DEVICE int nibble(int index) const {
    const u32 highest = words[index / 8] << 28 - index % 8 * 4;
    return SIGNED ? int(highest) >> 28 : highest >> 28;
  }
};

// With no branch, so that many can be under way at once.
template <int BYTES> DEVICE Packet load_or_zero(const void* from, bool inside) {
  Packet packet{};
#define LOAD(what)                                                                                               \
  asm volatile("{\n\t.reg .pred inside;\n\tsetp.ne.u32 inside, %5, 0;\n\t@inside ld.global." what ", [%4];\n\t}" \
               : "+r"(packet.words[0]), "+r"(packet.words[1]), "+r"(packet.words[2]), "+r"(packet.words[3])      \
               : "l"(from), "r"(u32(inside)))
  if (BYTES == 16) LOAD("v4.b32 {%0, %1, %2, %3}");
  if (BYTES == 8) LOAD("v2.b32 {%0, %1}");
  if (BYTES == 4) LOAD("b32 %0");
  if (BYTES == 2) LOAD("u16 %0");
  if (BYTES == 1) LOAD("u8 %0");
#undef LOAD
  return packet;
}

template <int BYTES> DEVICE Packet load_shared(u32 from) {
  if (BYTES == 1) return {shared_at<u8>(from)};
  if (BYTES == 2) return {shared_at<u16>(from)};
  if (BYTES == 4) return {shared_at<u32>(from)};
  const auto [low, high] = shared_at<uint2>(from);
  if (BYTES == 8) return {low, high};
  const auto [third, fourth] = shared_at<uint2>(from + 8);
  return {low, high, third, fourth};
}

template <class T, int N, class From> DEVICE Vector<T, N> narrowed(const From* values) {
  Vector<T, N> vector;
  if constexpr (sizeof(T) == 2 && N > 1) {
    UNROLL for (int i = 0; i < N; i += 2) {
      const u32 pair = pack<T>(values[i], values[i + 1]);
      vector.at[i] = {u16(pair)}, vector.at[i + 1] = {u16(pair >> 16)};
    }
  } else {
    UNROLL for (int i = 0; i < N; ++i) vector.at[i] = convert<T>(values[i]);
  }
  return vector;
}

// ptxas moves arithmetic across anything but a branch. This one is never taken.
DEVICE void end_basic_block(int not_negative) {
  while (not_negative < 0) asm volatile("nanosleep.u32 1;");
}

DEVICE void consumers_meet() { asm volatile("bar.sync 1, %0;" : : "n"(CONSUMER_THREADS) : "memory"); }
DEVICE void take_turn(int consumer) { asm volatile("bar.sync %0, 256;" : : "r"(8 + consumer) : "memory"); }
DEVICE void give_turn(int consumer) {
  asm volatile("bar.arrive %0, 256;" : : "r"(8 + (consumer + 1) % (CONSUMER_THREADS / 128)) : "memory");
}

// One worker's view of a ring. Its cursors run on across tiles, so the next tile's loads overlap this one's stores.
template <int STAGES, int PITCH, int SHARERS> struct Ring {
  u32 base, barriers;
  u32 stage = STAGES - 1, phase = 1;  // of the last that was acquired, or waited for
  u32 oldest = 0;                     // the next to release

  DEVICE u32 address() const { return base + stage * PITCH; }
  DEVICE Barrier full() const { return {barriers + 8 * stage}; }
  DEVICE Barrier empty(u32 index) const { return {barriers + 8 * (STAGES + index)}; }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }

  DEVICE void init(u32 producers) const {
    Barrier{barriers}.init<STAGES>(producers);
    empty(0).template init<STAGES>(CONSUMER_THREADS / 32 * SHARERS);
  }
  DEVICE void acquire() { advance(), empty(stage).wait(phase ^ 1); }
  DEVICE void wait() { advance(), full().wait(phase); }
  DEVICE void release() {
    const int lane = threadIdx.x % 32;
    if constexpr (SHARERS > 1) {
      if (lane < SHARERS) empty(oldest).arrive_at_rank(lane);
    } else if (lane == 0) {
      empty(oldest).arrive();
    }
    if (++oldest == STAGES) oldest = 0;
  }
  // A block must not end while its peer may still signal it.
  DEVICE void outlast_readers() {
    for (int i = 0; i < STAGES; ++i) acquire();
  }
  // Twice: once this thread's copies have landed, and now for its stores.
  DEVICE void arrive_after_copies() const { full().arrive_after_copies(), full().arrive(); }
};

// An operand of a product in shared memory, indexed by its row or column `mn` and by k.
template <class Tile, bool K_MAJOR, u64 DESCRIPTOR> struct Factor {
  using Element = typename Tile::Element;
  u32 base;

  DEVICE u32 address(u32 mn, u32 k) const { return base + (K_MAJOR ? Tile::offset(mn, k) : Tile::offset(k, mn)); }
  DEVICE static u32 plain(u32 mn, u32 k) { return K_MAJOR ? Tile::plain(mn, k) : Tile::plain(k, mn); }

  // It counts in 16 bytes, with the address in its low bits. Only `first` is not known when compiling.
  DEVICE u64 descriptor(u32 first, u32 mn, u32 k) const {
    return DESCRIPTOR + u32(((base + plain(first, 0) & 0x3ffff) >> 4) + plain(mn, k) / 16);
  }

  // 16 × 16 elements, as mma.sync takes those of a, or those of b for two instructions.
  template <bool IS_A> DEVICE void fetch(u32 mn, u32 k, u32* pairs) const {
    const u32 line = threadIdx.x % 8, low = threadIdx.x & 8, high = threadIdx.x / 2 & 8;
    mn += IS_A ? low : high, k += IS_A ? high : low;
    load_matrices<!K_MAJOR>(K_MAJOR ? address(mn + line, k) : address(mn, k + line), pairs);
  }

  // Zeroes it from `depth` on. The consumers share the work.
  template <int EXTENT, int DEPTH> DEVICE void scrub(int depth) const {
    constexpr int RUN = K_MAJOR ? 1 : 16 / sizeof(Element), RUNS = EXTENT / RUN;
    for (int at = depth * RUNS + threadIdx.x; at < DEPTH * RUNS; at += CONSUMER_THREADS)
      shared_at<Vector<Element, RUN>>(address(at % RUNS * RUN, at / RUNS)) = {};
  }
};

template <int ROWS, int COLUMNS> DEVICE void pin(u32 (&pairs)[ROWS][COLUMNS]) {
  UNROLL for (int i = 0; i < ROWS * COLUMNS; ++i) asm volatile("" : "+r"(pairs[i / COLUMNS][i % COLUMNS])::"memory");
}

// Each warp sends its 16 rows to TMA through slots of its own, so no warp waits for another.
template <class Slot, int SLOTS, int COLUMNS, class Value>
DEVICE void send_through_slot(u32 slots, u32& turn, const Value* upper, const Value* lower, int first,
                              const TensorMap& map, int4 at) {
  using T = typename Slot::Element;
  const u32 lane = threadIdx.x % 32, slot = slots + turn++ % SLOTS * SLOT_PITCH;
  if (lane == 0) tma::wait_for_stores<SLOTS - 1>();
  __syncwarp();
  UNROLL for (int column = 0; column < COLUMNS; column += 16) {
    const Value *top = upper + (first + column) / 4, *bottom = lower + (first + column) / 4;
    if constexpr (sizeof(T) == 2) {
      const u32 pairs[] = {pack<T>(top[0], top[1]), pack<T>(bottom[0], bottom[1]), pack<T>(top[2], top[3]),
                           pack<T>(bottom[2], bottom[3])};
      store_matrices(slot + Slot::offset(lane % 16, column + lane / 16 * 8), pairs);
    } else {
      UNROLL for (int i = 0; i < 4; ++i)
        shared_at<Vector<T, 2>>(slot + Slot::offset(lane / 4 + i % 2 * 8, column + i / 2 * 8 + lane % 4 * 2)) =
            narrowed<T, 2>((i % 2 ? bottom : top) + i / 2 * 2);
    }
  }
  tma::fence();
  __syncwarp();
  if (lane == 0) tma::store(slot, map, at), tma::commit_stores();
}
