// The output and the epilogue's tensors, element by element. Every contraction kernel shares these.
#pragma once

constexpr int SIDE_SLOTS = SIDES ? SIDES : 1;  // C++ has no empty arrays

template <class T> DEVICE T* element(const View& view, const Origin& origin, int row, int column) {
  return static_cast<T*>(view.data) + origin.outer * view.outer + origin.inner * view.inner +
         (origin.row + row) * view.row + (origin.column + column) * view.column;
}

DEVICE bool in_bounds(const Params& p, const Origin& origin, int row, int column) {
  return origin.row + row < p.m && origin.column + column < p.n;
}

// Past an edge this reads the edge, so that callers need no branch.
template <int S> DEVICE auto load_side(const Params& p, const Origin& origin, int row, int column) {
  row = Side<S>::access == Access::per_column ? -origin.row : min(row, p.m - 1 - origin.row);
  column = Side<S>::access == Access::per_row ? -origin.column : min(column, p.n - 1 - origin.column);
  return *element<const typename Side<S>::Element>(p.sides[S], origin, row, column);
}

// Stores the elements at an even column and the next.
DEVICE void store_pair(const Params& p, const Origin& origin, int row, int column, Sum first, Sum second) {
  if (!in_bounds(p, origin, row, column)) return;
  Output* where = element<Output>(p.out, origin, row, column);
  if constexpr (PAIRS_ALIGNED) {
    *reinterpret_cast<Vector<Output, 2>*>(where) = {convert<Output>(first), convert<Output>(second)};
  } else {
    *where = convert<Output>(first);
    if (in_bounds(p, origin, row, column + 1)) where[p.out.column] = convert<Output>(second);
  }
}
