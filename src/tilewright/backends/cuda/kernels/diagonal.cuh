// Depthwise and narrowly grouped convolution on the tensor cores.
//
// A warp takes an octet of eight channels, whose groups form a block-diagonal 8 × 8 matrix at each tap. It keeps
// those in registers. One mma.sync multiplies 16 pixels of a line by two taps across, and each line that is fetched
// serves every tap down. A block takes a slab of OCTETS octets through tiles of 16 × LINES output pixels:
//
//   global memory ─ cp.async ─► patch ─ mma.sync ─► sums ─ epilogue ─► global memory
//
// The sums pass through shared memory so that each thread stores a whole octet, while the next patch is loading.
#pragma once
#include "async_copy.cuh"
#include "matrices.cuh"
#include "output.cuh"

constexpr int THREADS = 32 * OCTETS, PAIRS = (TAPS_ACROSS + 1) / 2;

DEVICE Pixel corner_of(const Params& p, int tile) {
  const auto [band, across] = p.tiles_across.divide(tile);
  const auto [image, down] = p.tiles_down.divide(band);
  return {image, down * LINES, across * 16};
}

// The input under the first tap of an output pixel's filter, moved by (dy, dx). It may lie in the padding.
struct Source {
  const Input* at;
  u32 y, height;  // a column that lies outside has no height

  DEVICE Source(const Params& p, const Pixel& pixel, int dy, int dx, int channel) {
    const int top = pixel.y * STRIDE_DOWN - p.padding[0] + dy, x = pixel.x * STRIDE_ACROSS - p.padding[1] + dx;
    at = static_cast<const Input*>(p.x) + pixel.image * p.x_strides[0] + channel + top * p.x_strides[2] +
         x * p.x_strides[3];
    y = top, height = u32(x) < u32(p.width) && channel < p.n ? p.height : 0;
  }

  DEVICE bool exists() const { return y < height; }
  DEVICE void go_down(const Params& p) { at += p.x_strides[2], ++y; }
};

DEVICE Input weight(const Params& p, int filter, int channel, int down, int across) {
  return static_cast<const Input*>(p.w)[filter * p.w_strides[0] + channel % GROUP * p.w_strides[1] +
                                        down * p.w_strides[2] + across * p.w_strides[3]];
}

struct Weights {
  u32 at[TAPS_DOWN][PAIRS][2] = {};

  DEVICE Weights(const Params& p, int first_filter, int lane) {
#pragma unroll
    for (int i = 0; i < TAPS_DOWN * PAIRS * 4; ++i) {
      const int down = i / 4 / PAIRS, pair = i / 4 % PAIRS, value = i % 4;
      const int filter = first_filter + weight_filter(lane, value), channel = first_filter + weight_k(lane, value) % 8;
      const int across = 2 * pair + weight_k(0, value) / 8;
      const u32 bits = across < TAPS_ACROSS ? weight(p, min(filter, p.n - 1), channel, down, across).bits : 0;
      at[down][pair][value / 2] |= filter / GROUP == channel / GROUP ? bits << value % 2 * 16 : 0;
    }
  }
};

// A thread walks down one octet of one column.
DEVICE void load_patch(const Params& p, u32 patch, const Pixel& corner, int first_channel) {
  const int channel = threadIdx.x % OCTETS * 8;
#pragma unroll 1
  for (int dx = threadIdx.x / OCTETS; dx < PATCH_ACROSS; dx += 32) {
    Source source(p, corner, 0, dx, first_channel + channel);
#pragma unroll
    for (int dy = 0; dy < PATCH_LINES; ++dy, source.go_down(p))
      copy_piece(patch + patch_offset(channel, dx, dy), source.at, source.exists());
  }
  commit_copies();
}

// Returns whether any of this thread's sums is NaN.
DEVICE bool multiply(u32 patch, const Weights& weights, u32 sums_tile, int warp, int lane) {
  f32 acc[LINES][4] = {};
#pragma unroll
  for (int pair = 0; pair < PAIRS; ++pair) {
    const int dx = lane % 16 * STRIDE_ACROSS + min(2 * pair + lane / 16, TAPS_ACROSS - 1) * DILATION_ACROSS;
#pragma unroll
    for (int dy = 0; dy < PATCH_LINES; ++dy) {
      u32 pixels[4];
      load_matrices(patch + patch_offset(8 * warp, dx, dy), pixels);
#pragma unroll
      for (int down = 0; down < TAPS_DOWN; ++down) {
        const int top = dy - down * DILATION_DOWN;
        if (top >= 0 && top % STRIDE_DOWN == 0 && top / STRIDE_DOWN < LINES)
          mma(acc[top / STRIDE_DOWN], pixels, weights.at[down][pair]);
      }
    }
  }
  f32 all = 0;
#pragma unroll
  for (int line = 0; line < LINES; ++line)
#pragma unroll
    for (int value = 0; value < 4; value += 2) {
      const u32 to = sums_offset(8 * warp + sum_column(lane, value), 16 * line + sum_row(lane, value));
      shared_at<Vector<f32, 2>>(sums_tile + to) = {acc[line][value], acc[line][value + 1]};
      all += acc[line][value] + acc[line][value + 1];
    }
  return all != all;
}

// A zero off the diagonal, times another group's infinity or NaN, is NaN. So any NaN is summed again, term by term.
DEVICE f32 sum_of_own_group(const Params& p, Pixel pixel, int filter) {
  f32 sum = 0;
#pragma unroll 1
  for (int i = 0; i < TAPS_DOWN * TAPS_ACROSS * GROUP; ++i) {
    const int down = i / GROUP / TAPS_ACROSS, across = i / GROUP % TAPS_ACROSS,
              channel = filter / GROUP * GROUP + i % GROUP;
    const Source source(p, pixel, down * DILATION_DOWN, across * DILATION_ACROSS, channel);
    sum += (source.exists() ? convert<f32>(*source.at) : 0) * convert<f32>(weight(p, filter, channel, down, across));
  }
  return sum;
}

DEVICE void sum_nans_again(const Params& p, u32 sums_tile, const Pixel& corner, int first_filter, int warp, int lane) {
#pragma unroll 1
  for (int i = 0; i < 4 * LINES; ++i) {
    const int filter = 8 * warp + sum_column(lane, i % 4), line = i / 4, dx = sum_row(lane, i % 4);
    f32& sum = shared_at<f32>(sums_tile + sums_offset(filter, 16 * line + dx));
    if (sum != sum && first_filter + filter < p.n)
      sum = sum_of_own_group(p, {corner.image, corner.y + line, corner.x + dx}, first_filter + filter);
  }
}

// A thread takes one octet of one column, on every other line.
DEVICE void store(const Params& p, u32 sums_tile, const Pixel& corner, int first_filter) {
  constexpr int RUNS = (LINES + 1) / 2;
  const int filter = threadIdx.x % OCTETS * 8, dx = threadIdx.x / OCTETS % 16, dy = threadIdx.x / OCTETS / 16;
  const int width = p.pixels_in_line.value, height = p.lines_in_image.value, lines = min(LINES, height - corner.y);
  if (corner.x + dx >= width) return;
  const Origin origin = {0, 0, (corner.image * height + corner.y) * width + corner.x + dx, first_filter + filter};
  // All are finished before any is stored, so that they share their loads of a bias.
  Vector<f32, 8> runs[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const int line = min(dy + 2 * run, lines - 1);
    runs[run] = shared_at<Vector<f32, 8>>(sums_tile + sums_offset(filter, 16 * line + dx));
    finish_run(p, origin, line * width, 0, runs[run].at);
  }
#pragma unroll
  for (int run = 0; run < RUNS; ++run)
    if (dy + 2 * run < lines) store_run<8>(p, origin, (dy + 2 * run) * width, 0, runs[run].at);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) contraction(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char memory[];
  const u32 acc = __cvta_generic_to_shared(memory), patch = acc + PATCH_OFFSET;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto [first_tile, slab] = p.slabs.divide(blockIdx.x);
  const int first_channel = slab * 8 * OCTETS;
  wait_for_previous_kernel();

  Pixel next = corner_of(p, first_tile);
  load_patch(p, patch, next, first_channel);
  const Weights weights(p, first_channel + 8 * warp, lane);
#pragma unroll 1
  for (int tile = first_tile; tile < p.tiles; tile += p.tiles_at_once) {
    const Pixel corner = next;
    next = corner_of(p, tile + p.tiles_at_once);
    wait_for_copies<0>();
    if (multiply(patch, weights, acc, warp, lane)) sum_nans_again(p, acc, corner, first_channel, warp, lane);
    __syncthreads();
    if (tile + p.tiles_at_once < p.tiles) load_patch(p, patch, next, first_channel);
    store(p, acc, corner, first_channel);
  }
}
