// Filling a stage with cp.async, 16 bytes at a time. A tile is a stack of lines: its rows if it is K_MAJOR, and
// otherwise its columns. A thread copies the same piece of every AT_ONCE-th line. Past an edge it writes zeros.
#pragma once

constexpr int PIECE = 16 / sizeof(Input);

// The swizzled offset of a thread's position plus a constant one. Their bits are disjoint and a swizzle is
// an XOR, so only the bits within 128 bytes need computing, and the rest becomes the instruction's immediate.
DEVICE u32 displaced(u32 own, u32 constant) { return (own ^ constant % 128) + constant / 128 * 128; }

template <class Tile> struct Lines {
  static constexpr int COUNT = Tile::K_MAJOR ? Tile::ROWS : BLOCK_K, AT_ONCE = Tile::LINES_AT_ONCE;
  static constexpr int PIECES = THREADS / AT_ONCE, COPIES = (COUNT + AT_ONCE - 1) / AT_ONCE;
  const int line = threadIdx.x / PIECES, along = threadIdx.x % PIECES * PIECE;
  const Input* next;
  int lines_left, wanted;

  DEVICE static u32 offset(int line, int along) {
    return Tile::K_MAJOR ? Tile::offset(line, along) : Tile::offset(along, line);
  }
  DEVICE static i64 pitch(const View& view) { return Tile::K_MAJOR ? view.row : view.column; }

  // Aims at the tile that starts at (row, k) of a matrix of `rows` × `depth`.
  DEVICE void start(const View& view, int outer, int inner, int row, int rows, int k, int depth) {
    const int first_line = line + (Tile::K_MAJOR ? row : k), first = along + (Tile::K_MAJOR ? k : row);
    next = static_cast<const Input*>(view.data) + outer * view.outer + inner * view.inner + first_line * pitch(view) +
           first;
    lines_left = (Tile::K_MAJOR ? rows : depth) - first_line;
    wanted = (Tile::K_MAJOR ? depth : rows) - first;
  }

  // Copies the first `wanted` elements of this thread's i-th piece, if that is `inside`.
  DEVICE void copy_from(const Input* from, u32 tile, int i, bool inside) const {
    if (AT_ONCE > COUNT && line >= COUNT) return;
    const u32 to = tile + displaced(offset(line, along), offset(i * AT_ONCE, 0));
    if constexpr (Tile::WHOLE_PIECES) copy_piece(to, from, inside && wanted > 0);
    else copy_bytes_of_piece(to, from, inside ? min(max(wanted, 0), PIECE) * sizeof(Input) : 0);
  }

  DEVICE void copy(const View& view, u32 tile, int i) {
    copy_from(next, tile, i, i * AT_ONCE < lines_left);
    next += AT_ONCE * pitch(view);
  }
};

struct Filler {
  static constexpr int A_COPIES = Lines<A>::COPIES, COPIES = A_COPIES + Lines<B>::COPIES;
  const Params& p;
  const Origin origin;
  const Steps steps;
  Lines<A> a;
  Lines<B> b;
#ifdef IM2COL
  Pixel corners[A_COPIES];
  int dy, dx;
#endif

  DEVICE Filler(const Params& p, const Origin& origin) : p(p), origin(origin), steps(steps_of(p, origin)) {
#ifdef IM2COL
#pragma unroll
    for (int i = 0; i < A_COPIES; ++i) {
      const auto [image, y, x] = pixel_of(p, min(origin.row + a.line + i * a.AT_ONCE, p.m - 1));
      corners[i] = {image, y * p.stride[0] - p.padding[0], x * p.stride[1] - p.padding[1]};
    }
#endif
  }

  // Steps past the last have no depth.
  DEVICE void start(int step) {
    const int depth = step < steps.count ? p.depth : 0;
#ifdef IM2COL
    const auto [tap, step_in_tap] = p.steps_in_tap.divide(steps.first + step);
    const auto [down, across] = p.taps_across.divide(tap);
    const int k = step_in_tap * BLOCK_K;
    dy = down * p.dilation[0], dx = across * p.dilation[1];
    b.start(p.b, origin.inner, tap, origin.column, p.n, k, depth);
    a.next = static_cast<const Input*>(p.a.data) + origin.inner * p.channels + k + a.along;
    a.wanted = b.wanted;
#else
    const int k = (steps.first + step) * BLOCK_K;
    a.start(p.a, origin.outer, origin.inner, origin.row, p.m, k, depth);
    b.start(p.b, origin.outer, origin.inner, origin.column, p.n, k, depth);
#endif
  }

  DEVICE void copy(u32 stage, int i) {
    if (i >= A_COPIES) return b.copy(p.b, stage + A::BYTES, i - A_COPIES);
#ifdef IM2COL
    const int y = corners[i].y + dy, x = corners[i].x + dx;
    const Input* pixel = a.next + corners[i].image * p.a.outer + y * p.a.inner + x * p.a.row;
    a.copy_from(pixel, stage, i, u32(y) < u32(p.height) && u32(x) < u32(p.width));
#else
    a.copy(p.a, stage, i);
#endif
  }

  // Issues one of `parts` equal parts of a step's copies. All at once they would stall the multiplying.
  DEVICE void fill(u32 stage, int step, int part, int parts) {
    if (part == 0) start(step);
#pragma unroll
    for (int i = 0; i < COPIES; ++i)
      if (i * parts / COPIES == part) copy(stage, i);
    if (part == parts - 1) commit_copies();
  }
};
