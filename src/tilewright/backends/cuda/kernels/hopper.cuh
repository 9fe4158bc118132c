// The persistent, warp-specialised contraction kernel.
//
// Roles
//   producer   one thread of the last warp: fills the ring's stages through TMA
//   consumers  warpgroups: multiply with wgmma and run the epilogue. They share each tile by rows, or,
//              under PINGPONG, take tiles in turn, so that one's epilogue hides behind the other's wgmmas.
// A cluster of GROUP_M × GROUP_N blocks takes adjacent tiles. Each block loads its part of a shared operand
// and multicasts it. A cluster of SPLIT_K blocks instead shares the depth of one tile, as do the blocks of a
// SHARDED launch. Under STREAM_K, only the last wave's tiles are shared. A RESIDENT b is loaded once, and the ring
// then holds only a.
//
// Variants, which combine
//   PROMOTED   each stage is summed alone and then added to fp32 totals: fp8, and scales for blocks (SCALED)
//   CODED      a is quantised weights, which are expanded in registers
//   EXPERTS    each matrix of weights meets a run of the tokens. Tokens are rows or, under SWAP, columns
//   HALVES     two matrices of weights meet the same tokens, and the epilogue reads the sums of both
//   QUANTIZES  the output is fp8 or int8, with a scale for each row and 128 columns
//
// Barriers
//   full[stage]    the stage has landed: the producer's arrival, and the bytes from this block and its peers
//   empty[stage]   every warp that reads the stage, in every block that it is multicast to, is done
//   turn[consumer] the other consumer has issued its tile's last wgmma
//   landed[warp]   the warp's staged tensor, or (for warp 0) the peers' partial sums, are here
#pragma once
#include "matrices.cuh"
#include "rasterisation.cuh"
#include "output.cuh"
#include "shards.cuh"
#include "sm90.cuh"

constexpr int SHARERS = GROUP_M * GROUP_N, CLUSTER = SHARERS * SPLIT_K;
constexpr int CONSUMER_WARPS = 4 * CONSUMERS, TILE_WARPS = PINGPONG ? 4 : CONSUMER_WARPS;
using Accumulators = Accumulator[HALVES * ATOMS][VALUES];  // a gate's atoms follow the others

extern __shared__ __align__(1024) char memory[];

// One block's shared memory.
struct Shared {
  u32 base;

  DEVICE u32 stage(int index) const { return base + RING_OFFSET + index * STAGE_PITCH; }
  DEVICE u32 b_tile(int index, int step) const {
    return RESIDENT ? base + WEIGHTS_OFFSET + step * TAPS * B::BYTES : stage(index) + A::HALVES * A::BYTES;
  }
  DEVICE Barrier full(int stage) const { return barrier(stage); }
  DEVICE Barrier empty(int stage) const { return barrier(STAGES + stage); }
  DEVICE Barrier turn(int consumer) const { return barrier(2 * STAGES + consumer); }
  DEVICE Barrier landed(int warp) const { return barrier(2 * STAGES + 2 + warp); }
  DEVICE Barrier barrier(int index) const { return {base + BARRIERS_OFFSET + 8 * index}; }
  static_assert(2 * STAGES + 2 + CONSUMER_WARPS == BARRIERS);
};

// A position in the ring. It runs on across tiles, so the next tile's loads overlap this one's epilogue.
struct Cursor {
  u32 stage = 0, phase = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
  DEVICE void skip(u32 steps) {
    phase ^= (stage + steps) / STAGES & 1;
    stage = (stage + steps) % STAGES;
  }
};

#ifdef EXPERTS
#include "hopper_experts.cuh"
#endif

// A range of one tile's steps along k. A helper's piece has the number of its donation.
struct Piece {
  int tile, first_step, steps, donation = -1;
};

// A block's share of the work: every `stride`th tile up to `end`. A helper's donations come first, as the
// negative items ~0, ~1 and so on.
struct Share {
  int rank, first_item, first_tile, stride, end, first_step, steps;

  DEVICE explicit Share(const Params& p)
      : rank(blockIdx.x % CLUSTER), first_tile(blockIdx.x / CLUSTER), stride(gridDim.x / CLUSTER), end(p.tiles) {
#ifdef EXPERTS
    end = routing::tiles(p);
#endif
#ifdef PATCHES
    // A block keeps one group's filters, and so takes only that group's tiles.
    const auto [member, group] = p.inner_batch.divide(blockIdx.x);
    first_tile = group * p.tiles_in_matrix.value + member;
    stride = p.inner_batch.divide(gridDim.x).quotient;
    end = (group + 1) * p.tiles_in_matrix.value;
#endif
    first_item = first_tile;
#ifdef STREAM_K
    first_tile = stride - 1 - first_tile;  // so that the last wave's tiles fall to the last clusters
    first_item = first_item < p.helpers ? ~first_item : first_tile;
#endif
    const auto [first, count] = steps_of(p, locate(p, first_tile));
    const int part = rank / SHARERS;
    first_step = first + part * count / SPLIT_K;
    steps = first + (part + 1) * count / SPLIT_K - first_step;
  }

  DEVICE int after(const Params& p, int item) const {
#ifdef STREAM_K
    if (item < 0) return ~item + p.helpers < p.donated ? item - p.helpers : first_tile;
#endif
    return item + stride;
  }

  DEVICE Piece piece(const Params& p, int item) const {
#ifdef STREAM_K
    if (item < 0) {
      const auto [part, tile] = p.last_wave.divide(~item);
      return {p.whole_tiles + tile, steps - p.left_steps + part * p.piece_steps, p.piece_steps, ~item};
    }
    if (item >= p.whole_tiles) return {item, 0, steps - p.left_steps};
#endif
    return {item, first_step, steps};
  }

  DEVICE int rank_m() const { return rank % GROUP_M; }
  DEVICE int rank_n() const { return rank / GROUP_M % GROUP_N; }

  DEVICE Origin locate(const Params& p, int tile) const {
#ifdef EXPERTS
    const auto [outer, inner, row, column, last] = routing::locate(p, tile);
#else
    const auto [outer, inner, row, column, last] = origin_of<GROUP_M * BLOCK_M, GROUP_N * BLOCK_N>(p, tile);
#endif
    return {outer, inner, row + rank_m() * BLOCK_M, column + rank_n() * BLOCK_N, last};
  }
};

#include "hopper_producer.cuh"
#include "hopper_epilogue.cuh"
#ifdef QUANTIZES
#include "hopper_quantizer.cuh"
#endif
#ifdef STREAM_K
#include "hopper_stream_k.cuh"
#endif

// A descriptor counts in 16 bytes, with the address in its low bits.
template <class Tile> DEVICE u64 descriptor(u32 address) { return Tile::DESCRIPTOR | (address & 0x3ffff) >> 4; }

// From a consumer's first row to one of its atoms.
DEVICE constexpr int a_offset(int atom, int k, int tap = 0) {
  return atom / ATOMS % A::HALVES * A::BYTES + A::offset(64 * (atom % ATOMS), k, tap);
}

#if defined CODED
#include "hopper_codes.cuh"
#elif defined PROMOTED
#include "hopper_promotion.cuh"
#else
// Issues one stage's wgmmas.
DEVICE void multiply(Accumulators& acc, Shared smem, int stage, int step, int first_row) {
  const u64 a = descriptor<A>(smem.stage(stage) + A::offset(first_row, 0, 0));
  const u64 b = descriptor<B>(smem.b_tile(stage, step));
  wgmma::begin();
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap)
#pragma unroll
    for (int k = 0; k < BLOCK_K; k += 32 / sizeof(Input))
#pragma unroll
      for (int atom = 0; atom < A::HALVES * ATOMS; ++atom)  // one instruction spans both halves of b
        mma(acc[atom], acc[atom + (B::HALVES - 1) * ATOMS], a + a_offset(atom, k, tap) / 16,
            b + (tap * B::BYTES + B::offset(0, k, 0)) / 16, step > 0 || tap || k);
  wgmma::commit();
}
#endif

DEVICE void consume(const Params& p, Shared smem, const Share& share, int warp) {
  const int consumer = warp / 4, lane = threadIdx.x % 32;
  const int first_row = PINGPONG ? 0 : consumer * 64 * ATOMS;
  const auto release = [&](int stage) {
    if constexpr (SHARERS > 1) {
      if (lane < SHARERS) smem.empty(stage).arrive_at_rank(lane);
    } else if (lane == 0) {
      smem.empty(stage).arrive();
    }
  };
  Epilogue epilogue(p, smem, warp, first_row);
  Cursor cursor;
  u32 turn_parity = consumer == 0;
  if (PINGPONG && consumer == 1) cursor.skip(share.steps);
  // Only the epilogue's tensors are read ahead of the first stage, which the producer has waited for.
  if constexpr (SIDES) wait_for_previous_kernel();

  for (int item = share.first_item + PINGPONG * consumer * share.stride; item < share.end;
       item = share.after(p, item) + PINGPONG * share.stride) {
    const Piece piece = share.piece(p, item);
    epilogue.start(share.locate(p, piece.tile));
    if (AMONG_EXPERTS && !PINGPONG && !in_bounds(p, epilogue.origin, first_row, 0)) {
      // This warpgroup's rows lie past the expert's, so it leaves the tensor cores to the others.
#pragma unroll 1
      for (int step = 0; step < piece.steps; ++step, cursor.advance())
        smem.full(cursor.stage).wait(cursor.phase), release(cursor.stage);
      continue;
    }

#ifdef PROMOTED
    Accumulators acc = {};
    add_stages(acc, smem, cursor, piece.steps, first_row, [&](int step) {
      __syncwarp();  // as the lanes read their scales from the stage
      release(cursor.stage);
      if (step == 0 && piece.donation < 0) epilogue.fetch_staged();
    });
#else
    Accumulators acc;
    if constexpr (PINGPONG) smem.turn(consumer).wait(turn_parity), turn_parity ^= 1;
    smem.full(cursor.stage).wait(cursor.phase);
    multiply(acc, smem, cursor.stage, 0, first_row);
    if (piece.donation < 0) epilogue.fetch_staged();
#pragma unroll 1
    for (int step = 1; step < piece.steps; ++step) {
      // One stage's wgmmas stay in flight, so the stage before is the one to release.
      const int previous = cursor.stage;
      cursor.advance();
      smem.full(cursor.stage).wait(cursor.phase);
      multiply(acc, smem, cursor.stage, step, first_row);
      wgmma::wait<1>();
      release(previous);
    }
    if (PINGPONG && lane == 0) smem.turn(1 - consumer).arrive();
    wgmma::wait<0>();
    wgmma::pin(acc);
    release(cursor.stage);
    cursor.skip(PINGPONG ? share.steps + 1 : 1);
#endif

#ifdef STREAM_K
    if (!settle(p, acc, piece, share.rank, warp)) continue;
#endif
#ifdef QUANTIZES
    quantize_and_store(epilogue, acc);
#else
    if constexpr (SPLIT_K > 1) epilogue.reduce_and_store(acc, share.rank);
    else if constexpr (COLUMN_SLOTS > 0) epilogue.store_through_column_slots<Output>(acc);
    else if constexpr (SLOTS > 0) epilogue.store_through_slots(acc);
    else epilogue.store_directly(acc);
#endif
  }
  epilogue.drain();
}

// The consumers' first warps share this out, as the launch's first load waits for it.
DEVICE void set_up(const Params& p, Shared smem, int warp) {
  if (warp == 0 && elect_one()) {
    tma::prefetch_map(p.a[p.m < Part<A>::ROWS]);
    tma::prefetch_map(p.b[p.n < Part<B>::ROWS]);
    if constexpr (TMA_STORE) tma::prefetch_map(p.out_map);
  }
  if (warp == 1) smem.full(0).init<STAGES>(1 + 32 * SCALE_WARPS);
  if (warp == 2) smem.empty(0).init<STAGES>(TILE_WARPS * SHARERS);
  if (warp == 3) {
    smem.turn(0).init<2 * PINGPONG>(4);
    smem.landed(0).init<STAGED ? CONSUMER_WARPS : (SPLIT_K > 1)>(1);
  }
  publish_barriers<CLUSTER>();
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) contraction(const __grid_constant__ Params p) {
  const Shared smem{u32(__cvta_generic_to_shared(memory))};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle tells the compiler that it is uniform
#ifdef EXPERTS
  routing::read_offsets(p, warp);
  routing::clear_spare_tokens(p);
#endif
  const Share share(p);
  if (AMONG_EXPERTS && share.first_item >= share.end) return;

  if (warp >= CONSUMER_WARPS) {
    offer_barriers<CLUSTER>();
    if constexpr (PRODUCER_REGISTERS) give_up_registers<PRODUCER_REGISTERS>();
#ifdef SCALED
    if (warp == CONSUMER_WARPS + 1) return produce_scales(p, smem, share);
#endif
    if (warp == CONSUMER_WARPS && elect_one()) produce(p, smem, share);
  } else {
    set_up(p, smem, warp);
    if constexpr (PRODUCER_REGISTERS) claim_registers<CONSUMER_REGISTERS>();
    consume(p, smem, share, warp);
  }
}
