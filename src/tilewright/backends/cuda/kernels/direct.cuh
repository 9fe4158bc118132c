// Depthwise and narrowly grouped convolution on the FMA units: a group is too small to fill a tensor core.
//
// A thread computes FILTERS adjacent filters at PIXELS adjacent pixels of a line, so that it loads each
// input pixel once for all the taps across. A block takes a slab of SLAB threads' filters, whose weights it
// keeps in shared memory, and its other threads spread over the pixels.
#pragma once
#include "output.cuh"

constexpr int GROUPS = (FILTERS + GROUP_FILTERS - 1) / GROUP_FILTERS;  // that one thread's filters lie in
constexpr int INPUTS = GROUPS * GROUP_CHANNELS, DEPTH = TAPS_DOWN * TAPS_ACROSS * GROUP_CHANNELS;
constexpr int SPAN = DILATION == 1 ? (PIXELS - 1) * STRIDE + TAPS_ACROSS : PIXELS * TAPS_ACROSS;

// Which of a thread's SPAN input pixels a tap reads, and how far along the line that one lies.
DEVICE constexpr int held_at(int pixel, int tap) {
  return DILATION == 1 ? pixel * STRIDE + tap : pixel * TAPS_ACROSS + tap;
}
DEVICE constexpr int distance_of(int held) {
  return DILATION == 1 ? held : held / TAPS_ACROSS * STRIDE + held % TAPS_ACROSS * DILATION;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) contraction(const __grid_constant__ Params p) {
  __shared__ Vector<Sum, PIECE> weights[DEPTH][WEIGHTS_PITCH / PIECE];  // each row as [FILTERS / PIECE][SLAB]
  const auto [first_strip, slab] = p.slabs.divide(blockIdx.x);
  const int member = threadIdx.x % SLAB, filter = (slab * SLAB + member) * FILTERS;
  wait_for_previous_kernel();

#pragma unroll 12
  for (int first = 0; first < DEPTH * SLAB * FILTERS; first += THREADS) {
    const u32 i = min(first + threadIdx.x, DEPTH * SLAB * FILTERS - 1), k = i % DEPTH, own = i / DEPTH,
              tap = k / GROUP_CHANNELS;
    const i64 offset = min(slab * SLAB * FILTERS + own, p.n - 1) * p.w_strides[0] +
                       k % GROUP_CHANNELS * p.w_strides[1] + tap / TAPS_ACROSS * p.w_strides[2] +
                       tap % TAPS_ACROSS * p.w_strides[3];
    weights[k][own % FILTERS / PIECE * SLAB + own / FILTERS].at[own % PIECE] =
        convert<Sum>(static_cast<const Weight*>(p.w)[offset]);
  }
  __syncthreads();
  if (filter >= p.n) return;

  const Image* images = static_cast<const Image*>(p.x) + filter / GROUP_FILTERS * GROUP_CHANNELS * p.x_strides[1];
  for (int strip = first_strip * (THREADS / SLAB) + threadIdx.x / SLAB; strip < p.strips; strip += p.strips_at_once) {
    const auto [line, in_line] = p.strips_in_line.divide(strip);
    const auto [image, y] = p.lines_in_image.divide(line);
    const int x = in_line * PIXELS, left = x * STRIDE - p.padding[1];
    Sum acc[PIXELS][FILTERS] = {};

#pragma unroll 1
    for (int down = 0; down < TAPS_DOWN; ++down) {
      const int from_y = y * p.vertical_stride + down * p.vertical_dilation - p.padding[0];
      const Image* first = images + image * p.x_strides[0] + from_y * p.x_strides[2] + left * p.x_strides[3];
      Vector<Image, LOAD_RUN> held[SPAN][INPUTS / LOAD_RUN] = {};
#pragma unroll
      for (int i = 0; i < SPAN; ++i)
        if (u32(from_y) < u32(p.height) && u32(left + distance_of(i)) < u32(p.width))
#pragma unroll
          for (int c = 0; c < INPUTS; c += LOAD_RUN)
            held[i][c / LOAD_RUN] = *reinterpret_cast<const Vector<Image, LOAD_RUN>*>(
                first + distance_of(i) * p.x_strides[3] + c * p.x_strides[1]);
#pragma unroll
      for (int channel = 0; channel < GROUP_CHANNELS; ++channel)
#pragma unroll
        for (int tap = 0; tap < TAPS_ACROSS; ++tap)
#pragma unroll
          for (int piece = 0; piece < FILTERS / PIECE; ++piece) {
            const Vector<Sum, PIECE> weight =
                weights[(down * TAPS_ACROSS + tap) * GROUP_CHANNELS + channel][piece * SLAB + member];
#pragma unroll
            for (int i = 0; i < PIXELS * PIECE; ++i) {
              const int pixel = i / PIECE, own = piece * PIECE + i % PIECE,
                        c = own / GROUP_FILTERS * GROUP_CHANNELS + channel;
              acc[pixel][own] +=
                  convert<Sum>(held[held_at(pixel, tap)][c / LOAD_RUN].at[c % LOAD_RUN]) * weight.at[i % PIECE];
            }
          }
    }

    const Origin origin{0, 0, int(line * p.pixels_in_line.value + x), filter};
#pragma unroll
    for (int pixel = 0; pixel < PIXELS; ++pixel)
      if (x + pixel < p.pixels_in_line.value) finish_and_store_run(p, origin, pixel, 0, acc[pixel]);
  }
}
