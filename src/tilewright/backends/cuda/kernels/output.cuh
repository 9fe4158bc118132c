// The output and the epilogue's tensors, element by element. Every contraction kernel shares these.
#pragma once

constexpr int SIDE_SLOTS = SIDES ? SIDES : 1;  // C++ has no empty arrays

// A convolution's rows are the pixels of its output.
struct Pixel {
  int image, y, x;
};

DEVICE Pixel pixel_of(const Params& p, int row) {
  const auto [line, x] = p.pixels_in_line.divide(row);
  const auto [image, y] = p.lines_in_image.divide(line);
  return {image, y, x};
}

template <class T> DEVICE T* element(const Params& p, const View& view, const Origin& origin, int row, int column) {
  T* first = static_cast<T*>(view.data) + origin.inner * view.inner + (origin.column + column) * view.column;
  if constexpr (SCATTERED) {
    const auto [image, y, x] = pixel_of(p, origin.row + row);
    return first + image * view.outer + y * view.line + x * view.row;
  }
  return first + origin.outer * view.outer + (origin.row + row) * view.row;
}

DEVICE bool in_bounds(const Params& p, const Origin& origin, int row, int column) {
  return origin.row + row < p.m && origin.column + column < p.n;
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
DEVICE void finish_and_store_run(const Params& p, const Origin& origin, int row, int column, Sum (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) sums[i] = finish(sums[i], Sides(p, origin, row, column + i).at, p.scalars);
  store_run<COUNT>(p, origin, row, column, sums);
}
