// Stream-K: clusters that the last wave would leave idle take pieces of its tiles' depth.
//
// A helper leaves its accumulators in the workspace, a warp at a time, and raises that warp's flag. The tile's owner
// adds them to its own in order, so the bits never vary. Helpers have the lowest block indices and donate before all
// else, so an owner never waits for a block that has yet to be given an SM.
//
// The workspace comes uninitialised. A raised flag therefore holds a random 64-bit token, and its reader lowers it.
#pragma once

// One warp's part of one donated piece.
struct Donation {
  static constexpr int QUADS = HALVES * ATOMS * VALUES / 4, IN_FLIGHT = 8;
  u64* const flag;
  float4* const quads;

  DEVICE Donation(const Params& p, int piece, int rank, int warp)
      : flag(static_cast<u64*>(p.flags) + index(piece, rank, warp)),
        quads(static_cast<float4*>(p.donations) + index(piece, rank, warp) * QUADS * 32 + threadIdx.x % 32) {}

  static DEVICE int index(int piece, int rank, int warp) { return (piece * CLUSTER + rank) * CONSUMER_WARPS + warp; }
  static DEVICE Accumulator* quad(Accumulators& acc, int i) { return &acc[4 * i / VALUES][4 * i % VALUES]; }

  DEVICE void give(Accumulators& acc, u64 token) const {
#pragma unroll
    for (int i = 0; i < QUADS; ++i) l2::store(quads + 32 * i, quad(acc, i));
    __syncwarp();
    if (threadIdx.x % 32 == 0) l2::release(flag, token);
    __syncwarp();
  }

  DEVICE void add_to(Accumulators& acc, u64 token) const {
    while (l2::acquire(flag) != token) {
    }
    __syncwarp();
    if (threadIdx.x % 32 == 0) *flag = 0;
#pragma unroll
    for (int first = 0; first < QUADS; first += IN_FLIGHT) {
      Accumulator given[IN_FLIGHT][4];
#pragma unroll
      for (int i = first; i < min(first + IN_FLIGHT, QUADS); ++i) l2::load(quads + 32 * i, given[i - first]);
#pragma unroll
      for (int i = 4 * first; i < 4 * min(first + IN_FLIGHT, QUADS); ++i)
        quad(acc, i / 4)[i % 4] += given[i / 4 - first][i % 4];
    }
  }
};

// Gives a donated piece away, or else completes the tile's sums. Returns whether they are to be stored.
DEVICE bool settle(const Params& p, Accumulators& acc, const Piece& piece, int rank, int warp) {
  if (piece.donation >= 0) {
    Donation(p, piece.donation, rank, warp).give(acc, p.token);
    return false;
  }
  if (piece.tile >= p.whole_tiles)
#pragma unroll 1
    for (int donation = piece.tile - p.whole_tiles; donation < p.donated; donation += p.last_wave.value)
      Donation(p, donation, rank, warp).add_to(acc, p.token);
  return true;
}
