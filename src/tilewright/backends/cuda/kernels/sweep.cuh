// Maps and reduces. A thread holds vectors of WIDTH elements along VECTOR_AXIS. A TEAM of threads, SPREAD apart
// in their block, shares each row, and a member takes UNROLL vectors of it at a time. A map's rows are one vector.
#pragma once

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
    return static_cast<typename Tensor::Element*>(p.data[SLOT]) + offset;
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

template <class Values> DEVICE void store(const Place& at, const Values& values) {
  using Tensor = Operand<OUT>;
  typename Tensor::Packet packet;
#pragma unroll
  for (int lane = 0; lane < WIDTH; ++lane) packet.at[lane] = convert<typename Tensor::Element>(values[lane]);
  if constexpr (CHECKS) {
#pragma unroll
    for (int lane = 0; lane < WIDTH; ++lane)
      if (values[lane]) *at.element<OUT>() = packet.at[lane];
  } else if constexpr (Tensor::dense) {
    *reinterpret_cast<typename Tensor::Packet*>(at.element<OUT>()) = packet;
  } else {
#pragma unroll
    for (int lane = 0; lane < (Tensor::moves(VECTOR_AXIS) ? WIDTH : 1); ++lane)
      at.element<OUT>()[lane * at.stride<OUT>(VECTOR_AXIS)] = packet.at[lane];
  }
}

// Every member gets the team's total, always summed in the same order.
template <class T, class Combine> DEVICE T across_team(T value, Combine combine) {
  constexpr int SPAN = SPREAD * TEAM, STEP = SPREAD > 32 ? SPREAD : 32;
#pragma unroll
  for (int distance = SPREAD; distance < (SPAN < 32 ? SPAN : 32); distance *= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  if constexpr (SPAN > STEP) {
    __shared__ T partials[THREADS];
    __syncthreads();
    partials[threadIdx.x] = value;
    __syncthreads();
    const T* first = partials + threadIdx.x / SPAN * SPAN + threadIdx.x % SPREAD;
    value = *first;
#pragma unroll
    for (int offset = STEP; offset < SPAN; offset += STEP) value = combine(value, first[offset]);
  }
  return value;
}

struct Row {
  Place start;
  u32 member;
  bool exists;

  // Calls take(place, value, inside) for this member's share. Past the end it evaluates the last vector again:
  // with no branch around them, loads are issued together, and are shared between the passes over a short row.
  template <class Body, class Take> DEVICE void walk(Body body, Take take) const {
    const u32 length = TEAM == 1 && !LONG_ROWS ? UNROLL : start.p.row_length;
    const auto place = [&](u32 number) { return start.counted<KEPT_RANK, RANK>(min(number, length - 1)); };
    u32 first = member;
    do {
      decltype(body(start)) values[UNROLL];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) values[i] = body(place(first + i * TEAM));
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) take(place(first + i * TEAM), values[i], first + i * TEAM < length);
    } while (LONG_ROWS && (first += UNROLL * TEAM) < length);
  }

  // Reals are combined in the type of their identity, which for a long sum is f64.
  template <class RealTotal, class Combine, class Body>
  DEVICE auto reduce(RealTotal real_identity, i64 integer_identity, Combine combine, Body body) const {
    using T = decltype(body(start)[0]);
    const auto identity = [&] {
      if constexpr (is_same<T, Real>) return real_identity;
      else return integer_identity;
    };
    using Total = decltype(identity());
    Lanes<Total, ALONG_ROW ? 1 : WIDTH> total;
#pragma unroll
    for (int lane = 0; lane < total.COUNT; ++lane) total.at[lane] = identity();
    walk(body, [&](const Place&, const auto& values, bool inside) {
      auto sum = total;
#pragma unroll
      for (int lane = 0; lane < WIDTH; ++lane) sum.at[ALONG_ROW ? 0 : lane] = combine(sum[lane], Total(values[lane]));
      if (inside) total = sum;
    });
    Lanes<T, ALONG_ROW ? 1 : WIDTH> result;
#pragma unroll
    for (int lane = 0; lane < total.COUNT; ++lane) result.at[lane] = T(across_team(total.at[lane], combine));
    return result;
  }

  template <class Body> DEVICE void write(Body body) const {
    if constexpr (WRITES_ROWS) {
      walk(body, [&](const Place& at, const auto& values, bool inside) {
        if (exists && inside) store(at, values);
      });
    } else if (exists && member == 0) {
      store(start, body(start));
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) sweep(const __grid_constant__ Params p) {
  const u32 within = threadIdx.x / (SPREAD * TEAM) * SPREAD + threadIdx.x % SPREAD;
  const u32 row = blockIdx.x * (THREADS / TEAM) + within;
  // Threads past the last row repeat it, so that whole warps and blocks reach each shuffle and barrier.
  const Place start = Place{p}.counted<0, KEPT_RANK>(min(row, u32(p.rows) - 1));
  wait_for_previous_kernel();
  evaluate(Row{start, threadIdx.x / SPREAD % TEAM, row < p.rows});
}
