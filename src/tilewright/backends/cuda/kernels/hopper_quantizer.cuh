// An epilogue that quantises the result for the next product. Four lanes hold a row's 128 columns between them.
#pragma once

constexpr int SCALE_BLOCK = 128, BLOCK_QUADS = SCALE_BLOCK / 8;

// The codes of two neighbours, a byte each.
template <class Code> DEVICE u16 pair_of(f32 low, f32 high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}
template <> DEVICE u16 pair_of<i8>(f32 low, f32 high) {
  constexpr f32 SHIFTER = 0x1.8p23f;  // adding it leaves the rounded integer in the low bits
  return __byte_perm(__float_as_uint(low + SHIFTER), __float_as_uint(high + SHIFTER), 0x40);
}

DEVICE u32 codes_of(const Sum* quad, const f32 (&factors)[2]) {
  u16 pairs[2];
#pragma unroll
  for (int row = 0; row < 2; ++row)
    pairs[row] = pair_of<Output>(quad[2 * row] * factors[row], quad[2 * row + 1] * factors[row]);
  return __byte_perm(pairs[0], pairs[1], 0x5410);
}

// Among four adjacent lanes, lane i ends with the word i of each.
DEVICE void transpose(u32 (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool is_upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & distance) continue;
      const u32 given = __shfl_xor_sync(~0u, is_upper ? words[i] : words[i + distance], distance);
      words[i] = is_upper ? given : words[i];
      words[i + distance] = is_upper ? words[i + distance] : given;
    }
  }
}

DEVICE void quantize_block(const Epilogue& epilogue, const Accumulators& acc, int atom, int block) {
  const Params& p = epilogue.p;
  const Origin& origin = epilogue.origin;
  Sum values[4 * BLOCK_QUADS];
  f32 sizes[2] = {}, factors[2];
#pragma unroll
  for (int i = 0; i < 4 * BLOCK_QUADS; ++i) {
    const int value = block * 4 * BLOCK_QUADS + i;
    if (i % 4 == 0) epilogue.finish_quad(values + i, {acc, atom, value}, atom, value);
    sizes[i / 2 % 2] = exact::maximum(sizes[i / 2 % 2], fabsf(values[i]));
  }
  const int left = block * SCALE_BLOCK, in_four = epilogue.lane % 4;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2)
      sizes[i] = exact::maximum(sizes[i], __shfl_xor_sync(~0u, sizes[i], distance));
    const f32 scale = exact::maximum(sizes[i] * (1 / LARGEST_CODE), LEAST_SCALE);
    factors[i] = quick::reciprocal(scale);
    const int row = epilogue.row(atom, 2 * i);
    if (in_four == 0 && in_bounds(p, origin, row, left))
      *element<f32>(p, p.out_scales, {0, 0, origin.row, origin.column / SCALE_BLOCK}, row, block) = scale;
  }
#pragma unroll
  for (int first = 0; first < BLOCK_QUADS; first += 4) {
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = codes_of(values + 4 * (first + i), factors);
    transpose(words);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 row = epilogue.row(atom, 2 * i), picks = i ? 0x7632 : 0x5410;
      if (in_bounds(p, origin, row, left))
        *reinterpret_cast<uint2*>(element<Output>(p, p.out, origin, row, left + 8 * (first + in_four))) = {
            __byte_perm(words[0], words[1], picks), __byte_perm(words[2], words[3], picks)};
    }
  }
}

DEVICE void quantize_and_store(const Epilogue& epilogue, const Accumulators& acc) {
  constexpr int BLOCKS = BLOCK_N / SCALE_BLOCK;
#pragma unroll
  for (int i = 0; i < ATOMS * BLOCKS; ++i) quantize_block(epilogue, acc, i / BLOCKS, i % BLOCKS);
}
