// Quantised weights as the tensor cores' register operand. Codes become 16-bit floats exactly, less their zero
// points. Each group's sums start from zero, and are then scaled in fp32 and added to the totals.
//
// A panel of 64 columns of the weights is one atom's rows. In a stage it is rows of 64 bytes, one for each step of
// depth or two. A transposing ldmatrix reads those as if adjacent columns were one 16-bit element, so a thread's two
// rows of the atom are adjacent too.
#pragma once

constexpr int EXPONENT_BITS = is_same<Input, bf16> ? 8 : 5, BIAS = (1 << EXPONENT_BITS - 1) - 1;
constexpr int MANTISSA_BITS = 15 - EXPONENT_BITS;

DEVICE constexpr u32 power_of_two(int exponent) { return BIAS + exponent << MANTISSA_BITS; }
DEVICE constexpr u32 both(u32 half) { return half * 0x10001; }

// Each digit of `picks` takes a byte of y:x or, with 8 added, that byte's sign.
DEVICE u32 permute(u32 x, u32 y, u32 picks) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(picks));
  return x;
}

DEVICE u32 fma_pairs(u32 x, u32 y, u32 z) {
  if constexpr (is_same<Input, bf16>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  return x;
}

// A byte at the bottom of a 16-bit float is so many least subnormals, which the largest power of two makes UNITs.
constexpr f32 UNIT = CODE_EXPONENT_BITS ? 1 : 1.0f / (1 << MANTISSA_BITS - 1);

// Of float codes at the top of each half. Their bits move into place, subnormals and all, and a factor mends the bias.
DEVICE u32 widen(u32 codes) {
  constexpr u32 SIZE = both(0x8000 - (0x10000 >> CODE_BITS));
  constexpr int SHIFT = EXPONENT_BITS - CODE_EXPONENT_BITS, CODE_BIAS = (1 << CODE_EXPONENT_BITS) / 2 - 1;
  const u32 moved = codes & both(0x8000) | codes >> SHIFT & SIZE >> SHIFT;
  return fma_pairs(moved, both(power_of_two(BIAS - CODE_BIAS)), both(0x8000));
}

// The fragment of one instruction, from CODE_BITS / 4 words. `offsets` take each row's zero point off.
DEVICE void expand(u32 (&fragment)[4], const u32* words, const u32 (&offsets)[2]) {
  constexpr u32 LARGEST = power_of_two(BIAS);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 word = words[CODE_BITS == 8 ? i / 2 : 0];
    if constexpr (CODE_BITS == 4 && CODE_EXPONENT_BITS) {
      fragment[i] = widen(permute(word << 4, word, 0x4000 + 0x1010 * i));
    } else if constexpr (CODE_BITS == 4) {  // a high half stays where it is, and gets a factor 16 times less
      const u32 pair = permute(word & 0x0f0f0f0f, word & 0xf0f0f0f0, 0x8480 + 0x0101 * i);
      fragment[i] = fma_pairs(pair, power_of_two(BIAS - 4) << 16 | LARGEST, offsets[i % 2]);
    } else if constexpr (CODE_EXPONENT_BITS) {
      fragment[i] = widen(i % 2 ? word : word << 8);
    } else {
      fragment[i] = fma_pairs(permute(word ^ 0x80808080, 0, 0x4240 + 0x0101 * (i % 2)), both(LARGEST), offsets[i % 2]);
    }
  }
}

constexpr int WORDS = CODE_BITS / 4, GROUP_DEPTH = BLOCK_K / GROUPS;
constexpr int HEADER_BYTES = HEADERS_BYTES / (BLOCK_M / 64 * GROUPS);

// One group of one atom, as a thread holds it.
struct Header {
  Vector<f32, 2> scales, zeros = {USUAL_ZERO, USUAL_ZERO};
};

// Where a thread finds its part of a stage.
struct Reader {
  u32 codes, headers;
  u32 words[BLOCK_K / 16 * WORDS];
  Header header;
#ifdef FEW_TOKENS
  u32 tokens[BLOCK_K / 8];
#endif

  DEVICE explicit Reader(int first_row) {
    const int thread = threadIdx.x % 128, lane = thread % 32;
    // A fragment wants steps 2t, 2t + 1, 2t + 8 and 2t + 9, which with two steps to a byte are its rows t and t + 4.
    const int byte_row = CODE_BITS == 8 ? lane : lane / 8 * 8 + lane % 8 / 2 + lane % 2 * 4;
    codes = code_offset(first_row + thread / 32 * 16, byte_row);
    headers = SCALES_OFFSET + first_row / 64 * GROUPS * HEADER_BYTES + 4 * sum_row(thread, 0);
    codes = __shfl_sync(~0u, codes, lane);  // or the assembler would work it out again at each step
  }

  DEVICE void read(u32 stage, int atom, int group) {
#pragma unroll
    for (int i = 0; i < (group ? 0 : BLOCK_K / 16 * WORDS); i += 4)
      load_matrices<true>(stage + codes + a_offset(atom, 8 * i), words + i);
#ifdef FEW_TOKENS
    const u32 lane = threadIdx.x % 32, b = stage + HALVES * A::BYTES;
#pragma unroll
    for (int k = 0; k < (atom || group ? 0 : BLOCK_K); k += 32)
      load_matrices(b + k / 64 * B::BYTES + token_offset(lane % 8, k % 64 + lane / 8 * 8), tokens + k / 8);
#endif
    const u32 at = stage + headers + atom / ATOMS * HEADERS_BYTES + (atom % ATOMS * GROUPS + group) * HEADER_BYTES;
    if constexpr (HAS_ZEROS) header.zeros = shared_at<Vector<f32, 2>>(at + 4 * 64);
    header.scales = shared_at<Vector<f32, 2>>(at);
  }

  // The fragment of the stage's instruction `index`, which is in the group that was read last.
  DEVICE void expand_into(u32 (&fragment)[4], int index) const {
    u32 offsets[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const f32 zero = header.zeros.at[i], offset = (CODE_BITS == 8 ? zero + 128 : zero) * -UNIT;
      offsets[i] = pack<Input>(offset, offset);
    }
    expand(fragment, words + index * WORDS, offsets);
  }
};

#ifdef FEW_TOKENS
// With eight tokens, wgmma is mostly waiting. mma.sync takes the same fragments, and two chains hide its latency.
DEVICE void multiply_group(Product (&sums)[VALUES], const Reader& reader, u32, int group) {
  Product chains[2][VALUES] = {};
#pragma unroll
  for (int i = group * GROUP_DEPTH / 16; i < (group + 1) * GROUP_DEPTH / 16; ++i) {
    u32 fragment[4];
    reader.expand_into(fragment, i);
    mma(chains[i % 2], fragment, reader.tokens + 2 * i);
  }
#pragma unroll
  for (int value = 0; value < VALUES; ++value) sums[value] = chains[0][value] + chains[1][value];
}

DEVICE void await_group(Product (&)[1][VALUES]) {}
#else
// Issues one group's wgmmas, a few at a time, so that the first run while the next are expanded.
DEVICE void multiply_group(Product (&sums)[VALUES], const Reader& reader, u32 b, int group) {
  constexpr int COUNT = GROUP_DEPTH / 16, BATCH = BLOCK_N > 64 ? 2 : 4, AT_ONCE = BATCH < COUNT ? BATCH : COUNT;
  u32 fragments[COUNT][4];
#pragma unroll
  for (int first = 0; first < COUNT; first += AT_ONCE) {
#pragma unroll
    for (int i = first; i < first + AT_ONCE; ++i) {
      reader.expand_into(fragments[i], group * COUNT + i);
#pragma unroll
      for (int j = 0; j < 4; ++j) asm volatile("" : "+r"(fragments[i][j]));  // which keeps it before the fence
    }
    wgmma::begin();
#pragma unroll
    for (int i = first; i < first + AT_ONCE; ++i) {
      const int k = group * GROUP_DEPTH + 16 * i;
      mma(sums, fragments[i], descriptor<B>(b) + (k / 64 * B::BYTES + B::offset(0, k % 64, 0)) / 16, i > 0);
    }
  }
  wgmma::commit();
}

DEVICE void await_group(Product (&sums)[1][VALUES]) {
  wgmma::wait<0>();
  wgmma::pin(sums);
}
#endif

// Calls `done` with each step, once its stage has been read. The next group is fetched while the tensor cores drain.
template <class Done>
DEVICE void add_stages(Accumulators& acc, Shared smem, Cursor& cursor, int steps, int first_row, Done done) {
  constexpr int PARTS = HALVES * ATOMS * GROUPS;
  Reader reader(first_row);
  Product sums[1][VALUES];  // one set for all atoms, or the assembler gives each its own
  const auto read_first = [&](Cursor at) {
    smem.full(at.stage).wait(at.phase);
    reader.read(smem.stage(at.stage), 0, 0);
  };
  read_first(cursor);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    Cursor next = cursor;
    next.advance();
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      const auto scales = reader.header.scales;
      multiply_group(sums[0], reader, smem.b_tile(cursor.stage, 0), part % GROUPS);
      if (part + 1 < PARTS) reader.read(smem.stage(cursor.stage), (part + 1) / GROUPS, (part + 1) % GROUPS);
      else read_first(step + 1 < steps ? next : cursor);  // a branch would serialise the wgmmas
      await_group(sums);
#pragma unroll
      for (int value = 0; value < VALUES; ++value)
        acc[part / GROUPS][value] += sums[0][value] * (scales.at[value / 2 % 2] * (1 / UNIT));
    }
    done(step);
    cursor = next;
  }
}
