// Experts: the offsets, which only the kernel reads, decide how many tiles there are and where each lies.
#pragma once

constexpr int TILE_TOKENS = SWAP ? GROUP_N * BLOCK_N : GROUP_M * BLOCK_M;
constexpr int TILE_OUTPUTS = SWAP ? GROUP_M * BLOCK_M : GROUP_N * BLOCK_N;

// A table in shared memory. For each expert, and one past the last: its first token, and its first run of TILE_TOKENS.
namespace routing {
struct alignas(8) Start {
  int token, run;
};

DEVICE Start& start(int expert) { return reinterpret_cast<Start*>(memory + ROUTING_OFFSET)[expert]; }
DEVICE int tiles(const Params& p) { return start(EXPERT_COUNT).run * p.tiles_in_run.value; }

template <class Combine> DEVICE int scan(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    if (const int before = __shfl_up_sync(~0u, value, distance); threadIdx.x % 32 >= distance)
      value = combine(value, before);
  return value;
}

// An offset that falls is raised to the largest before it, so that no two experts ever share a token.
DEVICE void read_offsets(const Params& p, int warp) {
  wait_for_previous_kernel();
  for (int expert = threadIdx.x; expert < EXPERT_COUNT; expert += THREADS) {
    const i64 offset = static_cast<const Offset*>(p.offsets)[expert * p.offsets_stride];
    start(expert + 1).token = max(i64(0), min(offset, i64(SWAP ? p.n : p.m)));
  }
  __syncthreads();
  if (warp == 0) {
    Start before = start(0) = {0, 0};
#pragma unroll 1
    for (int expert = threadIdx.x; expert < (EXPERT_COUNT + 31) / 32 * 32; expert += 32) {
      const int given = expert < EXPERT_COUNT ? start(expert + 1).token : 0;
      const int end = scan(max(given, before.token), [](int x, int y) { return max(x, y); });
      const int neighbour = __shfl_up_sync(~0u, end, 1), tokens = end - (threadIdx.x ? neighbour : before.token);
      const int runs = before.run + scan((tokens + TILE_TOKENS - 1) / TILE_TOKENS, [](int x, int y) { return x + y; });
      if (expert < EXPERT_COUNT) start(expert + 1) = {end, runs};
      before = {__shfl_sync(~0u, end, 31), __shfl_sync(~0u, runs, 31)};
    }
  }
  __syncthreads();
}

// Those past the last offset. Blocks take them in turn.
DEVICE void clear_spare_tokens(const Params& p) {
  const int tokens = SWAP ? p.n : p.m, outputs = SWAP ? p.m : p.n;
#pragma unroll 1
  for (int token = start(EXPERT_COUNT).token + blockIdx.x; token < tokens; token += gridDim.x)
#pragma unroll 1
    for (int i = threadIdx.x; i < outputs; i += THREADS)
      *element<Output>(p, p.out, {}, SWAP ? i : token, SWAP ? token : i) = {};
}

// An expert's tiles go down bands of its runs, so that those in flight together share operands in L2.
DEVICE Origin locate(const Params& p, int tile) {
  const int run = p.tiles_in_run.divide(tile).quotient;
  int expert = 0;
#pragma unroll
  for (int stride = SEARCH_STRIDE; stride > 0; stride /= 2)
    if (start(min(expert + stride, EXPERT_COUNT)).run <= run) expert += stride;
  const Start first = start(expert), next = start(expert + 1);
  const u32 band = first.run + (run - first.run) / BAND_RUNS * BAND_RUNS, in_band = tile - band * p.tiles_in_run.value;
  const u32 height = min(BAND_RUNS, next.run - int(band));
  const int token = first.token + (band - first.run + in_band % height) * TILE_TOKENS;
  const int output = in_band / height * TILE_OUTPUTS;
  return {0, expert, SWAP ? output : token, SWAP ? token : output, next.token};
}
}  // namespace routing
