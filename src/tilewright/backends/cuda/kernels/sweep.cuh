// Maps and reduces. A thread holds vectors of WIDTH elements along VECTOR_AXIS. A TEAM of threads, SPREAD apart
// in their block, shares each row, and a member takes UNROLL vectors of it at a time. A map's rows are one vector.
//
// The sweeps of one launch each include this file, in a namespace of their own.

constexpr bool ALONG_ROW = VECTOR_AXIS >= KEPT_RANK;

struct Place {
  const Params& p;
  int index[RANK];

  // Sets the indices of the axes from FIRST up to LAST by counting `number` vectors through them.
  template <int FIRST, int LAST> DEVICE Place counted(u32 number) const {
    Place place = *this;
#pragma unroll
    for (int axis = LAST - 1; axis >= FIRST; --axis) {
      const u32 fixed = fixed_extent(axis);
      const u32 quotient = axis == FIRST ? 0 : fixed ? number / fixed : p.extents[axis].divide(number).quotient;
      place.index[axis] = number - quotient * (fixed ? fixed : p.extents[axis].value);
      number = quotient;
    }
    return place;
  }

  template <int SLOT> DEVICE i64 stride(int axis) const { return p.strides[SLOT * (RANK + LOOKUPS) + axis]; }

  // The clamp keeps any index from leaving the tensor.
  template <int SLOT> DEVICE i64 lookup(int axis, i64 index) const {
    return max(i64(0), min(index, p.limits[SLOT * LOOKUPS + axis] - 1)) * stride<SLOT>(RANK + axis);
  }

  template <int SLOT> DEVICE auto* element() const {
    using Tensor = Operand<SLOT>;
    i64 offset = 0;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      const i64 step = axis != VECTOR_AXIS ? stride<SLOT>(axis) : Tensor::dense ? WIDTH : WIDTH * stride<SLOT>(axis);
      if (Tensor::moves(axis)) offset += index[axis] * step;
    }
    return static_cast<typename Tensor::Element*>(address(p, SLOT)) + offset;
  }
};

// A gathered tensor takes one index for each further axis.
template <int SLOT, class... Indices> DEVICE auto load(const Place& at, const Indices&... indices) {
  using Tensor = Operand<SLOT>;
  constexpr bool SCATTERED = ((Indices::COUNT > 1) || ...);
  const auto* first = at.element<SLOT>();
  const auto lane_start = [&](int lane) {
    const auto* start = first;
    int axis = 0;
    ((start += at.lookup<SLOT>(axis++, indices[lane])), ...);
    return start;
  };
  Lanes<typename Tensor::Value, SCATTERED || Tensor::moves(VECTOR_AXIS) ? WIDTH : 1> values;
  if constexpr (Tensor::dense && !SCATTERED) {
    const auto packet = *reinterpret_cast<const typename Tensor::Packet*>(lane_start(0));
#pragma unroll
    for (int lane = 0; lane < WIDTH; ++lane) values.at[lane] = convert<typename Tensor::Value>(packet.at[lane]);
  } else {
#pragma unroll
    for (int lane = 0; lane < values.COUNT; ++lane)
      values.at[lane] = convert<typename Tensor::Value>(lane_start(lane)[lane * at.stride<SLOT>(VECTOR_AXIS)]);
  }
  return values;
}

template <int SLOT, class Values> DEVICE void store(const Place& at, const Values& values, i64 offset = 0) {
  using Tensor = Operand<SLOT>;
  auto* first = at.element<SLOT>() + offset;
  typename Tensor::Packet packet;
#pragma unroll
  for (int lane = 0; lane < WIDTH; ++lane) packet.at[lane] = convert<typename Tensor::Element>(values[lane]);
  if constexpr (Tensor::dense) {
    *reinterpret_cast<typename Tensor::Packet*>(first) = packet;
  } else {
#pragma unroll
    for (int lane = 0; lane < (Tensor::moves(VECTOR_AXIS) ? WIDTH : 1); ++lane)
      first[lane * at.stride<SLOT>(VECTOR_AXIS)] = packet.at[lane];
  }
}

template <int SLOT, class Values, class Indices>
DEVICE void scatter(const Place& at, const Values& values, const Indices& indices) {
#pragma unroll
  for (int lane = 0; lane < Indices::COUNT; ++lane) {
    if (u64(indices[lane]) >= u64(at.p.limits[SLOT * LOOKUPS])) continue;
    const i64 offset = indices[lane] * at.stride<SLOT>(RANK);
    if constexpr (Indices::COUNT == 1) store<SLOT>(at, values, offset);
    else
      at.element<SLOT>()[offset + lane * at.stride<SLOT>(VECTOR_AXIS)] =
          convert<typename Operand<SLOT>::Element>(values[lane]);
  }
}

template <int SLOT, class Values> DEVICE void fault(const Place& at, const Values& values) {
#pragma unroll
  for (int lane = 0; lane < Values::COUNT; ++lane)
    if (values[lane]) *at.element<SLOT>() = values[lane];
}

// Every member gets the team's totals, always combined in the same order.
template <class T, int N, class Combine> DEVICE void across_team(Lanes<T, N>& totals, Combine combine) {
  constexpr int SPAN = SPREAD * TEAM, STEP = SPREAD > 32 ? SPREAD : 32, PARTIALS = THREADS / STEP * SPREAD;
#pragma unroll
  for (int distance = SPREAD; distance < (SPAN < 32 ? SPAN : 32); distance *= 2)
#pragma unroll
    for (int lane = 0; lane < N; ++lane)
      totals.at[lane] = combine(totals.at[lane], __shfl_xor_sync(~0u, totals.at[lane], distance));
  if constexpr (SPAN > STEP) {
    static_assert(sizeof(T) * N * PARTIALS <= sizeof(exchange));
    T* partials = reinterpret_cast<T*>(exchange);
    const auto combined = [&](const T* first) {
      T total = *first;
#pragma unroll
      for (int other = 1; other < SPAN / STEP; ++other) total = combine(total, first[other * SPREAD]);
      return total;
    };
    __syncthreads();
    if (threadIdx.x % STEP < SPREAD)
#pragma unroll
      for (int lane = 0; lane < N; ++lane)
        partials[lane * PARTIALS + threadIdx.x / STEP * SPREAD + threadIdx.x % SPREAD] = totals.at[lane];
    __syncthreads();
    if constexpr (SPREAD == 1) {
      totals.at[0] = combined(partials + threadIdx.x / SPAN * (SPAN / STEP));
    } else {  // the block is SPREAD teams, and one thread combines each lane of each
      for (u32 column = threadIdx.x; column < N * SPREAD; column += THREADS) {
        T* first = partials + column / SPREAD * PARTIALS + column % SPREAD;
        *first = combined(first);
      }
      __syncthreads();
#pragma unroll
      for (int lane = 0; lane < N; ++lane) totals.at[lane] = partials[lane * PARTIALS + threadIdx.x % SPREAD];
    }
  }
}

// One member's share of a reduction. Terms are combined in the type of the identity, which for a long sum is f64.
template <class T, class Combine> struct Total {
  Lanes<T, ALONG_ROW ? 1 : WIDTH> own;
  Combine combine;

  DEVICE Total(T identity, Combine combine) : combine(combine) {
#pragma unroll
    for (int lane = 0; lane < own.COUNT; ++lane) own.at[lane] = identity;
  }

  template <class Values> DEVICE void take(const Values& values, bool inside) {
    auto sum = own;
#pragma unroll
    for (int lane = 0; lane < WIDTH; ++lane) sum.at[ALONG_ROW ? 0 : lane] = combine(sum[lane], T(values[lane]));
    if (inside) own = sum;
  }

  template <class Value> DEVICE auto of_team() {
    across_team(own, combine);
    return each([](T total) { return Value(total); }, own);
  }
};

struct Row {
  Place start;
  u32 member;
  bool exists;

  // Threads past the last row repeat it, so that whole warps and blocks reach each shuffle and barrier.
  static DEVICE Row of(const Params& p, u32 block) {
    const u32 row = block * (THREADS / TEAM) + threadIdx.x / (SPREAD * TEAM) * SPREAD + threadIdx.x % SPREAD;
    return {Place{p}.counted<0, KEPT_RANK>(min(row, u32(p.rows) - 1)), threadIdx.x / SPREAD % TEAM, row < p.rows};
  }

  // A pass over this member's share. body(place) loads and computes, and returns what adds up and stores, which is
  // told whether the place is inside the row. Past the end the last vector is evaluated again: with no branch
  // or store between them, loads are issued together, and are shared between the passes over a short row.
  template <class Body> DEVICE void walk(Body body) const {
    const u32 length = TEAM == 1 && !LONG_ROWS ? UNROLL : start.p.row_length;
    int first = member;
    if constexpr (LONG_ROWS && ALONG_ROW && WIDTH <= 2)  // so short a vector would take longer to clamp than to use
      for (; first + UNROLL * TEAM < length; first += UNROLL * TEAM) unrolled<UNROLL - 1, true>(body, first, length);
    do unrolled<UNROLL - 1, false>(body, first, length);
    while (LONG_ROWS && (first += UNROLL * TEAM) < length);
  }

  // Warms L2 with a short row.
  template <int SLOT> DEVICE void prefetch_all() const {
    walk([](const Place& at) {
      prefetch(at.element<SLOT>());
      return [](bool) {};
    });
  }

  template <int I, bool INSIDE, class Body> DEVICE void unrolled(Body body, int first, u32 length) const {
    const int number = first + I * TEAM;
    const auto finish = body(start.counted<KEPT_RANK, RANK>(INSIDE ? number : min(u32(number), length - 1)));
    if constexpr (I > 0) unrolled<I - 1, INSIDE>(body, first, length);
    finish(INSIDE || number < length);
  }
};
