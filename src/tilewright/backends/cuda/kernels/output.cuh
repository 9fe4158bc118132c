// The output and the epilogue's tensors, element by element. Every contraction kernel shares these.
#pragma once

constexpr int SIDE_SLOTS = SIDES ? SIDES : 1;  // C++ has no empty arrays

// A convolution's rows are the pixels of its output.
struct Pixel {
  int image, y, x;
};

#ifdef PATCHES
// Each 64 rows are a square of 8 × 8 pixels, which may overhang the image.
DEVICE Pixel pixel_of(const Params& p, u32 row) {
  const auto [band, across] = p.squares_across.divide(row / 64);
  const auto [image, down] = p.squares_down.divide(band);
  return {image, 8 * down + int(row / 8 % 8), 8 * across + int(row % 8)};
}

DEVICE Pixel nearest_pixel(const Params& p, int row) {
  const auto [image, y, x] = pixel_of(p, row);
  return {image, min(y, int(p.lines_in_image.value) - 1), min(x, int(p.pixels_in_line.value) - 1)};
}

DEVICE bool has_row(const Params& p, int row) {
  const auto [image, y, x] = pixel_of(p, row);
  return row < p.m && y < p.lines_in_image.value && x < p.pixels_in_line.value;
}
#else
DEVICE Pixel pixel_of(const Params& p, int row) {
  const auto [line, x] = p.pixels_in_line.divide(row);
  const auto [image, y] = p.lines_in_image.divide(line);
  return {image, y, x};
}

DEVICE Pixel nearest_pixel(const Params& p, int row) { return pixel_of(p, row); }
DEVICE bool has_row(const Params& p, int row) { return row < p.m; }
#endif

template <class T> DEVICE T* element(const Params& p, const View& view, const Origin& origin, int row, int column) {
  T* first = static_cast<T*>(view.data) + origin.inner * view.inner + (origin.column + column) * view.column;
  if constexpr (SCATTERED) {
    const auto [image, y, x] = nearest_pixel(p, origin.row + row);
    return first + image * view.outer + y * view.line + x * view.row;
  }
  return first + origin.outer * view.outer + (origin.row + row) * view.row;
}

DEVICE bool in_bounds(const Params& p, const Origin& origin, int row, int column) {
#ifdef EXPERTS
  if ((SWAP ? origin.column + column : origin.row + row) >= origin.end) return false;
#endif
  return has_row(p, origin.row + row) && origin.column + column < p.n;
}

// Past an edge this reads the edge, so that callers need no branch.
template <int S> DEVICE auto load_side(const Params& p, const Origin& origin, int row, int column) {
  row = Side<S>::access == Access::per_column ? -origin.row : min(row, p.m - 1 - origin.row);
  column = Side<S>::access == Access::per_row ? -origin.column : min(column, p.n - 1 - origin.column);
  return *element<const typename Side<S>::Element>(p, p.sides[S], origin, row, column);
}

// The epilogue's tensors at one element.
struct Sides {
  Sum at[SIDE_SLOTS];

  DEVICE Sides(const Params& p, const Origin& origin, int row, int column) {
    static_for<SIDES>([&]<int S>() { at[S] = convert<Sum>(load_side<S>(p, origin, row, column)); });
  }
};

// Stores COUNT adjacent columns, from a multiple of COUNT on.
template <int COUNT>
DEVICE void store_run(const Params& p, const Origin& origin, int row, int column, const Sum* values) {
  Output* first = element<Output>(p, p.out, origin, row, column);
#pragma unroll
  for (int i = 0; i < COUNT; i += STORE_RUN) {
    if (!in_bounds(p, origin, row, column + i)) return;
    Vector<Output, STORE_RUN> run;
#pragma unroll
    for (int j = 0; j < STORE_RUN; ++j) run.at[j] = convert<Output>(values[i + j]);
    *reinterpret_cast<Vector<Output, STORE_RUN>*>(first + (STORE_RUN > 1 ? i : i * p.out.column)) = run;
  }
}

template <int COUNT>
DEVICE void finish_run(const Params& p, const Origin& origin, int row, int column, Sum (&acc)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) acc[i] = finish(acc[i], Sides(p, origin, row, column + i).at, p.scalars);
}

template <int COUNT>
DEVICE void finish_and_store_run(const Params& p, const Origin& origin, int row, int column, Sum (&acc)[COUNT]) {
  finish_run(p, origin, row, column, acc);
  store_run<COUNT>(p, origin, row, column, acc);
}
